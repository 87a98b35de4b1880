"""The few sums and maxima that the diagnostics need of a context, so that it need not be kept."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from icljax._core.numerics import where_rows

Totals: TypeAlias = dict[str, Array]


class Tally:
    """Reduces values over the real points of a context.

    Each result has one row, or with `prefixes` has a row for each point, which covers the points
    before it. Every reduction has a name, under which `totals` then holds it for the whole context.
    A later tally that is given those as `earlier` goes on from there.
    """

    def __init__(
        self, kept: Bool[Array, " n"], prefixes: bool = False, earlier: Totals | None = None
    ) -> None:
        kept = jax.lax.optimization_barrier(kept)  # or XLA slowly reduces a constant as it compiles
        self.kept, self.prefixes, self.earlier = kept, prefixes, earlier or {}
        self.totals: Totals = {}
        self.count: Int[Array, " rows"] = self.sum("count", kept)

    def sum(self, name: str, values: Array) -> Array:
        """The sum over the points. For booleans, that is the number that are true."""
        values = values.astype(int) if values.dtype == bool else values
        return self._reduce(name, values, jnp.sum, jax.lax.cumsum)

    def largest(self, name: str, values: Array) -> Array:
        """The largest size, or 0 if there is no point."""
        return self._reduce(name, jnp.abs(values), jnp.max, jax.lax.cummax)

    def first(self, name: str, values: Array) -> Array:
        """The first real point's row."""
        found = values[jnp.argmax(self.kept)]
        if name in self.earlier:
            found = jnp.where(self.earlier["count"] > 0, self.earlier[name], found)
        self.totals[name] = found
        return found[None]

    def _reduce(self, name: str, values: Array, whole: Callable, running: Callable) -> Array:
        before = self.earlier.get(name, jnp.zeros_like(values, shape=values.shape[1:]))
        rows = jnp.concatenate([before[None], where_rows(self.kept, values, 0)])
        self.totals[name] = whole(rows, axis=0).astype(rows.dtype)
        return running(rows[:-1]) if self.prefixes else self.totals[name][None]
