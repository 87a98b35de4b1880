"""The one fold that runs a model's layers.

`predict`, `predict_prefixes`, `encode`, `trace` and edits differ only in the tokens that they give
it, and in what they ask it to record. With no fast path on, this file and the layers are the whole
definition of the forward pass.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from icljax._core.pytree import Pytree, static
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
from icljax.model._view import View, packed, unpacked
from icljax.prompt import Prompt

Record: TypeAlias = Callable[[Block, Sides, list], PyTree]


class Pass(Pytree):
    """Runs the blocks of a bound model on one sequence, whose padding comes last in its context.

    A sequence has two sides, the "context" and the "query" tokens. They are held apart, so that
    either can be run alone. A bound model is one whose references are resolved: see `bind`.

    Attributes:
        registers: The model's.
        points: How many rows the context has.
        size: How many of them are not padding, or None if all are real.
        fast: The fast paths that are on.
        remat: Whether to run each block again in the backward pass, to save memory.
        remat_loops: The same for the blocks inside loops.
        prefixes: Whether query j stands at position j, and sees only the points before it.
    """

    registers: Registers = static()
    points: int = static()
    size: Int[Array, ""] | None
    fast: Fast = static()
    remat: bool = static()
    remat_loops: bool = static()
    prefixes: bool = static(default=False)

    @classmethod
    def of(cls, model: Transformer, prompt: Prompt, fast: Fast, prefixes: bool = False) -> "Pass":
        size = None if prompt.mask is None else prompt.size
        # A construction's block is cheaper to run again than its many small arrays are to keep.
        remat_loops = model.remat or ("registers" in fast and not model.shared)
        return cls(model.registers, len(prompt.x), size, fast, model.remat, remat_loops, prefixes)

    def fold(
        self,
        parts: Sequence[Part],
        stream: Sides,
        wanted: Live | None = None,
        memories: Sequence[PyTree] | None = None,
        record: Record | None = None,
    ) -> tuple[Sides, tuple]:
        """Runs blocks and loops in order, and returns the last stream and the records.

        Args:
            parts: What to run.
            stream: The registers of one side, or of both.
            wanted: The registers that must be right at the end. By default, all are.
            memories: Recorded from an earlier pass over a context, which `stream` then lacks.
            record: `record(block, stream after it, its layers' memories)` says what to keep of
                each block. There is an entry for each part. A loop's entry has one for each part
                of its body, in which every array has the turns on its first axis.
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
                stream, found = self._loop(part, stream, live, changing, given, record, cache)
            else:
                stream, found = self._block(part, stream, changing, given, record, cache)
            records.append(found)
        return stream, tuple(records)

    def view(self, keys: str, side: str, m: int) -> View:
        """What the m tokens of one side may see, in a layer with these `keys`."""
        n, real, is_query = self.points, self.size, side == "query"
        # A query stands after the whole context, unless it stands for a prefix.
        at_the_end = is_query and not self.prefixes
        position = (n if real is None else real) if at_the_end else None
        if keys in ("self", "query"):  # one token is all that there is to see
            return View((m, 1), side, common_position=position)
        if keys == "all":  # the query follows the context
            return View((m, n + 1), side, None if real is None else real + 1, None, position)
        if keys == "context" or at_the_end:
            return View((m, n), side, real, None, position)
        # Point j sees itself. The query for prefix j must not see point j, whose label it predicts.
        return View((m, n), side, real, lag=1 if is_query else 0)

    def remembered(self, keys: str, stream: dict[str, PyTree]) -> PyTree:
        """The tokens from which a layer with these `keys` makes its memory."""
        if len(sides := liveness.remembered_sides(keys)) == 1:
            return stream[sides[0]]

        def with_query(context: Array, query: Array) -> Array:
            rows = jnp.concatenate([context, query])
            if self.size is None:
                return rows
            return jnp.where(jnp.arange(len(rows))[:, None] == self.size, query, rows)

        return jax.tree.map(with_query, stream["context"], stream["query"])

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
                memories.append(self.memory(layer, seen) if given is None else given[len(memories)])
                for side in active:
                    view = self.view(layer.keys, side, len(seen[side]))
                    update = layer._update(seen[side], memories[-1], view)
                    tokens[side] = tokens[side]._plus(layer.output, update)
        return {side: each._state() for side, each in tokens.items()}, memories

    def memory(self, layer: Layer, seen: dict[str, Tokens]) -> PyTree:
        return None if layer.keys == "self" else layer.remember(self.remembered(layer.keys, seen))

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
    ) -> tuple[Sides, PyTree]:
        """One `lax.scan`, which carries only the `changing` registers from turn to turn."""

        def carried(stream: Sides) -> Sides:
            if changing is None:
                return stream
            return {side: {n: stream[side][n] for n in changing[side]} for side in changing}

        def scan(loop: Loop, start: Sides, outer: Pass, record: Record | None) -> tuple:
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
            return jax.lax.scan(turn, carried(start), each, loop.length, unroll=unroll)

        if "scores" in self.fast:
            last, found = scores.in_loop(
                scan, loop, stream, changing or stream, cache, self, record
            )
        else:
            last, found = scan(loop, stream, self, record)
        return _merged(stream, last), found

    def _cache(self) -> scores.Cache:
        return scores.Cache(self.view("context", "context", self.points)._real)


def as_sides(sequence: dict[str, Array], prompt: Prompt) -> Sides:
    """From registers that list the context's points and then the queries, to what a pass takes."""
    n = len(prompt.x)
    context = packed({name: a[:n] for name, a in sequence.items()}, prompt.mask)
    return {"context": context, "query": {name: a[n:] for name, a in sequence.items()}}


def as_sequence(stream: dict[str, PyTree], prompt: Prompt) -> PyTree:
    """The inverse of `as_sides`."""
    context = unpacked(stream["context"], prompt.mask)
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), context, stream["query"])


def _merged(stream: Sides, changes: Sides) -> Sides:
    return {side: state | changes.get(side, {}) for side, state in stream.items()}
