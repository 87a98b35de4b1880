"""A stand-in for a named kernel, whose gradient is quick to compile and to run on a wide table.

A kernel's own gradient is also in the points, and has a slow branch that keeps its digits when they
are far apart. A search needs neither.
"""

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core.distance import squared_distance
from icljax._core.numerics import matmul
from icljax._core.types import Numbers, Scalar
from icljax.kernels import Kernel


class Radial(Kernel):
    """amplitude² times `profile` at the distance in lengthscales. Only those two have gradients."""

    profile: Kernel
    lengthscale: Numbers = 1.0
    amplitude: Scalar = 1.0
    stationary = True

    def matrix(self, a: Array, b: Array) -> Array:
        squares = _squares(a, b, jnp.broadcast_to(1 / jnp.asarray(self.lengthscale), a.shape[1]))
        values = self.profile.matrix(jnp.sqrt(squares + 1e-20).reshape(-1, 1), jnp.zeros((1, 1)))
        return self.amplitude**2 * values.reshape(squares.shape)

    def peak(self, dim: int) -> Scalar:
        return self.amplitude**2


_squares = jax.custom_jvp(squared_distance)


@_squares.defjvp
def _by_one_product(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Expanding (a − b)² loses digits on rows that are far apart, which a climb can spare."""
    a, b, scale = primals
    u, v, rate = a - b[:1], b - b[:1], 2 * scale * tangents[2]
    own = matmul(u**2, rate)[:, None] + matmul(v**2, rate)[None]
    return _squares(*primals), own - 2 * matmul(u * rate[None], v.T)
