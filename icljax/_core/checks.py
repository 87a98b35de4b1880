"""Argument checks. Values are checked when they are known, and shapes always."""

import operator
from collections.abc import Callable, Collection
from types import UnionType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core.types import Numbers


def is_traced(tree: object) -> bool:
    """Whether JAX is tracing any leaf, so that it has no value yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def known(value: object) -> np.ndarray | None:
    """The value as a NumPy array, or None while JAX is tracing it."""
    return None if is_traced(value) else np.asarray(value)


def real(name: str, value: object) -> Array:
    """Converts numbers, lists and arrays of real numbers to an array."""
    try:
        plain = isinstance(value, jax.Array | float) or is_traced(value)
        array = jnp.asarray(value if plain else _without_overflow(np.asarray(value)))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be a rectangular array of real numbers; got {type(value).__name__} "
            f"({str(error).splitlines()[0]})"
        ) from None
    if jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be real, but it has dtype {array.dtype}.")
    return array


def _without_overflow(array: np.ndarray) -> np.ndarray:
    """Turns integers into floats if JAX's 32 bits would wrap them, as with times in ms."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else None
    return array.astype(float) if narrow and (array.astype(narrow) != array).any() else array


def floats(name: str, value: object) -> Array:
    """As `real`, with integers turned into floats."""
    array = real(name, value)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _numbers(name: str, value: object, ndim: int, must_be: str, test: Callable) -> Array:
    array = floats(name, value)
    if array.ndim > ndim:
        wanted = ("a single number", "a number or a vector", "at most a matrix")[ndim]
        raise ValueError(
            f"{name} must be {wanted}, but it has shape {array.shape}. Use jax.vmap for a batch."
        )
    concrete = known(value)
    if concrete is not None and not np.all(np.isfinite(concrete) & test(concrete)):
        raise ValueError(f"{name} must be {must_be}; got {value}.")
    return array


def finite(name: str, value: object, ndim: int = 0) -> Array:
    return _numbers(name, value, ndim, "finite", lambda v: True)


def positive(name: str, value: object, ndim: int = 0) -> Array:
    return _numbers(name, value, ndim, "positive and finite", lambda v: v > 0)


def nonnegative(name: str, value: object, ndim: int = 0) -> Array:
    return _numbers(name, value, ndim, "finite and at least 0", lambda v: v >= 0)


def share(name: str, value: object, ndim: int = 0) -> Array:
    return _numbers(name, value, ndim, "from 0 to 1", lambda v: (v >= 0) & (v <= 1))


def weights(value: object, count: int) -> Array:
    value = [1.0] * count if value is None else value
    array, concrete = nonnegative("weights", value, ndim=1), known(value)
    if array.shape != (count,) or (concrete is not None and not concrete.any()):
        raise ValueError(f"weights must be {count} numbers, not all 0; got {value}.")
    return array


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Checks an argument that sets a shape."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    try:
        number = operator.index(value) if hasattr(value, "__index__") else None
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    return number


def key(value: object) -> None:
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not typed and not (dtype == np.uint32 and shape == (2,)):
        got = type(value).__name__ if dtype is None else f"an array of {dtype} with shape {shape}"
        raise ValueError(f"key must be one random key, such as jax.random.key(0); got {got}.")


def one_of(name: str, value: object, options: Collection) -> None:
    if value not in tuple(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")


def instance(name: str, value: object, kind: type | UnionType, example: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {example}; got {type(value).__name__}.")


def column(name: str, value: object, shape: tuple[int, ...], reason: str) -> Array:
    """Converts one number per point, given flat or as a column, to `shape`."""
    array = real(name, value)
    if array.shape not in (shape, (*shape, 1)):
        raise ValueError(f"{name} has shape {array.shape}, but {reason}, so it must be {shape}.")
    return array.reshape(shape)


def labels(name: str, value: object, shape: tuple[int, ...], reason: str) -> Array:
    """As `column`, but there may also be a vector of two or more numbers for each point."""
    array = real(name, value)
    if array.ndim > len(shape) and array.shape[:-1] == shape and array.shape[-1] > 1:
        return array
    return column(name, array, shape, reason)


def boolean(name: str, value: object) -> Array:
    """Converts a mask of booleans, or of zeros and ones."""
    array, concrete = real(name, value), known(value)
    if array.dtype != bool and concrete is not None and not np.isin(concrete, (0, 1)).all():
        raise ValueError(f"{name} must hold True and False (or 1 and 0), not indices or weights.")
    return array.astype(bool)


def per_dimension(name: str, value: Numbers, dim: int) -> Array:
    """Reads one number, or one for each dimension."""
    array = jnp.asarray(value)
    if array.shape not in ((), (1,), (dim,)):
        raise ValueError(
            f"{name} has shape {array.shape}, but the inputs have {dim} dimension(s). "
            "Give one number, or one per dimension."
        )
    return jnp.broadcast_to(array, dim)
