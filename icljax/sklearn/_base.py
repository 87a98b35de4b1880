"""Checking, scaling and padding a table, and running a model on it."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Self, TypeAlias, cast, overload

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import assert_all_finite, check_is_fitted, validate_data

from icljax._core import limits
from icljax.distributions import Binned, Gaussian, GaussianMixture, Point, Prediction
from icljax.model import Transformer, predict
from icljax.prompt import Prompt
from icljax.sklearn import _columns

QUERIES = 32  # in each call, so that one compiled program serves any number
_PROMPTS = 4  # a fit or a prediction may take this many times the limit on one prompt's work
_FEW_PAIRS = 2**28  # so few comparisons of rows that counting their operations would take longer
# Which predictions have a kind of trouble, what to say, and how.
Trouble: TypeAlias = tuple[ArrayLike, str, type[Warning]]


class RangeWarning(UserWarning):
    """The data lie outside what the model was built or trained for, or it finds nothing in them."""


class Estimator(BaseEstimator):
    """Subclasses set `model_` and `context_` in `_fit`, from standardised columns."""

    model_: Transformer
    context_: tuple[np.ndarray, np.ndarray]
    _rounding: np.ndarray = np.array(_columns.ROUNDING)
    _remainder: np.ndarray = np.zeros(())  # of each column's mean, which `x_shift_` rounds off

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Chooses any hyperparameters, builds the model, and keeps the data as its context.

        If it raises, the estimator is left unfitted.
        """
        self._forget()
        try:
            columns = _columns.columns(X)
            x, y = self._validated(X, y, dtype=float, ensure_all_finite=False, ensure_min_samples=2)
            self._finite(x)
            self._rounding = np.array([*map(_columns.rounding, columns)])
            self._set_scales(columns, y)
            with _in_float64():
                self._fit(self._offsets(columns) / self.x_scale_, y)
            self.model_ = jax.device_get(self.model_)  # as NumPy, float64 survives a pickle
        except BaseException:
            self._forget()
            raise
        return self

    def _forget(self) -> None:
        """Removes the attributes by which scikit-learn knows a fitted estimator."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _validated(self, X: ArrayLike, y: ArrayLike, **options: object) -> tuple[np.ndarray, ...]:
        """The table, and the labels as `_fit` takes them."""
        raise NotImplementedError

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        raise NotImplementedError

    def _set_scales(self, columns: list[np.ndarray], y: np.ndarray) -> None:
        """A constant column gets an infinite scale, so that it stays at 0."""
        self.x_shift_, scales = np.array([_columns.standardized(c)[1:] for c in columns]).T
        self.x_scale_ = np.where([_columns.is_constant(c, y) for c in columns], np.inf, scales)
        self._remainder = np.mean([*map(_columns.offsets, columns, self.x_shift_)], axis=1)

    def _offsets(self, columns: list[np.ndarray]) -> np.ndarray:
        """The table less `x_shift_`."""
        return np.array([*map(_columns.offsets, columns, self.x_shift_)]).T - self._remainder

    def _varying(self) -> np.ndarray:
        """The columns that hold information, or the first if none does."""
        varying = np.flatnonzero(np.isfinite(self.x_scale_))
        return varying if len(varying) else np.arange(1)

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        """Standardised inputs, as the model takes them."""
        return widened(x, self.model_.dim)

    def _predictions(self, query: np.ndarray, size: int | None = None) -> Iterator[Prediction]:
        """For each chunk of the queries."""
        size = size or self._checked_chunk(len(query))
        return (predict(self.model_, padded(*self.context_, q, size)) for q in chunks(query, size))

    def _checked_chunk(self, queries: int, least: int = QUERIES, repeats: int = 1) -> int:
        """How many queries to give the model at once, if it can get through them all.

        Each call reads the context again. Where the queries share that work, a long context is
        worth spreading over as many queries as it has rows.
        """
        rows = len(self.context_[0])
        many = self.model_.shared and rows > 256 and queries > least
        size = padded_size(rows) if many else least
        job = f"Predicting {queries:,} rows from {rows:,}"
        check_passes(job, self.model_, rows, size, repeats * math.ceil(queries / size))
        return size

    def _check(self, out: Prediction) -> Iterator[Trouble]:
        """Each kind of trouble that a prediction may have."""
        yield ~out.ok, "are not to be trusted: the solver failed", ConvergenceWarning

    def _measure(self, X: ArrayLike, measure: Callable[[Prediction], ArrayLike]) -> np.ndarray:
        """Rows of a function of the prediction, in the model's units."""
        check_is_fitted(self, "model_")
        columns = _columns.columns(X)
        x = self._finite(validate_data(self, X, dtype=float, ensure_all_finite=False, reset=False))
        offsets, rounding = self._offsets(columns), [*map(_columns.rounding, columns)]
        blur = 8 * np.maximum(self._rounding, rounding) * np.abs(self.x_shift_)
        moved = np.abs(offsets).max(axis=0) > blur
        for column in np.flatnonzero(np.isinf(self.x_scale_) & moved)[:1]:
            text = (
                f"Column {self._name(column)} was constant in training, so its change is ignored."
            )
            warnings.warn(text, RangeWarning, 3)
        query = self._inputs(offsets / self.x_scale_)
        values, trouble = [], []
        with _in_float64():
            for out in self._predictions(query):
                values.append(np.asarray(measure(out)))
                trouble.append(list(self._check(out)))
        said = np.zeros(len(x), bool)
        for kind in zip(*trouble, strict=True):
            rows = np.concatenate([flags for flags, *_ in kind])[: len(x)] & ~said
            if rows.any():
                warnings.warn(f"{rows.sum()} of {len(x)} rows {kind[0][1]}.", kind[0][2], 3)
            said |= rows
        return np.hstack(values)[:, : len(x)]

    def _finite(self, x: np.ndarray) -> np.ndarray:
        for row, column in np.argwhere(~np.isfinite(x))[:1]:
            kind = "NaN" if np.isnan(x[row, column]) else "infinity"
            raise ValueError(
                f"Column {self._name(column)} of X contains {kind}, first in row {row}. "
                + _columns.MISSING
            )
        return x

    def _name(self, column: int) -> str:
        return repr(getattr(self, "feature_names_in_", range(self.n_features_in_))[column])


