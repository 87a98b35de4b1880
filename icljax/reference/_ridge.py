"""Exact ridge regression and least squares."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax import _checks
from icljax._numerics import epsilon, matmul
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, keep, sanitize


def ridge(ridge: Any, prompt: Prompt) -> Point:
    """Predicts with the w that minimises mean((y − x·w)²) + ridge·|w|². There is no intercept.

    >>> print(icl.reference.ridge(1.0, icl.Prompt([1, -1], [2, -2], query=[3])).mean.round(4))
    [3.]
    """
    return _predict(_checks.nonnegative("ridge", ridge), prompt)


def least_squares(prompt: Prompt) -> Point:
    """Predicts with the least-squares w, and the shortest one if there are several.

    A singular value of x counts as zero if it is below 4·eps·(d + 4) times the largest.
    """
    return ridge(0.0, prompt)


def design(prompt: Prompt) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    """x/√n and y/√n, with zeros for padding."""
    weight = keep(prompt).astype(prompt.dtype)
    weight /= jnp.sqrt(jnp.maximum(weight.sum(), 1))
    return prompt.x * weight[:, None], prompt.y * weight


def coefficients(ridge: Array, prompt: Prompt) -> tuple[Array, Array]:
    """w, and the pseudo-inverse that gave it. The normal equations would square the condition."""
    x, y = design(prompt)
    root = jnp.where(ridge > 0, jnp.sqrt(jnp.where(ridge > 0, ridge, 1)), 0)
    cutoff = 4 * epsilon(x) * (prompt.dim + 4)
    inverse = jnp.linalg.pinv(jnp.vstack([x, root * jnp.eye(prompt.dim, dtype=x.dtype)]), cutoff)
    w = matmul(inverse[:, : len(y)], y)
    # The root has no derivative at ridge = 0. This term is 0, and supplies the missing one.
    return w - jnp.where(ridge > 0, 0, ridge) * matmul(inverse, matmul(w, inverse)), inverse


@jax.jit
def _predict(ridge: Array, prompt: Prompt) -> Point:
    prompt, finite = sanitize(prompt)
    w, _ = coefficients(ridge.astype(prompt.dtype), prompt)
    diagnostics = Diagnostics(empty=jnp.broadcast_to(prompt.size == 0, finite.shape))
    return Point(jnp.where(finite, matmul(prompt.query, w), jnp.nan), diagnostics)
