"""The one fold that runs a model's layers.

`predict`, `predict_prefixes`, `predict_depths`, `encode`, `trace` and edits differ only in the
tokens that they give it, where they stop its loops, and what they ask it to record. With no fast
path on, this file and the layers are the whole definition of the forward pass.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from icljax._core.numerics import matmul
from icljax._core.pytree import Pytree, static
from icljax._core.scores import MAX_SCORES, map_blocks
from icljax._core.types import PyTree
from icljax.model import _loops
from icljax.model._layers import Block, Layer, Loop, Part, Sides
from icljax.model._maps import State
from icljax.model._optimise import Fast, liveness, scores
from icljax.model._optimise.liveness import Live
from icljax.model._optimise.registers import SeparateRegisters
from icljax.model._registers import Registers
from icljax.model._tokens import Tokens
from icljax.model._transformer import Transformer
from icljax.model._view import View, followed, packed, repadded, resized, unpacked
from icljax.prompt import Prompt

T = TypeVar("T")
Record: TypeAlias = Callable[[Block, Sides, list], PyTree]


class Pass(Pytree):
    """Runs the blocks of a bound model on one sequence, whose padding comes last in its context.

    A sequence has two sides, the "context" and the "query" tokens. They are held apart, so that
    either can be run alone. A bound model is one whose references are resolved: see `bind`.

    Attributes:
        registers: The model's.
        points: How many rows the context has.
        mask: False on the context's padding, in the prompt's own order, or None if it has none.
        size: How many of them are not padding, or None if all are real.
        fast: The fast paths that are on.
        remat: Whether to run each block again in the backward pass, to save memory.
        remat_loops: The same for the blocks inside loops.
        prefixes: Whether query j stands at position j, and sees only the points before it.
        decoder: Whether a query is the context's next token, and so sees itself in a causal layer.
        growing: Whether the memories will be given more rows. A layer that does not remember each
            token alone then keeps its tokens in the place of its memory.
        start: How many real tokens the given memories hold, if the stream's context comes after
            those. `points` and `size` then count both the old tokens and the new.
        metric: Multiplies each head's keys, when the fast path "gram" has put a few rows in the
            place of a long context.
    """

    registers: Registers = static()
    points: int = static()
    mask: Bool[Array, " n"] | None
    size: Int[Array, ""] | None
    fast: Fast = static()
    remat: bool = static()
    remat_loops: bool = static()
    prefixes: bool = static(default=False)
    decoder: bool = static(default=False)
    growing: bool = static(default=False)
    start: Int[Array, ""] | None = None
    metric: Float[Array, "n n"] | None = None

    @classmethod
    def of(cls, model: Transformer, prompt: Prompt, fast: Fast, prefixes: bool = False) -> "Pass":
        each, decoder = model.embedding._tokens_per_point, model.embedding.tokens != "pairs"
        mask = None if prompt.mask is None else prompt.mask.repeat(each)
        rows = each * len(prompt.x), mask, None if mask is None else mask.sum()
        # A construction's block is cheaper to run again than its many small arrays are to keep.
        remat_loops = model.remat or ("registers" in fast and not model.shared)
        flags = model.remat, remat_loops, prefixes, decoder, decoder
        return cls(model.registers, *rows, fast, *flags)

    def after(self, size: Array, rows: int) -> "Pass":
        """For tokens that follow `size` others, whose memories have this many rows."""
        new = self.points if self.size is None else self.size
        return self.replace(points=rows + self.points, size=size + new, start=size, growing=True)

    def fold(
        self,
        parts: Sequence[Part],
        stream: Sides,
        wanted: Live | None = None,
        memories: Sequence[PyTree] | None = None,
        record: Record | None = None,
        stops: Mapping[Part, _loops.Stop] | None = None,
    ) -> tuple[Sides, tuple]:
        """Runs blocks and loops in order, and returns the last stream and the records.

        Args:
            parts: What to run.
            stream: The registers of one side, or of both.
            wanted: The registers that must be right at the end. By default, all are.
            memories: Recorded from an earlier pass over a context. `stream` holds only queries,
                unless there is a `start`.
            record: `record(block, stream after it, its layers' memories)` says what to keep of
                each block. There is an entry for each part. A loop's entry has one for each part
                of its body, in which every array has the turns on its first axis.
            stops: Those of the parts that are loops to be ended early, and where.
        """
        plan: Sequence[Live | None] = [None] * len(parts)
        if wanted is not None and "liveness" in self.fast:
            plan = liveness.plan(parts, wanted, frozenset(self.registers.names))
        records, cache = [], self._cache()
        for part, live, given in zip(parts, plan, memories or [None] * len(parts), strict=True):
            changing = None if live is None else liveness.changing(part, live)
            if changing == {}:
                found = None
            elif isinstance(part, Loop):
                stop = (stops or {}).get(part)
                stream, found = self._loop(part, stream, live, changing, given, record, cache, stop)
            else:
                stream, found = self._block(part, stream, changing, given, record, cache)
            records.append(found)
        return stream, tuple(records)

    def view(self, keys: str, side: str, m: int) -> View:
        """What the m tokens of one side may see, in a layer with these `keys`."""
        n, real, is_query = self.points, self.size, side == "query"
        # A query stands after the whole context, unless it stands for a prefix.
        end = (n if real is None else real) if is_query and not self.prefixes else None
        if keys in ("self", "query"):  # one token is all that there is to see
            return View((m, 1), side, None, None, end, self.start)
        if keys == "all":
            return View((m, n + 1), side, None if real is None else real + 1, None, end)
        if self.sees_itself(keys, side):
            return View((m, n + 1), side, None if real is None else real + 1, 0, None, end)
        if keys == "context" or end is not None:
            return View((m, n), side, real, None, end)
        # Point j sees itself. The query for prefix j must not see point j, whose label it predicts.
        return View((m, n), side, real, int(is_query or keys == "earlier"), None, self.start)

    def sees_itself(self, keys: str, side: str) -> bool:
        """Whether each token of this side sees the context's memory with a row of its own added."""
        return keys == "causal" and self.decoder and side == "query"

    def remembered(self, keys: str, stream: dict[str, PyTree]) -> PyTree:
        """The tokens from which a layer with these `keys` makes its memory."""
        if len(sides := liveness.remembered_sides(keys)) == 1:
            return stream[sides[0]]
        return followed(stream["context"], stream["query"], self.size)

    def tokens(self, state: State) -> Tokens:
        kind = SeparateRegisters if "registers" in self.fast else Tokens
        return kind._of(self.registers, state)

    def run_block(
        self, block: Block, stream: Sides, active: Collection[str], given: list | None
    ) -> tuple[Sides, list]:
        """Updates the `active` sides. Also returns each layer's memory, which may be `given`."""
        tokens = {side: self.tokens(state) for side, state in stream.items()}
        memories: list = []
        for norm, layers in block._stages():
            seen = {side: each._through(norm) for side, each in tokens.items()}
            for layer in layers:
                memory = self.memory(layer, seen) if given is None else given[len(memories)]
                if self.start is not None and memory is not None:
                    memory = self._extended(layer, memory, self.memory(layer, seen))
                for side in active:
                    update = self.call(layer._update, layer, seen[side], memory, side)
                    tokens[side] = tokens[side]._plus(layer.output, update)
                memories.append(memory)
        return {side: each._state() for side, each in tokens.items()}, memories

    def memory(self, layer: Layer, seen: dict[str, Tokens]) -> PyTree:
        if layer.keys == "self":
            return None
        tokens = self.remembered(layer.keys, seen)
        memory = tokens if self._keeps_tokens(layer) else layer.remember(tokens)
        return memory if self.metric is None else memory._replace(k=matmul(self.metric, memory.k))

    def stored(self, layer: Layer, memory: PyTree, rows: int) -> PyTree:
        """What to keep of a layer's memory, with room for this many tokens if it needs any."""
        if memory is None or self._keeps_tokens(layer):
            return resized(memory, rows)
        return layer._stored(memory, self.size, rows)

    def call(
        self, method: Callable[..., T], layer: Layer, tokens: Tokens, memory: PyTree, side: str
    ) -> T:
        """`method(tokens, memory, view)` for one side. Its results have a row for each token."""

        def run(tokens: Tokens, memory: PyTree) -> T:
            memory = layer.remember(memory) if self._keeps_tokens(layer) else memory
            return method(tokens, memory, self.view(layer.keys, side, len(tokens)))

        def alone(token: Tokens) -> T:
            own = self.memory(layer, {"context": token})
            return run(token, self._join(layer, memory, own, self.size))

        if not self.sees_itself(layer.keys, side):
            return run(tokens, memory)
        memory = self.stored(layer, memory, self.points)
        most = max(1, MAX_SCORES // sum(rows.size for rows in jax.tree.leaves(memory)))
        found = map_blocks(jax.vmap(alone), (jax.tree.map(lambda a: a[:, None], tokens),), most)
        return jax.tree.map(lambda rows: rows[:, 0], found)

    def as_sides(self, sequence: State) -> Sides:
        """From registers that list the context and then the queries, to what `fold` takes."""
        n = self.points
        context = packed({name: a[:n] for name, a in sequence.items()}, self.mask)
        return {"context": context, "query": {name: a[n:] for name, a in sequence.items()}}

    def as_sequence(self, stream: dict[str, PyTree]) -> PyTree:
        """The inverse of `as_sides`."""
        context = unpacked(stream["context"], self.mask)
        return jax.tree.map(lambda *rows: jnp.concatenate(rows), context, stream["query"])

    def _keeps_tokens(self, layer: Layer) -> bool:
        return self.growing and not layer._by_row and layer.keys != "self"

    def _join(self, layer: Layer, memory: PyTree, more: PyTree, size: Array | None) -> PyTree:
        return (followed if self._keeps_tokens(layer) else layer._joined)(memory, more, size)

    def _extended(self, layer: Layer, memory: PyTree, more: PyTree) -> PyTree:
        """The memory with more tokens added, and with its padding made copies of its first row.

        Hidden rows must be finite, and those of a piece that had no real point may not be.
        """
        assert self.size is not None
        memory = self._join(layer, memory, more, self.start)
        has_rows = layer._grows or self._keeps_tokens(layer)
        return repadded(memory, self.size) if has_rows else memory

    def _block(
        self,
        block: Block,
        stream: Sides,
        changing: Live | None,
        given: list | None,
        record: Record | None,
        cache: scores.Cache,
    ) -> tuple[Sides, PyTree]:
        active = tuple(changing or stream)

        def run(block: Block, stream: Sides, cache: scores.Cache) -> tuple[Sides, PyTree]:
            ready = (
                scores.in_block(block, stream, active, cache) if "scores" in self.fast else block
            )
            stream, memories = self.run_block(ready, stream, active, given)
            return stream, record and record(block, stream, memories)

        if self.remat:  # its scores are then formed again too, and not kept for other blocks
            return jax.checkpoint(lambda b, s: run(b, s, self._cache()))(block, stream)
        return run(block, stream, cache)

    def _loop(
        self,
        loop: Loop,
        stream: Sides,
        live: Live | None,
        changing: Live | None,
        given: PyTree,
        record: Record | None,
        cache: scores.Cache,
        stop: _loops.Stop | None,
    ) -> tuple[Sides, PyTree]:
        """One `lax.scan`, which carries only the `changing` registers from turn to turn."""

        def carried(stream: Sides) -> Sides:
            if changing is None:
                return stream
            return {side: {n: stream[side][n] for n in changing[side]} for side in changing}

        def scan(loop: Loop, start: Sides, how: tuple, record: Record | None) -> tuple:
            outer, turns = how
            # With its scores formed, a block keeps only vectors, so there is nothing to run again.
            cached = scores.is_cached(loop)
            remat = outer.remat_loops and not cached
            inner = outer.replace(remat=remat, remat_loops=remat)

            def turn(carry: Sides, each: tuple) -> tuple[Sides, tuple]:
                parts = _loops.turn(loop, each[0])
                after, records = inner.fold(parts, _merged(start, carry), live, each[1], record)
                return carried(after), records

            unroll = 2 if cached and isinstance(loop.block, Block) else 1
            each = _loops.stacks(loop), given
            if turns is not None:
                return _loops.stopping(turn, carried(start), each, loop.length, turns)
            return jax.lax.scan(turn, carried(start), each, loop.length, unroll=unroll)

        how = self, stop and stop.turns
        if "scores" in self.fast:
            last, found = scores.in_loop(scan, loop, stream, changing or stream, cache, how, record)
        else:
            last, found = scan(loop, stream, how, record)
        if stop:
            last = jax.tree.map(lambda rows: rows[stop.chosen], last)
        return _merged(stream, last), found

    def _cache(self) -> scores.Cache:
        return scores.Cache(self.view("context", "context", self.points)._real)


def _merged(stream: Sides, changes: Sides) -> Sides:
    return {side: state | changes.get(side, {}) for side, state in stream.items()}
