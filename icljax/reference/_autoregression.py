"""Ridge regression of each label on those before it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, limits
from icljax._core.linalg import solve_lower
from icljax._core.numerics import divide, epsilon, matmul, where_rows
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, keep, label_shape
from icljax.reference._steps import finished, lags, sanitized, seen, totals


def autoregression(order: int, penalty: Numbers, prompt: Prompt, prefixes: bool = False) -> Point:
    """Predicts a sequence's next label from its last `order`, by ridge regression.

    The weights minimise Σ|yₜ − W·(xₜ, yₜ₋₁, ..., yₜ₋ₚ)|² + penalty·|W|², where p is the order and
    the labels before the first are zeros. Each output of a vector label depends on all the outputs'
    lags. There is no intercept: for one, give the sequence a constant input x.

    With `prefixes`, it predicts each label from those before it. `diagnostics.error_bound` bounds
    the rounding error. Where that could pass 1% of the labels' spread, it is flagged `diverged`.

    >>> prompt = icl.Prompt.sequence([1, 2, 1, -1, -2, -1])
    >>> print(f"{icl.reference.autoregression(2, 0.1, prompt).mean[0]:.4f}")
    1.0165
    """
    order, penalty = checks.integer("order", order), checks.positive("penalty", penalty)
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    n, columns = len(prompt.x), prompt.dim + (order + 1) * prompt.outputs
    job = f"An autoregression of {columns:,} columns on {n:,} steps"
    needed = 3 * (n + 1) * columns**2 * prompt.dtype.itemsize
    limits.check_memory(job, needed, "Lower order, or use fewer steps.")
    return _predict(order, penalty, prompt, prefixes)


class _Fit(NamedTuple):
    """A QR factorisation of the rows so far, which lie below the rows √penalty·I.

    Attributes:
        ratios: The rows of R, each divided by its diagonal entry. The labels' columns come last.
        squares: The squares of those diagonal entries.
        lengths: Of each column of the data.
        residuals: The root of the least penalised sum of squares, for each output. It is infinite
            once a row's weight has underflowed.
        mean, deviation: Of each output.
    """

    ratios: Float[Array, "*steps d columns"]
    squares: Float[Array, "*steps d"]
    lengths: Float[Array, "*steps columns"]
    residuals: Float[Array, "*steps k"]
    mean: Float[Array, "*steps k"]
    deviation: Float[Array, "*steps k"]


def _fits(penalty: Array, features: Array, labels: Array, prompt: Prompt) -> _Fit:
    """The fit after each number of rows, by Givens rotations without square roots.

    `construct/_autoregression.py` explains the steps.
    """
    rows = where_rows(keep(prompt), jnp.hstack([features, labels]), 0)

    def eliminate(carry: tuple[Array, Array], column: Array) -> tuple[tuple, tuple]:
        rows, leverage = carry
        pivot = rows[:, column]
        sums = totals((pivot / (1 + leverage))[:, None] * rows)
        square = penalty + sums[:, column]
        ratios = jnp.where((jnp.arange(rows.shape[1]) > column)[None], sums / square[:, None], 0)
        carry = rows - pivot[:, None] * ratios[:-1], leverage + pivot**2 / square[:-1]
        return carry, (ratios.at[:, column].set(1), square)

    start, d = (rows, jnp.zeros_like(rows[:, 0])), features.shape[1]
    (left, leverage), (ratios, squares) = jax.lax.scan(eliminate, start, jnp.arange(d))
    weighable = leverage < epsilon(rows) / float(jnp.finfo(rows.dtype).tiny)
    errors = where_rows(weighable, left[:, d:] ** 2 / (1 + leverage)[:, None], jnp.inf)
    residuals = jnp.sqrt(totals(errors))
    first = labels[jnp.argmax(keep(prompt))][None]  # an offset would swamp the deviation
    moved, count = where_rows(keep(prompt), labels - first, 0), seen(prompt).astype(rows.dtype)
    mean, square = (divide(totals(moved**power), count[:, None]) for power in (1, 2))
    moments = first + mean, jnp.sqrt(jnp.maximum(square - mean**2, 0))
    sizes = jax.lax.stop_gradient((jnp.sqrt(totals(rows**2)), residuals, *moments))
    return _Fit(ratios.swapaxes(0, 1), squares.T, *sizes)


def _at(fit: _Fit, query: Float[Array, " d"]) -> tuple[Array, Array, Array]:
    """The prediction, a bound on its rounding, and whether that leaves too few digits.

    The bound is the change in the prediction when each column moves by its own rounding.
    """
    d = len(query)
    lower, ratios, lengths = fit.ratios[:, :d].T, fit.ratios[:, d:], fit.lengths[:d]
    # A column of zeros has a weight of exactly 0.
    left = jnp.where(lengths > 0, solve_lower(lower, query[:, None])[:, 0], 0)
    mean, eps = matmul(left, ratios), epsilon(query)
    sides = jax.lax.stop_gradient(jnp.column_stack([left / fit.squares, ratios]))
    solved = jnp.abs(solve_lower(jax.lax.stop_gradient(lower), sides, transpose=True))
    leverage, weights = jnp.sqrt(jnp.sum(left**2 / fit.squares)), solved[:, 1:]
    change = leverage * (fit.lengths[d:] + matmul(lengths, weights))
    change += matmul(jnp.abs(query), weights) + matmul(lengths, solved[:, 0]) * fit.residuals
    singular = ~(8 * eps * lengths < jnp.sqrt(fit.squares)).all() | ~jnp.isfinite(change)
    spread = fit.deviation + jnp.abs(mean - fit.mean) + 1e-3 * jnp.abs(fit.mean)
    lost = singular | ~(eps * change <= 1e-2 * spread)
    return mean, jax.lax.stop_gradient(jnp.where(singular, jnp.inf, 4 * eps * change)), lost


@functools.partial(jax.jit, static_argnums=(0, 3))
def _predict(order: int, penalty: Array, given: Prompt, prefixes: bool) -> Point:
    prompt, finite = sanitized(given, prefixes)
    labels, m = prompt.y.reshape(len(prompt.x), prompt.outputs), len(prompt.query)
    before = lags(prompt, labels, order)
    features = jnp.hstack([prompt.x, before[:-1]])
    fits = _fits(penalty.astype(prompt.dtype), features, labels, prompt)
    if prefixes:
        found = jax.vmap(_at)(_Fit(*(a[:-1] for a in fits)), features)
    else:
        queries = jnp.hstack([prompt.query, before[-1:].repeat(m, axis=0)])
        found = jax.vmap(_at, (None, 0))(_Fit(*(a[-1] for a in fits)), queries)
    mean, bound, lost = (a.reshape(m, *label_shape(prompt)) for a in found)
    empty = (seen(prompt)[:-1] if prefixes else jnp.full(m, prompt.size)) == 0
    diagnostics = Diagnostics(error_bound=bound, diverged=lost, empty=empty)
    return finished(Point(mean, diagnostics), given, finite, prefixes)
