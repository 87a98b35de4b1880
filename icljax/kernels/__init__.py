"""Covariance functions. Each is a pytree whose hyperparameters are leaves.

>>> kernel = icl.kernels.RBF(lengthscale=[0.5, 2.0]) + icl.kernels.Linear(variance=0.1)
>>> kernel(jnp.zeros((3, 2)), jnp.ones((4, 2))).shape
(3, 4)
"""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, limits
from icljax._core.distance import squared_distance, squared_distance_by_products
from icljax._core.numerics import cast, common_float, matmul
from icljax._core.pytree import Pytree, static

__all__ = ["RBF", "Kernel", "Linear", "Matern", "Sum"]


class Kernel(Pytree):
    """The base of the kernels here. It is not for subclassing."""

    def __call__(self, a: Any, b: Any = None) -> Float[Array, "m n"]:
        """The matrix κ(aᵢ, bⱼ) between points of shapes (m, d) and (n, d); `b` defaults to `a`."""
        a = _points(a)
        b = a if b is None else _points(b)
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"The points differ in dimension: shapes {a.shape} and {b.shape}.")
        dtype, job = common_float(a, b), f"A kernel matrix of {len(a):,} by {len(b):,}"
        limits.check_memory(job, len(a) * len(b) * dtype.itemsize, "Use fewer points.")
        return cast(self, dtype)._matrix(a.astype(dtype), b.astype(dtype))

    def diagonal(self, a: Any) -> Float[Array, " m"]:
        """κ(aᵢ, aᵢ) for each point."""
        a = _points(a)
        dtype = common_float(a)
        return cast(self, dtype)._diagonal(a.astype(dtype))

    def __add__(self, other: "Kernel") -> "Sum":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def _matrix(self, a: Array, b: Array) -> Array:
        raise ValueError("Use RBF, Matern, Linear or a sum of them. Kernel is not for subclassing.")

    def _diagonal(self, a: Array) -> Array:
        return jnp.broadcast_to(self._peak(), len(a))

    def _peak(self) -> Any:
        """κ(x, x) for a stationary, non-negative kernel, and None for any other."""
        return None


class RBF(Kernel):
    """amplitude²·exp(−r²/2), where r is the distance in lengthscales.

    Attributes:
        lengthscale: One number, or one per dimension.
        amplitude: The function's standard deviation.
    """

    lengthscale: Any = 1.0
    amplitude: Any = 1.0

    def __post_init__(self) -> None:
        _check_scales(self)

    def _matrix(self, a: Array, b: Array) -> Array:
        distance = squared_distance_by_products if a.shape[1] > 4 else squared_distance
        scale = 1 / per_dimension("lengthscale", self.lengthscale, a.shape[1])
        return self.amplitude**2 * jnp.exp(-distance(a, b, scale) / 2)

    def _peak(self) -> Array:
        return self.amplitude**2


class Matern(Kernel):
    """The Matérn kernel of the Euclidean distance in lengthscales.

    Attributes:
        nu: The smoothness: 0.5, 1.5 or 2.5.
        lengthscale: One number, or one per dimension.
        amplitude: The function's standard deviation.
    """

    nu: float = static(default=2.5)
    lengthscale: Any = 1.0
    amplitude: Any = 1.0

    def __post_init__(self) -> None:
        checks.one_of("nu", self.nu, (0.5, 1.5, 2.5))
        self._set(nu=float(self.nu))
        _check_scales(self)

    def _matrix(self, a: Array, b: Array) -> Array:
        scale = math.sqrt(2 * self.nu) / per_dimension("lengthscale", self.lengthscale, a.shape[1])
        r2 = squared_distance(a, b, scale)
        # The root has no derivative at 0, so the Taylor series in r² stands in there.
        touching = r2 < 1e-24
        r = jnp.sqrt(jnp.where(touching, 1, jnp.minimum(r2, 1e8)))
        polynomial = {0.5: jnp.ones_like(r), 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[self.nu]
        curvature = {0.5: 0, 1.5: 1 / 2, 2.5: 1 / 6}[self.nu]
        return self.amplitude**2 * jnp.where(touching, 1 - curvature * r2, polynomial * jnp.exp(-r))

    def _peak(self) -> Array:
        return self.amplitude**2


class Linear(Kernel):
    """Σ variance·a·b: Bayesian linear regression with independent normal weights.

    Attributes:
        variance: The weights' prior variance: one number, or one per dimension.
    """

    variance: Any = 1.0

    def __post_init__(self) -> None:
        self._set(variance=checks.nonnegative("variance", self.variance, ndim=1))

    def _matrix(self, a: Array, b: Array) -> Array:
        return matmul(a * per_dimension("variance", self.variance, a.shape[1])[None], b.T)

    def _diagonal(self, a: Array) -> Array:
        return matmul(a**2, per_dimension("variance", self.variance, a.shape[1]))


class Sum(Kernel):
    """The result of `first + second`."""

    first: Kernel
    second: Kernel

    def _matrix(self, a: Array, b: Array) -> Array:
        return self.first._matrix(a, b) + self.second._matrix(a, b)

    def _diagonal(self, a: Array) -> Array:
        return self.first._diagonal(a) + self.second._diagonal(a)

    def _peak(self) -> Array | None:
        first, second = self.first._peak(), self.second._peak()
        return None if first is None or second is None else first + second


def per_dimension(name: str, value: Array, dim: int) -> Float[Array, " d"]:
    if value.shape not in ((), (1,), (dim,)):
        raise ValueError(
            f"{name} has shape {value.shape}, but the inputs have {dim} dimension(s). "
            "Give one number, or one per dimension."
        )
    return jnp.broadcast_to(value, dim)


def _check_scales(kernel: RBF | Matern) -> None:
    kernel._set(
        lengthscale=checks.positive("lengthscale", kernel.lengthscale, ndim=1),
        amplitude=checks.positive("amplitude", kernel.amplitude),
    )


def _points(points: Any) -> Array:
    array = checks.real("A kernel's input", points)
    if array.ndim not in (1, 2):
        raise ValueError(f"A kernel takes points of shape (n, d) or (n,); got {array.shape}.")
    return array[:, None] if array.ndim == 1 else array
