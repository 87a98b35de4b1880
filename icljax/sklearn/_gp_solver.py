"""Three ways to turn a kernel, a noise and a table into a transformer and its predictions."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar

import jax
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from icljax import construct, reference
from icljax._core import limits, schedules
from icljax.distributions import Diagnostics, Prediction, only_flags
from icljax.kernels import Kernel
from icljax.model import Block, Loop, Transformer, predict
from icljax.sklearn import _base, _encoded, _gp_outliers, _progress
from icljax.sklearn._gp_bound import Projection
from icljax.sklearn._gp_plans import PATCH, halved, units
from icljax.sklearn._likelihood import Rows

_DEEPEST, _EPS = 2**14, float(np.finfo(float).eps)
_CELL, _JUDGED = PATCH // 2, 24  # the most rows in a cell, and the cells that solvers are judged on


@dataclasses.dataclass
class Solver:
    """Works on standardised labels. `noise` is that of a row whose weight is 1."""

    name: ClassVar[str]
    kernel: Kernel
    noise: float
    data: Rows
    tolerance: float
    depth: int | None

    def model(self) -> Transformer:
        raise NotImplementedError

    def predictions(self, owner: _base.Estimator, query: np.ndarray) -> Iterator[Prediction]:
        """From the `model_` and `context_` of the estimator, in chunks."""
        raise NotImplementedError

    def covariance(self, query: np.ndarray) -> np.ndarray:
        """Of the function at the queries, with no noise."""
        raise NotImplementedError

    @property
    def sure(self) -> bool:
        """Whether the model is known to meet the tolerance."""
        raise NotImplementedError

    @functools.cached_property
    def weighted(self) -> bool:
        """If so, the model has a noise for each row, and predicts the function with no noise."""
        return bool((self.data.weights != 1).any())

    def _noises(self, data: Rows) -> float | np.ndarray:
        extra = _base.padded_size(len(data.y)) - len(data.y)
        return self.noise / np.pad(data.roots, (0, extra), "edge") if self.weighted else self.noise


class Exact(Solver):
    """Newton–Schulz iteration on the whole kernel matrix."""

    name = "newton_schulz"

    def model(self) -> Transformer:
        return self._model(self.data)

    def predictions(self, owner: _base.Estimator, query: np.ndarray) -> Iterator[Prediction]:
        rows = _base.padded_size(self._rows)
        size, kept = _chunk(len(query), rows), 8 * (self.layers + 3) * rows**2
        if kept > _encoded.budget():
            return (predict(owner.model_, prompt) for prompt in owner._prompts(query, size))
        # With noise above a thousandth of the amplitude, rounding cannot raise a flag.
        safe = self.kernel.bounded and self._condition < 1e6 * self._rows and not self.weighted
        keep = (_no_diagnostics if safe else only_flags) if self.sure else None
        return _encoded.predictions(owner, kept, _base.chunks(query, size), keep)

    def covariance(self, query: np.ndarray) -> np.ndarray:
        return self._covariance(self.data, query)

    @property
    def sure(self) -> bool:
        return self._needed <= self.layers and self.tolerance > _EPS * self._condition

    @property
    def layers(self) -> int:
        """Those that are not empty. It is rounded up, so that similar fits share one program."""
        step = 16 if self._rows <= 256 else 4 if self._rows <= 2048 else 1
        return min(self._needed + -self._needed % step, self.depth or _DEEPEST)

    @property
    def _rows(self) -> int:
        """The most that the model reads at once."""
        return len(self.data.y)

    @functools.cached_property
    def _variances(self) -> np.ndarray:
        return np.asarray(self.kernel.diagonal(self.data.x))

    @functools.cached_property
    def _condition(self) -> float:
        """A bound on the condition number of the matrix that is inverted."""
        return 1 + np.sort(self._variances * self.data.weights)[-self._rows :].sum() / self.noise**2

    @functools.cached_property
    def _needed(self) -> int:
        # For a kernel that is not bounded, a tolerance is in units of the prior at the query.
        unit = 1 if self.kernel.bounded else max(1, 100 * self._variances.max())
        # One more layer squares the error, so it is cheap to keep a tiny deviation's digits too.
        noise, dim = self.noise / self.data.roots.max(), self.data.x.shape[1]
        arguments = self.kernel, noise, self._rows, min(self.tolerance, noise / 10) / unit
        options: dict = {"solver": Exact.name, "spectrum": (noise**2, noise**2 * self._condition)}
        return construct.gp_depth(*arguments, **options, dim=dim, derivatives=False)

    def _model(self, data: Rows) -> Transformer:
        lo, layers = self.noise**2 / data.weights.max(), self.layers
        hi = lo * self._condition
        if layers < self._needed:  # aiming at the whole spectrum would leave even its top unsolved
            lo = max(lo, hi * schedules.reachable(schedules.newton_step, layers - 2, _EPS))
        sizes = data.x.shape[1], layers, _base.padded_size(len(data.y))
        model = construct.gp(
            self.kernel, self._noises(data), *sizes, solver=Exact.name, spectrum=(lo, hi)
        )
        if empty := (self.depth or layers) - layers:
            return model.replace(blocks=(*model.blocks, Loop(Block(), empty)))
        return model

    def _covariance(self, data: Rows, query: np.ndarray) -> np.ndarray:
        prompt = _base.padded(data.x, data.y, query, _base.padded_size(len(query)))
        joint = reference.gp_joint(self.kernel, self._noises(data), prompt, query_noise=0)
        return np.asarray(joint.covariance)[: len(query), : len(query)]


@dataclasses.dataclass
class Inducing(Solver):
    """Every row is read, through its features at up to `count` inducing points."""

    name = "inducing"
    count: int

    @functools.cached_property
    def points(self) -> np.ndarray:
        _progress.note("choosing the inducing points")
        return reference.inducing_points(self.kernel, self.data.x, self.count)

    def model(self) -> Transformer:
        noise, rows = self._noises(self.data), _base.padded_size(len(self.data.y))
        return construct.inducing_gp(self.kernel, noise, self.points, rows, depth=self.depth)

    def predictions(self, owner: _base.Estimator, query: np.ndarray) -> Iterator[Prediction]:
        m = len(self.points)
        queries, kept = _base.chunks(query, _chunk(len(query), m)), 64 * m**2 + self.data.x.nbytes
        return _encoded.predictions(owner, kept, queries, only_flags if self.sure else None)

    def covariance(self, query: np.ndarray) -> np.ndarray:
        return Projection(self.kernel, self.noise, self.points, self.data).covariance(query)

    @property
    def sure(self) -> bool:
        return self.depth is None and self.tolerance >= 1e-3

    def left_out(self, rows: np.ndarray) -> np.ndarray:
        """The error at each of these rows, when the others and a large sample predict it."""
        seen = np.union1d(rows, _base.spread_rows(len(self.data.y), 24 * len(self.points)))
        fit = Projection(self.kernel, self.noise, self.points, self.data.at(seen))
        return fit.left_out(self.data.at(rows))


@dataclasses.dataclass
class Patches(Exact):
    """The table is cut into cells. A query gets the exact GP of its cell and the rows around."""

    name = "patches"

    def __post_init__(self) -> None:
        self._unit = units(self.kernel, self.data.x)
        self._x = self.data.x / self._unit
        self._cells, self._tree = halved(self._x, _CELL), KDTree(self._x)
        self._cell_of = np.empty(len(self._x), int)
        for cell, rows in enumerate(self._cells):
            self._cell_of[rows] = cell

    def model(self) -> Transformer:
        return self._model(self._patch(0))

    def predictions(self, owner: _base.Estimator, query: np.ndarray) -> Iterator[Prediction]:
        found, order = [], []
        for rows, patch in self._groups(query):
            model = self._model(patch) if self.weighted else owner.model_
            for part in _base.chunks(rows, _CELL):
                prompt = _base.padded(patch.x, patch.y, query[part], _CELL)
                found.append(jax.device_get(predict(model, prompt)))
                order.append(part)
        back = np.unique(order, return_index=True)[1]
        yield jax.tree.map(lambda *parts: np.concatenate(parts)[back], *found)

    def covariance(self, query: np.ndarray) -> np.ndarray:
        """Queries in different cells are taken to be independent."""
        covariance = np.zeros((len(query), len(query)))
        for rows, patch in self._groups(query):
            covariance[np.ix_(rows, rows)] = self._covariance(patch, query[rows])
        return covariance

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows of some cells, and the error at each when it is predicted from its patch."""
        cells, errors = _base.spread_rows(len(self._cells), _JUDGED), []
        for cell in cells:
            found, _ = _gp_outliers.left_out(self.kernel, self.noise, self._patch(cell))
            errors.append(found[: len(self._cells[cell])])
        return np.concatenate([self._cells[cell] for cell in cells]), np.concatenate(errors)

    @property
    def _rows(self) -> int:
        return min(PATCH, len(self.data.y))

    def _patch(self, cell: int) -> Rows:
        """A cell's rows, and then those that are nearest to the box around them."""
        own = self._cells[cell]
        low, high = self._x[own].min(axis=0), self._x[own].max(axis=0)

        def outside(rows: np.ndarray) -> np.ndarray:
            return np.linalg.norm(self._x[rows] - np.clip(self._x[rows], low, high), axis=1)

        # Those are no farther from the box than the rows around its centre, so a ball holds them.
        around = self._tree.query(centre := (low + high) / 2, range(1, self._rows + 1))[1]
        reach = 1.001 * (outside(around).max() + np.linalg.norm(high - centre))
        others = np.setdiff1d(self._tree.query_ball_point(centre, reach), own)
        return self.data.at(np.r_[own, others[np.argsort(outside(others))]][: self._rows])

    def _groups(self, query: np.ndarray) -> Iterator[tuple[np.ndarray, Rows]]:
        """The queries whose nearest rows share a cell, and that cell's patch."""
        cells = self._cell_of[self._tree.query(np.clip(query / self._unit, -1e100, 1e100))[1]]
        groups = pd.Series(cells).groupby(cells).indices
        for done, (cell, rows) in enumerate(groups.items()):
            _progress.note(f"patch {done + 1:,} of {len(groups):,}")
            yield rows, self._patch(cell)


def better(inducing: Inducing, patches: Patches) -> Solver:
    """The inducing points, unless the patches clearly have less error on rows that are left out."""
    _progress.note("comparing inducing points with patches")
    rows, errors = patches.left_out()
    gains = 0.9 * inducing.left_out(rows) ** 2 - errors**2
    return patches if gains.mean() > gains.std() / len(rows) ** 0.5 else inducing


def check_exact(rows: int) -> None:
    job, advice = f"solver='newton_schulz' on {rows:,} rows", "Leave solver at its default."
    limits.check_count(job, rows, "rows at once", 10_000, advice)
    limits.check_memory(job, 8 * 8 * rows**2, advice)


def _no_diagnostics(_: Diagnostics) -> Diagnostics:
    return Diagnostics()


def _chunk(queries: int, width: int) -> int:
    """How many queries go in each call. A brief job is not worth compiling another size for."""
    if queries * width**2 < 2**26 or queries <= _base.QUERIES:
        return 1 if queries == 1 and width > 256 else _base.QUERIES
    return 128 if queries <= 512 else 512
