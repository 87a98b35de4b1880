"""A scan that reads its inputs and writes its outputs where they lie.

Under `vmap`, `lax.scan` first copies each array to put the scanned axis in front, and its backward
pass keeps every value of every turn. For a recurrence, those copies take as long as the arithmetic.
This scan indexes the arrays in place and keeps only the carries, and its derivative runs each turn
again.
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
    def change(index: Array, d_carry: PyTree, d_x: PyTree) -> tuple:
        (carry, found), x = _get((kept, xs), index)
        return jax.jvp(lambda *at: turn(*at, found)[0], (fixed, carry, x), (d_fixed, d_carry, d_x))[
            1
        ]

    def step(index: Array, so_far: tuple) -> tuple:
        d_carry, d_xs, d_x, d_ys = so_far
        d_xs, d_x = _move(_take, _leave, index, d_xs, d_x)
        d_carry, d_y = change(index, d_carry, d_x)
        return d_carry, d_xs, d_x, _move(_leave, _take, index, d_ys, d_y)[0]

    start = d_carry, d_xs, *jax.tree.map(jnp.zeros_like, (_get(xs, 0), result[1]))
    d_last, *_, d_ys = jax.lax.fori_loop(0, len(jax.tree.leaves(xs)[0]), step, start)
    return result, (d_last, d_ys)


def _move(way: Callable, back: Callable, index: Array, stacks: PyTree, rows: PyTree) -> tuple:
    """Applies `way` to each stack and its row, and tells JAX that its transpose is `back`.

    JAX's own transpose of taking a row is a sum of whole stacks, so the backward pass would be
    quadratic. As each row is visited once, it is enough to leave the row there. Of JAX's ways to
    state a transpose, only `custom_linear_solve` works under `vmap`.
    """

    def one(*both: Array) -> tuple:
        ways = (lambda _, both, f=f: f(index, *both) for f in (way, back))
        return jax.lax.custom_linear_solve(lambda both: both, both, *ways)

    return jax.tree.transpose(jax.tree.structure(stacks), None, jax.tree.map(one, stacks, rows))


def _take(index: Array, stack: Array, _: Array) -> tuple[Array, Array]:
    return stack, _get(stack, index)


def _leave(index: Array, stack: Array, row: Array) -> tuple[Array, Array]:
    return _set(stack, row, index), jnp.zeros_like(row)


def _get(stacks: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, keepdims=False), stacks)


def _set(stacks: PyTree, rows: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda *a: jax.lax.dynamic_update_index_in_dim(*a, index, 0), stacks, rows)
