"""Products at a stated precision, and the choice of floating-point type."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from icljax._core.hardware import setting
from icljax._core.types import PyTree


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` in full precision, unless it is inside a model that asks for less."""
    return jnp.einsum(subscripts, *operands, precision=setting().precision)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, at the precision of `einsum`."""
    return jnp.matmul(a, b, precision=setting().precision)


def float_type(dtype: DTypeLike | None) -> np.dtype:
    """Reads a `dtype=` argument, where None is JAX's default float."""
    if dtype is None:
        return jnp.result_type(float)
    dtype = jnp.dtype(dtype)
    if dtype not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            "dtype=float64 needs JAX's 64-bit mode. Call "
            "jax.config.update('jax_enable_x64', True) first, or set JAX_ENABLE_X64=1."
        )
    return dtype


def common_float(*arrays: Array) -> np.dtype:
    """The widest float type among the arrays, and at least float32. Integers are ignored."""
    floats = [a.dtype for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    if not floats:
        return float_type(None)
    return np.dtype(np.float64 if np.float64 in floats else np.float32)


def cast(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """Casts every leaf of a tree of weights."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(dtype), tree)


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def divide(a: Array, b: Array) -> Array:
    """`a / b`, where a zero divisor counts as 1, with finite gradients."""
    return a / jnp.where(b == 0, 1, b)


@jax.custom_jvp
def with_derivative_of(value: Array, other: Array) -> Array:
    """`value`, with the derivative of `other`. Unless it is differentiated, XLA drops `other`."""
    return jnp.where(False, other, value)  # `vmap` must batch the result if it batches `other`


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))


@custom_vmap
def in_any_task(flag: Array) -> Array:
    """Under `vmap`, whether any task's flag is set. So a `cond` or a loop stays unbatched."""
    return flag


in_any_task.def_vmap(lambda size, batched, flags: (in_any_task(flags.any()), False))


def norm(vector: Array) -> Array:
    """The Euclidean length. It rescales first, so that the squares cannot overflow or vanish."""
    largest = jax.lax.stop_gradient(jnp.abs(vector).max(initial=0))
    return largest * jnp.linalg.norm(divide(vector, largest))


def power_of_two(size: Array) -> Array:
    """The power of two at or below each size. Dividing by it rescales with no rounding.

    It is the size with the bits of its mantissa cleared, or ½ if that is 0 or not finite.
    """
    whole = np.dtype(f"uint{8 * size.dtype.itemsize}")
    exponent = np.array(np.inf, size.dtype).view(whole)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(size), whole) & exponent
    power = jax.lax.bitcast_convert_type(bits, size.dtype)
    return jnp.where((bits == 0) | (bits == exponent), 0.5, power)


def gram_schmidt(rows: Array) -> tuple[Array, Array]:
    """Orthonormal rows Q and a lower triangle L, with `rows` = L·Q.

    It is all products, which batch on any device, where a tall QR or SVD runs one matrix at a time.
    L is as accurate as QR's, and Q is orthogonal to within the condition number times the rounding.
    """
    count, units = len(rows), power_of_two(jnp.abs(rows).max(axis=1, keepdims=True))

    def remove(rows: Array, index: Array) -> tuple[Array, Array]:
        squares = jnp.sum(rows[index] ** 2)
        length = jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
        unit, place = divide(rows[index], length), jnp.arange(count)
        shares = jnp.where(place > index, matmul(rows, unit), 0)
        rows = (rows - shares[:, None] * unit[None]).at[index].set(unit)
        return rows, shares.at[index].set(length)

    q, columns = jax.lax.scan(remove, rows / units, jnp.arange(count))
    return q, units * columns.T


def random_frame(key: PRNGKeyArray, dim: int, rank: int, dtype: DTypeLike) -> Array:
    """Uniformly random orthonormal columns. The second pass mends the first one's rounding."""
    return gram_schmidt(gram_schmidt(jax.random.normal(key, (dim, rank), dtype).T)[0])[0].T


def where_rows(flags: Array, values: Array, other: Array | float) -> Array:
    """`jnp.where`, with flags that line up with the first axes of the values and not the last."""
    return jnp.where(jnp.expand_dims(flags, range(flags.ndim, values.ndim)), values, other)
