"""Which columns of a design are independent, whatever their units.

Gram–Schmidt drops a column once what remains of it is no larger than its own rounding error. The
order of the columns matters. If the solution is unique, the least dependent column goes first.

A ridge, or the choice of the shortest solution, depends on the user's units. Then the longest
column goes first (Hough and Vavasis, SIAM J. Matrix Anal. Appl. 18, 1997), so that a long column is
never written as a combination of short ones.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from icljax._core.numerics import divide, epsilon, matmul, power_of_two


class Columns(NamedTuple):
    """The result of `orthogonalize`. It has no derivative.

    Attributes:
        basis: The columns of x·basis are orthonormal where `independent`, and 0 elsewhere.
        independent: Whether the column was kept.
        lengths: The norms of x's columns.
        turn: The step at which each column was kept or dropped.
    """

    basis: Float[Array, "d d"]
    independent: Bool[Array, " d"]
    lengths: Float[Array, " d"]
    turn: Int[Array, " d"]

    def remainders(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """The part of each dropped column that the others do not span, or 0 if there is none.

        That part is smaller than the rounding of an ordinary product. So each factor is split into
        its leading bits, whose product is exact, and the rest.
        """
        units, eps = power_of_two(jnp.abs(x).max(axis=0)), epsilon(x)
        mixes = jnp.where(self.independent[None], 0, self.basis * units[:, None])
        x, mixes = x / units[None], mixes / power_of_two(jnp.abs(mixes).sum(axis=0))[None]
        grid = 2.0 ** (jnp.finfo(x.dtype).nmant // 2 - 1)
        coarse, rough = (jnp.round(a * grid) / grid for a in (x, mixes))
        left = matmul(coarse, rough) + (matmul(x - coarse, mixes) + matmul(coarse, mixes - rough))
        basis = jnp.where(self.independent[None], self.basis * units[:, None], 0)
        white, lengths = matmul(x, basis), self.lengths / units
        noise = eps * matmul(lengths, jnp.abs(basis)).max() * jnp.linalg.norm(left, axis=0)
        noise += eps * matmul(lengths, jnp.abs(mixes)) * math.sqrt(len(units)) / grid
        for _ in range(2):  # the mixes' own rounding leaves a part that the kept columns span
            left -= matmul(white, matmul(white.T, left))
        return jnp.where(jnp.linalg.norm(left, axis=0)[None] > 4 * noise[None], left, 0)


def orthogonalize(x: Float[Array, "n d"], most: Int[Array, ""], penalty: Array) -> Columns:
    """Keeps at most `most` columns, for a fit that adds penalty·|w|² to the sum of squares."""
    (x, penalty), dim = jax.lax.stop_gradient((x, penalty)), x.shape[1]
    units = power_of_two(jnp.abs(x).max(axis=0))
    scaled = x.T / units[:, None]
    lengths = jnp.linalg.norm(scaled, axis=1)

    def sweep(priority: Array, steps: int | Array) -> Columns:
        def take(step: Array, state: tuple) -> tuple:
            rows, mixes, kept, left, turn = state
            size = jnp.linalg.norm(rows, axis=1)
            left &= (size > epsilon(x) * matmul(jnp.abs(mixes), lengths)) & (step < most)
            pivot = jnp.argmax(jnp.where(left, size * priority, -1))
            chosen = left & (jnp.arange(dim) == pivot)
            turn, kept, left = jnp.where(left, step, turn), kept | chosen, left & ~chosen
            scale = jnp.where(chosen, size, 1)[:, None]
            rows, mixes = rows / scale, mixes / scale
            for _ in range(2):  # the second pass removes the rounding of the first's long sums
                shares = jnp.where(left, matmul(rows, rows[pivot]), 0)[:, None]
                rows, mixes = (a - shares * a[pivot][None] for a in (rows, mixes))
            return rows, mixes, kept, left, turn

        none, never = jnp.zeros_like(units, bool), jnp.full_like(units, -1, int)
        start = (scaled, jnp.diag(jnp.ones_like(units)), none, ~none, never)
        _, mixes, kept, _, turn = jax.lax.fori_loop(0, steps, take, start)
        basis = mixes.T * jnp.where(kept, 1, units)[None] / units[:, None]
        return Columns(basis, kept, lengths * units, turn)

    if len(x) < dim:
        return sweep(units, len(x))
    found = sweep(divide(jnp.ones_like(lengths), lengths), dim)
    unique = (found.independent | (lengths == 0)).all()
    widest = jnp.abs(found.basis).max(where=found.independent[None], initial=0)
    free = unique & (jnp.sqrt(penalty) * widest <= 1)
    again = sweep(units, jnp.where(free, 0, dim))
    return jax.tree.map(lambda a, b: jnp.where(free, a, b), found, again)
