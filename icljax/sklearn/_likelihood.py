"""A GP's marginal likelihood as a function of its log-hyperparameters, and its local maxima.

This does not use `reference.gp_log_marginal_likelihood`, because a search takes hundreds of
gradients. Here SciPy factorises the matrix and JAX differentiates only the kernel, which is several
times quicker than differentiating through a factorisation, and compiles once for any table.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from scipy.linalg import blas, cho_solve, cholesky, lapack
from scipy.optimize import minimize

from icljax.kernels import Kernel
from icljax.sklearn import _progress
from icljax.sklearn._base import padded_size

TILE, _NUDGE = 256, 1e-4
Side: TypeAlias = tuple[Array, Array]  # the points of a tile's rows, and the roots of their weights


class Rows(NamedTuple):
    """Inputs and labels. A row's weight divides the variance of its noise.

    Multiplying a row's label and its kernel by the root of its weight gives it the common noise. So
    that is how the likelihoods see it.
    """

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def at(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.x[rows], self.y[rows], self.weights[rows])

    @property
    def roots(self) -> np.ndarray:
        return np.sqrt(self.weights)


class Peak(NamedTuple):
    """Minus the log likelihood, and the log-hyperparameters at which it is that."""

    loss: float
    logs: np.ndarray


def near(a: Peak, b: Peak, within: float, first: int = 1) -> bool:
    """Compares the entries from `first` on. Lengthscales far beyond the data count as equal."""
    return np.abs(np.minimum(a.logs, 4) - np.minimum(b.logs, 4))[first:].max() < within


class _Solved(NamedTuple):
    misfit: float  # yᵀA⁻¹y
    volume: float  # ln det A
    weights: np.ndarray  # A⁻¹y
    factor: np.ndarray


class Likelihood:
    """The likelihood of a table whose blocks of rows are independent. With one block it is exact.

    Args:
        build: Takes a vector of log-hyperparameters to (kernel, noise). The first must scale
            both the kernel's deviation and the noise.
        data: The table.
        blocks: The rows in each.
        steps: About how many gradients a climb may take.
    """

    def __init__(self, build: Partial, data: Rows, blocks: Sequence[np.ndarray], steps: int = 200):
        self.build, self.rows, self.steps = build, sum(map(len, blocks)), steps
        self.blocks = [(_tiles(part), part.roots * part.y) for part in map(data.at, blocks)]
        self.peaks: list[Peak] = []

    def covariances(self, logs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The lower triangle of each block's covariance, noise included, and its labels."""
        for tiles, y in self.blocks:
            matrix = np.zeros((len(y), len(y)), order="F")
            for where, a, b, diagonal in tiles:
                rows, columns = matrix[where].shape
                part = np.asarray(_covariance(logs, self.build, b, a, diagonal)).T  # in F order
                matrix[where] = part[:rows, :columns]
            yield matrix, y

    def scaled(self, logs: np.ndarray, limits: np.ndarray) -> Peak:
        """Minus the log likelihood, with the first entry moved to its best within `limits`."""
        return self._scaled(logs, limits)[0]

    def shifted(self, logs: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """yᵀA⁻¹y and ln det A, with each shift added to the covariance A's diagonal."""
        return np.sum([_shifted(*block, shifts) for block in self.covariances(logs)], axis=0)

    def climb(self, start: np.ndarray, bounds: np.ndarray, careful: bool = False) -> Peak:
        """The local maximum above `start`. `bounds` has a row (lo, hi) for each of its entries.

        The amplitude has a closed form at each step, so the optimiser moves only the other entries.
        It stops early if it nears a higher peak that an earlier climb has reached.

        A `careful` climb is for a likelihood that may be far steeper in some entries, such as a
        period. It scales each entry by the curvature at the start, and has tighter tolerances.
        """
        seen: list[Peak] = []

        def per_row(rest: np.ndarray) -> tuple[float, np.ndarray]:
            """Dividing by the number of rows makes the optimiser's first step a modest one."""
            with contextlib.suppress(np.linalg.LinAlgError):
                peak, slope = self.with_slope(np.r_[0, rest], bounds[0])
                if np.isfinite(peak.loss) and np.isfinite(slope).all():
                    seen.append(peak)
                    _progress.note(f"step {len(seen)} on {self.rows:,} rows")
                    return peak.loss / self.rows, slope[1:] / self.rows
            # A user's kernel may fail at some values, and the line search cannot take infinity.
            return (seen[0].loss / self.rows + 10 if seen else 0), np.zeros(len(rest))

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = per_row(point * unit)
            return loss, slope * unit

        def arrive(_: np.ndarray) -> None:
            if any(peak.loss < seen[-1].loss and near(peak, seen[-1], 0.3) for peak in self.peaks):
                raise StopIteration

        first, unit = start[1:], np.ones(len(start) - 1)
        options = {"ftol": 1e-4 / self.rows, "gtol": 0.01 / self.rows, "maxfun": self.steps}
        if careful:
            nudged = [per_row(first + step)[1] for step in _NUDGE * np.eye(len(first))]
            curvature = (np.diag(nudged) - per_row(first)[1]) / _NUDGE
            unit = 1 / np.sqrt(np.maximum(np.abs(curvature), 1))
            options |= {"ftol": 1e-6 / self.rows, "gtol": 1e-3 / self.rows}
            options |= {"maxfun": 2 * self.steps, "maxcor": 30}
        settings = {"bounds": bounds[1:] / unit[:, None], "options": options, "callback": arrive}
        fit = minimize(objective, first / unit, method="L-BFGS-B", jac=True, **settings)
        best = min(seen, key=lambda peak: peak.loss, default=Peak(math.inf, start))
        if fit.success:
            self.peaks.append(best)
        return best

    def left_out(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and the error at each when it is predicted from the rest of its block."""
        errors = [s.weights / np.diag(_inverse(s.factor)) for s in self._solved(logs)]
        return np.concatenate([y for _, y in self.blocks]), np.concatenate(errors)

    def _solved(self, logs: np.ndarray) -> list[_Solved]:
        return [_solve(*block) for block in self.covariances(logs)]

    def _scaled(self, logs: np.ndarray, limits: np.ndarray) -> tuple[Peak, list[_Solved]]:
        solved = self._solved(logs)
        misfit, volume = np.sum([(s.misfit, s.volume) for s in solved], axis=0)
        loss, move = best_scale(misfit, volume, self.rows, limits - logs[0])
        return Peak(float(loss), np.r_[logs[0] + move, logs[1:]]), solved

    def with_slope(self, logs: np.ndarray, limits: np.ndarray) -> tuple[Peak, np.ndarray]:
        """`scaled`, and the gradient of the loss there."""
        peak, solved = self._scaled(logs, limits)
        scale = math.exp(peak.logs[0] - logs[0])
        parts = []
        for (tiles, y), block in zip(self.blocks, solved, strict=True):
            pull = blas.dsyr(
                -(scale**-2), block.weights, lower=True, a=_inverse(block.factor), overwrite_a=True
            )
            pull[np.diag_indices(len(y))] /= 2  # each other entry counts for both triangles
            for where, a, b, diagonal in tiles:
                parts.append(tile_slope(logs, self.build, b, a, diagonal, filled(pull[where].T, a)))
        return peak, np.sum(parts, axis=0)


def best_scale(
    misfit: np.ndarray, volume: np.ndarray, rows: int, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From yᵀA⁻¹y and ln det A: the least loss of s²·A for ln s within `limits`, and that ln s."""
    variance = np.clip(misfit / rows, *np.exp(2 * limits))
    loss = (misfit / variance + volume + rows * np.log(2 * math.pi * variance)) / 2
    return loss, np.log(variance) / 2


def sides(x: np.ndarray, roots: np.ndarray, size: int) -> list[tuple[slice, Side]]:
    """Cuts the rows into runs of one size, so that one program serves any table."""
    spans = [slice(start, start + size) for start in range(0, len(x), size)]
    padded = ((np.resize(x[s], (size, x.shape[1])), np.resize(roots[s], size)) for s in spans)
    return list(zip(spans, map(jax.device_put, padded), strict=True))


def filled(part: np.ndarray, side: Side) -> np.ndarray:
    """A part of a matrix, with zeros up to the size of a tile."""
    square = np.zeros((len(side[0]),) * 2)
    square[tuple(map(slice, part.shape))] = part
    return square


def _tiles(data: Rows) -> list[tuple[tuple[slice, slice], Side, Side, bool]]:
    """Cuts the kernel matrix's lower triangle into squares.

    Each has its slices, its rows' side, its columns' side, and whether it is on the diagonal.
    """
    runs = sides(data.x, data.roots, min(TILE, padded_size(len(data.x))))
    pairs = itertools.combinations_with_replacement(runs, 2)
    return [((i, j), a, b, i == j) for (j, b), (i, a) in pairs]


def _solve(covariance: np.ndarray, y: np.ndarray) -> _Solved:
    factor = cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)
    weights = cho_solve((factor, True), y, check_finite=False)
    return _Solved(y @ weights, 2 * np.log(np.diag(factor)).sum(), weights, factor)


def _shifted(covariance: np.ndarray, y: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """yᵀA⁻¹y and ln det A, for A = `covariance` + shift·I at each shift.

    One reduction to a tridiagonal T serves every shift, and costs much less than eigenvectors. With
    y as an extra first row and column, the reduction rotates y onto the first axis. So if T is
    eliminated from its far end, yᵀA⁻¹y is |y|² over the last pivot.
    """
    n = len(y)
    bordered = np.zeros((n + 1, n + 1), order="F")
    bordered[1:, 0], bordered[1:, 1:] = y, covariance
    _, diagonal, beside, *_ = lapack.dsytrd(bordered, lower=True, lwork=32 * n, overwrite_a=True)
    chained = np.tile(np.r_[beside[:0:-1], 0], len(shifts))[:-1]  # one system after another
    pivots, _, failed = lapack.dpttrf((shifts[:, None] + diagonal[:0:-1]).ravel(), chained)
    if failed:
        raise np.linalg.LinAlgError("The covariance is not positive definite.")
    pivots = pivots.reshape(len(shifts), n)
    return np.array([y @ y / pivots[:, -1], np.log(pivots).sum(axis=1)])


def _inverse(factor: np.ndarray) -> np.ndarray:
    """The lower triangle of the covariance's inverse. It overwrites the Cholesky factor."""
    return lapack.dpotri(factor, lower=True, overwrite_c=True)[0]


@jax.jit
def _covariance(logs: ArrayLike, build: Partial, a: Side, b: Side, diagonal: bool) -> Array:
    kernel, noise = build(logs)
    return tile(kernel, a, b) + diagonal * noise**2 * jnp.eye(len(a[0]))


@jax.jit
def tile(kernel: Kernel, a: Side, b: Side) -> Array:
    tiny = 1e-40  # keeps LAPACK off subnormal numbers, which are slow
    return a[1][:, None] * kernel(a[0], b[0]) * b[1][None] + tiny


@jax.jit
@jax.grad
def tile_slope(
    logs: ArrayLike, build: Partial, a: Side, b: Side, diagonal: bool, pull: Array
) -> Array:
    return jnp.sum(pull * _covariance(logs, build, a, b, diagonal))
