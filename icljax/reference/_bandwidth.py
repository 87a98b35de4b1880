"""Choosing the bandwidth of a local polynomial."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, limits
from icljax._core.types import Numbers
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._limited import limited
from icljax.reference._local_polynomial import Smoother, smoother


def rate_bandwidth(
    n: Numbers, smoothness: Numbers, dim: int, scale: Numbers = 1.0
) -> Float[Array, ""]:
    """scale·n^(−1/(2α + d)), which attains the minimax rate for Hölder smoothness α.

    >>> print(f"{icl.reference.rate_bandwidth(1000, smoothness=1, dim=1):.2f}")
    0.10
    """
    power = -1 / (2 * checks.positive("smoothness", smoothness) + checks.integer("dim", dim))
    return checks.positive("scale", scale) * checks.positive("n", n) ** power


def cross_validation_error(
    degree: int,
    bandwidth: Numbers,
    prompt: Prompt,
    *,
    kernel: str = "pyramid",
    ridge: Numbers | None = None,
    folds: int | None = None,
) -> Float[Array, ""]:
    """The mean squared error of `local_polynomial` on context points that it has not seen.

    The default leaves out one point at a time. With `folds`, point i is in fold i mod `folds`.
    A prediction counts even if it is flagged `empty` or `thin`. Fewer than two points give NaN.
    With vector labels it is the mean over the outputs, so put them in like units first.
    """
    checked = smoother(degree, bandwidth, prompt, kernel, ridge)
    folds = prompt.x.shape[-2] + 1 if folds is None else checks.integer("folds", folds, 2)
    return limited("Cross-validation", _error, prompt, checked, folds)


def cross_validated_bandwidth(
    degree: int,
    candidates: Numbers,
    prompt: Prompt,
    *,
    kernel: str = "pyramid",
    ridge: Numbers | None = None,
    folds: int | None = None,
) -> Array:
    """The candidate with the least `cross_validation_error`, or NaN if any error is NaN.

    `candidates` has one number, or one row, for each bandwidth to try.

    >>> x = jnp.linspace(0, 1, 50)
    >>> prompt = icl.Prompt(x, jnp.sin(9 * x), query=[])
    >>> print(icl.reference.cross_validated_bandwidth(1, [0.001, 0.125, 1], prompt))
    0.125
    """
    candidates = checks.positive("candidates", candidates, ndim=2)
    if candidates.ndim == 0 or len(candidates) == 0:
        raise ValueError("candidates must be a list of bandwidths.")

    error = functools.partial(cross_validation_error, kernel=kernel, ridge=ridge, folds=folds)

    @jax.jit
    def each(candidates: Array, prompt: Prompt) -> Array:
        return jax.lax.map(lambda bandwidth: error(degree, bandwidth, prompt), candidates)

    job = f"Cross-validating {len(candidates):,} bandwidths"
    errors = limits.call(job, "Use fewer bandwidths or points.", each, candidates, prompt)
    return jnp.where(jnp.isnan(errors).any(), jnp.nan, candidates[jnp.argmin(errors)])


@jax.jit
def _error(prompt: Prompt, smoother: Smoother, folds: int) -> Array:
    prompt, _ = sanitize(prompt)
    x, y, kept = prompt.x, prompt.y, keep(prompt)
    fold = (jnp.cumsum(kept) - 1) % folds

    def held_out(query: Array, own: Array) -> Array:
        return smoother.fit(x, y, kept & (fold != own), query).value

    squares = (smoother.each(held_out, len(x), x, fold) - y) ** 2
    error = jnp.mean(squares.reshape(len(x), -1), where=kept[:, None])
    return jnp.where((prompt.size > 1) & jnp.isfinite(x).all(), error, jnp.nan)
