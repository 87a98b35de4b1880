"""Exact ridge regression and least squares."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks, limits
from icljax._core.linalg import cholesky, solve_lower
from icljax._core.numerics import divide, epsilon, matmul, norm
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._rank import Columns, orthogonalize
from icljax.reference._shapes import check_pairs, each_output


def ridge(ridge: Numbers, prompt: Prompt) -> Point:
    """Predicts with the w that minimises mean((y − x·w)²) + ridge·|w|². There is no intercept.

    `diagnostics.error_bound` bounds the rounding error. It is infinite if rounding leaves the rank
    of x in doubt. Where the error could pass 1% of the labels' spread, it is flagged `diverged`.

    >>> print(icl.reference.ridge(1.0, icl.Prompt([1, -1], [2, -2], query=[3])).mean.round(4))
    [3.]
    """
    check_pairs("Least squares", prompt)
    return _predict(checks.nonnegative("ridge", ridge), prompt)


def least_squares(prompt: Prompt) -> Point:
    """Predicts with the least-squares w, and the shortest one if there are several.

    A column counts as dependent if it is a combination of others to within their rounding, so the
    rank does not depend on the columns' units. The diagnostics are those of `ridge`.

    >>> x, y = [[1, 2001], [1, 2002], [1, 2003]], [5, 7, 9]
    >>> print(icl.reference.least_squares(icl.Prompt(x, y, query=[1, 2010])).mean.round(1))
    [23.]
    """
    return ridge(0.0, prompt)


def design(prompt: Prompt) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    """x/√n and y/√n, with zeros for padding."""
    weight = keep(prompt).astype(prompt.dtype)
    weight /= jnp.sqrt(jnp.maximum(weight.sum(), 1))
    return prompt.x * weight[:, None], prompt.y * weight


class Solution(NamedTuple):
    """A fit, in a basis of x's rows in which the normal equations lose no digits.

    Attributes:
        weights: The w of `ridge`.
        basis: Its non-zero columns span x's rows. Within that span, basis·basisᵀ is the inverse of
            XᵀX + n·ridge·I.
        responses: Roughly, the derivative of w in the labels, along each orthogonalised column.
        null: Its non-zero columns span the null space of x.
        beyond: The pseudo-inverse of `null`, so that null·beyond projects on the null space.
    """

    weights: Float[Array, " d"]
    basis: Float[Array, "d d"]
    responses: Float[Array, "d d"]
    null: Float[Array, "d d"]
    beyond: Float[Array, "d d"]
    columns: Columns

    def inverse(self, vector: Float[Array, " d"]) -> Float[Array, " d"]:
        return matmul(self.basis, matmul(vector, self.basis))


def solve(ridge: Array, prompt: Prompt) -> Solution:
    """Fits the weights, with derivatives.

    The basis that whitens x is treated as a constant. The steps after it give the same w in any
    basis, so differentiating only those steps is exact.
    """
    (x, y), dim = _unpadded(prompt), prompt.dim
    job, needed = f"Least squares on {dim:,} columns", 7 * dim**2 * x.dtype.itemsize
    limits.check_memory(job, needed, "Use fewer, or reference.gp with a linear kernel.")
    penalty = ridge * prompt.size.astype(x.dtype)
    columns = orthogonalize(x, prompt.size, penalty)
    kept, unit = columns.independent, jnp.ones_like(x[0])
    basis, null = jnp.where(kept[None], columns.basis, 0), jnp.where(kept[None], 0, columns.basis)

    def root(gram: Array, used: Array) -> Array:
        """R with R·Rᵀ the inverse of a matrix that is well conditioned where it is used."""
        factor = cholesky(gram + jnp.diag(jnp.where(used, 0, unit)))
        return solve_lower(factor, jnp.diag(unit)).T

    # `drift` is 0 in value. It gives the null space its derivative in x.
    white, drift = matmul(x, basis), matmul(x - jax.lax.stop_gradient(x), null)
    products = matmul(white.T, white)
    plain = root(products, kept)
    null -= matmul(matmul(basis, plain), matmul(plain.T, matmul(white.T, drift)))
    apart = root(matmul(null.T, null), ~kept)
    beyond = matmul(apart, matmul(null, apart).T)

    stiff = jnp.sqrt(jax.lax.stop_gradient(penalty)) * jnp.abs(basis).max(axis=0)
    shrink = 1 / jnp.maximum(stiff, 1)[None]
    basis, white = basis * shrink, white * shrink
    basis -= matmul(null, matmul(beyond, basis))
    last = root(products * shrink * shrink.T + matmul(penalty * basis.T, basis), kept)
    w = jnp.zeros_like(unit)
    for _ in range(3):
        slope = matmul(y - matmul(x, w), white) - matmul(penalty * w, basis)
        w += matmul(basis, matmul(last, matmul(slope, last)))

    # `pull` is 0 in value too. Under a ridge, it is w's derivative as x gains in rank.
    pull = matmul(y - matmul(x, w), matmul(x, null))
    pull = (pull - jax.lax.stop_gradient(pull)) / jnp.where(penalty > 0, penalty, 1)
    w += matmul(jnp.where(penalty > 0, pull, 0), beyond)
    responses = basis * jnp.diag(last)[None] ** 2
    return Solution(w, matmul(basis, last), responses, null, beyond, columns)


def rounding(
    ridge: Array, prompt: Prompt, fit: Solution, query: Float[Array, " d"]
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """A bound on the rounding in query·w, and whether that leaves too few digits.

    It is the change in the prediction when each column of x, and y, moves by its own rounding.
    """
    ridge, prompt, fit, query = jax.lax.stop_gradient((ridge, prompt, fit, query))
    (x, y), w, (_, kept, lengths, turn) = _unpadded(prompt), fit.weights, fit.columns
    eps, size, left = epsilon(x), jnp.maximum(prompt.size, 1).astype(x.dtype), y - matmul(x, w)
    residual, leverage = norm(left), norm(matmul(query, fit.basis))
    change = leverage * (norm(y) + matmul(lengths, jnp.abs(w))) + jnp.abs(query * w).sum()
    change += matmul(lengths, jnp.abs(fit.inverse(query))) * residual
    # A dropped column's combination of the earlier ones is itself rounded.
    extents = matmul(lengths, jnp.abs(fit.null))
    outside = jnp.abs(matmul(fit.beyond, query)) * extents
    earlier = kept[None] & (turn[None] <= turn[:, None])
    dual = matmul(w, fit.responses)
    change += matmul(outside, _lengths(jnp.where(earlier, dual[None], 0).T))

    # The rounding in each direction that was kept, as a share of its length.
    blur = eps * matmul(lengths, jnp.abs(fit.basis)).max()
    remainders, spare = fit.columns.remainders(x), size - kept.sum().astype(x.dtype)
    inexact = (_lengths(remainders) > 0) & (spare > 0)
    # A dropped column may be real. Suspect that if the residual follows its remainder, or if a kept
    # column was nearly dropped too, as happens with the powers of a column that is far from 0.
    cosines = divide(matmul(divide(left, residual), remainders), _lengths(remainders))
    hidden = inexact & ((cosines**2 > jnp.minimum(0.5, 25 / spare)) | (blur**2 > eps / 4))
    mean = y.sum() / size
    spread = norm(jnp.where(keep(prompt), y - mean, 0)) / jnp.sqrt(size)
    spread += jnp.abs(matmul(query, w) - mean) + 1e-3 * jnp.abs(mean)
    lost = eps * change + jnp.where(hidden.any() | (blur > 1 / 8), residual, 0) > 1e-2 * spread

    # What is left of a dropped column can take any weight, unless a ridge holds that down.
    damped = (eps * extents) ** 2 < ridge * size
    slack = jnp.where(damped, outside * residual / (ridge * size), jnp.inf).sum(where=inexact)
    return jnp.where(blur > 1 / 8, jnp.inf, 4 * eps * (change + slack)), lost


def _lengths(matrix: Array) -> Array:
    return jax.vmap(norm, 1)(matrix)


def _unpadded(prompt: Prompt) -> tuple[Array, Array]:
    kept = keep(prompt)
    return jnp.where(kept[:, None], prompt.x, 0), jnp.where(kept, prompt.y, 0)


@jax.jit
def _predict(ridge: Array, prompt: Prompt) -> Point:
    return each_output(functools.partial(_one_output, ridge), prompt)


def _one_output(ridge: Array, prompt: Prompt) -> Point:
    prompt, finite = sanitize(prompt)
    ridge, finite = ridge.astype(prompt.dtype), finite & jnp.isfinite(prompt.x).all()
    fit = solve(ridge, prompt)
    bound, lost = jax.vmap(lambda query: rounding(ridge, prompt, fit, query))(prompt.query)
    empty = jnp.broadcast_to(prompt.size == 0, finite.shape)
    diagnostics = Diagnostics(error_bound=bound, diverged=lost, empty=empty)
    return Point(jnp.where(finite, matmul(prompt.query, fit.weights), jnp.nan), diagnostics)
