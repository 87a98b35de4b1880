"""Finding the highest peak of a stationary kernel's likelihood: scan coarsely, then climb.

The optimiser's vector holds the logs of the amplitude, of noise/amplitude, and of the lengthscales.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy.ndimage import minimum_filter
from scipy.spatial import KDTree

from icljax.kernels import Kernel
from icljax.sklearn import _base, _columns
from icljax.sklearn._gp_plans import SCANNED, Plan
from icljax.sklearn._gp_radial import Radial
from icljax.sklearn._likelihood import Likelihood, Peak, Rows, best_scale, near

_AMPLITUDES, _LONGEST = (0.01, 100), 1e5
RATIOS = np.geomspace(1e-4, 100, 37)  # noise/amplitude: below these, float64 runs out of digits


class Found(NamedTuple):
    loss: float
    amplitude: float
    noise: float
    lengthscales: np.ndarray
    left_out: tuple[np.ndarray, np.ndarray]


def search(kernel: Kernel, ard: bool, data: Rows, plan: Plan) -> Found:
    """The best hyperparameters for a kernel of this kind, on standardised data."""
    if ard and data.x.shape[1] > 1:
        return _search(kernel, True, data, plan)
    fits = []
    for rank, unit in enumerate(_columns.units(data.x)):
        fit = _search(kernel, False, data._replace(x=data.x / unit), plan)
        # Standard deviations stand unless other units are clearly better.
        fits.append(fit._replace(loss=fit.loss + 3 * rank, lengthscales=fit.lengthscales * unit))
    return min(fits, key=_loss)


def _build(kernel: Kernel, logs: Array) -> tuple[Kernel, Array]:
    values = jnp.exp(logs)
    return kernel.replace(amplitude=values[0], lengthscale=values[2:]), values[0] * values[1]


def _search(kernel: Kernel, ard: bool, data: Rows, plan: Plan) -> Found:
    x, wide = data.x, _base.widened(data.x)
    steps = [_columns.spacing(column).min() for column in wide.T] if ard else [_closest(x)]
    longest = _LONGEST * max(1, x.std(axis=0).max())
    bounds = np.log([_AMPLITUDES, (RATIOS[0], RATIOS[-1]), *((s / 8, longest) for s in steps)])
    arguments = Partial(_build, kernel if plan.thorough else Radial(kernel)), data._replace(x=wide)

    def explore(view: Likelihood) -> list[Peak]:
        if not plan.thorough:
            return _glance(view, bounds, _units(x, len(steps)) if ard else np.zeros((1, 1)))
        return _each_column(view, bounds, x) if ard else _together(view, bounds)

    stages = plan.stages(*arguments)
    peaks = sorted((peak for view in plan.views(*arguments) for peak in explore(view)), key=_loss)
    # Far up a lengthscale's range the gradient vanishes, so only the last stage may go there.
    early = np.minimum(bounds, np.r_[np.inf, np.inf, np.full(len(steps), 3.5)][:, None])
    limits = [early] * (len(stages) - 1) + [bounds]
    whole = plan.thorough and len(x) <= SCANNED  # so the view was the table itself
    best = peaks[0] if whole else _confirm(stages[0], limits[0], _distinct(peaks))
    for stage, within in zip(stages[1:], limits[1:], strict=True):
        best = stage.climb(best.logs, within)
    amplitude, ratio, *scales = np.exp(best.logs)
    scales = np.resize(scales, x.shape[1])
    return Found(best.loss, amplitude, amplitude * ratio, scales, stages[-1].left_out(best.logs))


def _closest(x: np.ndarray) -> float:
    """The distance between the closest two points. A large table is judged by a sample of them."""
    distinct = np.unique(x, axis=0)
    sample = distinct[_base.spread_rows(len(distinct), 2**24 // len(distinct) + 64)]
    return np.clip(KDTree(distinct).query(sample, [2])[0].min(), 1e-13, 1)


def _units(x: np.ndarray, count: int) -> np.ndarray:
    """The logs of `_columns.units`, for the table with its columns of zeros."""
    return np.log([np.pad(u, (0, count - len(u)), constant_values=1) for u in _columns.units(x)])


def _together(view: Likelihood, bounds: np.ndarray) -> list[Peak]:
    starts = scan(view, _grid(bounds[2], 1.7)[:, None])
    return _climb(view, bounds, starts, 3)


def _glance(view: Likelihood, bounds: np.ndarray, units: np.ndarray) -> list[Peak]:
    """The best few points of a coarse scan, in which the lengthscales move together."""
    least = bounds[2:, 0]
    line = _grid(np.array([least.min(), bounds[2, 1]]), 2.5)[:, None]
    peaks = [peak for unit in units for peak in scan(view, np.maximum(line + unit, least))]
    return _distinct(sorted(peaks, key=_loss))[:3]


def _each_column(view: Likelihood, bounds: np.ndarray, x: np.ndarray) -> list[Peak]:
    """Scans the lengthscales together, each alone, and then each with the others at their best."""
    columns, count = x.shape[1], len(bounds) - 2
    units = _units(x, count)

    def along(j: int, scales: np.ndarray) -> list[Peak]:
        grid = _grid(bounds[2 + j], 3)[:, None]
        return scan(view, np.where(np.arange(count) == j, grid, scales))

    common = np.log(np.geomspace(0.01, 30, 12))[:, None]
    peaks = [p for unit in units for p in _climb(view, bounds, scan(view, common + unit), 2)]
    alone = [start for j in range(columns) for start in along(j, np.full(count, 3.0))]
    peaks += _climb(view, bounds, alone, 3)
    # Few rows leave many peaks, and make each climb cheap.
    draws = np.random.default_rng(0).normal(0.5, 1.5, (min(24, 2**19 // view.rows**2), count))
    for i, scales in enumerate(draws):
        peaks += _climb(view, bounds, scan(view, scales + units[[i % len(units)]]), 1)
    for _ in range(4):
        best = min(peaks, key=_loss)
        # Far up a lengthscale's range the gradient vanishes, and could not bring it back.
        scales = np.minimum(best.logs[2:], 4)
        moves = [start for j in range(columns) for start in along(j, scales)]
        peaks += _climb(view, bounds, _distinct([best, *sorted(moves, key=_loss)])[1:], 4)
        if min(peaks, key=_loss).loss > best.loss - 0.5:
            break
    return sorted(peaks, key=_loss)[:4]


def _grid(bounds: np.ndarray, factor: float) -> np.ndarray:
    """Logs of lengthscales, from below the closest points' distance to far beyond the data."""
    return np.arange(bounds[1] - math.log(_LONGEST / 100), bounds[0], -math.log(factor))


