"""Attention as plain functions of queries, keys and values.

Each computes one head. Use `jax.vmap` for heads and batches. `linear`, `kernel`, `normalized` and
`softmax` give

    outⱼ = (Σᵢ κᵢⱼ·vᵢ + sⱼ) / Dⱼ,

over the keys i that query j may see, and differ only in the score κ and the denominator D. They
share these arguments:

    q, k, v: Arrays of shapes (m, d), (n, d) and (n, w). The result has shape (m, w).
    mask: False for hidden keys, of shape (n,) or (m, n). A key that no query sees may hold NaN.
        A query that sees no key gets an empty sum, never an average of the padding.
    causal: Query j sees only the keys i ≤ j. It needs m = n.
    self_value: The term s, of shape (m, w).

A score matrix too large to hold is formed in blocks of rows, in the backward pass too.

>>> x, y = jnp.array([[0.0], [1.0]]), jnp.array([[1.0], [3.0]])
>>> print(icl.attention.normalized(jnp.array([[0.5]]), x, y))  # Nadaraya–Watson
[[2.]]

`delta` and `ridge` are recurrent, as is `linear` with a decay. Each token in turn changes a state
of fixed size, and then its query reads that state. So they are causal, and their time is linear in
n. They share these arguments:

    q, k, v: Arrays of shapes (n, d), (n, d) and (n, w). The result has shape (n, w).
    rate: How strongly each token writes. It is one number, or one for each token.
    decay: The share of the state that each token keeps, from 0 to 1, given in the same way.
    mask: False on padding, of shape (n,). Such a token leaves the state as it is, and gets 0.
    state: The state before the first token, which by default is zeros.
    return_state: Return the pair of the result and the last state, to continue from.
    fast: False runs the definition, a token at a time. By default, chunks of tokens go through
        matrix products together, which gives the same values and derivatives sooner.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, limits, recurrences
from icljax._core.numerics import cast, common_float, where_rows
from icljax._core.scores import MAX_SCORES, Rule, attend
from icljax._core.types import Numbers, PyTree, Scalar
from icljax.kernels import RBF, Kernel

__all__ = ["delta", "kernel", "linear", "normalized", "ridge", "softmax"]


def linear(
    q: Float[Array, "m d"],
    k: Float[Array, "n d"],
    v: Float[Array, "n w"],
    *,
    mask: Numbers | None = None,
    causal: bool = False,
    self_value: Numbers | None = None,
    mean: bool = False,
    rate: Numbers | None = None,
    decay: Numbers | None = None,
    state: Numbers | None = None,
    return_state: bool = False,
    fast: bool = True,
) -> Any:  # noqa: ANN401
    """κᵢⱼ = qⱼ·kᵢ and D = 1, or with `mean` the count of visible keys (at least 1).

    The cost is O(m + n) unless the mask has a row per query. With `causal=True`, it also takes the
    arguments of the recurrent functions. Its state S has shape (d, w), and each token does

        S ← decay·S + rate·k·vᵀ,    out = Sᵀq

    >>> ones = jnp.ones((3, 1))
    >>> print(icl.attention.linear(ones, ones, ones, causal=True, decay=0.5)[:, 0])
    [1.   1.5  1.75]
    """
    if all(given is None for given in (rate, decay, state)) and not return_state:
        return _apply(Rule("linear", mean=mean), q, k, v, mask, causal, self_value)
    if not causal or mean or self_value is not None:
        raise ValueError(
            "With a rate, a decay or a state, linear attention is a recurrence. Pass causal=True, "
            "and neither mean nor self_value."
        )
    rate, decay = (1.0 if given is None else given for given in (rate, decay))
    return _recur(recurrences.Linear(), q, k, v, rate, decay, mask, state, return_state, fast)


def delta(
    q: Float[Array, "n d"],
    k: Float[Array, "n d"],
    v: Float[Array, "n w"],
    *,
    rate: Numbers = 1.0,
    decay: Numbers = 1.0,
    mask: Numbers | None = None,
    state: Numbers | None = None,
    return_state: bool = False,
    fast: bool = True,
) -> Any:  # noqa: ANN401
    """The gated delta rule: each token takes a step of gradient descent on ½·|v − Sᵀk|².

        S ← decay·S,    S ← S + rate·k·(v − Sᵀk)ᵀ,    out = Sᵀq

    The state S has shape (d, w). It stays bounded if rate·|k|² is at most 2, so keys are usually
    given unit length first. This is from Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (arXiv
    2412.06464).

    >>> k, v = jnp.array([[1, 0], [0.6, 0.8], [0, 1]]), jnp.array([[1], [2], [-1]])
    >>> out = icl.attention.delta(jnp.ones((3, 2)), k, v, rate=[1, 0.5, 0.5], decay=[1, 0.9, 0.8])
    >>> print(*(f"{each:.3f}" for each in out[:, 0]))
    1.000 1.922 0.804
    """
    return _recur(recurrences.Delta(), q, k, v, rate, decay, mask, state, return_state, fast)


def ridge(
    q: Float[Array, "n d"],
    k: Float[Array, "n d"],
    v: Float[Array, "n w"],
    penalty: Numbers = 1.0,
    *,
    rate: Numbers = 1.0,
    decay: Numbers = 1.0,
    mask: Numbers | None = None,
    state: tuple[Numbers, ...] | None = None,
    return_state: bool = False,
    fast: bool = True,
) -> Any:  # noqa: ANN401
    """Each query gets the prediction of a ridge regression of v on k, over the tokens so far.

        H ← decay·H + rate·k·kᵀ,    G ← decay·G + rate·k·vᵀ,    out = Gᵀ(H + penalty·I)⁻¹q

    The penalty is a positive number, one for each column of k, or a positive definite matrix. This
    is the layer of von Oswald et al., "MesaNet" (arXiv 2506.05233), with each system solved to
    rounding.

    A first state may be the pair (H, G), of shapes (d, d) and (d, w). The state that it returns has
    two more arrays, which keep track of rounding. Pass all four to go on.

    Collinear keys with a small penalty lose digits. A row is NaN once rounding could move it by a
    few percent of the values' size, or of the usual result's if the query is far longer than the
    keys. The other rows, and the state, are not affected.

    >>> k, v = jnp.array([[1, 0], [0.6, 0.8], [0, 1]]), jnp.array([[1], [2], [-1]])
    >>> print(*(f"{each:.3f}" for each in icl.attention.ridge(jnp.ones((3, 2)), k, v, 0.1)[:, 0]))
    0.909 2.518 1.455
    """
    rule = recurrences.Ridge(recurrences.checked_penalty(penalty))
    return _recur(rule, q, k, v, rate, decay, mask, state, return_state, fast)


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


def _checked(q: Numbers, k: Numbers, v: Numbers, causal: bool) -> tuple[Array, Array, Array]:
    q, k, v = checks.real("q", q), checks.real("k", k), checks.real("v", v)
    if (q.ndim, k.ndim, v.ndim) != (2, 2, 2) or q.shape[1] != k.shape[1] or len(k) != len(v):
        raise ValueError(
            f"q, k and v must have shapes (m, d), (n, d) and (n, w); got {q.shape}, {k.shape} "
            f"and {v.shape}. Use jax.vmap for heads and batches."
        )
    if causal and len(q) != len(k):
        raise ValueError(f"Causal attention needs one query per key; got {len(q)} and {len(k)}.")
    alike = q.dtype == k.dtype == v.dtype and jnp.issubdtype(q.dtype, jnp.floating)
    dtype = q.dtype if alike else common_float(q, k, v)
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def _recur(
    rule: recurrences.Recurrence,
    q: Numbers,
    k: Numbers,
    v: Numbers,
    rate: Numbers,
    decay: Numbers,
    mask: Numbers | None,
    state: PyTree,
    return_state: bool,
    fast: bool,
) -> PyTree:
    q, k, v = _checked(q, k, v, causal=True)
    (n, d), given, dtype = k.shape, q.dtype, common_float(q)
    kept = None if mask is None else checks.boolean("mask", mask)
    if kept is not None and kept.shape != (n,):
        raise ValueError(f"mask must have shape ({n},); got {kept.shape}.")
    gates = []
    for name, gate, check in (("rate", rate, checks.nonnegative), ("decay", decay, checks.share)):
        if (shape := checks.real(name, gate).shape) not in ((), (n,)):
            raise ValueError(f"{name} must be a number, or have shape ({n},); got {shape}.")
        gate = jnp.where(kept, checks.real(name, gate), 0) if shape and kept is not None else gate
        gates.append(jnp.broadcast_to(check(name, gate, 1), n))
    rule, q, rows = cast((rule, q, recurrences.Rows(k, v, *gates)), dtype)
    state = rule.checked(state, d, v.shape[1], q)
    if kept is not None:
        q, rows = where_rows(kept, q, 0), recurrences.ignoring(~kept, rows)
    job = f"A recurrence over {n:,} tokens of {d:,} columns", "Use fewer of either."
    state, out = limits.call_often(lambda: job, recurrences.along, (rule, state, q, rows), fast)
    return (out.astype(given), rule.shown(state)) if return_state else out.astype(given)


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
    q, k, v = _checked(q, k, v, causal)
    m, n, dtype = len(q), len(k), q.dtype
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
