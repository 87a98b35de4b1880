"""The fast path "columns": trains a standard transformer on a CPU with one token to a column.

XLA multiplies quickly on a CPU only when the left factor is summed along its rows. With one token
to a row, the gradient of every weight breaks that rule, so the activations must be transposed. With
one token to a column, only the weights must be, and the trainer does that once for a whole batch.
Elsewhere it costs more than it saves, so it is used only where the trainer asks for it.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import einsum, matmul
from icljax._core.pytree import static
from icljax._core.scores import MAX_SCORES, exponentials, inverse_total
from icljax._core.types import PyTree
from icljax.model._layers import Attention, Block, FeedForward, Layer, Memory, Sides
from icljax.model._maps import Fixed, Map, Mixed, Slot, join
from icljax.model._run import Pass
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.model._view import View


def applies(model: Transformer) -> bool:
    """Whether a bound model has one register, and only our usual layers, with dense matrices."""

    def is_usual(layer: Layer, first: bool) -> bool:
        if type(layer) is Attention and first:
            usual = not (layer.self_value or layer.stacked or layer.keys == "self")
        else:
            usual = type(layer) is FeedForward
        return usual and all(map(_is_dense, layer._maps().values()))

    stages = [each for block in distinct_blocks(model) for each in enumerate(block._stages())]
    usual = all(is_usual(layer, index == 0) for index, (_, layers) in stages for layer in layers)
    pairs = model.embedding.tokens == "pairs"
    return model.shared and pairs and len(model.registers.names) == 1 and usual


class _Prepared(Mixed):
    """A map that carries its matrix's transpose."""

    transposed: Array


def transposes(model: Transformer) -> list[Array]:
    """Of every matrix. Take them before a loop over prompts, or XLA takes them in each turn."""
    return [node.matrix.mT for node in jax.tree.leaves(model, _has_matrix) if _has_matrix(node)]


def with_transposes(model: Transformer, copies: list[Array]) -> Transformer:
    """The same model, with the same gradient, carrying the result of `transposes`."""
    left = iter(copies)

    def attach(node: PyTree) -> PyTree:
        return _Prepared(node.matrix, node.inner, next(left)) if _has_matrix(node) else node

    return jax.tree.map(attach, model, is_leaf=_has_matrix)


def run(usual: Pass, model: Transformer, stream: Sides) -> Array:
    """The queries' last stream, with one token to a row as usual."""
    (name,), columns = model.registers.names, _ColumnPass(**vars(usual)).replace(fast=frozenset())
    z = jnp.concatenate([stream["context"][name], stream["query"][name]])
    start = {"tokens": {name: _copy_transposed(z)}}
    apart = len(model.blocks) - (bool(model.blocks) and isinstance(model.blocks[-1], Block))
    last = columns.fold(model.blocks[:apart], start)[0]
    last = columns.replace(queries_only=True).fold(model.blocks[apart:], last)[0]
    z = last["tokens"][name]
    return z[:, z.shape[1] - len(stream["query"][name]) :].T


class _ColumnPass(Pass):
    """Its stream is one matrix, with a column for each point of the context and then each query."""

    queries_only: bool = static(default=False)  # the last block need not update the context

    def run_block(
        self, block: Block, stream: Sides, active: Collection[str], given: list | None
    ) -> tuple[Sides, list]:
        ((name, z),) = stream["tokens"].items()
        return {"tokens": {name: _run(self, block, z)}}, []


@jax.jit  # so that like blocks are traced, differentiated and lowered only once
def _run(run: _ColumnPass, block: Block, z: Array) -> Array:
    n = run.points
    counts = {"context": n, "query": z.shape[1] - n}
    for norm, layers in block._stages():
        z = _stored(z)
        seen = z if norm is None else norm(z, axis=0)
        if run.queries_only and "context" in counts:
            z, counts = z[:, n:], {"query": counts["query"]}
        own = seen[:, seen.shape[1] - z.shape[1] :]
        for layer in layers:
            if isinstance(layer, Attention):
                views = [run.view(layer.keys, *each) for each in counts.items()]
                k, v = _read(layer.key, seen[:, :n]), _read(layer.value, seen[:, :n])
                update = _attend(layer, _read(layer.query, own), k, v, views)
            else:
                assert isinstance(layer, FeedForward)
                update = layer._activate(_read(layer.hidden, own), axis=0)
                update = update if layer.gate is None else update * _read(layer.gate, own)
            z = z + _write(layer.output, update)
    return z