class Regressor(RegressorMixin, Estimator):
    """Its labels are standardised too."""

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The mean for each row."""
        (mean,), (shift, scale) = self._measure(X, lambda out: [out.mean]), self._to_labels()
        return shift + scale * mean

    def _validated(self, X: ArrayLike, y: ArrayLike, **options: object) -> tuple[np.ndarray, ...]:
        column = _columns.numbers(y)
        x, labels = validate_data(self, X, y, y_numeric=True, **options)
        assert_all_finite(labels.astype(float), input_name="y")  # None has only now become NaN
        labels, self.y_shift_, self.y_scale_ = _columns.standardized(column)
        return x, labels

    def _to_labels(self) -> tuple[float, float]:
        """The shift and the scale that take the model's output to raw units."""
        return self.y_shift_, self.y_scale_


class DistributionRegressor(Regressor):
    @overload
    def predict(self, X: ArrayLike) -> np.ndarray: ...
    @overload
    def predict(self, X: ArrayLike, return_std: bool) -> np.ndarray | tuple[np.ndarray, ...]: ...
    def predict(
        self, X: ArrayLike, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        """The mean for each row, and if asked, the standard deviation of y, noise included."""

        def moments(out: Prediction) -> list:
            return [out.mean, _distribution(out).variance ** 0.5] if return_std else [out.mean]

        mean, *deviation = self._measure(X, moments) * self._to_labels()[1]
        mean = mean + self._to_labels()[0]
        return (mean, *deviation) if return_std else mean

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> np.ndarray:
        """Of y: one row for each of X, and one column for each quantile."""
        levels = np.reshape(np.asarray(quantiles, float), (-1, 1))
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"quantiles must lie between 0 and 1; got {quantiles!s}.")
        found = self._measure(X, lambda out: _distribution(out).quantile(levels))
        return found.T * self._to_labels()[1] + self._to_labels()[0]


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """On the host's CPU in the place of a TPU, which only emulates it."""
    emulated = jax.default_backend() == "tpu"
    with jax.enable_x64(True), jax.default_device("cpu" if emulated else jax.default_device.value):
        yield


