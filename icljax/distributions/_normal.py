"""Functions of the standard normal distribution."""

import math

import jax
import jax.numpy as jnp
from jax import Array


def normal_pdf(z: Array) -> Array:
    return jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def normal_cdf(z: Array) -> Array:
    return jax.lax.erfc(-z / math.sqrt(2)) / 2


def normal_excess(z: Array) -> Array:
    """The mean of max(Z − z, 0)."""
    z = jnp.minimum(z, 40)  # it is 0 from here on, and ∞·0 is not
    return jnp.maximum(normal_pdf(z) - z * normal_cdf(-z), 0)


def log_normal_excess(z: Array) -> Array:
    """The log of `normal_excess`, which keeps its digits where that underflows."""
    near, far = jnp.where(z > 3, 3, z), jnp.where(z > 3, z, 3)
    # Laplace's continued fraction is Φ(−z)/φ(z) = 1/(z + c), so the excess is φ(z)·c/(z + c).
    numerators = jnp.arange(64, 0, -1, dtype=far.dtype)
    c, _ = jax.lax.scan(lambda c, k: (k / (far + c), None), jnp.zeros_like(far), numerators)
    tail = jnp.log(c) - jnp.log(far + c) - far**2 / 2 - math.log(2 * math.pi) / 2
    return jnp.where(z > 3, tail, jnp.log(normal_excess(near)))
