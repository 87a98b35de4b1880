"""Runs a stack of blocks on the fast path, forming a loop's scores once where they never change."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from icljax._core.numerics import einsum, matmul
from icljax._core.scores import Columns
from icljax.model._layers import Attention, Block, Loop
from icljax.model._maps import PerLayer, touched
from icljax.model._run._block import Formed, Rows, ScoreCache, run_block
from icljax.model._run._dataflow import Live, needed_before, written
from icljax.model._transformer import Transformer, layer, per_layer_names, stacks, substitute


def run(model: Transformer, stream: Rows, mask: Array | None, wanted: Live) -> Rows:
    """Runs a bound model on one sequence. Only the `wanted` registers of the result are valid."""
    everything = frozenset(model.registers.names)
    live = [wanted]
    for part in reversed(model.blocks):
        live.insert(0, needed_before(layer(part, model.tied), live[0], everything))
    cache = ScoreCache(mask)
    for part, needed in zip(model.blocks, live, strict=False):
        if isinstance(part, Loop):
            stream = _run_loop(part, model, stream, cache, needed)
        else:
            stream = run_block(part, model, stream, cache)
    return stream


def _run_loop(loop: Loop, model: Transformer, stream: Rows, cache: ScoreCache, live: Live) -> Rows:
    first = layer(loop, model.tied)
    changing = written(first)
    moving = {rows: sorted(changing & names) for rows, names in live.items() if changing & names}
    if not moving:
        return stream
    matrices, scales, shapes = {}, {}, {}
    for index, head in enumerate(first.attention):
        for rows in moving if _scores_are_fixed(loop, index, changing) else ():
            if (found := cache.get(head, stream, rows)) is not None:
                (matrix, unit), inverse = found
                matrices[index, rows], scales[index, rows] = matrix, (unit, inverse)
                shapes[index, rows] = [(loop.length, len(matrix), w) for w in head.value._widths()]

    # With its scores formed, a layer keeps only vectors, so there is nothing to rematerialise.
    # Otherwise a construction's layer is cheaper to run again than its many small arrays to keep.
    inner = model.replace(remat=not matrices and (model.remat or not model.shared))

    def scan(matrices: dict, operands: tuple, probes: dict | None) -> tuple[Rows, dict]:
        block, weights, stream, scales, mask = operands

        def step(carry: Rows, inputs: tuple) -> tuple[Rows, dict]:
            weights, probes = inputs
            values: dict[Any, Columns] = {}

            def multiply(key: tuple, columns: Columns) -> Columns:
                products = tuple(matmul(matrices[key], c) for c in columns)
                if probes is None:
                    return products
                values[key] = columns
                return tuple(map(_inject, products, probes[key]))

            formed = {k: Formed(functools.partial(multiply, k), *scales[k]) for k in matrices}
            this = substitute(block, PerLayer, weights)
            out = run_block(this, inner, _merge(stream, carry), ScoreCache(mask), moving, formed)
            return _select(out, moving), values

        start = _select(stream, moving)
        unroll = 2 if matrices else 1
        return jax.lax.scan(step, start, (weights, probes), length=loop.length, unroll=unroll)

    operands = (loop.block, stacks(loop, model.tied), stream, scales, cache.mask)
    if not matrices:
        return _merge(stream, scan({}, operands, None)[0])
    return _merge(stream, _with_one_matrix_tangent(scan, shapes)(matrices, operands))


def _scores_are_fixed(loop: Loop, index: int, changing: frozenset[str]) -> bool:
    block = loop.block
    if not isinstance(block, Block) or block.attention_norm is not None:
        return False
    head = block.attention[index]
    if not isinstance(head, Attention):
        return False
    if per_layer_names((head.query, head.key, head.kernel, head.self_weight)):
        return False
    return not touched([head.query, head.key]) & changing


def _with_one_matrix_tangent(scan: Callable, shapes: dict) -> Callable:
    """Differentiates a loop without touching an n × n tangent in each layer.

    Layer l computes K·vₗ, so a change dK enters it as dK·vₗ. Those are formed for all layers in
    one product and fed in through probes. Transposed, the rule keeps each layer's cotangent and
    forms K's in one product at the end. Being a forward rule, it serves both modes.
    """

    @jax.custom_jvp
    def function(matrices: dict, operands: tuple) -> Rows:
        return scan(matrices, operands, None)[0]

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
            if isinstance(tangent, SymbolicZero)
            else [einsum("ljw,ij->liw", v, tangent) for v in values[key]]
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
