"""The arithmetic behind every attention function.

Values come as a tuple of column groups that share their scores. Under `vmap` a group that is
the same across the batch is then multiplied only once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import hardware
from icljax._core.numerics import common_float, divide, einsum, matmul
from icljax._core.types import PyTree

KINDS = ("linear", "kernel", "normalized", "softmax")
MAX_SCORES = 2**24  # the most that a CPU holds at once, over all heads and tasks
_BLOCK_SCORES = 2**20  # in each head's block of a larger matrix, so that it stays in the cache
_ACCELERATOR_SCORES = 2**26  # the most that other devices hold
_RUNNING_SUM = 64  # an entry of a running sum costs about as much as this many terms of a product

Columns = tuple[Array, ...]


class Rule(NamedTuple):
    """How scores are formed and normalised."""

    kind: str
    kernel: Callable[[Array, Array], Array] | None = None
    self_weight: Array | None = None
    mean: bool = False


class Scores(NamedTuple):
    """Masked scores. Softmax holds each row times `unit`, so that it cannot overflow."""

    matrix: Float[Array, "..."]
    unit: Float[Array, "..."] | None = None


def form(rule: Rule, q: Array, k: Array, mask: Bool[Array, "#m n"] | None) -> Scores:
    """In at least float32, since the exponential would magnify bfloat16's rounding."""
    q, k = (a.astype(common_float(a)) for a in (q, k))
    if rule.kind != "softmax":
        matrix = matmul(q, k.T) if rule.kernel is None else rule.kernel(q, k).astype(q.dtype)
        return Scores(matrix if mask is None else jnp.where(mask, matrix, 0))
    logits = matmul(q, k.T)
    if mask is not None:
        logits = jnp.where(mask, logits, -jnp.inf)
    return exponentials(logits, rule.self_weight, axis=1)


def exponentials(logits: Array, self_weight: Array | None, axis: int) -> Scores:
    """Softmax's scores, with the keys along `axis`. A self weight is a key of logit 0."""
    top = jax.lax.stop_gradient(logits).max(axis=axis, keepdims=True, initial=-jnp.inf)
    top = jnp.where(top == -jnp.inf, 0, top) if self_weight is None else jnp.maximum(top, 0)
    return Scores(jnp.exp(logits - top), jnp.exp(-top))


def inverse_denominator(rule: Rule, scores: Scores, mask: Array | None) -> Array | None:
    """1/D for each row, or None where D is 1."""
    if rule.kind in ("linear", "kernel"):
        count = scores.matrix.shape[1] if mask is None else mask.sum(axis=1, keepdims=True)
        return _inverse_count(count, scores.matrix) if rule.mean else None
    return inverse_total(scores, rule.self_weight, axis=1)


def inverse_total(scores: Scores, self_weight: Array | None, axis: int) -> Array:
    total = scores.matrix.sum(axis=axis, keepdims=True)
    if self_weight is not None:
        total += self_weight * (1 if scores.unit is None else scores.unit)
    return divide(jnp.ones_like(total), total)


def combine(
    products: Columns, own: Columns | None, unit: Array | None, inverse: Array | None
) -> Columns:
    """(Σᵢ κᵢⱼ·vᵢ + sⱼ) / Dⱼ, given the sums."""
    if own is not None:
        own = own if unit is None else tuple(unit * s for s in own)
        products = tuple(p + s for p, s in zip(products, own, strict=True))
    return products if inverse is None else tuple(p * inverse for p in products)


