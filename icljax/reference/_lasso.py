"""The lasso, by coordinate descent."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import divide, epsilon, matmul
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, sanitize
from icljax.reference._ridge import design, rounding, solve
from icljax.reference._shapes import check_pairs, each_output

_MOST_SWEEPS = 20_000


def lasso(penalty: Numbers, prompt: Prompt) -> Point:
    """Predicts with the w that minimises mean((y − x·w)²) + penalty·‖w‖₁. There is no intercept.

    `penalty` is twice scikit-learn's alpha. A fit that has not converged, or that rounding
    has spoilt, is flagged `diverged`.

    >>> print(icl.reference.lasso(1.0, icl.Prompt([1, -1], [2, -2], query=[2])).mean.round(4))
    [3.]
    """
    check_pairs("The lasso", prompt)
    return _predict(checks.positive("penalty", penalty), prompt)


@jax.jit
def _predict(penalty: Array, prompt: Prompt) -> Point:
    return each_output(functools.partial(_one_output, penalty), prompt)


def _one_output(penalty: Array, prompt: Prompt) -> Point:
    prompt, finite = sanitize(prompt)
    x, y = design(prompt)
    gram, b, threshold = matmul(x.T, x), matmul(y, x), penalty.astype(x.dtype) / 2
    finite &= jnp.isfinite(gram).all() & jnp.isfinite(b).all()
    w, converged = _descend(*jax.lax.stop_gradient((gram, b, threshold)))
    # A Newton step on the non-zero weights finishes the fit, and carries its derivative.
    zero, sign = jnp.zeros_like(threshold), jnp.sign(w)
    rest = prompt.replace(x=jnp.where(w[None] != 0, prompt.x, 0), y=prompt.y - matmul(prompt.x, w))
    step = solve(zero, rest)
    w += step.weights - step.inverse(prompt.size.astype(x.dtype) * threshold * sign)
    # Flag the fit if rounding could change which weights are zero, or the others' values.
    slack = 8 * epsilon(b) * matmul(jnp.abs(y) + matmul(jnp.abs(x), jnp.abs(w)), jnp.abs(x))
    converged &= jnp.where(sign == 0, slack <= threshold, w * sign * jnp.diag(gram) >= -slack).all()
    whole, fit = rest.replace(y=prompt.y), step._replace(weights=w)
    lost = jax.vmap(lambda query: rounding(zero, whole, fit, query)[1])(prompt.query)
    empty = jnp.broadcast_to(prompt.size == 0, finite.shape)
    diagnostics = Diagnostics(diverged=lost | ~converged, empty=empty)
    return Point(jnp.where(finite, matmul(prompt.query, w), jnp.nan), diagnostics)


def _descend(gram: Array, b: Array, threshold: Array) -> tuple[Array, Array]:
    def update(i: Array, w: Array) -> Array:
        pull = b[i] - matmul(gram[i], w) + gram[i, i] * w[i]
        return w.at[i].set(divide(pull - jnp.clip(pull, -threshold, threshold), gram[i, i]))

    def unfinished(w: Array) -> Array:
        slope = b - matmul(gram, w)
        allowed = jnp.where(w == 0, jnp.clip(slope, -threshold, threshold), threshold * jnp.sign(w))
        slack = 8 * epsilon(b) * (jnp.abs(b) + matmul(jnp.abs(gram), jnp.abs(w)))
        return (jnp.abs(slope - allowed) > slack + epsilon(b) ** 0.5 * threshold).any()

    _, w = jax.lax.while_loop(
        lambda state: (state[0] < _MOST_SWEEPS) & unfinished(state[1]),
        lambda state: (state[0] + 1, jax.lax.fori_loop(0, len(b), update, state[1])),
        (0, jnp.zeros_like(b)),
    )
    return w, ~unfinished(w)
