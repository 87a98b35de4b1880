"""The sum of the outer products of rows that are too many to hold at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.linalg import cholesky
from icljax._core.numerics import epsilon, matmul
from icljax._core.types import PyTree

_BLOCK_NUMBERS = 2**20


def in_blocks(
    function: Callable[[PyTree], Float[Array, "rows w"]],
    arguments: PyTree,
    kept: Bool[Array, " n"],
    width: int,
) -> Float[Array, "w w"]:
    """SᵀS, where S holds the `kept` rows of `function(arguments)`, which has `width` columns.

    The function must treat each row alone. It gets a block of rows at a time, and runs again in the
    backward pass, so S is never held whole.
    """

    def product(arguments: PyTree, kept: Array) -> Array:
        rows = jnp.where(kept[:, None], function(arguments), 0)
        return matmul(rows.T, rows)

    n = len(kept)
    count = -(-n // max(4 * width, _BLOCK_NUMBERS // width))
    if count <= 1:
        return product(arguments, kept)
    size = -(-n // count)

    @jax.checkpoint
    def block(start: Array) -> Array:
        index = start + jnp.arange(size)
        rows, real = jax.tree.map(lambda a: a[jnp.minimum(index, n - 1)], (arguments, kept))
        return product(rows, real & (index < n))

    zeros = jnp.zeros((width, width), jnp.result_type(*jax.tree.leaves(arguments)))
    starts = size * jnp.arange(count)
    return jax.lax.scan(lambda total, start: (total + block(start), None), zeros, starts)[0]


def rough_factor(gram: Float[Array, "w w"]) -> Float[Array, "w w"]:
    """An invertible, lower triangular L with L·Lᵀ near SᵀS. It has no derivative."""
    own = jnp.diag(fixed := jax.lax.stop_gradient(gram))
    shift = jnp.where(own > jnp.finfo(own.dtype).tiny ** 0.75, epsilon(own) ** 0.5 * own, 1)
    return cholesky(fixed + jnp.diag(shift))


def is_coarse(gram: Array) -> bool:
    """Whether rounding may have hidden its small eigenvalues, as float32 does on a long context.

    A second sum, of the rows times the inverse of the `rough_factor`, brings them back.
    """
    return gram.dtype != jnp.float64
