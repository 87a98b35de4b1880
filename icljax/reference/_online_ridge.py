"""Ridge regression on every prefix, by a QR factorisation that takes a block of rows at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.linalg import solve_lower
from icljax._core.numerics import epsilon, matmul, where_rows
from icljax._core.types import Numbers
from icljax.distributions import Point
from icljax.prompt import Prompt
from icljax.reference._online import Estimate, Learner, added, checked_decay, in_blocks
from icljax.reference._shapes import check_pairs
from icljax.reference._steps import totals

_FEW = 16  # rows in a block, when each prefix needs a factorisation of its own


def online_ridge(
    penalty: Numbers, prompt: Prompt, decay: Numbers = 1.0, *, prefixes: bool = False
) -> Point:
    """Ridge regression that may forget: w minimises Σ decay^age·(y − w·x)² + penalty·|w|².

    The last point has age 0, and padding does not count towards an age. The penalty does not decay.
    There is no intercept: for one, add a constant input.

    With `prefixes`, it predicts each label from those before it. `diagnostics.error_bound` bounds
    the rounding error. Where that could pass 1% of the labels' spread, it is flagged `diverged`.

    >>> prompt = icl.Prompt([[1, 0], [0.6, 0.8], [0, 1]], [1, 2, -1], query=[1, 1])
    >>> print(f"{icl.reference.online_ridge(0.1, prompt).mean[0]:.4f}")
    1.4545
    """
    check_pairs("online_ridge", prompt)
    return OnlineRidge.of(penalty, decay).predict("online_ridge", prompt, prefixes)


def autoregression(
    order: int, penalty: Numbers, prompt: Prompt, decay: Numbers = 1.0, *, prefixes: bool = False
) -> Point:
    """Predicts a sequence's next label from its last `order`, by ridge regression.

    It is `online_ridge` on the features (xₜ, yₜ₋₁, ..., yₜ₋ₚ), where p is the order and the labels
    before the first are zeros. Each output of a vector label depends on all the outputs' lags.
    There is no intercept: for one, give the sequence a constant input x.

    >>> prompt = icl.Prompt.sequence([1, 2, 1, -1, -2, -1])
    >>> print(f"{icl.reference.autoregression(2, 0.1, prompt).mean[0]:.4f}")
    1.0165
    """
    learner = OnlineRidge.of(penalty, decay, checks.integer("order", order))
    return learner.predict("autoregression", prompt, prefixes)


class _Fit(NamedTuple):
    """A QR factorisation of the weighted rows so far, which lie below the rows √penalty·I.

    Attributes:
        ratios: The rows of R, each divided by its diagonal entry. The labels' columns come last.
        squares: The squares of those diagonal entries.
        lengths: The squared length of each column of the data.
        residuals: The least penalised sum of squares, for each output. It is infinite once a row's
            weight has underflowed.
        size: The sum of the rows' weights.
        owed: What rounding has left out of the ratios and of the squares.
    """

    ratios: Float[Array, "*steps d columns"]
    squares: Float[Array, "*steps d"]
    lengths: Float[Array, "*steps columns"]
    residuals: Float[Array, "*steps k"]
    size: Float[Array, "*steps"]
    owed: tuple[Array, ...] = ()


class OnlineRidge(Learner, tag="learner.ridge"):
    penalty: Array

    @classmethod
    def of(cls, penalty: Numbers, decay: Numbers, order: int = 0) -> "OnlineRidge":
        return cls(checked_decay(decay), order, checks.positive("penalty", penalty))

    def start(self, d: int, k: int) -> _Fit:
        ratios, squares = jnp.eye(d, d + k), jnp.full(d, self.penalty)
        owed = jnp.zeros((d, d + k)), jnp.zeros(d)
        return _Fit(ratios, squares, jnp.zeros(d + k), jnp.zeros(k), jnp.zeros(()), owed)

    def step(self, fit: _Fit, rows: Array, kept: Bool[Array, " n"]) -> _Fit:
        """Weighted Gram–Schmidt, without square roots, on the old fit's rows and the new ones.

        Further rows restore what the penalty has lost to the decay. So the weights may be 0, and
        the whole still has full rank.
        """
        (d, columns), decay = fit.ratios.shape, self.fading(rows)
        ages = jnp.cumsum(jnp.append(kept, False)[::-1])[::-1]  # of the old fit, and of each row
        powers = jnp.where(ages > 0, decay ** jnp.maximum(ages, 1).astype(rows.dtype), 1)
        left, weights = powers[0], jnp.where(kept, powers[1:], 0)
        gone = (1 - decay) * weights.sum()  # this is 1 − left, with all of its digits
        lengths = left * fit.lengths + matmul(weights, rows**2)
        size = left * fit.size + weights.sum()
        if self.decay is not None:
            rows = jnp.vstack([rows, jnp.eye(d, columns, dtype=rows.dtype)])
            weights = jnp.append(weights, jnp.full(d, gone * self.penalty))
        rows, weights = jnp.vstack([fit.ratios, rows]), jnp.append(left * fit.squares, weights)

        def eliminate(rows: Array, each: tuple) -> tuple[Array, tuple]:
            column, old, old_square, (owed, owed_square) = each
            pivot, later = rows[:, column], jnp.arange(columns) > column
            gain = jnp.sum(jnp.where(jnp.arange(len(rows)) == column, 0, weights * pivot**2))
            # Only changes are summed, since their rounding is small. They are from the old fit
            # while that outweighs the rest, and otherwise from a first estimate.
            steady = (weights[column] > gain) & (gone < 0.5)
            change = gain + jnp.where(steady, owed_square - gone * old_square, weights[column])
            square, owed_square = added(jnp.where(steady, old_square, 0), change)
            shares = weights * pivot / square
            base = jnp.where(steady | ~later, old, matmul(shares, rows))
            change = matmul(shares, rows - jnp.outer(pivot, base))
            change += jnp.where(steady, shares[column] * owed, 0)
            ratios, owed = added(base, jnp.where(later, change, 0))
            return rows - jnp.outer(pivot, ratios), (ratios, square, (owed, owed_square))

        each = jnp.arange(d), fit.ratios, fit.squares, fit.owed
        rows, (ratios, squares, owed) = jax.lax.scan(eliminate, rows, each)
        residuals = left * fit.residuals + matmul(weights, rows[:, d:] ** 2)
        return _Fit(ratios, squares, *jax.lax.stop_gradient((lengths, residuals, size)), owed)

    def along(self, fit: _Fit, rows: Array, kept: Array) -> tuple[_Fit, Estimate]:
        def block(fit: _Fit, rows: Array, kept: Array) -> tuple[_Fit, Estimate]:
            if self.decay is None:
                fits = _fits(fit, rows, kept)
            else:
                before = jnp.tri(len(rows), k=-1, dtype=bool) & kept[None]
                fits = jax.vmap(lambda k: self.step(fit, where_rows(k, rows, 0), k))(before)
            return self.step(fit, rows, kept), jax.vmap(self.at)(fits, rows[:, : len(fit.squares)])

        return in_blocks(block, fit, rows, kept, len(rows) if self.decay is None else _FEW)

    def at(self, fit: _Fit, query: Float[Array, " d"]) -> Estimate:
        """The rounding is the change in the prediction when each column moves by its own.

        In a layer, each entry of the Gram matrix may move by a rounding for every row, and the
        whole query by the rounding of its most unusual entry.
        """
        d, eps = len(query), epsilon(query)
        left = solve_lower(fit.ratios[:, :d].T, query[:, None])[:, 0]
        mean = matmul(left, fit.ratios[:, d:])
        fit, left = jax.lax.stop_gradient((fit, left))
        lengths, labels = jnp.split(jnp.sqrt(fit.lengths), [d])
        farthest = jnp.sqrt(jnp.sum(left**2 / fit.squares))
        left = jnp.where(lengths > 0, left, 0)  # a column of zeros has a weight of exactly 0
        sides = jnp.column_stack([left / fit.squares, fit.ratios[:, d:]])
        solved = jnp.abs(solve_lower(fit.ratios[:, :d].T, sides, transpose=True))
        leverage, weights = jnp.sqrt(jnp.sum(left**2 / fit.squares)), solved[:, 1:]
        reach, sizes = matmul(lengths, solved[:, 0]), labels + matmul(lengths, weights)
        change = leverage * sizes + matmul(jnp.abs(query), weights)
        change += reach * jnp.sqrt(fit.residuals)
        sound = (8 * eps * lengths < jnp.sqrt(fit.squares)).all() & jnp.isfinite(change)
        most = eps * (8 + fit.size)
        plain = most * (change + (reach + farthest) * sizes)
        plain = jnp.where((most * lengths**2 < fit.squares).all(), plain, jnp.inf)
        return Estimate(mean, jnp.where(sound, eps * change, jnp.inf), plain)


def _fits(fit: _Fit, rows: Array, kept: Bool[Array, " n"]) -> _Fit:
    """The fit before each row if there is no decay, by Givens rotations without square roots.

    `construct/_autoregression.py` explains the steps.
    """

    def eliminate(carry: tuple[Array, Array], each: tuple) -> tuple[tuple, tuple]:
        (rows, leverage), (column, old, old_square) = carry, each
        pivot = rows[:, column]
        sums = old_square * old[None] + totals((pivot / (1 + leverage))[:, None] * rows)[:-1]
        square, later = sums[:, column], jnp.arange(len(old)) > column
        ratios = jnp.where(later[None], sums / square[:, None], old[None])
        return (rows - pivot[:, None] * ratios, leverage + pivot**2 / square), (ratios, square)

    start, d = (rows, jnp.zeros_like(rows[:, 0])), len(fit.squares)
    each = jnp.arange(d), fit.ratios, fit.squares
    (left, leverage), (ratios, squares) = jax.lax.scan(eliminate, start, each)
    weighable = leverage < epsilon(rows) / float(jnp.finfo(rows.dtype).tiny)
    errors = where_rows(weighable, left[:, d:] ** 2 / (1 + leverage)[:, None], jnp.inf)
    terms = zip(fit[2:5], (rows**2, errors, kept.astype(rows.dtype)), strict=True)
    lengths, residuals, size = (old[None] + totals(new)[:-1] for old, new in terms)
    return _Fit(ratios.swapaxes(0, 1), squares.T, lengths, residuals, size)
