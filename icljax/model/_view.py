"""What a token may see.

Before the layers run, the context's padding is moved behind its real points. Padding, causal keys
and prefixes then all come to the same thing: each token sees the first few rows of a memory.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from icljax._core.numerics import where_rows
from icljax._core.pytree import Pytree, static
from icljax.prompt import Prompt

T = TypeVar("T")


class View(Pytree):
    """What each of m tokens may see of a memory of n tokens: token j sees the first `count[j]`.

    Row i of the memory is the context's point at position i. Any padding comes last.

    A layer needs only `count`, `mask`, `position` and `last`. The fields are what the fold makes
    those from.

    Attributes:
        shape: The pair (m, n).
        side: Whether the m tokens are the "context", or are each a "query".
        unpadded: How many rows of the memory are not padding, or None if it has none.
        lag: None if every token sees all those rows. Otherwise each sees up to the row that is this
            far before its own position.
        common_position: The position of every token, or None if they are in a row.
        start: The position of the first of those in a row, or None for 0.
    """

    shape: tuple[int, int] = static()
    side: str = static(default="query")
    unpadded: Int[Array, ""] | None = None
    lag: int | None = static(default=None)
    common_position: Int[Array, ""] | int | None = None
    start: Int[Array, ""] | int | None = None

    @property
    def count(self) -> Int[Array, " m"]:
        """How many rows of the memory each token sees."""
        m, n = self.shape
        size = n if self.unpadded is None else self.unpadded
        if self.lag is None:
            return jnp.full(m, size)
        return jnp.minimum(self.position + 1 - self.lag, size)

    @property
    def mask(self) -> Bool[Array, "m n"]:
        """True where token j sees row i."""
        return jnp.arange(self.shape[1])[None] < self.count[:, None]

    @property
    def position(self) -> Int[Array, " m"]:
        """Each token's place in the sequence. A query comes just after the points that it sees."""
        m = self.shape[0]
        if self.common_position is not None:
            return jnp.full(m, self.common_position)
        return jnp.arange(m) if self.start is None else self.start + jnp.arange(m)

    def last(self, memory: T) -> T:
        """For each token, the last row that it sees of each array, or zeros if it sees none."""

        def pick(rows: Array) -> Array:
            seen = jnp.expand_dims(self.count > 0, range(1, rows.ndim))
            return jnp.where(seen, rows[jnp.maximum(self.count - 1, 0)], 0)

        return jax.tree.map(pick, memory)

    @property
    def _real(self) -> Bool[Array, " n"] | None:
        """False on the rows that are padding."""
        return None if self.unpadded is None else jnp.arange(self.shape[1]) < self.unpadded


def packed(context: T, mask: Bool[Array, " n"] | None) -> T:
    """Arrays with a row for each point, with the padding moved behind the real points."""
    if mask is None:
        return context
    order = jnp.argsort(~mask, stable=True)
    return jax.tree.map(lambda rows: rows[order], context)


def packed_prompt(prompt: Prompt) -> Prompt:
    x, y, mask = packed((prompt.x, prompt.y, prompt.mask), prompt.mask)
    return prompt.replace(x=x, y=y, mask=mask)


def unpacked(context: T, mask: Bool[Array, " n"] | None) -> T:
    """The inverse of `packed`."""
    if mask is None or not jax.tree.leaves(context):
        return context
    order = jnp.argsort(jnp.argsort(~mask, stable=True))
    return jax.tree.map(lambda rows: rows[order], context)


def followed(context: T, more: T, size: Array | int | None) -> T:
    """Arrays with more rows, which come just after the first `size`, or after all if it is None."""

    def follow(context: Array, more: Array) -> Array:
        rows = jnp.concatenate([context, more])
        return rows if size is None else jax.lax.dynamic_update_slice_in_dim(rows, more, size, 0)

    return jax.tree.map(follow, context, more)


def resized(context: T, rows: int) -> T:
    """Arrays cut to this many rows, or padded to it with copies of their first."""

    def resize(array: Array) -> Array:
        if rows <= len(array):
            return array[:rows]
        return jnp.concatenate([array, array[:1].repeat(rows - len(array), axis=0)])

    return jax.tree.map(resize, context)


def repadded(context: T, size: Array) -> T:
    """Arrays in which each row after the first `size` is a copy of the first."""
    return jax.tree.map(lambda a: where_rows(jnp.arange(len(a)) < size, a, a[:1]), context)
