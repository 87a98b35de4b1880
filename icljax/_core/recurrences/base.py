"""What the rules share: the plain recurrence that defines each, and the loop over chunks."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.numerics import where_rows
from icljax._core.pytree import Pytree
from icljax._core.types import PyTree


class Rows(NamedTuple):
    """What each token writes to the state."""

    k: Float[Array, "*n d"]
    v: Float[Array, "*n w"]
    rate: Float[Array, " *n"]
    decay: Float[Array, " *n"]


class Recurrence(Pytree):
    """A rule for one head. `step` and `read` define it, and `chunk` does both for many tokens."""

    chunk_size = 64

    def checked(self, state: PyTree, d: int, w: int, like: Array) -> PyTree:
        """A user's first state, or zeros for None, for keys of d columns and values of w."""
        if state is None:
            return jnp.zeros_like(like, shape=(d, w))
        if (state := checks.real("state", state)).shape != (d, w):
            raise ValueError(f"state must have shape {d, w}; got {state.shape}.")
        return state.astype(like.dtype)

    def step(self, state: PyTree, row: Rows) -> PyTree:
        """The state after one more token."""
        raise NotImplementedError

    def read(self, state: PyTree, q: Float[Array, "m d"]) -> Float[Array, "m w"]:
        """What each query gets from one state."""
        raise NotImplementedError

    def chunk(self, state: PyTree, q: Array, rows: Rows) -> tuple[PyTree, Array]:
        """The state after these tokens, and what each query reads just after its own token."""
        raise NotImplementedError


def ignoring(hidden: Bool[Array, " n"], rows: Rows) -> Rows:
    """With the hidden tokens, which may hold anything, changed to leave the state as it is."""
    return Rows(*(where_rows(~hidden, *each) for each in zip(rows, (0, 0, 0, 1), strict=True)))


@functools.partial(jax.jit, static_argnames="fast")
def along(
    rule: Recurrence, state: PyTree, q: Array | None, rows: Rows, fast: bool
) -> tuple[PyTree, Float[Array, "n w"]]:
    """Runs a whole sequence, a token at a time or, if `fast`, a chunk at a time.

    With no queries, only the state is of use.
    """
    q = jnp.zeros_like(rows.k) if q is None else q

    def token(state: PyTree, each: tuple[Array, Rows]) -> tuple[PyTree, Array]:
        state = rule.step(state, each[1])
        return state, rule.read(state, each[0][None])[0]

    if not fast or len(q) < 2:
        return jax.lax.scan(token, state, (q, rows))
    n, size = len(q), min(rule.chunk_size, 1 << (len(q) - 1).bit_length())

    def chunked(array: Array, fill: float = 0) -> Array:
        edges = [(0, -n % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, edges, constant_values=fill).reshape(-1, size, *array.shape[1:])

    def chunk(state: PyTree, each: tuple[Array, Rows]) -> tuple[PyTree, Array]:
        # A chunk's products would carry a NaN to the tokens before it, so it is put back later.
        q, rows = each
        sound = jnp.isfinite(jnp.column_stack(rows)).all(axis=1)
        state, out = rule.chunk(state, q, ignoring(~sound, rows))
        state = jax.tree.map(lambda a: jnp.where(sound.all(), a, jnp.nan), state)
        return state, where_rows(jnp.cumsum(~sound) == 0, out, jnp.nan)

    chunks = chunked(q), Rows(*map(chunked, rows, (0, 0, 0, 1)))
    state, out = jax.lax.scan(chunk, state, chunks)
    return state, jax.lax.collapse(out, 0, 2)[:n]
