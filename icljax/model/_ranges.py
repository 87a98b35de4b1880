"""The range of prompts that a model was trained on, and the test of a prompt against it.

Everything here is in the embedding's units, where the prior has mean 0 and deviation 1. The range
is one array, with a low and a high in each row but the last:

- a row for the inputs, and one for the labels;
- rows for the mean of a context's labels, and then rows for their deviation. Both vary more in a
  short context, so they have a row for contexts of at least 1, 2, 4, ... points;
- the number of tasks that were seen, and the longest context among them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from icljax.model._tally import Tally

_LENGTHS = 9  # powers of two
_TAIL = 3.0  # beyond this, a label counts by its logarithm, or a heavy tail would set every limit
# A value may pass a limit by a share of its row's width. That share is 1 after _FEW_TASKS tasks,
# and falls as more are seen. A single input or label has more room besides.
_FEW_TASKS, _ROOM = 16, np.array([0.1] * 2 + [0.0] * 2 * _LENGTHS)
_ROUNDING = 0.01


class Points(NamedTuple):
    """One prompt."""

    x: Float[Array, "n d"]
    y: Float[Array, "n k"]
    query: Float[Array, "m d"]
    kept: Bool[Array, " n"]


def unmeasured(dtype: DTypeLike) -> Array:
    return jnp.zeros((2 * _LENGTHS + 3, 2), dtype)


def of_task(points: Points) -> Array:
    """The range of one task alone. Every start of its context counts as a shorter context."""
    x, y, query, kept = points
    every_length = Tally(jnp.append(kept, False), prefixes=True)
    means, deviations = _moments(jnp.pad(y, ((0, 1), (0, 0))), every_length)
    counts, outputs = every_length.count, y.shape[1]
    long_enough = counts.repeat(outputs)[None] >= jnp.minimum(_lengths(), counts[-1])[:, None]
    inputs = jnp.vstack([jnp.where(kept[:, None], x, jnp.nan), query])
    inputs = inputs if x.shape[1] else jnp.zeros(1, x.dtype)

    def ends(values: Array, counted: Array) -> Array:
        values = values.reshape(1, -1)
        values, counted = jnp.broadcast_arrays(values, counted & jnp.isfinite(values))
        low = values.min(axis=1, where=counted, initial=jnp.inf)
        return jnp.column_stack([low, values.max(axis=1, where=counted, initial=-jnp.inf)])

    return jnp.vstack(
        [
            ends(inputs, jnp.ones((1, 1), bool)),
            ends(jnp.append(y, 0), jnp.append(kept.repeat(outputs), True)[None]),
            ends(means, long_enough),
            ends(deviations, long_enough),
            jnp.array([1, counts[-1]]).astype(y.dtype),
        ]
    )


def widened(ranges: Array, more: Float[Array, "tasks rows 2"]) -> Array:
    """The least range that holds this one and those of more tasks."""
    both = jnp.concatenate([ranges[None], more.astype(ranges.dtype)])
    tasks, points = both[:, -1].T
    low = both[:, :-1, 0].min(axis=0, where=tasks[:, None] > 0, initial=jnp.inf)
    high = both[:, :-1, 1].max(axis=0, where=tasks[:, None] > 0, initial=-jnp.inf)
    return jnp.vstack([jnp.column_stack([low, high]), jnp.stack([tasks.sum(), points.max()])])


def outside(ranges: Array, points: Points, tally: Tally) -> tuple[Array, Array]:
    """Whether a prompt's inputs lie outside the range, and whether its labels do."""
    ranges, (x, y, query, _) = jax.lax.stop_gradient((ranges, points))
    (low, high), (tasks, longest) = ranges[:-1].T, ranges[-1]
    share = _FEW_TASKS / jnp.maximum(tasks, 1) + _ROOM.astype(ranges.dtype)
    margin = share * (high - low) + _ROUNDING
    counts, (means, deviations) = tally.count, _moments(y, tally)

    def beyond(values: Array, row: Array | int) -> Array:
        return (values < (low - margin)[row]) | (values > (high + margin)[row])

    def too_many(name: str, far: Array) -> Array:
        """One far point is enough, unless the context is far longer than any that was seen."""
        allowed = counts // (2 * longest.astype(int) + 1)
        return tally.sum(name, far) > allowed

    row = 2 + jnp.sum(counts[:, None] >= _lengths()[None, 1:], axis=1, keepdims=True)
    inputs = too_many("far inputs", beyond(x, 0).any(axis=1)) | beyond(query, 0).any(axis=1)
    unusual = beyond(means, row) | beyond(deviations, row + _LENGTHS)
    labels = too_many("far labels", beyond(y, 1).any(axis=1)) | (unusual.any(axis=1) & (counts > 0))
    return inputs & (tasks > 0), labels & (tasks > 0)


def _moments(y: Array, tally: Tally) -> tuple[Array, Array]:
    """Each output's mean and deviation."""
    y, n = _TAIL * jnp.arcsinh(y / _TAIL), tally.count.astype(y.dtype)[:, None]
    means = tally.sum("labels", y) / jnp.maximum(n, 1)
    variances = (tally.sum("squared labels", y**2) - n * means**2) / jnp.maximum(n - 1, 1)
    return means, jnp.sqrt(jnp.maximum(variances, 0))


def _lengths() -> Array:
    """Not a NumPy constant, whose conversion JAX would reuse in and out of 64-bit mode."""
    return 2 ** jnp.arange(_LENGTHS)
