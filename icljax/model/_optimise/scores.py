"""The fast path "scores": forms a matrix of attention scores once, and uses it many times.

A solver multiplies by the same kernel matrix in every layer. So a head whose scores no turn of its
loop can change is replaced by a `CachedAttention`, which holds them ready. Heads outside loops
share those matrices too. The matrix's gradient is then one product after the loop, in place of a
sum of n × n terms over the turns.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from icljax._core.hardware import setting
from icljax._core.numerics import einsum, matmul
from icljax._core.pytree import static
from icljax._core.scores import MAX_SCORES, Columns, Scores, combine, form, inverse_denominator
from icljax._core.types import PyTree
from icljax.model import _loops
from icljax.model._layers import Attention, Block, Layer, Loop, Memory, Part, Sides
from icljax.model._maps import read, regroup, touched
from icljax.model._optimise.liveness import written
from icljax.model._tokens import Tokens
from icljax.model._view import View

Place: TypeAlias = tuple[int, ...]  # a block's index in each loop around it, and then the head's
Site: TypeAlias = tuple[Place, str]  # a head, and the side that attends


class CachedScores(NamedTuple):
    """A head's scores for one side: the context's tokens, or the queries.

    Attributes:
        matrix, unit: As in `Scores`.
        inverse: 1/D for each row, or None where D is 1.
        inlets: Zeros that are added to the products, so that a derivative can be fed in there.
    """

    matrix: Array
    unit: Array | None
    inverse: Array | None
    inlets: PyTree = None


class CachedAttention(Attention):
    """A head with scores that are ready for some sides. For another side it forms them as usual."""

    ready: dict[str, CachedScores] = None  # type: ignore[assignment]
    widths: tuple[int, ...] = static(default=())  # of the values' groups of columns

    def remember(self, tokens: Tokens) -> Memory:
        k, values = super().remember(tokens)
        return Memory(k, regroup(values, self.widths))

    def update(self, tokens: Tokens, memory: Memory, view: View) -> Columns:
        if view.side not in self.ready:
            return super().update(tokens, memory, view)
        matrix, unit, inverse, inlets = self.ready[view.side]
        products = tuple(matmul(matrix, columns) for columns in memory.values)
        products = products if inlets is None else tuple(map(_plus_zeros, products, inlets))
        return combine(products, self._own(tokens, memory), unit, inverse)


class Cache:
    """Forms a matrix once for all the heads that would compute it from the very same arrays."""

    def __init__(self, real: Array | None):
        self._real = real  # false on the context's padding
        self._entries: dict[Hashable, tuple[Scores, list]] = {}

    def get(self, head: Attention, stream: Sides, side: str) -> CachedScores | None:
        """Returns None if the matrix is too large to keep, or would be in bfloat16."""
        q, k = read(head.query, stream[side]), read(head.key, stream[head.keys])
        if len(q) * len(k) > MAX_SCORES or q.dtype == jnp.bfloat16:
            return None
        mask = None if self._real is None or head.keys == "query" else self._real[None]
        arrays, structure = jax.tree.flatten((head.query, head.key, head.kernel))
        arrays += [stream[side][name] for name in sorted(touched([head.query]))]
        arrays += [stream[head.keys][name] for name in sorted(touched([head.key]))]
        shifted = head.kind == "softmax" and head.self_weight is None
        key = (side, head.keys, structure, shifted, *map(id, arrays))
        if key not in self._entries:  # holding the arrays keeps their ids from being reused
            self._entries[key] = form(head._rule(), q, k, mask), arrays
        scores = self._entries[key][0]
        return CachedScores(*scores, inverse_denominator(head._rule(), scores, mask))


def in_block(block: Block, stream: Sides, active: Collection[str], cache: Cache) -> Block:
    """The block, with its heads' scores for the `active` sides taken from the cache."""
    for index, head in _candidates(block):
        ready = {side: found for side in active if (found := cache.get(head, stream, side))}
        block = _with_cached(block, (index,), ready, head.value._widths())
    return block


def is_cached(part: Part) -> bool:
    """Whether any head in it has its scores ready."""
    nodes = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, CachedAttention))
    return any(isinstance(node, CachedAttention) for node in nodes)


def in_loop(
    scan: Callable[..., tuple[Sides, PyTree]],
    loop: Loop,
    stream: Sides,
    active: Collection[str],
    cache: Cache,
    how: PyTree,
    record: Callable | None,
) -> tuple[Sides, PyTree]:
    """`scan(loop, stream, how, record)`, with the scores that no turn changes formed first.

    The matrices are kept apart from everything else, because they have a derivative rule of their
    own. `run` puts them back into the loop's heads.
    """
    matrices, denominators, shapes, widths = {}, {}, {}, {}
    for place, head, turns in _unchanging(loop, written(_loops.blocks([loop]))):
        for side in active:
            if (found := cache.get(head, stream, side)) is not None:
                matrices[place, side] = found.matrix
                denominators[place, side] = found._replace(matrix=None)  # type: ignore[arg-type]
                widths[place] = head.value._widths()
                shapes[place, side] = [(*turns, len(found.matrix), w) for w in widths[place]]

    def run(matrices: dict, operands: tuple, inlets: dict, record: Callable | None) -> tuple:
        loop, denominators, *rest = operands
        for place in widths:
            ready = {
                site[1]: denominators[site]._replace(matrix=matrix, inlets=_per_turn(site, inlets))
                for site, matrix in matrices.items()
                if site[0] == place
            }
            loop = _with_cached(loop, place, ready, widths[place])
        return scan(loop, *rest, record)

    operands = loop, denominators, stream, how
    if record or not matrices:
        return run(matrices, operands, {}, record)
    return _with_one_product_for_each_matrix(run, shapes)(matrices, operands), None


