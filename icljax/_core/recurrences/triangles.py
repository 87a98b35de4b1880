"""The two lower triangles that a chunk needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import hardware
from icljax._core.numerics import matmul


class Fading(NamedTuple):
    """How much is left, after each token of a chunk, of what was written earlier.

    Attributes:
        between: Entry (t, i) is for what token i wrote. It is 0 if i comes after t.
        of_state: For the state before the chunk.
    """

    between: Float[Array, "c c"]
    of_state: Float[Array, " c"]

    @classmethod
    def of(cls, decay: Float[Array, " c"]) -> "Fading":
        between = _products(decay)
        return cls(between, between[:, 0] * decay[0])


@jax.custom_jvp
def _products(decay: Float[Array, " c"]) -> Float[Array, "c c"]:
    """The product of the decays after i, up to t.

    The usual differences of summed logarithms lose the derivative in a small decay to rounding, and
    have none at 0. Here each step doubles the number of decays in a product.
    """
    index = jnp.arange(len(decay))
    products, span = jnp.where(index[:, None] > index[None], decay[:, None], 1), 1
    while span < len(decay):
        products *= jnp.pad(products[:-span], ((span, 0), (0, 0)), constant_values=1)
        span *= 2
    return jnp.tril(products)


@_products.defjvp
def _products_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Decay j multiplies the product of those before it by the product of those after it."""
    products = _products(*primals)
    before = jnp.pad(products[:-1], ((1, 0), (0, 0)))
    return products, matmul(products, tangents[0][:, None] * before)


def inverse(below: Float[Array, "c c"]) -> Float[Array, "c c"]:
    """Of I + `below`, which is strictly lower. It has no derivative, and c is a power of two."""
    below = jax.lax.stop_gradient(below)
    return hardware.by_platform(lambda: _by_rows(below), lambda: _by_blocks(below))


def solve(below: Array, inverse: Array, sides: Float[Array, "c w"]) -> Float[Array, "c w"]:
    """`inverse`·`sides`, with the derivatives of (I + `below`)⁻¹·`sides`."""
    return jax.lax.custom_linear_solve(
        lambda x: x + matmul(below, x),
        sides,
        lambda _, sides: matmul(inverse, sides),
        lambda _, sides: matmul(inverse.T, sides),
    )


@hardware.exact
def _by_blocks(below: Array) -> Array:
    """Joins the inverses of diagonal blocks in pairs, with a few large products.

    The shorter product of I + (−below)^(2^j) overflows when a key repeats.
    """
    index = jnp.arange(len(below))
    apart = index[:, None] ^ index[None]
    found, size = jnp.eye(len(below), dtype=below.dtype) - jnp.where(apart == 1, below, 0), 2
    while size < len(below):
        links = jnp.where(apart // size == 1, below, 0)
        found, size = found - matmul(matmul(found, links), found), 2 * size
    return found


def _by_rows(below: Array) -> Array:
    """Forward substitution, which has more steps and a tenth of the arithmetic."""
    if (half := len(below) // 2) >= 16:
        first, second = jax.vmap(_by_rows)(jnp.stack([below[:half, :half], below[half:, half:]]))
        link = -matmul(matmul(second, below[half:, :half]), first)
        return jnp.block([[first, jnp.zeros_like(link)], [link, second]])

    def row(index: Array, found: Array) -> Array:
        new = jax.nn.one_hot(index, len(below), dtype=below.dtype) - matmul(below[index], found)
        return jax.lax.dynamic_update_index_in_dim(found, new, index, 0)

    return jax.lax.fori_loop(2, len(below), row, jnp.eye(len(below), dtype=below.dtype) - below)
