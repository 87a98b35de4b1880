"""The delta rule: S ← decay·S, and then S ← S + rate·k·(v − Sᵀk)ᵀ, read as Sᵀq.

It is linear attention whose values are the errors rate·(v − Sᵀk). Within a chunk each error depends
on those before it, so together they solve a triangular system.
"""

import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import matmul
from icljax._core.recurrences.base import Rows
from icljax._core.recurrences.linear import Linear, added, collected
from icljax._core.recurrences.triangles import Fading, inverse, solve


class Delta(Linear):
    def step(self, state: Array, row: Rows) -> Array:
        return super().step(state, row._replace(v=row.v - row.decay * matmul(row.k, state)))

    def chunk(self, state: Array, q: Array, rows: Rows, found: Array | None) -> tuple[tuple, Array]:
        (k, v, rate, _), fading = rows, Fading.of(rows.decay)
        overlaps = jnp.tril(rate[:, None] * fading.between * matmul(k, k.T), -1)
        errors = rate[:, None] * (v - fading.of_state[:, None] * matmul(k, state))
        found = inverse(overlaps) if found is None else found
        sums = fading, state, k, solve(overlaps, found, errors)
        return (added(*sums), collected(*sums, q)), found