def _candidates(block: Block) -> Iterator[tuple[int, Attention]]:
    """The heads whose scores are one matrix, which is worth keeping."""
    kinds = ("kernel", "normalized", *(() if setting().kernel else ("softmax",)))
    for index, head in enumerate(() if block.attention_norm else block.attention):
        if type(head) is Attention and head.heads == 1 and not head.stacked:  # noqa: SIM102
            if head.kind in kinds and head.keys in ("context", "query"):
                yield index, head


def _unchanging(
    loop: Loop, changing: frozenset[str]
) -> Iterator[tuple[Place, Attention, tuple[int, ...]]]:
    """The heads whose scores no turn changes, each with the lengths of the loops around it."""

    def walk(loop: Loop, first: Loop, place: Place, turns: tuple[int, ...]) -> Iterator:
        """`first` is the same loop, as it is in the first turn of any around it."""
        body = loop.block if isinstance(loop.block, tuple) else (loop.block,)
        if not all(isinstance(part, Block | Loop) for part in body):
            return  # each turn has blocks of its own
        for i, (part, resolved) in enumerate(zip(body, _loops.turn(first), strict=True)):
            if isinstance(resolved, Loop):
                yield from walk(part, resolved, (*place, i), (*turns, loop.length))
                continue
            for j, head in _candidates(resolved):
                if _is_fixed(part.attention[j], changing):
                    yield (*place, i, j), head, (*turns, loop.length)

    return walk(loop, loop, (), ())


def _is_fixed(head: Layer, changing: frozenset[str]) -> bool:
    if not isinstance(head, Attention):
        return False
    scoring = (head.query, head.key, head.kernel, head.self_weight)
    nodes = jax.tree.leaves(scoring, is_leaf=lambda node: isinstance(node, _loops.Stack))
    per_turn = any(isinstance(node, _loops.Stack) for node in nodes)
    return not per_turn and not touched([head.query, head.key]) & changing


def _with_cached(part: PyTree, place: Place, ready: dict, widths: tuple[int, ...]) -> PyTree:
    """A block or a loop, in which the head at `place` has these scores."""
    if not place:
        return CachedAttention(**vars(part), ready=ready, widths=widths) if ready else part
    name = "block" if isinstance(part, Loop) else "attention"
    inner = getattr(part, name)
    if not isinstance(inner, tuple):
        return part.replace(block=_with_cached(inner, place[1:], ready, widths))
    changed = _with_cached(inner[place[0]], place[1:], ready, widths)
    return part.replace(**{name: (*inner[: place[0]], changed, *inner[place[0] + 1 :])})


def _per_turn(site: Site, inlets: dict[Site, list[Array]]) -> _loops.Stack | None:
    return _loops.Stack(str(site), len(site[0]) - 1, inlets[site]) if inlets else None


def _with_one_product_for_each_matrix(run: Callable, shapes: dict[Site, list]) -> Callable:
    """Differentiates a loop without touching an n × n tangent in each turn.

    Turn t computes K·vₜ, so a change dK enters it as dK·vₜ. The rule records every vₜ, forms those
    changes in one product, and feeds them in through the inlets. When JAX transposes it for reverse
    mode, each turn's cotangent is kept, and K's is one product at the end.
    """

    @jax.custom_jvp
    def function(matrices: dict, operands: tuple) -> Sides:
        return run(matrices, operands, {}, None)[0]

    def rule(primals: tuple, tangents: tuple) -> tuple[Sides, Sides]:
        matrices, operands = primals
        leaves, structure = jax.tree.flatten(operands)
        changes = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents[1]))
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }

        def with_inlets(inlets: dict, changed: dict) -> tuple[Sides, dict]:
            merged = [changed.get(i, leaf) for i, leaf in enumerate(leaves)]
            operands = jax.tree.unflatten(structure, merged)
            out, memories = run(matrices, operands, inlets, _values)
            return out, {site: functools.reduce(_item, site[0], memories) for site in inlets}

        zeros = {k: [jnp.zeros_like(m, shape=s) for s in shapes[k]] for k, m in matrices.items()}
        out, linear, values = jax.linearize(
            with_inlets, zeros, {i: leaves[i] for i in changes}, has_aux=True
        )
        inlets = {
            site: zeros[site]
            if isinstance(tangent, SymbolicZero) or values[site] is None
            else [einsum("...jw,ij->...iw", v, tangent) for v in values[site]]
            for site, tangent in tangents[0].items()
        }
        return out, linear(inlets, changes)

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _values(block: Block, stream: Sides, memories: list) -> list[Columns | None]:
    """What each cached head's matrix multiplied."""
    pairs = zip(block._layers(), memories, strict=True)
    return [
        memory.values if isinstance(layer, CachedAttention) else None for layer, memory in pairs
    ]


def _item(records: PyTree, index: int) -> PyTree:
    """A part that was skipped has no record."""
    return records and records[index]


@jax.custom_jvp
def _plus_zeros(value: Array, zeros: Array) -> Array:
    """`value + zeros`, without reading the zeros."""
    return value


_plus_zeros.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))
