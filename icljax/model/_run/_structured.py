"""Runs a stack of blocks on the fast path, forming a loop's scores once where they never change."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from icljax._core.numerics import einsum, matmul
from icljax._core.scores import Columns
from icljax.model import _loops
from icljax.model._implicit import Rows
from icljax.model._layers import Attention, Block, Loop, Part
from icljax.model._maps import touched
from icljax.model._run._block import Formed, ScoreCache, Settings, run_block
from icljax.model._run._dataflow import Live, needed_before, written
from icljax.model._transformer import Transformer

# A head's place: its part's index in each loop's body, its own index, and the rows that attend.
Site = tuple[int | str, ...]
Held = dict[Site, tuple[Array, Array | None, Array | None]]  # scores, their unit, and 1/D
Values = dict[Site, Columns]
T = TypeVar("T")


def run(model: Transformer, stream: Rows, mask: Array | None, wanted: Live) -> Rows:
    """Runs a bound model on one sequence. Only the `wanted` registers of the result are valid."""
    everything = frozenset(model.registers.names)
    live = [wanted]
    for part in reversed(model.blocks):
        live.insert(0, needed_before(list(_loops.blocks([part])), live[0], everything))
    cache, settings = ScoreCache(mask), Settings(model.registers, model.remat)
    # A construction's layer is cheaper to run again than its many small arrays are to keep.
    looping = settings._replace(remat=model.remat or not model.shared)
    for part, needed in zip(model.blocks, live, strict=False):
        if isinstance(part, Loop):
            stream, _ = _loop(part, looping, stream, cache, needed, {}, {})
        else:
            stream = run_block(part, settings, stream, cache)
    return stream


def _loop(
    loop: Loop,
    settings: Settings,
    stream: Rows,
    cache: ScoreCache,
    live: Live,
    held: Held,
    probes: Values,
) -> tuple[Rows, Values]:
    """`held` are the scores that a loop around this one formed, and `probes` are for those.

    Also returns what each probed matrix multiplied.
    """
    changing = written(_loops.blocks([loop]))
    moving = {rows: sorted(changing & names) for rows, names in live.items() if changing & names}
    if not moving:
        return stream, {}
    formed, shapes = dict(held), {}
    for place, turns in _fixed_heads(loop, changing):
        head = _at(loop, place)
        for site, rows in (((*place, rows), rows) for rows in moving):
            if site not in held and (found := cache.get(head, stream, rows)) is not None:
                (matrix, unit), inverse = found
                formed[site] = matrix, unit, inverse
                shapes[site] = [(*turns, len(matrix), w) for w in head.value._widths()]
    if formed:  # a layer then keeps only vectors, so there is nothing to rematerialise
        settings = settings._replace(remat=False)

    def scan(matrices: dict[Site, Array], operands: tuple, probes: Values) -> tuple[Rows, Values]:
        loop, stream, scales, mask = operands
        held = {
            site: (matrix, scales[site][0], scales[site][1]) for site, matrix in matrices.items()
        }

        def step(carry: Rows, inputs: tuple) -> tuple[Rows, Values]:
            parts, rows = _loops.turn(loop, inputs[0]), _merge(stream, carry)
            rows, values = _body(parts, settings, rows, mask, live, moving, held, inputs[1])
            return _select(rows, moving), values

        start, inputs = _select(stream, moving), (_loops.stacks(loop), probes)
        unroll = 2 if matrices and isinstance(loop.block, Block) else 1
        return jax.lax.scan(step, start, inputs, length=loop.length, unroll=unroll)

    matrices = {site: found[0] for site, found in formed.items()}
    operands = (loop, stream, {site: found[1:] for site, found in formed.items()}, cache.mask)
    if held or not formed:
        changes, values = scan(matrices, operands, probes)
        return _merge(stream, changes), values
    return _merge(stream, _with_one_matrix_tangent(scan, shapes)(matrices, operands)), {}


def _body(
    parts: Sequence[Part],
    settings: Settings,
    stream: Rows,
    mask: Array | None,
    live: Live,
    update: Iterable[str],
    held: Held,
    probes: Values,
) -> tuple[Rows, Values]:
    """One turn of a loop."""
    cache, values = ScoreCache(mask), {}

    def multiply(site: Site, columns: Columns) -> Columns:
        products = tuple(matmul(held[site][0], c) for c in columns)
        if site not in probes:
            return products
        values[site] = columns
        return tuple(map(_inject, products, probes[site]))

    for i, part in enumerate(parts):
        if isinstance(part, Loop):
            inner = _below(held, i), _below(probes, i)
            stream, found = _loop(part, settings, stream, cache, live, *inner)
            values.update({(i, *site): columns for site, columns in found.items()})
        else:
            formed = {
                site: Formed(functools.partial(multiply, (i, *site)), unit, inverse)
                for site, (_, unit, inverse) in _below(held, i).items()
            }
            stream = run_block(part, settings, stream, cache, update, formed)
    return stream, values


def _fixed_heads(loop: Loop, changing: frozenset[str]) -> Iterator[tuple[Site, tuple[int, ...]]]:
    """The heads whose scores no turn changes: their places, and the lengths of their loops."""
    body = loop.block if isinstance(loop.block, tuple) else (loop.block,)
    if not all(isinstance(part, Block | Loop) for part in body):
        return
    for i, part in enumerate(body):
        if isinstance(part, Loop):
            for place, turns in _fixed_heads(part, changing):
                yield (i, *place), (loop.length, *turns)
        elif part.attention_norm is None:
            for j, head in enumerate(part.attention):
                if _scores_are_fixed(head, changing):
                    yield (i, j), (loop.length,)


def _at(loop: Loop, place: Site) -> Attention:
    """A head as the first turn has it, with its weights in place."""
    index, *rest = map(int, place)
    part = _loops.turn(loop)[index]
    return _at(part, tuple(rest)) if isinstance(part, Loop) else part.attention[rest[0]]


def _scores_are_fixed(head: Attention, changing: frozenset[str]) -> bool:
    if not isinstance(head, Attention):
        return False
    scoring = (head.query, head.key, head.kernel, head.self_weight)
    nodes = jax.tree.leaves(scoring, is_leaf=lambda node: isinstance(node, _loops.Stack))
    if any(isinstance(node, _loops.Stack) for node in nodes):
        return False
    return not touched([head.query, head.key]) & changing


def _below(sites: dict[Site, T], index: int) -> dict[Site, T]:
    return {site[1:]: value for site, value in sites.items() if site[0] == index}


def _with_one_matrix_tangent(scan: Callable, shapes: dict) -> Callable:
    """Differentiates a loop without touching an n × n tangent in each layer.

    Layer l computes K·vₗ, so a change dK enters it as dK·vₗ. Those are formed for all layers in
    one product and fed in through probes. Transposed, the rule keeps each layer's cotangent and
    forms K's in one product at the end. Being a forward rule, it serves both modes.
    """

    @jax.custom_jvp
    def function(matrices: dict, operands: tuple) -> Rows:
        return scan(matrices, operands, {})[0]

    def rule(primals: tuple, tangents: tuple) -> tuple[Rows, Rows]:
        matrices, operands = primals
        leaves, structure = jax.tree.flatten(operands)
        changes = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents[1]))
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }

        def probed(probes: dict, changed: dict) -> tuple[Rows, dict]:
            merged = [changed.get(i, leaf) for i, leaf in enumerate(leaves)]
            return scan(matrices, jax.tree.unflatten(structure, merged), probes)

        zeros = {k: [jnp.zeros_like(m, shape=s) for s in shapes[k]] for k, m in matrices.items()}
        out, linear, values = jax.linearize(
            probed, zeros, {i: leaves[i] for i in changes}, has_aux=True
        )
        probes = {
            key: zeros[key]
            if isinstance(tangent, SymbolicZero) or key not in values
            else [einsum("...jw,ij->...iw", v, tangent) for v in values[key]]
            for key, tangent in tangents[0].items()
        }
        return out, linear(probes, changes)

    function.defjvp(rule, symbolic_zeros=True)
    return function


@jax.custom_jvp
def _inject(value: Array, probe: Array) -> Array:
    """`value + probe` for a probe that is zero, without reading the zeros."""
    return value


_inject.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def _select(stream: Rows, names: dict[str, list[str]]) -> Rows:
    return {rows: {name: stream[rows][name] for name in names[rows]} for rows in names}


def _merge(stream: Rows, changes: Rows) -> Rows:
    return {rows: state | changes.get(rows, {}) for rows, state in stream.items()}
