"""Titsias's lower bound on a GP's marginal likelihood, which needs only m inducing points.

With K_ZZ = L·Lᵀ, the rows' features are the columns of V = L⁻¹·κ(Z, X). The bound is the likelihood
under the covariance A = VᵀV + σ²I, less Σ (κ(xᵢ, xᵢ) − |vᵢ|²)/2σ² for the variance that Z misses.
Everything comes from the m × m matrix H = V·Vᵀ + σ²I.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy.linalg import blas, cholesky, lapack

from icljax import reference
from icljax.kernels import Kernel
from icljax.sklearn import _likelihood
from icljax.sklearn._likelihood import TILE, Likelihood, Peak, Rows, Side

_JITTER = 1e-11  # as a share of the prior variance. The bound is still a bound with it
_BLOCK = 4096  # rows whose features are held at once


class Projection:
    """A GP that is fitted to the rows through their features.

    Attributes:
        gram, inverse: V·Vᵀ and H⁻¹.
        solution: H⁻¹·V·y, the features' coefficients.
        last: The features of the last `block` rows.
    """

    def __init__(
        self, kernel: Kernel, noise: float, points: np.ndarray, data: Rows, block: int = _BLOCK
    ):
        self.kernel, self.variance, self.points = kernel, float(noise) ** 2, points
        among, m = matrix(kernel, points, points), len(points)
        among[np.diag_indices(m)] += _JITTER * among.max()
        self.whitener = lapack.dtrtri(cholesky(among, lower=True, check_finite=False), True)[0]
        self.gram, projected = np.zeros((m, m)), np.zeros(m)
        for part in (data.at(slice(i, i + block)) for i in range(0, len(data.y), block)):
            self.last = self.features(part.x, part.roots)
            self.gram += self.last @ self.last.T
            projected += self.last @ (part.roots * part.y)
        factor = cholesky(self.gram + self.variance * np.eye(m), lower=True, check_finite=False)
        root = lapack.dtrtri(factor, True)[0]
        self.inverse, self.solution = root.T @ root, root.T @ (root @ projected)
        self.volume = 2 * np.log(np.diag(factor)).sum()

    def features(self, x: np.ndarray, roots: np.ndarray | None = None) -> np.ndarray:
        columns = matrix(self.kernel, x, self.points, roots).T
        return blas.dtrmm(1, self.whitener, columns, lower=True, overwrite_b=True)

    def left_out(self, data: Rows) -> np.ndarray:
        """The error at each of these rows of the table, when the others predict it."""
        v = self.features(data.x, data.roots)
        return (data.roots * data.y - self.solution @ v) / (1 - np.sum(v * (self.inverse @ v), 0))

    def covariance(self, query: np.ndarray) -> np.ndarray:
        """Of the function at the queries, given the rows."""
        v = self.features(query)
        return matrix(self.kernel, query, query) - v.T @ (v - self.variance * self.inverse @ v)


class Bound(Likelihood):
    """The bound for a table, with up to `count` points. A climb chooses them at its start."""

    def __init__(self, build: Partial, data: Rows, count: int, steps: int):
        super().__init__(build, data, [], steps)
        self.data, self.rows, self.count = data, len(data.y), count

    def climb(self, start: np.ndarray, bounds: np.ndarray, careful: bool = False) -> Peak:
        return super().climb(self._start(start), bounds, careful)

    def scaled(self, logs: np.ndarray, limits: np.ndarray) -> Peak:
        return self._peak(self._start(logs), limits)[0]

    def left_out(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.data.roots * self.data.y, self._fitted(logs).left_out(self.data)

    def with_slope(self, logs: np.ndarray, limits: np.ndarray) -> tuple[Peak, np.ndarray]:
        peak, fit, weights, missed = self._peak(logs, limits)
        (x, _, row_weights), z, s2, m = self.data, self.points, fit.variance, len(self.points)
        shrink, back = math.exp(2 * (logs[0] - peak.logs[0])), fit.whitener.T
        # The loss's derivatives in κ(X, Z), in κ(Z, Z) and in σ².
        inner, c = back @ (np.eye(m) / s2 - fit.inverse), back @ fit.solution
        cross = blas.dger(-shrink, c, weights, a=(fit.last.T @ -inner.T).T, overwrite_a=True).T
        among = (inner @ fit.gram @ back.T + shrink * np.outer(c, c)) / 2
        trace = (self.rows - m) / s2 + np.trace(fit.inverse)
        noise = (trace - shrink * weights @ weights - missed / s2**2) / 2
        parts = [_own_slope(logs, self.build, x, row_weights / (2 * s2), noise)]
        for pull, tiles in (cross, _pairs(x, z, self.data.roots)), (among, _pairs(z, z)):
            for where, a, b in tiles:
                square = _likelihood.filled(pull[where], a)
                parts.append(_likelihood.tile_slope(logs, self.build, a, b, False, square))
        return peak, np.sum(parts, axis=0)

    def _start(self, logs: np.ndarray) -> np.ndarray:
        """Chooses the points, and raises the noise to at least what they miss.

        With less, the bound is so steep that a climb may leap to where all is noise, and stay.
        """
        (kernel, noise), sample = _built(logs, self.build), self.data.at(slice(None, None, 8))
        self.points = reference.inducing_points(kernel, self.data.x, self.count)
        missed = _missed(Projection(kernel, noise, self.points, sample), sample) / len(sample.y)
        return logs + np.eye(len(logs))[1] * math.log(max(1, missed / float(noise) ** 2)) / 2

    def _fitted(self, logs: np.ndarray) -> Projection:
        kernel, noise = _built(logs, self.build)
        return Projection(kernel, noise, self.points, self.data, self.rows)

    def _peak(
        self, logs: np.ndarray, limits: np.ndarray
    ) -> tuple[Peak, Projection, np.ndarray, float]:
        """With the fit, A⁻¹y and the variance that is missed, all at the scale of `logs`."""
        fit, data = self._fitted(logs), self.data
        s2, errors = fit.variance, data.roots * data.y - fit.solution @ fit.last
        missed = _missed(fit, data)
        misfit = errors @ errors / s2 + fit.solution @ fit.solution
        volume = fit.volume + (self.rows - len(self.points)) * math.log(s2) + missed / s2
        loss, move = _likelihood.best_scale(misfit, volume, self.rows, limits - logs[0])
        return Peak(float(loss), np.r_[logs[0] + move, logs[1:]]), fit, errors / s2, missed


def _missed(fit: Projection, data: Rows) -> float:
    return data.weights @ np.asarray(fit.kernel.diagonal(data.x)) - np.trace(fit.gram)


def matrix(
    kernel: Kernel, a: np.ndarray, b: np.ndarray, roots: np.ndarray | None = None
) -> np.ndarray:
    """κ(a, b), with each row multiplied by its entry of `roots`."""
    found = np.empty((len(a), len(b)))
    for where, rows, columns in _pairs(a, b, roots):
        part = found[where]
        part[:] = np.asarray(_likelihood.tile(kernel, rows, columns))[: len(part), : part.shape[1]]
    return found


def _pairs(
    a: np.ndarray, b: np.ndarray, roots: np.ndarray | None = None
) -> Iterator[tuple[tuple[slice, slice], Side, Side]]:
    columns = _likelihood.sides(b, np.ones(len(b)), TILE)
    for i, rows in _likelihood.sides(a, np.ones(len(a)) if roots is None else roots, TILE):
        yield from (((i, j), rows, side) for j, side in columns)


@jax.jit
def _built(logs: Array, build: Partial) -> tuple[Kernel, Array]:
    return build(logs)


@jax.jit
@jax.grad
def _own_slope(logs: Array, build: Partial, x: Array, pull: Array, noise_pull: Array) -> Array:
    """The part of the gradient that comes through κ(xᵢ, xᵢ) and σ²."""
    kernel, noise = build(logs)
    return jnp.sum(pull * kernel.diagonal(x)) + noise_pull * noise**2
