"""Exact ridge regression and least squares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.numerics import epsilon, matmul, norm
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._columns import Columns, orthogonalize


def ridge(ridge: Numbers, prompt: Prompt) -> Point:
    """Predicts with the w that minimises mean((y − x·w)²) + ridge·|w|². There is no intercept.

    `diagnostics.error_bound` bounds the rounding, and is infinite if the rank is unclear. Where
    rounding could pass 1% of the labels' spread, the prediction is flagged `diverged`.

    >>> print(icl.reference.ridge(1.0, icl.Prompt([1, -1], [2, -2], query=[3])).mean.round(4))
    [3.]
    """
    return _predict(checks.nonnegative("ridge", ridge), prompt)


def least_squares(prompt: Prompt) -> Point:
    """Predicts with the least-squares w, and the shortest one if there are several.

    A column counts as a combination of others if it is one to within their rounding, so their
    units have no say in the rank. The diagnostics are those of `ridge`.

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
        basis: Its columns span x's rows, or are zero.
        factor: The Cholesky factor of XᵀX + n·ridge·I in that basis.
        null: Its columns span what x sends to zero, or are zero.
        null_factor: The Cholesky factor of their products.
    """

    weights: Float[Array, " d"]
    basis: Float[Array, "d d"]
    factor: Float[Array, "d d"]
    null: Float[Array, "d d"]
    null_factor: Float[Array, "d d"]
    columns: Columns

    def inverse(self, vector: Float[Array, " d"]) -> Float[Array, " d"]:
        """(XᵀX + n·ridge·I)⁻¹ times a vector, within the span of x's rows."""
        return matmul(self.basis, cho_solve((self.factor, True), matmul(vector, self.basis)))


def solve(ridge: Array, prompt: Prompt) -> Solution:
    """The basis is found with no derivative. What follows is exact in any basis, and has one."""
    x, y = _unpadded(prompt)
    penalty = ridge * prompt.size.astype(x.dtype)
    columns = orthogonalize(x, prompt.size, penalty)
    kept, unit = columns.independent, jnp.ones_like(x[0])
    basis, null = jnp.where(kept[None], columns.basis, 0), jnp.where(kept[None], 0, columns.basis)

    def factor_of(gram: Array, used: Array) -> Array:
        return jnp.linalg.cholesky(gram + jnp.diag(jnp.where(used, 0, unit)))

    # The null space moves with x. This step follows it, and changes no value.
    white, drift = matmul(x, basis), matmul(x - jax.lax.stop_gradient(x), null)
    plain = factor_of(matmul(white.T, white), kept)
    null -= matmul(basis, cho_solve((plain, True), matmul(white.T, drift)))
    null_factor = factor_of(matmul(null.T, null), ~kept)

    stiff = jnp.sqrt(jax.lax.stop_gradient(penalty)) * jnp.abs(basis).max(axis=0)
    shrink = 1 / jnp.maximum(stiff, 1)[None]
    basis, white = basis * shrink, white * shrink
    basis -= matmul(null, cho_solve((null_factor, True), matmul(null.T, basis)))
    factor = factor_of(matmul(white.T, white) + matmul(penalty * basis.T, basis), kept)
    w = jnp.zeros_like(unit)
    for _ in range(2):
        slope = matmul(y - matmul(x, w), white) - matmul(penalty * w, basis)
        w += matmul(basis, cho_solve((factor, True), slope))

    # Under a ridge, a change in x that raises its rank moves w too. This is also 0 in value.
    pull = matmul(y - matmul(x, w), matmul(x, null))
    pull = (pull - jax.lax.stop_gradient(pull)) / jnp.where(penalty > 0, penalty, 1)
    w += matmul(null, cho_solve((null_factor, True), jnp.where(penalty > 0, pull, 0)))
    return Solution(w, basis, factor, null, null_factor, columns)


def rounding(
    ridge: Array, prompt: Prompt, fit: Solution, query: Float[Array, " d"]
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """A bound on the rounding in query·w, and whether that leaves too few digits.

    It is the change in the prediction when each column of x, and y, moves by its own rounding.
    """
    ridge, prompt, fit, query = jax.lax.stop_gradient((ridge, prompt, fit, query))
    (x, y), w, (_, kept, lengths, turn) = _unpadded(prompt), fit.weights, fit.columns
    eps, size = epsilon(x), jnp.maximum(prompt.size, 1).astype(x.dtype)
    influence, residual = fit.inverse(query), norm(y - matmul(x, w))
    leverage = norm(solve_triangular(fit.factor, matmul(query, fit.basis), lower=True))
    change = leverage * (norm(y) + matmul(lengths, jnp.abs(w))) + jnp.abs(query * w).sum()
    change += matmul(lengths, jnp.abs(influence)) * residual
    # A dropped column's combination of the earlier ones is itself rounded.
    outside = jnp.abs(cho_solve((fit.null_factor, True), matmul(query, fit.null)))
    outside *= matmul(lengths, jnp.abs(fit.null))
    earlier = kept[None] & (turn[None] <= turn[:, None])
    dual = jnp.where(earlier, (matmul(w, fit.basis) / jnp.diag(fit.factor) ** 2)[None], 0)
    change += matmul(outside, jax.vmap(norm)(dual))

    # The rounding in each direction that was kept, as a share of its length.
    blur = eps * (matmul(lengths, jnp.abs(fit.basis)) / jnp.diag(fit.factor)).max()
    # Powers of a column with an offset shrink by equal factors, so the next may have been dropped.
    dropped = (~kept & (lengths > 0)).any() & (kept.sum() < prompt.size)
    unclear = (blur > 1 / 8) | (dropped & (blur**2 > eps / 4))
    mean = y.sum() / size
    spread = norm(jnp.where(keep(prompt), y - mean, 0)) / jnp.sqrt(size)
    spread += jnp.abs(matmul(query, w) - mean) + 1e-3 * jnp.abs(mean)
    hidden = jnp.where(ridge > 0, outside.sum() * residual / (ridge * size), 0)
    bound = jnp.where(unclear, jnp.inf, 4 * eps * (change + hidden))
    return bound, eps * change + jnp.where(unclear, residual, 0) > 1e-2 * spread


def _unpadded(prompt: Prompt) -> tuple[Array, Array]:
    kept = keep(prompt)
    return jnp.where(kept[:, None], prompt.x, 0), jnp.where(kept, prompt.y, 0)


@jax.jit
def _predict(ridge: Array, prompt: Prompt) -> Point:
    prompt, finite = sanitize(prompt)
    ridge, finite = ridge.astype(prompt.dtype), finite & jnp.isfinite(prompt.x).all()
    fit = solve(ridge, prompt)
    bound, lost = jax.vmap(lambda query: rounding(ridge, prompt, fit, query))(prompt.query)
    empty = jnp.broadcast_to(prompt.size == 0, finite.shape)
    diagnostics = Diagnostics(error_bound=bound, diverged=lost, empty=empty)
    return Point(jnp.where(finite, matmul(prompt.query, fit.weights), jnp.nan), diagnostics)
