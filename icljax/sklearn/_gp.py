"""A constructed GP solver, with hyperparameters by marginal likelihood."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Self, overload

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from icljax import kernels, reference
from icljax._core import checks
from icljax.distributions import Prediction
from icljax.kernels import Kernel
from icljax.model import predict
from icljax.sklearn import _base, _encoded, _gp_cost
from icljax.sklearn._gp_climb import climb
from icljax.sklearn._gp_search import blocks, search
from icljax.sklearn._gp_solver import Chooser, bound
from icljax.sklearn._regressor import DistributionRegressor
from icljax.sklearn._warnings import warn

_KERNELS: dict[str, Callable[..., kernels.RBF | kernels.Matern]] = {
    "rbf": kernels.RBF,
    "matern": functools.partial(kernels.Matern, 2.5),
}
# A kernel and a noise for the standardised labels, then those labels and their held-out errors.
_Choice = tuple[Kernel, float, tuple[np.ndarray, np.ndarray]]


class GPRegressor(DistributionRegressor):
    """GP regression by `construct.gp`.

    The hyperparameters maximise the marginal likelihood. It is exact up to 4,096 rows, and summed
    over patches of neighbours beyond. Predictions come from the transformer.

    For a named kernel, the search covers lengthscales from below the closest points' distance to
    far beyond the data. A kernel object is written in the raw units of X, and the search climbs
    from its hyperparameters. The noise is kept above 0.01% of the prior's deviation.

    The solver is the cheapest for 1,000 queries that meets `tolerance` and fits in memory. An
    `EfficiencyWarning` comes ahead of a fit or a prediction that is likely to take minutes, and one
    that is likely to take over half an hour is refused.

    Args:
        kernel: "rbf", "matern" with ν = 5/2, or any `icljax.kernels.Kernel`. A kernel object's
            fields are parameters too, such as `kernel__lengthscale`.
        ard: For a named kernel, give each column a lengthscale of its own. Otherwise there is one,
            in units of each column's standard deviation, or of that without its gaps and outliers
            if this fits better.
        depth: The number of layers. Any that `tolerance` does not need are empty. The default is
            enough for it, up to 16,384.
        tolerance: On the solver's error, in standard deviations of y.

    Attributes:
        features_: The names of the numbers that X's columns are encoded as. With a kernel object,
            there is one for each column.
        model_: The transformer, which takes (features − `x_shift_`)/`x_scale_` and standardised
            labels. For a named kernel, columns of zeros follow, up to a multiple of four.
        solver_: "newton_schulz", "chebyshev" or "cg".
        kernel_, noise_: In raw units, for y − `y_shift_`. From a kernel object, `kernel_` is a
            product: its `first` is an overall factor, and its `second` is that object, fitted.
        lengthscale_, amplitude_: Of a named kernel, in raw units. There is a lengthscale for each
            feature, and a constant feature's is infinite.

    >>> from icljax.sklearn import GPRegressor
    >>> x = jnp.linspace(0, 600, 40)[:, None]
    >>> print(GPRegressor().fit(x, 50 * jnp.sin(x[:, 0] / 100)).predict([[157]]).round())
    [50.]
    """

    def __init__(
        self,
        kernel: str | Kernel = "rbf",
        ard: bool = False,
        depth: int | None = None,
        tolerance: float = 1e-3,
    ):
        self.kernel, self.ard, self.depth, self.tolerance = kernel, ard, depth, tolerance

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
        `reference.gp_joint`.
        """
        if return_std and return_cov:
            raise ValueError("Ask for at most one of return_std and return_cov.")
        if return_cov:
            return self._each_output(lambda fit, _: fit._joint(X))
        return super().predict(X, return_std)

    def _joint(self, X: ArrayLike) -> tuple[np.ndarray, ...]:
        query = self._queries(X)
        kernel, noise = self._prior
        with _base.in_float64():
            prompt = _base.padded(*self.context_, query, _base.padded_size(len(query)))
            covariance = np.asarray(reference.gp_joint(kernel, noise, prompt).covariance)
        (mean,), rows = self._measure(query, lambda out: [out.mean]), slice(len(query))
        return self.y_shift_ + self.y_scale_ * mean, self.y_scale_**2 * covariance[rows, rows]

    def _forget(self) -> None:
        super()._forget()
        _encoded.forget(self)

    def _room(self) -> int:
        """A kernel object is written for X's own columns, and `ard` scans each feature in turn."""
        return 0 if isinstance(self.kernel, Kernel) else 16 if self.ard else 64

    def _set_scales(self, columns: list[np.ndarray], y: np.ndarray) -> None:
        super()._set_scales(columns, y)
        if isinstance(self.kernel, Kernel):  # which is written in the raw units of X
            self.x_scale_ = np.ones(len(columns))
            if not self.kernel.stationary:
                self.x_shift_, self._remainder = np.zeros((2, len(columns)))

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        checks.instance("kernel", self.kernel, str | Kernel, "a name or one of icljax.kernels")
        checks.positive("tolerance", self.tolerance)
        depth = None if self.depth is None else checks.integer("depth", self.depth, 3)
        _gp_cost.check_rows(*x.shape)
        rows = _base.tuning_rows(x, y, len(x))
        self._warn_if_slow(x[rows])
        if isinstance(self.kernel, Kernel):
            kernel, noise, left_out = self._climb(self.kernel, x, y, rows)
        else:
            kernel, noise, left_out = self._search(self.kernel, x, y, rows)
        _base.warn_if_no_better(*left_out)
        chooser = Chooser(kernel, noise, self.context_, self.tolerance, depth)
        self.model_, self._job, enough = chooser.choose()
        self.solver_, self.noise_ = self._job.solver, float(noise) * self.y_scale_
        self._prior, self._shallow = jax.device_get((kernel, noise)), not enough

    def _search(self, name: str, x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> _Choice:
        checks.one_of("kernel", name, _KERNELS)
        kind, columns, varying = _KERNELS[name], x.shape[1], self._varying()
        found = search(kind(), self.ard, x[np.ix_(rows, varying)], y[rows])
        x, scales = _base.widened(x), found.lengthscales[:1]
        if self.ard or np.ptp(found.lengthscales):
            scales = np.ones(x.shape[1])
            scales[varying] = found.lengthscales
        self.context_, self.lengthscale_ = (x, y), scales[:columns] * self.x_scale_
        self.amplitude_ = float(found.amplitude) * self.y_scale_
        # A kernel takes neither a constant column's infinity nor a constant label's 0.
        raw = (np.nan_to_num(a, posinf=1e30) for a in (self.lengthscale_, self.amplitude_ or 1e-30))
        self.kernel_: Kernel = jax.device_get(kind(*raw))
        return kind(scales, found.amplitude), found.noise, found.left_out

    def _climb(self, start: Kernel, x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> _Choice:
        if self.ard:
            raise ValueError("ard needs a named kernel. Give yours a lengthscale for each column.")
        best, offset = climb(start, x[rows], y[rows]), 0.0
        if not start.stationary and self.y_scale_:  # a line through 0 may fit y better uncentred
            raw = climb(start, x[rows], y[rows] + self.y_shift_ / self.y_scale_)
            if raw.loss < best.loss:
                best, offset, self.y_shift_ = raw, self.y_shift_ / self.y_scale_, 0.0
        if best.floored and best.noise > 0.01:
            warn(
                "The kernel's prior deviation on X is so much larger than y's that the noise could "
                "not be fitted, and is too large. Subtract an origin from X, if it is far from 0."
            )
        factor, (labels, errors) = best.kernel.first.peak(x.shape[1]), best.left_out
        self.kernel_ = jax.device_get(factor * self.y_scale_**2 * best.kernel.second)
        self.context_ = (x, y + offset)
        return best.kernel, best.noise, (labels - offset, errors)

    def _warn_if_slow(self, x: np.ndarray) -> None:
        dim = x.shape[1]
        if isinstance(self.kernel, Kernel):
            numbers = 2 + sum(np.size(leaf) for leaf in jax.tree.leaves(self.kernel))
            numbers *= 2 if self.kernel.stationary else 4  # a careful climb, and maybe a second
        else:
            numbers = 2 + (2 * dim if self.ard else 1)  # each column is scanned, too
        seconds = _gp_cost.climb_seconds([len(rows) for rows in blocks(x)], dim, numbers)
        job = f"Fitting the kernel to {len(x):,} rows"
        _gp_cost.warn_if_long(job, seconds, "Fit fewer rows, or fewer hyperparameters.")

    def _predictions(self, query: np.ndarray) -> Iterator[Prediction]:
        job, what = self._job, f"Predicting {len(query):,} rows from {len(self.context_[0]):,}"
        seconds, size = job.seconds(len(query), _encoded.has(self)), job.chunk(len(query))
        _gp_cost.warn_if_long(what, seconds, "Fit a sample of the rows.")
        if not job.encodes:
            return (predict(self.model_, prompt) for prompt in self._prompts(query, size))
        encoded = _encoded.encoded(self, job.kept_bytes, _gp_cost.budget())
        return map(encoded.predict, _base.chunks(query, size))

    def _check(self, out: Prediction) -> Iterator[_base.Trouble]:
        yield from super()._check(out)
        if self._shallow:  # otherwise the depth is enough, and the bounds are too loose to say so
            text = f"may not have converged in {self.model_.depth} layers. Raise depth or tolerance"
            yield bound(out) > self.tolerance, text, ConvergenceWarning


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
