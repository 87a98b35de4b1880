"""Which likelihoods to maximise for each solver, so that a search has a bounded cost."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from icljax.kernels import Kernel
from icljax.sklearn._base import spread_rows
from icljax.sklearn._gp_bound import Bound
from icljax.sklearn._likelihood import Likelihood, Peak, Rows

SCANNED, FACTORISED = 512, 4096  # the most rows that are scanned, and climbed, in one block
PATCH = 256
_POINTS, _ROWS_A_POINT = 512, 8
_NOISY = np.log(0.03)  # of noise/amplitude


class Plan(NamedTuple):
    """Each of these takes the function that builds the kernel, and the table.

    Attributes:
        views: Small parts of the table, to scan for peaks.
        stages: Likelihoods to climb in turn, each from the peak of the one before.
        thorough: Whether the search may take its time over each column.
    """

    views: Callable[[Partial, Rows], list[Likelihood]]
    stages: Callable[[Partial, Rows], list[Likelihood]]
    thorough: bool = False


def exact(ard: bool) -> Plan:
    def views(build: Partial, data: Rows) -> list[Likelihood]:
        """Patches of neighbours show the short lengthscales, and a sample the long ones."""
        many = len(data.y) > SCANNED
        close = [Likelihood(build, data, _some(data.x, PATCH, 4 if ard else 8))] if many else []
        return close + _sample(build, data)

    def stages(build: Partial, data: Rows) -> list[Likelihood]:
        size = FACTORISED if len(data.y) <= FACTORISED else FACTORISED // 2
        return [Likelihood(build, data, _some(data.x, size, 4))]

    return Plan(views, stages, thorough=True)


def inducing(points: int) -> Plan:
    """The bound on a sample, with more rows and then more points. Each stage chooses them anew."""
    count = min(points, max(_POINTS, points // 2))
    rows, few = _ROWS_A_POINT * max(_POINTS, count), min(count, _POINTS // 2)
    sizes = (rows // 2, few, 24), (rows, few, 12), (rows, count, 8)  # rows, points and steps

    def stages(build: Partial, data: Rows) -> list[Likelihood]:
        return [Bound(build, data.at(spread_rows(len(data.y), n)), *rest) for n, *rest in sizes]

    return Plan(_sample, stages)


def patches() -> Plan:
    def few(build: Partial, data: Rows) -> list[Likelihood]:
        return [Likelihood(build, data, _some(data.x, PATCH, 4), 30)]

    return Plan(few, lambda build, data: [*few(build, data), _Recut(build, data)])


class _Recut(Likelihood):
    """The likelihood of 16 patches, which a climb cuts in the `units` of the kernel at its start.

    Predictions use patches of that kind. In other units, a patch lacks the neighbours that the
    kernel leans on most, so the fit could not learn how far to trust them.
    """

    def __init__(self, build: Partial, data: Rows):
        self.build, self.data = build, data

    def climb(self, start: np.ndarray, bounds: np.ndarray, careful: bool = False) -> Peak:
        x = self.data.x / units(self.build(start)[0], self.data.x)
        super().__init__(self.build, self.data, _some(x, PATCH, 16), 15)
        # Closer neighbours may show more noise, and from nearly none the slope would be too small.
        peak = super().climb(np.r_[start[0], max(start[1], _NOISY), start[2:]], bounds, careful)
        if not np.isfinite(peak.loss):
            return peak
        # The noise often varies over a table, and the overall scale is cheap to fit on far more.
        many = Likelihood(self.build, self.data, _some(x, PATCH, 128))
        return peak._replace(logs=many.scaled(peak.logs, bounds[0]).logs)


def units(kernel: Kernel, x: np.ndarray) -> np.ndarray:
    """Of each column, for finding neighbours: a named kernel's lengthscales, or the deviations."""
    unit = np.asarray(getattr(kernel, "lengthscale", x.std(axis=0)))
    return np.where(unit > 0, unit, 1)


def halved(x: np.ndarray, size: int) -> list[np.ndarray]:
    """Blocks of up to `size` neighbouring rows, from halving the table along its widest column."""
    parts = [np.arange(len(x))]
    while max(map(len, parts)) > size:
        ordered = (rows[np.argsort(x[rows, x[rows].std(axis=0).argmax()])] for rows in parts)
        parts = [half for rows in ordered for half in np.array_split(rows, 2)]
    return parts


def _some(x: np.ndarray, size: int, most: int) -> list[np.ndarray]:
    """A stride of a power of two would take the lower half at each of the last cuts."""
    parts = halved(x, size)
    return [parts[i] for i in np.linspace(0, len(parts) - 1, min(most, len(parts)), dtype=int)]


def _sample(build: Partial, data: Rows) -> list[Likelihood]:
    return [Likelihood(build, data, [spread_rows(len(data.y), SCANNED)])]
