"""Pairwise squared distances that stay accurate far from the origin."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._numerics import matmul

_FAR = 1e15  # in lengthscales: every kernel is 0 there, and the square fits in float32
_UNROLL_UP_TO = 32


def squared_distance(
    a: Float[Array, "m d"], b: Float[Array, "n d"], scale: Float[Array, " d"]
) -> Float[Array, "m n"]:
    """Σ ((aᵢ − bⱼ)·scale)², subtracting first: |a|² + |b|² − 2a·b would cancel."""

    def square(difference: Array, scale: Array) -> Array:
        return jnp.clip(difference * scale, -_FAR, _FAR) ** 2

    if len(scale) > _UNROLL_UP_TO:
        return square(a[:, None] - b[None], scale[None, None]).sum(-1)
    # A sum of matrices vectorises along the points; a reduction over a short axis does not.
    terms = [square(a[:, i, None] - b[None, :, i], scale[i]) for i in range(len(scale))]
    return sum(terms[1:], terms[0])


@jax.custom_jvp
def squared_distance_by_products(a: Array, b: Array, scale: Array) -> Array:
    """The same values, with derivatives from one matrix product in place of d passes.

    The derivatives expand the square about the mean of `b`, so they lose a relative eps·R² on
    points R lengthscales from it.
    """
    return squared_distance(a, b, scale)


@squared_distance_by_products.defjvp
def _by_products_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    center = jax.lax.stop_gradient(primals[1].mean(axis=0, keepdims=True))

    def expanded(a: Array, b: Array, scale: Array) -> Array:
        a, b = (jnp.clip((points - center) * scale[None], -_FAR, _FAR) for points in (a, b))
        a2, b2 = (jnp.sum(points**2, axis=1, keepdims=True) for points in (a, b))
        left = jnp.hstack([-2 * a, a2, jnp.ones_like(a2)])
        return matmul(left, jnp.hstack([b, jnp.ones_like(b2), b2]).T)

    return squared_distance_by_products(*primals), jax.jvp(expanded, primals, tangents)[1]
