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
