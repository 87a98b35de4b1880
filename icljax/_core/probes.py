"""Runs a user's function at once, even under `jit`, so that its behaviour can be checked."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import hardware, spread
from icljax._core.checks import is_traced
from icljax._core.types import PyTree


def run_now(function: Callable, *arguments: PyTree) -> PyTree:
    """`function(*arguments)` as NumPy arrays, even while `jit` or `vmap` is tracing the caller.

    An array that is being traced has no value yet, so `made_up` numbers take its place, whether it
    is an argument or the function closes over it.
    """
    with (
        jax.disable_jit(False),
        jax.default_matmul_precision("highest"),
        hardware.using(devices=(), shard=False, tasks=1, kernel=None),
    ):
        program, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        inputs = [*program.consts, *jax.tree.leaves(arguments)]
        known = [None if is_traced(array) else array for array in inputs]

        def run(known: list) -> list[Array]:
            filled = [made_up(a) if b is None else b for a, b in zip(inputs, known, strict=True)]
            split = len(program.consts)
            return jax.core.eval_jaxpr(program.jaxpr, filled[:split], *filled[split:])

        # A compiled program runs when it is called, where a jitted one would join the trace.
        results = jax.jit(run).lower(known).compile()(known)
    return jax.tree.unflatten(jax.tree.structure(like), map(spread.whole, results))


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
