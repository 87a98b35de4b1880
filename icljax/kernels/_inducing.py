"""Features whose dot products approximate a kernel, made from its values at a few points."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.linalg import cholesky, solve_lower
from icljax._core.numerics import epsilon
from icljax.kernels._base import Kernel


def inducing_factor(kernel: Kernel, points: Float[Array, "m d"]) -> Float[Array, "m m"]:
    """The Cholesky factor L of the kernel's matrix on the points.

    Each diagonal entry is first raised by m + 8 rounding errors, so points may be close or equal.
    """
    matrix = kernel(points)
    own = jnp.diag(matrix)
    jitter = jnp.where(own > 0, (len(points) + 8) * epsilon(own) * own, 1)
    return cholesky(matrix + jnp.diag(jitter))


def inducing_features(
    kernel: Kernel, points: Float[Array, "m d"], factor: Float[Array, "m m"], x: Float[Array, "n d"]
) -> Float[Array, "n m"]:
    """φ(x) = L⁻¹·κ(points, x). Then φ(a)·φ(b) = κ(a, b) if a or b is one of the points."""
    return solve_lower(factor, kernel(x, points).T).T
