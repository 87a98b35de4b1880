"""A constructed GP solver, with hyperparameters by marginal likelihood."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, cast, overload

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_consistent_length
from threadpoolctl import threadpool_limits

from icljax import kernels
from icljax._core import checks, limits
from icljax.distributions import Gaussian, Prediction
from icljax.kernels import Kernel
from icljax.sklearn import (
    _base,
    _columns,
    _encoded,
    _gp_outliers,
    _gp_plans,
    _gp_solver,
    _reading,
    _weights,
)
from icljax.sklearn._gp_climb import climb
from icljax.sklearn._gp_plans import Plan
from icljax.sklearn._gp_search import search
from icljax.sklearn._gp_solver import Exact, Inducing, Patches, Solver
from icljax.sklearn._likelihood import Rows
from icljax.sklearn._regressor import DistributionRegressor
from icljax.sklearn._warnings import warn

_KERNELS: dict[str, Callable[..., kernels.RBF | kernels.Matern]] = {
    "rbf": kernels.RBF,
    "matern": functools.partial(kernels.Matern, 2.5),
}
_SMALL = 3000  # the most rows that get the exact solver by default


class _Choice(NamedTuple):
    """Hyperparameters for the standardised labels, with weights whose mean is 1."""

    kernel: Kernel
    noise: float
    data: Rows  # as the kernel takes them
    left_out: tuple[np.ndarray, np.ndarray]  # some labels, and their held-out errors
    attributes: dict[str, object]  # for the estimator
    floored: bool = False  # the noise is the least allowed

    def with_outliers(self) -> "_Choice":
        """With any wild labels that the search did not see, in the noise and in `left_out`."""
        labels, errors = _gp_outliers.unseen(self.kernel, self.noise, self.data)
        if not len(errors):
            return self
        rows, (y, found) = len(self.data.y), self.left_out
        noise, share = (self.noise**2 + errors @ errors / rows) ** 0.5, (len(y) / rows) ** 0.5
        left_out = np.r_[y, share * labels], np.r_[found, share * errors]
        return self._replace(noise=noise, left_out=left_out, floored=False)


class GPRegressor(DistributionRegressor):
    """GP regression by a constructed transformer, with hyperparameters by marginal likelihood.

    Up to 3,000 rows it is the exact GP. A larger table is read through inducing points, at a cost
    that is linear in its rows. If those would miss too much, as on a long and wiggly series, each
    query gets the exact GP of a patch of rows around it instead.

    For a named kernel, the search covers lengthscales from below the closest points' distance to
    far beyond the data. A kernel object is written in the raw units of X, and the search climbs
    from its hyperparameters. The noise is kept above 0.01% of the prior's deviation.

    Args:
        kernel: "rbf", "matern" with ν = 5/2, or any `icljax.kernels.Kernel`. A kernel object's
            fields are parameters too, such as `kernel__lengthscale`.
        ard: For a named kernel, give each column a lengthscale of its own. Otherwise there is one,
            in units of each column's standard deviation, or of that without its gaps and outliers
            if this fits better. By default it is on, except with the exact solver.
        depth: The number of layers. The default is enough for `tolerance`.
        tolerance: On the solver's error, in standard deviations of y. It does not cover what
            inducing points or patches leave out.
        solver: "newton_schulz" for the exact GP, "inducing", "patches", or "auto" to choose.
        n_points: The most inducing points. The time grows as their square, or faster.

    Attributes:
        features_: The names of the numbers that X's columns are encoded as. With a kernel object,
            there is one for each column.
        model_: The transformer, which takes (features − `x_shift_`)/`x_scale_` and standardised
            labels. For a named kernel, columns of zeros follow, up to a multiple of four. With
            patches it takes one patch. With weights or copies of rows it has a noise for each
            row, so for another context, build a model from `kernel_` and `noise_`.
        solver_: "newton_schulz", "inducing" or "patches".
        kernel_, noise_: In raw units, for y − `y_shift_`. From a kernel object, `kernel_` is a
            product: its `first` is an overall factor, and its `second` is that object, fitted.
        lengthscale_, amplitude_: Of a named kernel, in raw units. There is a lengthscale for each
            feature, and a constant feature's is infinite.

    >>> from icljax.sklearn import GPRegressor
    >>> x = jnp.linspace(0, 600, 40)[:, None]
    >>> print(GPRegressor().fit(x, 50 * jnp.sin(x[:, 0] / 100)).predict([[157]]).round())
    [50.]
    """

    kernel_: Kernel
    lengthscale_: np.ndarray
    amplitude_: float

    def __init__(
        self,
        kernel: str | Kernel = "rbf",
        ard: bool | None = None,
        depth: int | None = None,
        tolerance: float = 1e-3,
        solver: str = "auto",
        n_points: int = 512,
    ):
        self.kernel, self.ard, self.depth, self.tolerance = kernel, ard, depth, tolerance
        self.solver, self.n_points = solver, n_points

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Chooses the hyperparameters, builds the model, and keeps the data as its context.

        A row's `sample_weight` divides the variance of its noise, and 0 drops the row. `noise_`,
        and the noise in predictions, are those of a row whose weight is 1. If `fit` raises, the
        estimator is left unfitted.
        """
        return self._fit_or_forget(X, y, sample_weight=sample_weight)

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """With `deep`, a kernel object's fields too, such as `kernel__first__lengthscale`."""
        own = super().get_params(deep)
        return own | _fields("kernel", self.kernel) if deep else own

    def set_params(self, **params: object) -> Self:
        """Kernels are immutable, so `kernel__lengthscale=2` replaces the kernel with a new one."""
        nested = {name: params.pop(name) for name in list(params) if name.startswith("kernel__")}
        kernel = _replaced("kernel", params.get("kernel", self.kernel), nested)
        return super().set_params(**params | {"kernel": kernel})

    @overload
    def predict(self, X: ArrayLike) -> np.ndarray: ...
    @overload
    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False
    ) -> np.ndarray | tuple[np.ndarray, ...]: ...
    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        """The mean for each row, and if asked, y's standard deviation or covariance between rows.

        Both include the noise. The transformer answers each row alone, so the covariance comes from
        a Cholesky factorisation. With patches, rows in different cells are taken to be independent.
        """
        if return_std and return_cov:
            raise ValueError("Ask for at most one of return_std and return_cov.")
        if return_cov:
            return self._each_output(lambda fit, _: fit._joint(X))
        return super().predict(X, return_std)

    def _joint(self, X: ArrayLike) -> tuple[np.ndarray, ...]:
        query = self._queries(X)
        job = f"A covariance between {len(query):,} rows"
        limits.check_memory(job, 3 * 8 * len(query) ** 2, "Use fewer, or return_std.")
        with _base.in_float64():
            covariance = self.y_scale_**2 * self._solver.covariance(query)
        covariance = (covariance + covariance.T) / 2 + self.noise_**2 * np.eye(len(query))
        (mean,) = self._measure(query, lambda out: [out.mean])
        return self.y_shift_ + self.y_scale_ * mean, covariance

    def _forget(self) -> None:
        super()._forget()
        _encoded.forget(self)

    def _fit_output(
        self,
        X: ArrayLike,
        y: np.ndarray,
        table: list[_reading.Column],
        sample_weight: ArrayLike | None = None,
    ) -> None:
        checks.instance("kernel", self.kernel, str | Kernel, "a name or one of icljax.kernels")
        checks.positive("tolerance", self.tolerance)
        checks.one_of("solver", self.solver, ("auto", Exact.name, Inducing.name, Patches.name))
        check_consistent_length(table[0].values, y)
        weights = _weights.checked(sample_weight, len(y))
        self._weights = weights[kept := weights > 0]
        super()._fit_output(X, y[kept], [c._replace(values=c.values[kept]) for c in table])

    def _labels(self, y: ArrayLike, rows: int) -> np.ndarray:
        mean, scale = _weights.moments(labels := super()._labels(y, rows), self._weights)
        self.y_shift_, self.y_scale_ = self.y_shift_ + mean * self.y_scale_, scale * self.y_scale_
        return (labels - mean) / scale

    def _room(self) -> int:
        """A kernel object is written for X's own columns. The exact `ard` scans each in turn."""
        scanned = self.ard and self._is_exact(len(self._weights))
        return 0 if isinstance(self.kernel, Kernel) else 16 if scanned else 64

    def _is_exact(self, rows: int) -> bool:
        return self.solver == Exact.name or (self.solver == "auto" and rows <= _SMALL)

    def _set_scales(self, columns: list[np.ndarray], y: np.ndarray) -> None:
        super()._set_scales(columns, y)
        spreads = [_weights.moments(_columns.standardized(c)[0], self._weights)[1] for c in columns]
        self.x_scale_ *= np.where(self._encoding.units, 1, spreads)
        if isinstance(self.kernel, Kernel):  # which is written in the raw units of X
            self.x_scale_ = np.ones(len(columns))
            if not self.kernel.stationary:
                self.x_shift_, self._remainder = np.zeros((2, len(columns)))

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        rows, weights = _weights.merged(x, y, self._weights)
        self._solver, choice = self._chosen(Rows(x[rows], y[rows], weights))
        if len(rows) < len(x) and _weights.all_repeat(x) and _base.is_no_better(*choice.left_out):
            # No row tells of another, so the only sign of the noise is that the copies agree.
            self._solver, choice = self._chosen(Rows(x, y, self._weights))
        if choice.floored and choice.noise > 0.01:
            warn(
                "The kernel's prior deviation on X is so much larger than y's that the noise could "
                "not be fitted, and is too large. Subtract an origin from X, if it is far from 0."
            )
        _base.warn_if_no_better(*choice.left_out)
        for name, value in choice.attributes.items():
            setattr(self, name, value)
        self.solver_, self.noise_ = self._solver.name, self._solver.noise * self.y_scale_
        self.model_, self.context_ = self._solver.model(), choice.data[:2]

    def _chosen(self, data: Rows) -> tuple[Solver, _Choice]:
        # A large table's search takes small steps in BLAS and XLA in turn. BLAS's threads would
        # spin while they wait, and cost XLA more than they save.
        with threadpool_limits(None if self._is_exact(len(data.y)) else 1, "blas"):
            candidates = self._candidates(data)
            solvers = [solver for solver, _ in candidates]
            best = _gp_solver.better(*solvers) if solvers[1:] else solvers[0]  # type: ignore[arg-type]
            return next(each for each in candidates if each[0] is best)

    def _candidates(self, data: Rows) -> list[tuple[Solver, _Choice]]:
        """Each solver that may be used, with hyperparameters that were fitted for it."""
        depth = None if self.depth is None else checks.integer("depth", self.depth, 3)
        points, typical = checks.integer("n_points", self.n_points), data.weights.mean()
        exact = self._is_exact(len(data.y))
        ard = not exact if self.ard is None else self.ard

        def fitted(plan: Plan) -> tuple[tuple[Kernel, float, Rows, float, int | None], _Choice]:
            even = data._replace(weights=data.weights / typical)
            if isinstance(self.kernel, Kernel):
                choice = self._climb(self.kernel, even, plan)
            else:
                choice = self._search(self.kernel, ard, even, plan)
            choice = choice.with_outliers()
            noise = float(choice.noise * typical**0.5)
            rows = choice.data._replace(weights=data.weights)
            return (jax.device_get(choice.kernel), noise, rows, self.tolerance, depth), choice

        if exact:
            _gp_solver.check_exact(len(data.y))
            arguments, choice = fitted(_gp_plans.exact(ard))
            return [(Exact(*arguments), choice)]
        found: list[tuple[Solver, _Choice]] = []
        if self.solver != Patches.name:
            arguments, choice = fitted(_gp_plans.inducing(points))
            found.append((Inducing(*arguments, points), choice))
        if self.solver != Inducing.name:
            arguments, choice = fitted(_gp_plans.patches())
            found.append((Patches(*arguments), choice))
        return found

    def _search(self, name: str, ard: bool, data: Rows, plan: Plan) -> _Choice:
        checks.one_of("kernel", name, _KERNELS)
        kind, columns, varying = _KERNELS[name], data.x.shape[1], self._varying(0)
        found = search(kind(), ard, data._replace(x=data.x[:, varying]), plan)
        data, scales = data._replace(x=_base.widened(data.x)), found.lengthscales[:1]
        if ard or np.ptp(found.lengthscales):
            scales = np.ones(data.x.shape[1])
            scales[varying] = found.lengthscales
        lengthscale = scales[:columns] * self.x_scale_
        amplitude = float(found.amplitude) * self.y_scale_
        # A kernel takes neither a constant column's infinity nor a constant label's 0.
        raw = kind(*(np.nan_to_num(a, posinf=1e30) for a in (lengthscale, amplitude or 1e-30)))
        shown = {"lengthscale_": lengthscale, "amplitude_": amplitude}
        shown["kernel_"], kernel = jax.device_get(raw), kind(scales, found.amplitude)
        return _Choice(kernel, found.noise, data, found.left_out, shown)

    def _climb(self, start: Kernel, data: Rows, plan: Plan) -> _Choice:
        if self.ard:
            raise ValueError("ard needs a named kernel. Give yours a lengthscale for each column.")
        best, shift = climb(start, data, plan), self.y_shift_
        left_out = best.left_out
        if not start.stationary and self.y_scale_:  # a line through 0 may fit y better uncentred
            uncentred = data._replace(y=data.y + shift / self.y_scale_)
            if (raw := climb(start, uncentred, plan)).loss < best.loss:
                best, data, shift, left_out = raw, uncentred, 0.0, (left_out[0], raw.left_out[1])
        factor = best.kernel.first.peak(data.x.shape[1]) * self.y_scale_**2
        shown = {"kernel_": jax.device_get(factor * best.kernel.second), "y_shift_": shift}
        return _Choice(best.kernel, best.noise, data, left_out, shown, best.floored)

    def _predictions(self, query: np.ndarray) -> Iterator[Prediction]:
        solver = self._solver
        for out in cast(Iterator[Gaussian], solver.predictions(self, query)):
            yield out.replace(variance=out.variance + solver.noise**2) if solver.weighted else out

    def _check(self, out: Prediction) -> Iterator[_base.Trouble]:
        yield from super()._check(out)
        if not self._solver.sure:  # if it is, the bounds are too loose to say so
            bounds = np.array([out.diagnostics.error_bound, out.diagnostics.variance_bound])
            text = f"may not have converged in {self.model_.depth} layers. Raise depth or tolerance"
            yield bounds.max(axis=0) > self.tolerance, text, ConvergenceWarning


def _fields(name: str, part: object) -> dict[str, object]:
    """The fields of a kernel and of the kernels inside it, under scikit-learn's nested names."""
    found: dict[str, object] = {}
    for field in dataclasses.fields(part) if isinstance(part, Kernel) else ():  # type: ignore[arg-type]
        if field.init:
            inner, value = f"{name}__{field.name}", getattr(part, field.name)
            found |= {inner: value} | _fields(inner, value)
    return found


def _replaced(name: str, part: object, changes: dict[str, object]) -> object:
    """A copy of `part`, with each of the changes whose nested name starts with `name`."""
    inside = [key.removeprefix(f"{name}__") for key in changes if key.startswith(f"{name}__")]
    if not inside:
        return part
    if not isinstance(part, Kernel):
        raise ValueError(
            f"Cannot set {name}__{inside[0]}, since {name} is {part!r}. Only a kernel object, such "
            "as icljax.kernels.RBF(), has parameters."
        )
    known, values = _fields(name, part), {}
    for field in {key.partition("__")[0] for key in inside}:
        checks.one_of("The parameter", inner := f"{name}__{field}", known)
        values[field] = _replaced(inner, changes.get(inner, known[inner]), changes)
    return part.replace(**values)
