"""Ridge regression at every token: H and G are linear attention's sums of k·kᵀ and k·vᵀ.

A query reads Gᵀx, where (H + penalty)·x = q. The penalty does not decay, so neighbouring tokens'
matrices differ by more than a low rank, and each token has a system of its own. A chunk solves all
of its systems together by conjugate gradients, in which a product by H is linear attention.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks, hardware
from icljax._core.linalg import cholesky, cholesky_solve
from icljax._core.numerics import divide, epsilon, matmul, where_rows
from icljax._core.recurrences.base import Recurrence, Rows
from icljax._core.recurrences.linear import Linear, added, collected
from icljax._core.recurrences.triangles import Fading
from icljax._core.types import Numbers, PyTree

Sums: TypeAlias = tuple[Float[Array, "d d"], Float[Array, "d w"]]  # H and G
_SINGULAR = 16  # a matrix with a unit diagonal, and a curvature below this many roundings
_MOST_LOST = 0.01  # the share of a solution that rounding may decide


def checked_penalty(penalty: Numbers) -> Array:
    if (array := checks.finite("penalty", penalty, 2)).ndim < 2:
        return checks.positive("penalty", penalty, 1)
    if array.shape != array.shape[::-1]:
        raise ValueError(f"A penalty that is a matrix must be square; got shape {array.shape}.")
    if (known := checks.known(penalty)) is not None and np.linalg.eigvalsh(known + known.T)[0] <= 0:
        raise ValueError(f"penalty must be positive definite; got {penalty}.")
    return array


class Ridge(Recurrence):
    """The penalty is a number, a matrix, or a matrix's diagonal."""

    penalty: Array

    def checked(self, state: PyTree, d: int, w: int, like: Array) -> Sums:
        if self.penalty.shape not in ((), (d,), (d, d)):
            raise ValueError(
                f"penalty must be a number, or have shape ({d},) or ({d}, {d}); got "
                f"{self.penalty.shape}."
            )
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ValueError(f"state must be the pair (H, G), of shapes {d, d} and {d, w}.")
        gram, cross = state or (None, None)
        gram = super().checked(gram, d, d, like)
        return (gram + gram.T) / 2, super().checked(cross, d, w, like)

    def _matrix(self, d: int) -> Float[Array, "d d"]:
        if self.penalty.ndim == 2:
            return (self.penalty + self.penalty.T) / 2
        return jnp.diag(jnp.broadcast_to(self.penalty, d))

    @hardware.exact
    def step(self, state: Sums, row: Rows) -> Sums:
        return Linear().step(state[0], row._replace(v=row.k)), Linear().step(state[1], row)

    @hardware.exact
    def read(self, state: Sums, q: Array) -> Array:
        matrix = state[0] + self._matrix(q.shape[1])
        diagonal = jnp.diag(matrix)
        pivots = jnp.diag(cholesky(jax.lax.stop_gradient(matrix))) ** 2
        sound = (pivots > _SINGULAR * epsilon(q) * diagonal).all()
        factor = cholesky(jnp.where(sound, matrix, jnp.eye(len(matrix), dtype=q.dtype)))
        x = cholesky_solve(factor, q.T).T
        return where_rows(sound & _has_digits(diagonal[None], q, x), matmul(x, state[1]), jnp.nan)

    @hardware.exact
    def chunk(self, state: Sums, q: Array, rows: Rows) -> tuple[Sums, Array]:
        (k, v, rate, _), fading, (gram, cross) = rows, Fading.of(rows.decay), state
        keys, values = (fading, gram, k, rate[:, None] * k), (fading, cross, k, rate[:, None] * v)
        penalty, full = self._matrix(q.shape[1]), self.penalty.ndim == 2

        def times(x: Array) -> Array:
            return collected(*keys, x) + (
                matmul(x, penalty) if full else x * jnp.diag(penalty)[None]
            )

        diagonal = fading.of_state[:, None] * jnp.diag(gram)[None]
        diagonal += matmul(fading.between, rate[:, None] * k**2)
        diagonal += jnp.diag(penalty)[None]
        diagonal = jax.lax.stop_gradient(diagonal)
        x, solved = jax.lax.custom_linear_solve(
            times, q, lambda *given: _solve(diagonal, *given), symmetric=True, has_aux=True
        )
        sound = (solved > 0) & _has_digits(diagonal, q, x)
        return (added(*keys), added(*values)), where_rows(sound, collected(*values, x), jnp.nan)


def _has_digits(diagonal: Array, q: Array, x: Array) -> Bool[Array, " m"]:
    """Whether rounding each entry of the matrix moves xᵀ·matrix·x by only a small share."""
    size = jnp.abs(q).max(axis=1, keepdims=True, initial=0)
    q, x = divide(q, size), divide(x, size)
    return epsilon(q) * _dot(diagonal * x, x)[:, 0] <= _MOST_LOST * _dot(q, x)[:, 0]


def _dot(a: Array, b: Array) -> Float[Array, "m 1"]:
    return jnp.sum(a * b, axis=1, keepdims=True)


class _Search(NamedTuple):
    steps: Array
    x: Array
    residual: Array
    direction: Array
    size: Array
    broken: Array


def _solve(diagonal: Array, times: Callable, sides: Array) -> tuple[Array, Array]:
    """Conjugate gradients on each row's own system, scaled to have a unit diagonal.

    A row stops when its residual is down to rounding, so no row's result depends on another's. The
    second result is 0 for a row whose matrix is singular to rounding, or that never got that far.
    """
    scale, eps = jax.lax.rsqrt(diagonal), epsilon(sides)
    unit = jnp.abs(scale * sides).max(axis=1, keepdims=True, initial=0)
    first = divide(scale * sides, unit)
    goal = eps**2 * _dot(first, first)

    def is_open(at: _Search) -> Array:
        return (at.size > goal) & ~at.broken

    def step(at: _Search) -> _Search:
        pushed = scale * times(scale * at.direction)
        curvature = _dot(at.direction, pushed)
        flat = ~(curvature > _SINGULAR * eps * _dot(at.direction, at.direction))
        moves = is_open(at) & ~flat
        length = jnp.where(moves, at.size / curvature, 0)
        residual = at.residual - length * pushed
        size = _dot(residual, residual)
        direction = residual + jnp.where(moves, size / at.size, 0) * at.direction
        broken = at.broken | (is_open(at) & flat)
        return _Search(
            at.steps + 1, at.x + length * at.direction, residual, direction, size, broken
        )

    # Rounding makes it take more than d steps when the eigenvalues are spread widely.
    most = 100 + 30 * sides.shape[1]
    zeros, size = jnp.zeros_like(first), _dot(first, first)
    start = _Search(jnp.array(0), zeros, first, first, size, jnp.zeros_like(size, bool))
    end = jax.lax.while_loop(lambda at: is_open(at).any() & (at.steps < most), step, start)
    return end.x * scale * unit, ((end.size <= goal) & ~end.broken)[:, 0].astype(sides.dtype)
