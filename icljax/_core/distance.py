"""Pairwise squared distances that stay accurate far from the origin."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.numerics import einsum, in_any_task

_FAR = 1e15  # in lengthscales: every kernel is 0 there, and the square fits in float32
_UNROLL_UP_TO, _GROUP = 32, 8
_EXPANDS_WITHIN = 30  # lengthscales


def squared_distance(
    a: Float[Array, "m d"], b: Float[Array, "n d"], scale: Float[Array, " d"]
) -> Float[Array, "m n"]:
    """Σ ((aᵢ − bⱼ)·scale)². It subtracts first, since |a|² + |b|² − 2a·b would lose digits."""
    if (dim := len(scale)) <= _UNROLL_UP_TO:
        return _unrolled(a, b, scale)

    def groups(array: Array) -> Array:  # of columns, so that no m × n × d array is formed
        padded = jnp.pad(array, ((0, 0), (0, -dim % _GROUP)))
        return padded.reshape(len(array), -(-dim // _GROUP), _GROUP).swapaxes(0, 1)

    def add(total: Array, group: tuple) -> tuple[Array, None]:
        return total + jax.checkpoint(_unrolled)(*group), None

    start = jnp.zeros_like(a[:, :1] - b[:, 0][None])
    return jax.lax.scan(add, start, (groups(a), groups(b), groups(scale[None])[:, 0]))[0]


def _unrolled(a: Array, b: Array, scale: Array) -> Array:
    """Adds one matrix for each column, which vectorises better than a sum over a short axis."""
    differences = ((a[:, i, None] - b[None, :, i]) * scale[i] for i in range(len(scale)))
    first, *rest = map(_square, differences)
    return sum(rest, first)


@jax.custom_jvp
def _square(difference: Array) -> Array:
    """It stops at `_FAR`. JAX's own derivative of the clipping would keep four more matrices."""
    return jnp.clip(difference, -_FAR, _FAR) ** 2


_square.defjvps(lambda change, _, at: jnp.where(jnp.abs(at) < _FAR, 2 * at, 0) * change)


@jax.custom_jvp
def squared_distance_by_products(a: Array, b: Array, scale: Array) -> Array:
    """The same values, with derivatives from one matrix product in place of d passes.

    The derivatives expand the square about the mean of `b`, which costs a relative eps·R² on points
    R lengthscales from it. Where R is large they take the d passes instead.
    """
    return squared_distance(a, b, scale)


@squared_distance_by_products.defjvp
def _by_products_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    center = jax.lax.stop_gradient(primals[1].sum(axis=0, keepdims=True) / max(len(primals[1]), 1))

    def centered(a: Array, b: Array, scale: Array) -> list[Array]:
        return [jnp.clip((points - center) * scale[None], -_FAR, _FAR) for points in (a, b)]

    def expanded(a: Array, b: Array, scale: Array) -> Array:
        """With a point to a column, a CPU's backward pass need not transpose an m × n matrix."""
        a, b = (points.T for points in centered(a, b, scale))
        a2, b2 = (jnp.sum(points**2, axis=0, keepdims=True) for points in (a, b))
        left = jnp.vstack([-2 * a, a2, jnp.ones_like(a2)])
        return einsum("km,kn->mn", left, jnp.vstack([b, jnp.ones_like(b2), b2]))

    def change(function: Callable) -> Callable[[], Array]:
        return lambda: jax.jvp(jax.checkpoint(function), primals, tangents)[1]

    reaches = [jnp.abs(p).max(initial=0) for p in centered(*jax.lax.stop_gradient(primals))]
    far = in_any_task(jnp.minimum(*reaches) > _EXPANDS_WITHIN)
    found = jax.lax.cond(far, change(squared_distance), change(expanded))
    return squared_distance_by_products(*primals), found
