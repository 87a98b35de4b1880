"""Checksums of arrays, which are the same however an array is spread over devices.

A checksum is a sum of scrambled words. Unlike a hash such as SHA-256, a sum can be taken in any
order, so each device adds up its own slice and no array has to be gathered.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from icljax._core import spread
from icljax._core.types import PyTree

_Words = TypeVar("_Words", jax.Array, np.ndarray)


def of_array(array: jax.Array | np.ndarray) -> str:
    """The array's type, shape and checksum, as a checkpoint records them."""
    if isinstance(array, jax.Array):
        total = _sum_on_devices(array)
    else:
        words = array.ravel().view(f"uint{8 * min(array.itemsize, 4)}").astype(np.uint32)
        total = _scrambled(words, np.arange(words.size, dtype=np.uint32)).sum(dtype=np.uint32)
    return f"{array.dtype}{list(array.shape)}:{int(total):08x}"


@jax.jit
def of_tree(tree: PyTree) -> jax.Array:
    """One 32-bit checksum for all the arrays of a tree."""
    return _sum_on_devices(jnp.stack([_sum_on_devices(leaf) for leaf in jax.tree.leaves(tree)]))


@jax.jit
def _sum_on_devices(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * min(array.itemsize, 4)}")
    index = spread.flat_index(words.shape)
    return _scrambled(words.astype(jnp.uint32), index).sum(dtype=jnp.uint32)


def _scrambled(words: _Words, index: _Words) -> _Words:
    """MurmurHash3's finaliser. It is one to one, so a change to a single word always shows."""
    x = words ^ (index * np.uint32(0x9E3779B1))
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
