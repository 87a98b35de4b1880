"""Linear attention with decay: S ← decay·S + rate·k·vᵀ, read as Sᵀq."""

import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import matmul
from icljax._core.recurrences.base import Recurrence, Rows
from icljax._core.recurrences.triangles import Fading
from icljax._core.types import PyTree


class Linear(Recurrence):
    def step(self, state: Array, row: Rows) -> Array:
        return row.decay * state + jnp.outer(row.k, row.rate * row.v)

    def read(self, state: Array, q: Array) -> Array:
        return matmul(q, state)

    def chunk(self, state: Array, q: Array, rows: Rows, found: PyTree) -> tuple[tuple, PyTree]:
        sums = Fading.of(rows.decay), state, rows.k, rows.rate[:, None] * rows.v
        return (added(*sums), collected(*sums, q)), None


def added(fading: Fading, state: Array, k: Array, v: Array) -> Array:
    """The state at the end of a chunk whose tokens each add k·vᵀ."""
    return fading.of_state[-1] * state + matmul(k.T, fading.between[-1][:, None] * v)


def collected(fading: Fading, state: Array, k: Array, v: Array, q: Array) -> Array:
    """What each query reads, just after its own token has added k·vᵀ."""
    earlier = fading.of_state[:, None] * matmul(q, state)
    return earlier + matmul(fading.between * matmul(q, k.T), v)
