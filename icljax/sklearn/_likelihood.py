"""A GP's marginal likelihood as a function of log-hyperparameters, and climbing it."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike
from scipy.linalg import cho_solve, cholesky, lapack
from scipy.optimize import minimize

from icljax.sklearn._base import padded_size

_NUDGE = 1e-4


class Peak(NamedTuple):
    loss: float
    logs: np.ndarray


class Likelihood:
    """Of blocks of rows that count as independent, so it is exact if there is one.

    JAX differentiates only the kernel. Through a factorisation, it would take several times longer.

    Args:
        build: Takes a vector of log-hyperparameters to (kernel, noise).
        x, y: The table.
        blocks: The rows in each.
    """

    def __init__(self, build: Partial, x: np.ndarray, y: np.ndarray, blocks: Sequence[np.ndarray]):
        self.build, self.rows = build, sum(map(len, blocks))
        self.blocks = [(_tiles(x[rows]), y[rows]) for rows in blocks]

    def covariances(self, logs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The lower triangle of each block's covariance, noise included, and its labels."""
        for tiles, y in self.blocks:
            matrix = np.zeros((len(y), len(y)), order="F")
            for where, *points in tiles:
                rows, columns = matrix[where].shape
                tile = np.asarray(_covariance(logs, self.build, *points))[:rows, :columns]
                matrix[where] = tile + 1e-40  # keeps LAPACK off subnormal numbers, which are slow
            yield matrix, y

    def loss(self, logs: np.ndarray) -> float:
        """Minus the log likelihood."""
        return sum(_solve(*block)[0] for block in self.covariances(logs))

    def climb(self, start: np.ndarray, bounds: np.ndarray) -> Peak:
        """The local maximum above `start`. `bounds` has a row (lo, hi) for each of its entries."""
        options = {"ftol": 1e-4 / self.rows, "gtol": 0.01 / self.rows, "maxfun": 200}
        fit = minimize(self.per_row, start, (), "L-BFGS-B", True, bounds=bounds, options=options)
        return Peak(fit.fun * self.rows, fit.x)

    def climb_with_care(self, start: np.ndarray, bounds: np.ndarray) -> Peak:
        """As `climb`, for a kernel that may be far steeper in some entries, or fail at some values.

        A period is such an entry. Each gets a unit from the curvature at the start.
        """

        def safely(logs: np.ndarray) -> tuple[float, np.ndarray]:
            with contextlib.suppress(np.linalg.LinAlgError):
                loss, slope = self.per_row(logs)
                if np.isfinite(loss) and np.isfinite(slope).all():
                    return loss, slope
            return math.inf, np.zeros(len(logs))

        height, slope = safely(start)
        if math.isinf(height):
            return Peak(height, start)
        steps = enumerate(_NUDGE * np.eye(len(start)))
        curvature = [(safely(start + step)[1][i] - slope[i]) / _NUDGE for i, step in steps]
        unit = 1 / np.sqrt(np.maximum(np.abs(curvature), 1))

        def scaled(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, slope = safely(point * unit)
            return min(loss, height + 10), slope * unit  # the line search cannot take infinity

        options = {"ftol": 1e-6 / self.rows, "gtol": 1e-3 / self.rows, "maxfun": 400, "maxcor": 30}
        box = bounds / unit[:, None]
        fit = minimize(scaled, start / unit, (), "L-BFGS-B", True, bounds=box, options=options)
        return Peak(fit.fun * self.rows, fit.x * unit)

    def left_out(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and the error at each when it is predicted from the rest of its block."""
        solved = (_solve(*block) for block in self.covariances(logs))
        errors = [weights / np.diag(_inverse(factor)) for _, weights, factor in solved]
        return np.concatenate([y for _, y in self.blocks]), np.concatenate(errors)

    def per_row(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient, scaled so that the optimiser's first step is a modest one."""
        total, slope = 0.0, np.zeros(len(logs))
        for (tiles, _), block in zip(self.blocks, self.covariances(logs), strict=True):
            loss, weights, factor = _solve(*block)
            total, inverse = total + loss, _inverse(factor)
            for where, a, b, diagonal in tiles:
                pull = inverse[where] - np.outer(weights[where[0]], weights[where[1]])
                pull = np.tril(pull) - np.diag(np.diag(pull)) / 2 if diagonal else pull
                pull = np.pad(pull, [(0, len(a) - size) for size in pull.shape])
                slope += np.asarray(_slope(logs, self.build, a, b, diagonal, pull))
        return total / self.rows, slope / self.rows


def _tiles(x: np.ndarray) -> list[tuple[tuple[slice, slice], Array, Array, bool]]:
    """Squares that cover a lower triangle: the place, both sides' points, and if on the diagonal.

    So one compiled program, with little memory, serves any number of rows.
    """
    size = min(256, padded_size(len(x)))
    spans = [slice(start, start + size) for start in range(0, len(x), size)]
    sides = [(span, jax.device_put(np.resize(x[span], (size, x.shape[1])))) for span in spans]
    pairs = itertools.combinations_with_replacement(sides, 2)
    return [((i, j), a, b, i == j) for (j, b), (i, a) in pairs]


def _solve(covariance: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The loss, covariance⁻¹·y and the Cholesky factor."""
    factor = cholesky(covariance, lower=True, overwrite_a=True, check_finite=False)
    weights = cho_solve((factor, True), y, check_finite=False)
    loss = (y @ weights + len(y) * math.log(2 * math.pi)) / 2 + np.log(np.diag(factor)).sum()
    return loss, weights, factor


def _inverse(factor: np.ndarray) -> np.ndarray:
    """The covariance's, in the lower triangle only."""
    return lapack.dpotri(factor, lower=True, overwrite_c=True)[0]


@jax.jit
def _covariance(logs: ArrayLike, build: Partial, a: Array, b: Array, diagonal: bool) -> Array:
    kernel, noise = build(logs)
    return kernel(a, b) + diagonal * noise**2 * jnp.eye(len(a))


@jax.jit
@jax.grad
def _slope(
    logs: ArrayLike, build: Partial, a: Array, b: Array, diagonal: bool, pull: Array
) -> Array:
    return jnp.sum(pull * _covariance(logs, build, a, b, diagonal))