def attend(
    rule: Rule,
    q: Array,
    k: Array,
    values: Columns,
    own: Columns | None = None,
    mask: Array | None = None,
    causal: bool = False,
    heads: int = 1,
    offset: Array | int | None = None,
) -> Columns:
    """One of `heads` heads. `mask` has shape (n,) or (m, n), and what it hides is finite.

    With an `offset`, causal query j sees the keys up to j + offset, and m need not equal n.
    """
    m, n = len(q), len(k)
    linear = rule.kind == "linear" and (mask is None or mask.ndim == 1)
    widths = k.shape[1], sum(v.shape[1] for v in values)
    if linear and offset is None and not _is_wide(m, n, *widths, causal):
        return _linear(q, k, values, own, mask, causal, rule.mean)
    shared_mask = mask[None] if mask is not None and mask.ndim == 1 else None

    def rows(q: Array, own: Columns | None, mask: Array | None, index: Array) -> Columns:
        mask = shared_mask if mask is None else mask
        if causal:
            earlier = jnp.arange(n)[None] <= index[:, None]
            mask = earlier if mask is None else mask & earlier
        scores = form(rule, q, k, mask)
        multiply: Callable = matmul
        if linear and causal and mask is not None:
            multiply = functools.partial(masked_product, mask)
        products = tuple(multiply(scores.matrix.astype(v.dtype), v) for v in values)
        inverse = inverse_denominator(rule, scores, mask)
        unit, inverse = (a if a is None else a.astype(q.dtype) for a in (scores.unit, inverse))
        return combine(products, own, unit, inverse)

    last_seen = jnp.arange(m) if offset is None else jnp.arange(m) + offset
    per_row = (q, own, mask if shared_mask is None else None, last_seen)
    copies = heads * hardware.setting().tasks

    def within(total: int, block: int) -> Columns:
        if copies * m * n <= total:
            return rows(*per_row)
        return map_blocks(jax.checkpoint(rows), per_row, max(1, min(block, total // copies) // n))

    if copies * m * n <= MAX_SCORES:
        return rows(*per_row)
    return hardware.by_platform(
        lambda: within(MAX_SCORES, _BLOCK_SCORES),
        lambda: within(_ACCELERATOR_SCORES, _ACCELERATOR_SCORES),
    )


def map_blocks(function: Callable, arguments: tuple, most: int) -> PyTree:
    """Applies a row-wise function to equal blocks of at most `most` rows, one after another."""
    rows = len(jax.tree.leaves(arguments)[0])
    if rows <= most:
        return function(*arguments)
    count = -(-rows // most)
    size = -(-rows // count)
    index = jnp.minimum(jnp.arange(count * size), rows - 1).reshape(count, size)
    blocks = jax.lax.map(lambda b: function(*b), jax.tree.map(lambda a: a[index], arguments))
    return jax.tree.map(lambda a: a.reshape(count * size, *a.shape[2:])[:rows], blocks)


def masked_product(mask: Bool[Array, "m n"], matrix: Array, values: Array) -> Array:
    """`matrix` times `values`, where a value that has overflowed spoils only the rows that see it.

    The matrix is 0 wherever the mask is false.
    """
    finite = jnp.isfinite(values).all(axis=1)
    product = matmul(matrix, jnp.where(finite[:, None], values, 0))
    return jnp.where((mask & ~finite[None]).any(axis=1, keepdims=True), jnp.nan, product)


def _is_wide(m: int, n: int, key: int, value: int, causal: bool) -> bool:
    """Whether a linear head is so wide that its m × n scores cost less than key ⊗ value."""
    by_scores, by_sums = n * (key + value), key * value  # for each query
    if causal:
        return by_scores <= _RUNNING_SUM * by_sums
    # Queries under `vmap` may share one key ⊗ value, so the scores must not cost each much more.
    return m * by_scores < (m + n) * by_sums and by_scores <= 4 * by_sums and m < n


def _linear(
    q: Array,
    k: Array,
    values: Columns,
    own: Columns | None,
    mask: Array | None,
    causal: bool,
    mean: bool,
) -> Columns:
    """Sums key ⊗ value first, so that the cost is linear in the number of tokens."""
    kept = jnp.ones(len(k), bool) if mask is None else mask
    k = k if mask is None else jnp.where(mask[:, None], k, 0)
    if causal:
        sums = [jnp.cumsum(k[:, :, None] * v[:, None, :], axis=0) for v in values]
        products = tuple(einsum("nk,nkv->nv", q, total) for total in sums)
    else:
        products = tuple(matmul(q, matmul(k.T, v)) for v in values)
    count = jnp.cumsum(kept)[:, None] if causal else kept.sum()
    return combine(products, own, None, _inverse_count(count, q) if mean else None)


def _inverse_count(count: int | Array, like: Array) -> Array:
    return 1 / jnp.maximum(count, 1).astype(like.dtype)
