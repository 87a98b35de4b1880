"""The two lower triangles that a chunk needs. Both are made of products, with no division."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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
    have none at 0.
    """
    index = jnp.arange(len(decay))
    return jnp.tril(jnp.cumprod(jnp.where(index[:, None] > index[None], decay[:, None], 1), axis=0))


@_products.defjvp
def _products_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Decay j multiplies the product of those before it by the product of those after it."""
    products = _products(*primals)
    before = jnp.pad(products[:-1], ((1, 0), (0, 0)))
    return products, matmul(products, tangents[0][:, None] * before)


@jax.custom_jvp
def inverse(below: Float[Array, "c c"]) -> Float[Array, "c c"]:
    """The inverse of I + `below`, which is 0 on and above its diagonal. c is a power of two.

    It joins the inverses of diagonal blocks in pairs. The shorter product of I + (−below)^(2^j)
    overflows when a key repeats.
    """
    index = jnp.arange(len(below))
    apart = index[:, None] ^ index[None]
    found, size = jnp.eye(len(below), dtype=below.dtype) - jnp.where(apart == 1, below, 0), 2
    while size < len(below):
        links = jnp.where(apart // size == 1, below, 0)
        found, size = found - matmul(matmul(found, links), found), 2 * size
    return found


@inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    found = inverse(*primals)
    return found, -matmul(matmul(found, tangents[0]), found)
