"""What the rules share: the plain recurrence that defines each, and the loop over chunks."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks, hardware
from icljax._core.numerics import where_rows, with_derivative_of
from icljax._core.pytree import Pytree
from icljax._core.recurrences.scan import scan
from icljax._core.types import PyTree


class Rows(NamedTuple):
    """What each token writes to the state."""

    k: Float[Array, "*n d"]
    v: Float[Array, "*n w"]
    rate: Float[Array, " *n"]
    decay: Float[Array, " *n"]


class Recurrence(Pytree):
    """A rule for one head. `step` and `read` define it, and `chunk` does both for many tokens."""

    chunk_size = 32

    def checked(self, state: PyTree, d: int, w: int, like: Array) -> PyTree:
        """A user's first state, or zeros for None, for keys of d columns and values of w."""
        if state is None:
            return jnp.zeros_like(like, shape=(d, w))
        if (state := checks.real("state", state)).shape != (d, w):
            raise ValueError(f"state must have shape {d, w}; got {state.shape}.")
        return state.astype(like.dtype)

    def shown(self, state: PyTree) -> PyTree:
        """A state in the form that `checked` takes."""
        return state

    def step(self, state: PyTree, row: Rows) -> PyTree:
        """The state after one more token."""
        raise NotImplementedError

    def read(self, state: PyTree, q: Float[Array, "m d"]) -> Float[Array, "m w"]:
        """What each query gets from one state."""
        raise NotImplementedError

    def chunk(self, state: PyTree, q: Array, rows: Rows, found: PyTree) -> tuple[tuple, PyTree]:
        """The state after these tokens, and what each query reads just after its own token.

        `found`, which it also returns, is as in `scan`.
        """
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
    # Under `shard_map`, this makes every array vary over the devices that any of them does.
    zero = sum(jnp.zeros_like(a, q.dtype, ()) for a in jax.tree.leaves((rule, state, q, rows)))
    rule, state, q, rows = jax.tree.map(lambda a: a + zero, (rule, state, q, rows))

    def token(state: PyTree, each: tuple[Array, Rows]) -> tuple[PyTree, Array]:
        state = rule.step(state, each[1])
        return state, rule.read(state, each[0][None])[0]

    if not fast or len(q) < 2:
        return jax.lax.scan(token, state, (q, rows))
    n, size = len(q), min(rule.chunk_size, 1 << (len(q) - 1).bit_length())

    def chunked(array: Array, fill: float = 0) -> Array:
        edges = [(0, -n % size)] + [(0, 0)] * (array.ndim - 1)
        padded = jnp.pad(array, edges, constant_values=fill)
        return padded.reshape(len(padded) // size, size, *array.shape[1:])

    finite = jnp.isfinite(rows.k.sum(axis=1) + rows.v.sum(axis=1))
    rows = rows._replace(rate=jnp.where(finite, rows.rate, jnp.nan))
    chunks = chunked(q), Rows(*map(chunked, rows, (0, 0, 0, 1)))
    # JAX traces a derivative later, when the model's setting is no longer in force.
    state, out = scan(hardware.pinned(_chunk, **hardware.setting()._asdict()), rule, state, chunks)
    return state, jax.lax.collapse(out, 0, 2)[:n]


def _chunk(rule: Recurrence, state: PyTree, each: tuple, found: PyTree) -> tuple[tuple, PyTree]:
    """A chunk's products would carry a NaN to the tokens before it, so it is put back after.

    A token whose key or value is not finite comes with a rate of NaN.
    """
    (q, rows), index = each, jnp.arange(len(each[0]))
    sound = jnp.isfinite(rows.rate + rows.decay)
    rows = jax.tree.map(with_derivative_of, ignoring(~sound, rows), rows)
    (state, out), found = rule.chunk(state, q, rows, found)
    spoilt = jnp.where(index < jnp.where(sound, len(q), index).min(), 0, jnp.nan).astype(q.dtype)
    return (jax.tree.map(lambda a: a + spoilt[-1], state), out + spoilt[:, None]), found
