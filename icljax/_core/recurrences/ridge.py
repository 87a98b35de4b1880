"""Ridge regression at every token: H and G are linear attention's sums of k·kᵀ and k·vᵀ.

A query reads Gᵀx, where (H + penalty)·x = q. The penalty does not decay, so neighbouring tokens'
matrices differ by more than a low rank, and each token has a system of its own. A chunk solves all
of its systems together by conjugate gradients, in which a product by H is linear attention.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks, hardware
from icljax._core.linalg import cholesky, cholesky_solve
from icljax._core.numerics import divide, epsilon, in_any_task, matmul, where_rows
from icljax._core.recurrences.base import Recurrence, Rows
from icljax._core.recurrences.linear import collected
from icljax._core.recurrences.triangles import Fading
from icljax._core.types import Numbers, PyTree

_SINGULAR = 16  # a matrix with a unit diagonal, and a curvature below this many roundings
_MOST_LOST = 0.01  # the share of a solution, or of a result, that rounding may decide
_RUN = 8  # tokens that one product sums; if a key repeats, the error grows with their number


def checked_penalty(penalty: Numbers) -> Array:
    if (array := checks.finite("penalty", penalty, 2)).ndim < 2:
        return checks.positive("penalty", penalty, 1)
    if array.shape != array.shape[::-1]:
        raise ValueError(f"A penalty that is a matrix must be square; got shape {array.shape}.")
    if (known := checks.known(penalty)) is not None and np.linalg.eigvalsh(known + known.T)[0] <= 0:
        raise ValueError(f"penalty must be positive definite; got {penalty}.")
    return array


class Sums(NamedTuple):
    """H and G side by side, and what rounding has so far left out of them.

    That is added back with the next terms, as in Kahan's summation. Otherwise a long sum would lose
    digits, and the solve would magnify the loss. `weight` is the same sum of the rates alone, which
    says how much rounding the others hold.
    """

    total: Float[Array, "d d+w"]
    spare: Float[Array, "d d+w"]
    weight: Float[Array, ""]

    @property
    def parts(self) -> tuple[Float[Array, "d d"], Float[Array, "d w"]]:
        return self.total[:, : len(self.total)], self.total[:, len(self.total) :]

    def plus(self, terms: Array, rate: Array, decay: Array) -> "Sums":
        # A decay near 1 is a small change too. As a product, its rounding would build up.
        base = jnp.where(decay > 0.5, 1, decay)
        kept, terms = base * self.total, terms - (base - decay) * self.total
        terms += jax.lax.stop_gradient(decay * self.spare)
        total = kept + terms
        rest = terms - (total - kept), decay * self.weight + rate
        return Sums(total, *jax.lax.stop_gradient(rest))


class Ridge(Recurrence):
    """The penalty is a number, a matrix, or a matrix's diagonal."""

    penalty: Array

    def checked(self, state: PyTree, d: int, w: int, like: Array) -> Sums:
        if self.penalty.shape not in ((), (d,), (d, d)):
            raise ValueError(
                f"penalty must be a number, or have shape ({d},) or ({d}, {d}); got "
                f"{self.penalty.shape}."
            )
        if state is not None and not (isinstance(state, tuple | list) and len(state) in (2, 4)):
            raise ValueError(
                f"state must be the pair (H, G), of shapes {d, d} and {d, w}, or what an earlier "
                "call returned."
            )
        given = (*(state or ()), None, None, None, None)
        sized = zip(given, (d, w, d + w), strict=False)
        gram, cross, spare = (Recurrence.checked(self, part, d, size, like) for part, size in sized)
        weight = jnp.zeros_like(like, shape=()) if given[3] is None else given[3]
        weight = checks.real("state", weight).astype(like.dtype).reshape(())
        return Sums(jnp.hstack([(gram + gram.T) / 2, cross]), spare, weight)

    def shown(self, state: Sums) -> tuple[Array, ...]:
        return *state.parts, state.spare, state.weight

    def _matrix(self, d: int) -> Float[Array, "d d"]:
        if self.penalty.ndim == 2:
            return (self.penalty + self.penalty.T) / 2
        return jnp.diag(jnp.broadcast_to(self.penalty, d))

    @hardware.exact
    def step(self, state: Sums, row: Rows) -> Sums:
        terms = jnp.outer(row.k, row.rate * jnp.hstack([row.k, row.v]))
        return state.plus(terms, row.rate, row.decay)

    @hardware.exact
    def read(self, state: Sums, q: Array) -> Array:
        gram, cross = state.parts
        matrix = gram + self._matrix(q.shape[1])
        diagonal, factor = jnp.diag(matrix), cholesky(jax.lax.stop_gradient(matrix))
        sound = (jnp.diag(factor) ** 2 > _SINGULAR * epsilon(q) * diagonal).all()
        factor = jnp.where(sound, factor, jnp.eye(len(matrix), dtype=q.dtype))
        times, solve = functools.partial(matmul, matrix), lambda _, b: cholesky_solve(factor, b)
        x = jax.lax.custom_linear_solve(times, q.T, solve, symmetric=True).T
        sound &= self._has_digits(jnp.diag(gram)[None], state.weight, q, x)
        return where_rows(sound, matmul(x, cross), jnp.nan)

    @hardware.exact
    def chunk(self, state: Sums, q: Array, rows: Rows, found: PyTree) -> tuple[tuple, PyTree]:
        (k, v, rate, _), fading, (gram, cross) = rows, Fading.of(rows.decay), state.parts
        keys, values = (fading, gram, k, rate[:, None] * k), (fading, cross, k, rate[:, None] * v)
        penalty, full = self._matrix(q.shape[1]), self.penalty.ndim == 2

        def times(keys: tuple[Fading, Array, Array, Array], penalty: Array, x: Array) -> Array:
            held = matmul(x, penalty) if full else x * jnp.diag(penalty)[None]
            return collected(*keys, x) + held

        weights = fading.of_state * state.weight + matmul(fading.between, rate)
        of_keys = fading.of_state[:, None] * jnp.diag(gram)[None]
        of_keys += matmul(fading.between, rate[:, None] * k**2)
        diagonals = jax.lax.stop_gradient((of_keys, of_keys + jnp.diag(penalty)[None]))
        if found is None:
            fixed, sides = jax.lax.stop_gradient(((keys, penalty), q))
            x, solved = _solve(*diagonals, functools.partial(times, *fixed), sides)
            found = x, solved & self._has_digits(of_keys, weights[:, None], q, x)
        # The correction for a residual of 0 takes no steps, and has the solution's derivatives.
        (x, sound), system = found, functools.partial(times, keys, penalty)
        left = q - system(x)
        left -= jax.lax.stop_gradient(left)
        x += jax.lax.custom_linear_solve(
            system, left, lambda *given: _solve(*diagonals, *given)[0], symmetric=True
        )
        out = where_rows(sound, collected(*values, x), jnp.nan)
        rate = fading.between[-1] * rate
        written, runs = rate[:, None] * jnp.hstack([k, v]), range(0, len(k), _RUN)
        first, *rest = (matmul(k[i : i + _RUN].T, written[i : i + _RUN]) for i in runs)
        return (state.plus(sum(rest, first), rate.sum(), fading.of_state[-1]), out), found

    def _has_digits(self, of_keys: Array, weight: Array, q: Array, x: Array) -> Bool[Array, " m"]:
        """Whether rounding each entry of H and G moves x, and the result, by only a small share.

        The entries' errors are added up in size. They can agree in sign, as they do if a key
        repeats. `of_keys` is the diagonal of H, and `weight` is the sum of the rates.
        """
        penalty, eps = self._matrix(q.shape[1]), epsilon(q)
        size = jnp.abs(q).max(axis=1, keepdims=True, initial=0)
        q, x, trace = divide(q, size), divide(x, size), of_keys.sum(axis=1, keepdims=True)
        moved = eps * _dot(jnp.sqrt(of_keys + jnp.diag(penalty)[None]), jnp.abs(x)) ** 2
        # The result weighs each value by rate·k·x. The errors in those weights are held to a share
        # of 1, or of the usual weight q·k/|k|² if the query is so long that this is larger.
        error = eps * jnp.sqrt(weight) * _dot(jnp.sqrt(of_keys), jnp.abs(x))
        usual = jnp.sqrt(divide(weight, trace) * _dot(divide(of_keys, trace), q**2))
        small = error <= _MOST_LOST * jnp.maximum(1 / size, usual)
        # If xᵀHx stands clear of its rounding, then so do the weights, whatever their size.
        clear = _dot(q - matmul(x, penalty), x) > _SINGULAR * moved
        return ((moved <= _MOST_LOST * _dot(q, x)) & (small | clear))[:, 0]