def scan(
    view: Likelihood, line: np.ndarray, amplitudes: tuple[float, float] = _AMPLITUDES
) -> list[Peak]:
    """The peaks over a line of log-lengthscales and every noise, each at its best amplitude."""
    ratios, shifts = np.log(RATIOS), RATIOS**2 - RATIOS[0] ** 2
    misfit, volume = np.stack([view.shifted(np.r_[0, ratios[0], at], shifts) for at in line], 1)
    loss, scale = best_scale(misfit, volume, view.rows, np.log(amplitudes))
    return [
        Peak(loss[i, k], np.r_[scale[i, k], ratios[k], line[i]])
        for i, k in np.argwhere(loss == minimum_filter(loss, 3))
    ]


def _climb(view: Likelihood, bounds: np.ndarray, starts: list[Peak], most: int) -> list[Peak]:
    starts = _distinct(sorted(starts, key=_loss))[:most]
    return [view.climb(start.logs, bounds) for start in starts]


def _confirm(whole: Likelihood, bounds: np.ndarray, peaks: list[Peak]) -> Peak:
    """Climbs on the whole table, from the most promising peaks that were found on parts of it."""
    starts = sorted((whole.scaled(peak.logs, bounds[0]) for peak in peaks), key=_loss)
    found = [whole.climb(starts[0].logs, bounds)]
    for start in starts[1:3]:
        if start.loss < found[0].loss + 20 and not any(_same(start, peak) for peak in found):
            found.append(whole.climb(start.logs, bounds))
    return min(found, key=_loss)


def _distinct(peaks: list[Peak]) -> list[Peak]:
    kept: list[Peak] = []
    for peak in peaks:
        # Equal losses mark a plateau, where a lengthscale is too short or too long to matter.
        if not any(_same(peak, k) or abs(peak.loss - k.loss) < 1e-3 for k in kept):
            kept.append(peak)
    return kept


def _same(a: Peak, b: Peak) -> bool:
    return near(a, b, 0.6, first=2)


def _loss(peak: Peak | Found) -> float:
    return peak.loss
