"""Attention as plain functions of queries, keys and values.

Each computes one head,

    outⱼ = (Σᵢ κᵢⱼ·vᵢ + sⱼ) / Dⱼ,

over the keys i that query j may see, and differs only in the score κ and the denominator D.
Use `jax.vmap` for heads and batches. They share these arguments:

    q, k, v: Arrays of shapes (m, d), (n, d) and (n, w). The result has shape (m, w).
    mask: False for hidden keys, of shape (n,) or (m, n). A key that no query sees may hold NaN.
        A query that sees no key gets an empty sum, never an average of the padding.
    causal: Query j sees only the keys i ≤ j. It needs m = n.
    self_value: The term s, of shape (m, w).

A score matrix too large to hold is formed in blocks of rows, in the backward pass too.

>>> x, y = jnp.array([[0.0], [1.0]]), jnp.array([[1.0], [3.0]])
>>> print(icl.attention.normalized(jnp.array([[0.5]]), x, y))  # Nadaraya–Watson
[[2.]]
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, limits
from icljax._core.numerics import common_float
from icljax._core.scores import MAX_SCORES, Rule, attend
from icljax._core.types import Numbers, Scalar
from icljax.kernels import RBF, Kernel

__all__ = ["kernel", "linear", "normalized", "softmax"]


def linear(
    q: Float[Array, "m d"],
    k: Float[Array, "n d"],
    v: Float[Array, "n w"],
    *,
    mask: Numbers | None = None,
    causal: bool = False,
    self_value: Numbers | None = None,
    mean: bool = False,
) -> Float[Array, "m w"]:
    """κᵢⱼ = qⱼ·kᵢ and D = 1, or with `mean` the count of visible keys (at least 1).

    The cost is O(m + n) unless the mask has a row per query.
    """
    return _apply(Rule("linear", mean=mean), q, k, v, mask, causal, self_value)


def kernel(
    q: Float[Array, "m d"],
    k: Float[Array, "n d"],
    v: Float[Array, "n w"],
    kernel: Callable[[Array, Array], Array] | None = None,
    *,
    mask: Numbers | None = None,
    causal: bool = False,
    self_value: Numbers | None = None,
    mean: bool = False,
) -> Float[Array, "m w"]:
    """κ = kernel(q, k), by default a unit RBF, and D as in `linear`."""
    rule = Rule("kernel", RBF() if kernel is None else kernel, mean=mean)
    return _apply(rule, q, k, v, mask, causal, self_value)


def normalized(
    q: Float[Array, "m d"],
    k: Float[Array, "n d"],
    v: Float[Array, "n w"],
    kernel: Callable[[Array, Array], Array] | None = None,
    *,
    mask: Numbers | None = None,
    causal: bool = False,
    self_value: Numbers | None = None,
    self_weight: Scalar | None = None,
) -> Float[Array, "m w"]:
    """κ = kernel(q, k), which must not be negative, and Dⱼ = Σᵢ κᵢⱼ + self_weight."""
    check_normalizable(kernel)
    rule = Rule("normalized", RBF() if kernel is None else kernel)
    return _apply(rule, q, k, v, mask, causal, self_value, self_weight)


def softmax(
    q: Float[Array, "m d"],
    k: Float[Array, "n d"],
    v: Float[Array, "n w"],
    *,
    mask: Numbers | None = None,
    causal: bool = False,
    self_value: Numbers | None = None,
    self_weight: Scalar | None = None,
) -> Float[Array, "m w"]:
    """κᵢⱼ = exp(qⱼ·kᵢ), with no 1/√d, and Dⱼ = Σᵢ κᵢⱼ + self_weight.

    With a self weight c this is an ordinary softmax over the keys and the token itself, which
    has logit log c and value s/c.
    """
    return _apply(Rule("softmax"), q, k, v, mask, causal, self_value, self_weight)


def check_normalizable(kernel: object) -> None:
    if isinstance(kernel, Kernel) and not kernel.nonnegative:
        raise ValueError(
            f"Normalized attention divides by the sum of its scores, but {type(kernel).__name__} "
            "is not `nonnegative`, and signed scores can sum to 0. Use 'kernel' attention."
        )


def _apply(
    rule: Rule,
    q: Numbers,
    k: Numbers,
    v: Numbers,
    mask: Numbers | None,
    causal: bool,
    self_value: Numbers | None,
    self_weight: Scalar | None = None,
) -> Array:
    q, k, v = checks.real("q", q), checks.real("k", k), checks.real("v", v)
    if (q.ndim, k.ndim, v.ndim) != (2, 2, 2) or q.shape[1] != k.shape[1] or len(k) != len(v):
        raise ValueError(
            f"q, k and v must have shapes (m, d), (n, d) and (n, w); got {q.shape}, {k.shape} "
            f"and {v.shape}. Use jax.vmap for heads and batches."
        )
    m, n = len(q), len(k)
    if causal and m != n:
        raise ValueError(f"Causal attention needs one query per key; got {m} and {n}.")
    alike = q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)
    dtype = q.dtype if alike else common_float(q, k, v)
    q, k, v = q.astype(dtype), k.astype(dtype), v.astype(dtype)
    own = None
    if self_value is not None:
        own = (checks.real("self_value", self_value).astype(dtype),)
        if own[0].shape != (m, v.shape[1]):
            raise ValueError(f"self_value must have shape {m, v.shape[1]}; got {own[0].shape}.")
    if self_weight is not None:
        weight = checks.nonnegative("self_weight", self_weight)
        rule = rule._replace(self_weight=weight.astype(dtype))
    if mask is not None:
        mask = checks.boolean("mask", mask)
        if mask.shape not in ((n,), (m, n)):
            raise ValueError(f"mask must have shape ({n},) or ({m}, {n}); got {mask.shape}.")
        seen = (mask if mask.ndim == 1 else mask.any(axis=0))[:, None]
        k, v = jnp.where(seen, k, 0), jnp.where(seen, v, 0)
    run = functools.partial(attend, rule, causal=causal)
    if m * n > MAX_SCORES:
        job = f"Attention from {m:,} tokens to {n:,} keys"
        limits.check_work(job, [jax.jit(run).trace(q, k, (v,), own, mask)], "Use fewer of either.")
    return run(q, k, (v,), own, mask)[0]