def _attend(head: Attention, q: Array, k: Array, v: Array, views: list[View]) -> Array:
    """`views` are for the columns of q, in order."""
    m, n = q.shape[1], k.shape[1]
    if head.kind != "softmax" or head.heads * m * n > MAX_SCORES or q.dtype == jnp.bfloat16:
        parts = zip(jnp.split(q.T, [views[0].shape[0]]), views, strict=False)
        outs = [head._attend(rows, Memory(k.T, (v.T,)), None, view) for rows, view in parts]
        return jnp.hstack([join(out).T for out in outs])
    q, k, v = (a.reshape(head.heads, len(a) // head.heads, a.shape[1]) for a in (q, k, v))
    logits = _times(_copy_transposed(k), k, q)
    if any(view.unpadded is not None or view.lag is not None for view in views):
        counts = jnp.concatenate([view.count for view in views])
        logits = jnp.where((jnp.arange(n)[:, None] < counts[None])[None], logits, -jnp.inf)
    scores = exponentials(logits, head.self_weight, axis=1)
    products = _transposed_times(_copy_transposed(v), v, scores.matrix)
    heads = products * inverse_total(scores, head.self_weight, axis=1)
    return jax.lax.collapse(heads, 0, 2)


def _unwrap(map_: Map) -> tuple[Map, float]:
    """The map inside any constant factors, and their product."""
    if not isinstance(map_, Fixed):
        return map_, 1.0
    inner, constant = _unwrap(map_.inner)
    return inner, constant * map_.constant


def _has_matrix(node: object) -> bool:
    return isinstance(node, Mixed) and isinstance(node.matrix, Array)


def _is_dense(map_: Map) -> bool:
    inner = _unwrap(map_)[0]
    return type(inner) in (Mixed, _Prepared) and isinstance(inner._parts()[0], Slot)


def _both_ways(map_: Map) -> tuple[Array, Array, float]:
    inner, constant = _unwrap(map_)
    assert isinstance(inner, Mixed)
    transposed = inner.transposed if isinstance(inner, _Prepared) else inner.matrix.T
    return inner.matrix, transposed, constant


def _read(map_: Map, z: Array) -> Array:
    matrix, transposed, constant = _both_ways(map_)
    return constant * _transposed_times(matrix, transposed, z)


def _write(map_: Map, out: Array) -> Array:
    matrix, transposed, constant = _both_ways(map_)
    return constant * _times(matrix, transposed, out)


def _stored(z: Array) -> Array:
    """z over 1. XLA will not repeat a division, so it must keep the gradient that passes here.

    Otherwise each layer's kernel would add up every later layer's part of the gradient again.
    """
    return z / jax.lax.optimization_barrier(jnp.ones((), z.dtype))


def _copy_transposed(a: Array) -> Array:
    """The barriers keep XLA from folding the transpose back into the product."""
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(a).mT)


def _contract_first(a: Array, b: Array) -> Array:
    return einsum("...ki,...kj->...ij", a, b)


# These take a matrix both ways round, and credit all of the derivative to the first. Each rule is
# written so that its transpose, the backward pass, has only quick products.


@jax.custom_jvp
def _times(a: Array, transposed: Array, b: Array) -> Array:
    return matmul(a, b)


@jax.custom_jvp
def _transposed_times(a: Array, transposed: Array, b: Array) -> Array:
    return matmul(transposed, b)


_times.defjvps(
    lambda da, _, a, t, b: matmul(da, b), None, lambda db, _, a, t, b: _contract_first(t, db)
)
_transposed_times.defjvps(
    lambda da, _, a, t, b: _contract_first(b, da).mT,
    None,
    lambda db, _, a, t, b: _contract_first(a, db),
)
