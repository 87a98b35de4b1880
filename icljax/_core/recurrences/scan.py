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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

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
        at, by = (fixed, carry, x), (d_fixed, d_carry, d_x)
        return jax.jvp(lambda *at: turn(*at, found)[0], at, by)[1]

    def step(index: Array, so_far: tuple) -> tuple:
        d_carry, d_xs, d_x, d_ys = so_far
        d_xs, d_x = _move(d_xs, d_x, index, put=False)
        d_carry, d_y = change(index, d_carry, d_x)
        return d_carry, d_xs, d_x, _move(d_ys, d_y, index, put=True)[0]

    start = d_carry, d_xs, *jax.tree.map(jnp.zeros_like, (_get(xs, 0), result[1]))
    d_last, *_, d_ys = jax.lax.fori_loop(0, len(jax.tree.leaves(xs)[0]), step, start)
    return result, (d_last, d_ys)


def _get(stacks: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, keepdims=False), stacks)


def _set(stacks: PyTree, rows: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda *a: jax.lax.dynamic_update_index_in_dim(*a, index, 0), stacks, rows)


def _move(stacks: PyTree, rows: PyTree, index: Array, put: bool) -> tuple[PyTree, PyTree]:
    """Puts a row in each stack, or takes one from it. Each of those is the other's transpose.

    That holds in a loop which visits each row once. JAX cannot assume so, and transposes `_get`
    into a sum of whole stacks, which would make the backward pass quadratic.
    """
    moved = jax.tree.map(lambda *both: _MOVE.bind(*both, index, put=put, axis=0), stacks, rows)
    return tuple(jax.tree.transpose(jax.tree.structure(stacks), None, moved))


def _moved(stack: Array, row: Array, index: Array, put: bool, axis: int) -> list[Array]:
    if put:
        return [jax.lax.dynamic_update_index_in_dim(stack, row, index, axis), jnp.zeros_like(row)]
    return [stack, jax.lax.dynamic_index_in_dim(stack, index, axis, keepdims=False)]


def _move_jvp(primals: tuple, tangents: tuple, **options: int) -> tuple[list, list]:
    changes = map(ad.instantiate_zeros, tangents[:2])
    return _MOVE.bind(*primals, **options), _MOVE.bind(*changes, primals[2], **options)


def _move_transpose(pulls: list, *given: Array, put: bool, axis: int) -> list:
    back = _MOVE.bind(*map(ad.instantiate_zeros, pulls), given[2], put=not put, axis=axis)
    pairs = zip([*back, None], given, strict=True)
    return [pull if ad.is_undefined_primal(each) else None for pull, each in pairs]


def _move_batch(given: tuple, axes: tuple, put: bool, axis: int) -> tuple[list, list]:
    size = next(a.shape[each] for a, each in zip(given, axes, strict=True) if each is not None)
    both = (batching.bdim_at_front(given[i], axes[i], size) for i in (0, 1))
    return _MOVE.bind(*both, given[2], put=put, axis=axis + 1), [0, 0]


_MOVE = Primitive("move_row")
_MOVE.multiple_results = True
_MOVE.def_impl(_moved)
_MOVE.def_abstract_eval(lambda stack, row, index, **_: [stack, row])
mlir.register_lowering(_MOVE, mlir.lower_fun(_moved))
ad.primitive_jvps[_MOVE], ad.primitive_transposes[_MOVE] = _move_jvp, _move_transpose
batching.primitive_batchers[_MOVE] = _move_batch
