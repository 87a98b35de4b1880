"""A normal distribution over all the queries at once."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from icljax._core import checks
from icljax._core.linalg import cholesky, solve_lower
from icljax._core.numerics import einsum, epsilon
from icljax._core.types import Numbers
from icljax.distributions._arguments import compiled, labels
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._gaussian import Gaussian
from icljax.distributions._prediction import Prediction

# The density is NaN if rounding could move a query's variance, given the others, by this share.
_TOLERANCE = 0.02


class JointGaussian(Prediction):
    """One normal distribution for all the queries, with the covariance between them.

    Attributes:
        mean: The predictive means.
        covariance: The predictive covariance. It may be singular.
        diagnostics: Why a prediction is or is not to be trusted.
        rounding: The size of the error in each variance. The default is its last digit, but a
            posterior has only the digits of the prior that it was subtracted from.

    >>> out = icl.JointGaussian(mean=[0.0, 1.0], covariance=[[1.0, 1.0], [1.0, 1.0]])
    >>> first, second = out.sample(jax.random.key(0))
    >>> print(f"{second - first:.1f}", out.variance)
    1.0 [1. 1.]
    """

    mean: Float[Array, " m"]
    covariance: Float[Array, "m m"]
    diagnostics: Diagnostics = Diagnostics()
    rounding: Float[Array, " m"] | None = None

    def __post_init__(self) -> None:
        self._convert("mean", "covariance")
        shape = self.mean.shape
        if not shape or self.covariance.shape != (*shape, shape[-1]):
            raise ValueError(
                f"mean has shape {shape} and covariance {self.covariance.shape}, but they must be "
                "(m,) and (m, m)."
            )
        if self.rounding is not None:
            rounding = checks.column("rounding", self.rounding, shape, f"mean has shape {shape}")
            self._set(rounding=rounding.astype(self.mean.dtype))

    @property
    def variance(self) -> Float[Array, " m"]:
        """The covariance's diagonal."""
        return jnp.diagonal(self.covariance, axis1=-2, axis2=-1)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Array:
        """Joint draws of shape `(*shape, m)`, with NaN at a query that is not finite.

        They carry independent noise of a few times `rounding` in variance, so that they and their
        derivatives are finite for a singular covariance. One that is not semi-definite gives NaN.
        """
        checks.key(key)
        return self._draws(jax.random.normal(key, (*shape, *self.mean.shape), self.mean.dtype))

    @compiled
    def log_prob(self, y: Numbers) -> Array:
        """The joint log density: one number for each vector of m labels on the last axis.

        It is NaN if a query is not finite, or if the covariance is singular to rounding.
        """
        whiten, log_volume = _whitening(self.covariance, self._rounding())
        z = einsum("...ij,...j->...i", whiten, labels(y, self.mean) - self.mean)
        return -jnp.sum(z**2 + math.log(2 * math.pi), axis=-1) / 2 - log_volume

    @compiled
    def _draws(self, z: Array) -> Array:
        finite = jnp.isfinite(self.mean) & jnp.isfinite(self.variance)
        matrix = jnp.where(finite[..., None] & finite[..., None, :], self.covariance, 0)
        factor = _factor(matrix, jnp.where(finite, self._rounding(), 1))
        return jnp.where(finite, self.mean + einsum("...ij,...j->...i", factor, z), jnp.nan)

    def _is_finite(self) -> Array:
        return Gaussian(self.mean, self.variance)._is_finite()

    def _rounding(self) -> Array:
        rounding = epsilon(self.mean) * self.variance if self.rounding is None else self.rounding
        return jax.lax.stop_gradient(rounding) + jnp.finfo(rounding.dtype).tiny ** 0.75


@functools.partial(jnp.vectorize, signature="(m,m),(m)->(m,m)")
def _factor(matrix: Array, rounding: Array) -> Array:
    """The Cholesky factor, after adding twice the multiple of `rounding` that makes it exist."""

    def factor(matrix: Array, multiple: Array) -> Array:
        return cholesky(matrix + jnp.diag(multiple * rounding))

    def too_little(multiple: Array) -> Array:
        failed = ~jnp.isfinite(factor(jax.lax.stop_gradient(matrix), multiple)).all()
        return failed & (multiple < 64 * len(matrix))

    least = jax.lax.while_loop(too_little, lambda a: 4 * a, jnp.ones((), matrix.dtype))
    return factor(matrix, 2 * least)


@functools.partial(jnp.vectorize, signature="(m,m),(m)->(m,m),()")
def _whitening(matrix: Array, rounding: Array) -> tuple[Array, Array]:
    """The inverse of the Cholesky factor, and its log determinant unless rounding decides that."""
    factor = cholesky(matrix)
    inverse = solve_lower(factor, jnp.eye(len(matrix), dtype=matrix.dtype))
    clear = (rounding * jnp.sum(inverse**2, axis=0) < _TOLERANCE).all()
    return inverse, jnp.where(clear, jnp.log(jnp.diag(factor)).sum(), jnp.nan)
