"""Choosing a local polynomial's degree, and a bandwidth for each column, by leave-one-out error.

An infinite bandwidth leaves its column out.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from icljax._core import limits
from icljax.sklearn import _base, _columns
from icljax.sklearn._local_windows import MOST_NEIGHBOURS, windows

_MOST_ROWS, _MOST_MONOMIALS, _FEW_COLUMNS = 2**15, 21, 6
_WIDEST = 25.6  # times the number of columns, as the window is an L1 ball
# The search counts its work, so a busy machine gives the same fit. This is some ten seconds' worth.
_WORK = 2**32
_SEARCHED, _FEW_HELD = 10, 128  # however large the table, so many columns and held-out rows


class HeldOut(NamedTuple):
    """How well each held-out row is predicted from all the other rows."""

    errors: np.ndarray
    gains: np.ndarray  # the factor by which the prediction multiplies the noise's variance
    thin: np.ndarray  # the window does not determine the polynomial, or is empty
    sizes: np.ndarray  # of the windows


class Setting(NamedTuple):
    degree: int
    widths: tuple[float, ...]

    def times(self, factors: float | np.ndarray) -> "Setting":
        """Scales the bandwidths, up to a width that covers the whole table."""
        widths = np.multiply(self.widths, factors)
        capped = np.minimum(widths, _WIDEST * len(widths))
        return Setting(self.degree, tuple(np.where(np.isinf(widths), np.inf, capped).tolist()))


class Search:
    """The search on standardised data. `degree` may be None, and `bound` clips predictions.

    The columns of x are the best of `among`, and the best of many gains more by chance.
    """

    def __init__(
        self, x: np.ndarray, y: np.ndarray, degree: int | None, bound: float, among: int = 1
    ):
        self.charge = 4 + 4 * max(0, math.log(among / 16))
        # Shuffled, so that the first rows are a fair sample, of the table or of any window.
        rows = np.random.default_rng(0).permutation(_base.tuning_rows(x, y, _MOST_ROWS))
        self.x, self.y, self.degree, self.bound = x[rows], y[rows], degree, bound
        self.held, self.allowed = self.y[: _held(len(rows))], math.inf
        self.finest = np.array([np.quantile(_columns.spacing(c), 0.25) for c in self.x.T])
        self.score = functools.cache(self._score)

    def best(self) -> Setting:
        """Scans the bandwidths together, then each over its whole range, and then refines them."""
        (n, dim), self.allowed = self.x.shape, _WORK
        self.held = self.held[: max(_FEW_HELD, _WORK // _planned(n, dim))]
        cheap = min(1, self._degrees(dim)[-1])
        wide = Setting(cheap, (_WIDEST * dim,) * dim)
        best = self._least(self.together(wide.times(unit)) for unit in _columns.units(self.x))
        if dim > 1:
            # Adding columns to the best one is quick, but misses those that act only jointly.
            singles = np.where(np.eye(dim), _WIDEST * dim, np.inf).tolist()
            alone = (Setting(min(1, self._degrees(1)[-1]), tuple(widths)) for widths in singles)
            grown = self._sweep(self._least(map(self._along, alone, range(dim))))
            worthwhile = dim <= _FEW_COLUMNS or self.score(best) < self.score(grown)
            best = self._least([grown, self._sweep(best)]) if worthwhile else grown
        degrees = self._degrees(int(np.isfinite(best.widths).sum()))
        self.allowed = _WORK / 2
        rivals = sorted((self.together(Setting(p, best.widths)) for p in degrees), key=self.score)
        best = self._least([*map(self._refine, rivals[:2]), best])
        if math.exp(self.score(best)[0]) < np.mean(self.held**2):
            return best
        return Setting(degrees[0], best.widths).times(1e30)  # the widest, which gives y's mean

    def with_widths(self, widths: np.ndarray) -> Setting:
        """The best degree for given bandwidths."""
        degrees = self._degrees(int(np.isfinite(widths).sum()))
        return self._least(Setting(p, tuple(widths.tolist())) for p in degrees)

    def common(self, degree: int) -> float:
        """The best one bandwidth for all the columns."""
        dim = self.x.shape[1]
        degree, self.allowed = min(degree, self._degrees(dim)[-1]), _WORK / 4
        return self.together(Setting(degree, (_WIDEST * dim,) * dim)).widths[0]

    def together(self, setting: Setting) -> Setting:
        """The best common factor on the bandwidths."""
        widths = np.array(setting.widths)
        top = math.ceil(math.log2(_WIDEST * len(widths) / widths.min()))
        low = math.floor(math.log2((self.finest / widths)[np.isfinite(widths)].min()))
        return self._narrowing(setting.times(2.0**k) for k in range(top, min(low, 0) - 1, -1))

    def held_out(self, setting: Setting) -> HeldOut:
        used = np.isfinite(setting.widths)
        z = self.x[:, used] / np.array(setting.widths)[used]
        fits, *rest = windows(z, self.y, setting.degree, z[: len(self.held)], leave_out=True)
        return HeldOut(np.clip(fits, -self.bound, self.bound) - self.held, *rest)

    def _degrees(self, dim: int) -> list[int]:
        if self.degree is not None:
            return [self.degree]
        most = min(_MOST_MONOMIALS, len(self.x) // 4) if self.x.any() else 0
        return [0] + [p for p in (1, 2) if math.comb(dim + p, p) <= most]

    def _score(self, setting: Setting) -> tuple[float, float]:
        """The log of the cost, and the share of empty windows.

        The cost is the mean squared error plus penalties. A window with barely enough points makes
        rare but huge errors, which the held-out rows could miss. So a thin window adds y's
        variance, and one that amplifies the noise adds that noise. Each column in use adds a little
        more than it would gain by chance. Costs below 1e-12 are only rounding, and count as equal.

        Once the work that is `allowed` has been done, any new setting has an infinite cost.
        """
        if self.allowed <= 0:
            return math.inf, 1.0
        errors, gains, thin, sizes = self.held_out(setting)
        dim = int(np.isfinite(setting.widths).sum())
        self.allowed -= len(errors) * _work(len(self.x), dim, setting.degree, sizes.mean())
        cost = np.mean(errors**2 + thin + np.median(errors**2) * np.clip(gains - 1, 0, 1000))
        return math.log(max(cost, 1e-12)) + self.charge * dim / len(errors), np.mean(sizes == 0)

    def _least(self, settings: Iterable[Setting]) -> Setting:
        return min(settings, key=self.score)

    def _narrowing(self, settings: Iterable[Setting]) -> Setting:
        """The best of ever narrower windows, stopping once the empty ones alone cost more."""
        tried: list[Setting] = []
        for setting in settings:
            tried.append(setting)
            if self.score(setting)[1] > math.exp(self.score(self._least(tried))[0]):
                break
        return self._least(tried)

    def _along(self, setting: Setting, j: int) -> Setting:
        """The best bandwidth for one column, which may be to leave it out."""
        degree, widths = setting
        top = _WIDEST * len(widths)
        grid = top / 3.0 ** np.arange(2 + math.log(top / self.finest[j], 3))
        grid = np.r_[np.inf, grid] if np.isfinite(np.delete(widths, j)).any() else grid
        options = (Setting(degree, (*widths[:j], h, *widths[j + 1 :])) for h in grid.tolist())
        return self._least([setting, self._narrowing(options)])

    def _sweep(self, best: Setting) -> Setting:
        for _ in range(3):
            start = best
            best = functools.reduce(self._along, range(len(best.widths)), best)
            if self.score(best)[0] > self.score(start)[0] - 0.02:
                break
        return best

    def _refine(self, best: Setting) -> Setting:
        """Scales one bandwidth at a time, and all at once, while that gains more than chance."""
        axes = np.eye(len(best.widths))[np.isfinite(best.widths)]
        moves = [sign * axis for axis in (axes.sum(axis=0), *axes) for sign in (1, -1)]
        for step in (2, 2**0.5):
            start = None
            while best != start:
                start = best
                for move in moves:
                    other = best.times(step**move)
                    if self.score(other)[0] < self.score(best)[0] - 0.5 / len(self.held):
                        best = other
        return best


def promising(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The columns to search, from the one that says most alone. All of them, if there is time."""
    n, dim = min(len(x), _MOST_ROWS), x.shape[1]
    affordable = sum(_held(n) * _planned(n, d) <= _WORK for d in range(1, dim + 1))
    return _columns.ranked(x, y[:, None])[: max(_SEARCHED, affordable)]


def _held(n: int) -> int:
    return min(n, max(512, 2**20 // n))


def _work(n: int, dim: int, degree: int, neighbours: float) -> int:
    """For one held-out row: to find its neighbours, to form their moments, and to solve."""
    count = math.comb(dim + degree, degree)
    moments = 4 * count * min(neighbours, MOST_NEIGHBOURS)
    return int(n * (dim + 2) + moments + 32 * count**2 + 1024)


def _planned(n: int, dim: int) -> int:
    """A whole search's work for one held-out row. It tries some 30 settings for each column."""
    return 30 * dim * _work(n, (dim + 1) // 2, 1, n)


def check_size(n: int, dim: int, degree: int | None) -> None:
    """Refuses a table, or a degree, that could not be searched or predicted from."""
    count = _MOST_MONOMIALS if degree is None else math.comb(dim + degree, degree)
    job = f"A local polynomial with {count:,} terms on {n:,} rows"
    limits.check_memory(job, 64 * n * (count + dim), "Use fewer rows, or a lower degree.")
    work = min(n, 1024) * count**2 * (count + min(n, MOST_NEIGHBOURS))
    limits.check_count(job, work, "operations for each bandwidth", 10**12, "Lower the degree.")
