"""A scan that reads its inputs and writes its outputs where they lie.

Under `vmap`, `lax.scan` first copies each array to put the scanned axis in front, and its backward
pass keeps every value of every turn. For a recurrence, those copies take as long as the arithmetic.
This scan indexes the arrays in place and keeps only the carries, and its derivative runs each turn
again. The tangents do go through `lax.scan`, since the transpose of indexing would be quadratic.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core.types import PyTree


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def scan(turn: Callable, fixed: PyTree, carry: PyTree, xs: PyTree) -> tuple[PyTree, PyTree]:
    """As `lax.scan`, for `turn(fixed, carry, x, found) -> (carry, y), found`.

    `found` is whatever is too dear to work out twice. A turn gets None at first, and its own result
    when it is run again. It must not close over any array.
    """
    return _forward(turn, fixed, carry, xs)[0]


def _forward(turn: Callable, fixed: PyTree, carry: PyTree, xs: PyTree) -> tuple[tuple, tuple]:
    """Also returns the carry before each turn, and what the turn found."""
    count = len(like := jax.tree.leaves(xs)[0])
    (_, y), found = jax.eval_shape(turn, fixed, carry, _get(xs, 0), None)

    def step(index: Array, so_far: tuple) -> tuple:
        carry, stacks = so_far
        (after, y), found = turn(fixed, carry, _get(xs, index), None)
        return after, _set(stacks, (y, carry, found), index)

    def stack(row: Array) -> Array:
        return jnp.zeros_like(like, row.dtype, (count, *row.shape))

    start = carry, jax.tree.map(stack, (y, carry, found))
    last, (ys, *kept) = jax.lax.fori_loop(0, count, step, start)
    return (last, ys), tuple(kept)


@scan.defjvp
def _scan_jvp(turn: Callable, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (fixed, _, xs), (d_fixed, d_carry, d_xs) = primals, tangents
    result, kept = _forward(turn, *primals)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def change(d_carry: PyTree, each: tuple) -> tuple:
        (carry, found), x = _get((kept, xs), each[0])
        at, by = (fixed, carry, x), (d_fixed, d_carry, each[1])
        return jax.jvp(lambda *at: turn(*at, found)[0], at, by)[1]

    return result, jax.lax.scan(change, d_carry, (jnp.arange(len(jax.tree.leaves(xs)[0])), d_xs))


def _get(stacks: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, keepdims=False), stacks)


def _set(stacks: PyTree, rows: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda *a: jax.lax.dynamic_update_index_in_dim(*a, index, 0), stacks, rows)
