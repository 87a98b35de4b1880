"""Running a user's function on the spot, to find out how it behaves before it is trusted."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import hardware, spread
from icljax._core.types import PyTree


def run_now(function: Callable, *arguments: PyTree) -> PyTree | None:
    """`function(*arguments)` as NumPy arrays, even while `jit` or `vmap` is tracing the caller.

    An argument that is being traced has no value yet, so `made_up` numbers take its place. The
    result is None if the function itself closes over such a value.
    """
    leaves, structure = jax.tree.flatten(arguments)
    traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

    def with_stand_ins(known: list) -> PyTree:
        filled = [made_up(traced[i]) if i in traced else leaf for i, leaf in enumerate(known)]
        with hardware.using(devices=(), shard=False, tasks=1, kernel=None):
            return function(*jax.tree.unflatten(structure, filled))

    known = [None if i in traced else leaf for i, leaf in enumerate(leaves)]
    with jax.default_matmul_precision("highest"):
        program = jax.jit(with_stand_ins)
        if is_traced(jax.make_jaxpr(program)(known).consts):
            return None
        # A compiled program runs when it is called, where a jitted one would join the trace.
        return jax.tree.map(spread.whole, program.lower(known).compile()(known))


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def made_up(like: Array) -> Array:
    """Numbers that could serve as weights. A vector's are positive, since it may hold scales."""
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0, impl=jax.random.key_impl(like)), like.shape)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return jnp.ones(like.shape, like.dtype)
    if like.ndim < 2:
        return (0.75 + irregular(like.shape) / 4).astype(like.dtype)
    return (irregular(like.shape) / math.sqrt(max(like.shape[-2], 1))).astype(like.dtype)


def irregular(shape: tuple[int, ...]) -> Array:
    """Numbers from −1 to 1 with no pattern. They compile far faster than random ones."""
    return jnp.cos((spread.flat_index(shape) % 1009 + 1).astype(jnp.float32) ** 2)