def _dot(a: Array, b: Array) -> Float[Array, "m 1"]:
    return jnp.sum(a * b, axis=1, keepdims=True)


class _Search(NamedTuple):
    """`size` and `stride` are the squared lengths of the residual and of the direction.

    A row that has stopped has an infinite stride.
    """

    steps: Array
    x: Array
    residual: Array
    direction: Array
    size: Array
    stride: Array


def _solve(of_keys: Array, diagonal: Array, times: Callable, sides: Array) -> tuple[Array, Array]:
    """Conjugate gradients on each row's own system, scaled to have a unit diagonal.

    Each row stops by itself, when its residual is down to rounding or its matrix proves singular to
    rounding. The second result is true for the first kind. `of_keys` is the part of the diagonal
    that is not the penalty.
    """
    scale, eps = jax.lax.rsqrt(diagonal), epsilon(sides)
    unit = jnp.abs(scale * sides).max(axis=1, keepdims=True, initial=0)
    first = divide(scale * sides, unit)
    # A column that no key has used adds nothing to the result, however large the query is there.
    used = of_keys / diagonal + eps**2
    size, goal = _dot(first, first), 4 * eps**2 * _dot(used * first, first)

    def step(at: _Search) -> _Search:
        pushed = scale * times(scale * at.direction)
        curvature = _dot(at.direction, pushed)
        moves = curvature > _SINGULAR * eps * at.stride
        length = jnp.where(moves, at.size / curvature, 0)
        x, residual = at.x + length * at.direction, at.residual - length * pushed
        size = _dot(residual, residual)
        turn = jnp.where(moves, size / at.size, 0)
        direction = residual + turn * at.direction
        stride = jnp.where(moves & (size > goal), size + turn**2 * at.stride, jnp.inf)
        return _Search(at.steps + 1, x, residual, direction, size, stride)

    def goes_on(at: _Search) -> Array:
        """Rounding makes it take more than d steps when the eigenvalues are spread widely."""
        return in_any_task((at.stride < jnp.inf).any()) & (at.steps < 100 + 30 * sides.shape[1])

    stride = jnp.where(size > 0, size, jnp.inf)
    start = _Search(jnp.array(0), jnp.zeros_like(first), first, first, size, stride)
    end = jax.lax.while_loop(goes_on, step, start)
    return end.x * scale * unit, (_dot(used * end.residual, end.residual) <= goal)[:, 0]
