"""Kernels of the difference between two points. None is ever negative."""

import functools
import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.distance import squared_distance, squared_distance_by_products
from icljax._core.pytree import field, static
from icljax._core.types import Numbers, Scalar
from icljax.kernels._base import Kernel

_positive_vector = functools.partial(checks.positive, ndim=1)


class _Stationary(Kernel):
    """amplitude² times a correlation that is never negative."""

    stationary = nonnegative = True

    if TYPE_CHECKING:  # it is the last field of each subclass

        @property
        def amplitude(self) -> Scalar: ...

    def peak(self, dim: int) -> Scalar:
        return self.amplitude**2


class RBF(_Stationary, tag="kernel.rbf"):
    """amplitude²·exp(−r²/2), where r is the distance in lengthscales.

    Attributes:
        lengthscale: One number, or one per dimension.
        amplitude: The function's standard deviation.
    """

    lengthscale: Numbers = field(converter=_positive_vector, default=1.0)
    amplitude: Scalar = field(converter=checks.positive, default=1.0)

    def matrix(self, a: Array, b: Array) -> Array:
        large = a.shape[1] > 4 or len(a) * len(b) >= 2**16
        distance = squared_distance_by_products if large else squared_distance
        return self.amplitude**2 * jnp.exp(-distance(a, b, _inverse(self.lengthscale, a)) / 2)


class Matern(_Stationary, tag="kernel.matern"):
    """The Matérn kernel of the Euclidean distance in lengthscales.

    Attributes:
        nu: The smoothness: 0.5, 1.5 or 2.5.
        lengthscale: One number, or one per dimension.
        amplitude: The function's standard deviation.
    """

    nu: float = static(default=2.5)
    lengthscale: Numbers = field(converter=_positive_vector, default=1.0)
    amplitude: Scalar = field(converter=checks.positive, default=1.0)

    def __post_init__(self) -> None:
        checks.one_of("nu", self.nu, (0.5, 1.5, 2.5))
        self._set(nu=float(self.nu))

    def matrix(self, a: Array, b: Array) -> Array:
        r2 = squared_distance(a, b, math.sqrt(2 * self.nu) * _inverse(self.lengthscale, a))
        # The square root has no derivative at 0, so there the Taylor series in r² is used.
        # XLA may round r² differently in the two choices, so the stand-in must be near 0 too.
        touching = r2 < 1e-24
        r = jnp.sqrt(jnp.where(touching, 1e-16, jnp.minimum(r2, 1e8)))
        polynomial = {0.5: jnp.ones_like(r), 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[self.nu]
        curvature = {0.5: 0, 1.5: 1 / 2, 2.5: 1 / 6}[self.nu]
        return self.amplitude**2 * jnp.where(touching, 1 - curvature * r2, polynomial * jnp.exp(-r))


class RationalQuadratic(_Stationary, tag="kernel.rational_quadratic"):
    """amplitude²·(1 + r²/(2·alpha))^−alpha, where r is the distance in lengthscales.

    Attributes:
        lengthscale: One number, or one per dimension.
        alpha: The kernel mixes RBFs of many lengthscales, and tends to one RBF as alpha grows.
        amplitude: The function's standard deviation.
    """

    lengthscale: Numbers = field(converter=_positive_vector, default=1.0)
    alpha: Scalar = field(converter=checks.positive, default=1.0)
    amplitude: Scalar = field(converter=checks.positive, default=1.0)

    def matrix(self, a: Array, b: Array) -> Array:
        r2 = squared_distance(a, b, _inverse(self.lengthscale, a))
        return self.amplitude**2 * jnp.exp(-self.alpha * jnp.log1p(r2 / (2 * self.alpha)))


class Periodic(_Stationary, tag="kernel.periodic"):
    """amplitude²·exp(−2·Σ sin²(π·(a − b)/period)/lengthscale²), summed over the dimensions.

    Attributes:
        period: One number, or one per dimension.
        lengthscale: One number, or one per dimension, with no units. Below 1, a function has
            several bumps in each period.
        amplitude: The function's standard deviation.
    """

    period: Numbers = field(converter=_positive_vector, default=1.0)
    lengthscale: Numbers = field(converter=_positive_vector, default=1.0)
    amplitude: Scalar = field(converter=checks.positive, default=1.0)

    def evaluate(self, a: Array, b: Array) -> Array:
        period = checks.per_dimension("period", self.period, len(a))
        # `fmod` is exact, so points that are many periods apart lose no further digits.
        sines = jnp.sin(jnp.pi * jnp.fmod(a - b, period) / period)
        scaled = sines / checks.per_dimension("lengthscale", self.lengthscale, len(a))
        return self.amplitude**2 * jnp.exp(-2 * jnp.sum(scaled**2))


def _inverse(lengthscale: Numbers, points: Array) -> Array:
    return 1 / checks.per_dimension("lengthscale", lengthscale, points.shape[1])