def padded_size(n: int) -> int:
    return 64 if n <= 64 else n + -n % 256


def chunks(query: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Of `size` rows each, with the last row repeated to fill the last."""
    for start in range(0, len(query), size):
        yield query[np.minimum(start + np.arange(size), len(query) - 1)]


def padded(x: np.ndarray, y: np.ndarray, query: np.ndarray, queries: int = QUERIES) -> Prompt:
    """A prompt of one of a few shapes, since each new shape is compiled."""
    n, extra = len(x), padded_size(len(x)) - len(x)
    query = next(chunks(query, queries))
    return Prompt(
        np.pad(x, ((0, extra), (0, 0))), np.pad(y, (0, extra)), query, np.arange(n + extra) < n
    )


def widened(x: np.ndarray, dim: int | None = None) -> np.ndarray:
    """With columns of zeros, which change no distance, up to `dim` or else a multiple of four."""
    return np.pad(x, ((0, 0), (0, -x.shape[1] % 4 if dim is None else dim - x.shape[1])))


def spread_rows(n: int, most: int) -> np.ndarray:
    """A fixed sample of the rows, for choosing hyperparameters on a large table."""
    return np.sort(np.random.default_rng(0).permutation(n)[:most])


def tuning_rows(x: np.ndarray, y: np.ndarray, most: int) -> np.ndarray:
    """`spread_rows`, without copies of a row, which would look like labels without noise.

    If any input has two different labels, its rows are repeated measurements, and all rows stay.
    """
    _, first, group = np.unique(x, True, True, axis=0)
    rows = np.sort(first) if (y == y[first][group.ravel()]).all() else np.arange(len(x))
    return rows[spread_rows(len(rows), most)]


def warn_of_range(outside: np.ndarray) -> None:
    if count := int(outside.any(axis=1).sum()):
        text = f"{count} of {len(outside)} rows lie outside the range that the model was given."
        warnings.warn(text, RangeWarning, stacklevel=5)


def warn_if_no_better(y: np.ndarray, errors: np.ndarray) -> None:
    """From standardised held-out labels. Tuning flatters few rows, so those must gain more."""
    if y.any() and not errors @ errors < (1 - np.clip(8 / len(y), 0.1, 0.3)) * (y @ y):
        text = (
            "On held-out rows, the model is hardly better than the mean of y: its squared error "
            f"is {errors @ errors / (y @ y):.0%} of the mean's. Look for outliers in y, or for "
            "columns that say more about it."
        )
        warnings.warn(text, RangeWarning, stacklevel=4)


def check_passes(job: str, model: Transformer, rows: int, queries: int, passes: int) -> None:
    """Refuses a job that would take hours, as so many passes of a model over a table."""

    def run(model: Transformer, prompt: Prompt) -> jax.Array:
        return jax.lax.fori_loop(0, passes, lambda _, n: n + predict(model, prompt).ok.sum(), 0)

    if passes * model.depth * rows * (rows + queries) > _FEW_PAIRS:
        x = np.zeros((rows, model.dim))
        program = jax.jit(run).trace(model, padded(x, x[:, 0], x, queries))
        limits.check_work(job, [program], "Fit a sample of the rows.", _PROMPTS)


def _distribution(out: Prediction) -> Gaussian | Binned | GaussianMixture:
    if isinstance(out, Point):
        raise ValueError("This model predicts only a mean, so it has no deviation or quantiles.")
    return cast(Gaussian, out)
