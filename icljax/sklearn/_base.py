"""What the estimators share: turning a table into prompts, and predictions into arrays."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Self, TypeAlias

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from icljax._core import limits
from icljax.distributions import Prediction
from icljax.model import Transformer, predict
from icljax.prompt import Prompt
from icljax.sklearn import _columns, _encoding, _progress, _reading, _weights
from icljax.sklearn._warnings import warn

QUERIES = 32  # in each call, so that one compiled program serves any number
_PROMPTS = 4  # a fit or a prediction may take this many times the limit on one prompt's work
_FEW_PAIRS = 2**28  # a job with fewer comparisons of rows is too quick to be worth a check
_MARGIN = 3  # how far beyond a column's values a query may lie, in its standard deviations
# A flag for each prediction, and the text and the category of the warning about those flagged.
Trouble: TypeAlias = tuple[ArrayLike, str, type[Warning]]


class Estimator(BaseEstimator):
    """The base of the estimators.

    A subclass's `_fit` gets standardised features, and sets `model_` and `context_`. It may change
    `_range`, the least and greatest standardised inputs that are predicted without a warning.
    """

    model_: Transformer
    context_: tuple[np.ndarray, np.ndarray]

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Chooses any hyperparameters, builds the model, and keeps the data as its context.

        If it raises, the estimator is left unfitted.
        """
        return self._fit_or_forget(X, y)

    def _fit_or_forget(self, X: ArrayLike, y: ArrayLike, **options: ArrayLike | None) -> Self:
        """`options` are any further arguments of a subclass's `fit`."""
        self._forget()
        try:
            table = _reading.columns(X, least=2)
            validate_data(self, X, y, skip_check_array=True)
            self._header = _reading.names(X)
            with _progress.shown(f"Fitting {type(self).__name__}"):
                self._fit_table(X, y, table, **options)
        except BaseException:
            self._forget()
            raise
        return self

    def _fit_table(self, X: ArrayLike, y: ArrayLike, table: list[_reading.Column]) -> None:
        y = self._labels(y, len(table[0].values))
        self._encoding, columns = _encoding.fit(table, self._targets(y), self._room())
        self.features_ = np.array(self._encoding.names, object)
        self._rounding = np.array([*map(_columns.rounding, columns)])
        self._set_scales(columns, y)
        x = self._offsets(columns) / self.x_scale_
        self._order = np.argsort(np.random.default_rng(0).normal(size=len(x)) @ x)
        margin = _MARGIN * x.std(axis=0)
        self._range = x.min(axis=0) - margin, x.max(axis=0) + margin
        with in_float64():
            self._fit(x, y)
        self.model_ = jax.device_get(self.model_)  # as NumPy, float64 survives a pickle

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _forget(self) -> None:
        """Removes the attributes by which scikit-learn knows a fitted estimator."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

    def _labels(self, y: ArrayLike, rows: int) -> np.ndarray:
        """The labels as `_fit` takes them."""
        raise NotImplementedError

    def _targets(self, y: np.ndarray) -> np.ndarray:
        """Those labels as columns of numbers, to judge the features by."""
        return y[:, None]

    def _room(self) -> int:
        """How many features the estimator can use well. With 0, each column of X gives just one."""
        raise NotImplementedError

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        raise NotImplementedError

    def _set_scales(self, columns: list[np.ndarray], y: np.ndarray) -> None:
        """A constant column gets an infinite scale, so that it stays at 0."""
        self.x_shift_, scales = np.array([_columns.standardized(c)[1:] for c in columns]).T
        scales = np.where(self._encoding.units, 1, scales)
        self.x_scale_ = np.where([_columns.is_constant(c, y) for c in columns], np.inf, scales)
        # What `x_shift_` rounds off each column's mean, which matters for huge integers.
        self._remainder = np.mean([*map(_columns.offsets, columns, self.x_shift_)], axis=1)

    def _offsets(self, columns: list[np.ndarray]) -> np.ndarray:
        """The table less `x_shift_`."""
        return np.array([*map(_columns.offsets, columns, self.x_shift_)]).T - self._remainder

    def _varying(self, most: float = math.inf) -> np.ndarray:
        """The features that hold information, or the first if none does.

        Up to `most` columns of plain numbers keep X's order. Any others get one of their own.
        """
        varying = self._order[np.isfinite(self.x_scale_[self._order])]
        if self._encoding.plain and len(varying) <= most:
            varying = np.sort(varying)
        return varying if len(varying) else np.arange(1)

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        """Standardised inputs, as the model takes them."""
        return widened(x, self.model_.dim)

    def _predictions(self, query: np.ndarray) -> Iterator[Prediction]:
        """A prediction for each chunk of the queries."""
        prompts = self._prompts(query, self._checked_chunk(len(query)))
        return (predict(self.model_, prompt) for prompt in prompts)

    def _prompts(self, query: np.ndarray, size: int) -> Iterator[Prompt]:
        return (padded(*self.context_, chunk, size) for chunk in chunks(query, size))

    def _checked_chunk(self, queries: int, least: int = QUERIES, repeats: int = 1) -> int:
        """How many queries to give the model at once. Refuses a job that would take hours.

        Each call reads the context again. If the model reads it once for all the queries of a call,
        a long context gets up to as many queries at a time as it has rows.
        """
        rows = len(self.context_[0])
        many = self.model_.shared and rows > 256 and queries > least
        size = padded_size(min(rows, queries)) if many else least
        job = f"Predicting {queries:,} rows from {rows:,}"
        check_passes(job, self.model_, rows, size, repeats * math.ceil(queries / size))
        return size

    def _check(self, out: Prediction) -> Iterator[Trouble]:
        """Each kind of trouble that a prediction may have."""
        yield ~out.ok, "are not to be trusted: the solver failed", ConvergenceWarning

    def _queries(self, X: ArrayLike) -> np.ndarray:
        """X as the model's inputs. Warns of rows that are unlike those of the training data."""
        check_is_fitted(self, "model_")
        table = _reading.columns(X)
        validate_data(self, X, reset=False, skip_check_array=True)  # which checks only text names
        if (names := _reading.names(X)) != self._header and set(names) == set(self._header):
            raise ValueError(f"X's columns must be in the same order as in fit: {self._header}.")
        columns = self._encoding.transform(table)
        offsets, rounding = self._offsets(columns), [*map(_columns.rounding, columns)]
        blur = 8 * np.maximum(self._rounding, rounding) * np.abs(self.x_shift_)
        moved = np.abs(offsets).max(axis=0) > blur
        for source in self._encoding.sources[np.isinf(self.x_scale_) & moved][:1]:
            name = table[source].name
            warn(f"Column {name!r} was constant in training, so its change is ignored.")
        query, (low, high) = offsets / self.x_scale_, self._range
        if count := ((query < low) | (query > high)).any(axis=1).sum():
            warn(f"{count} of {len(query)} rows lie outside the range that the model was given.")
        return self._inputs(query)

    def _measure(self, query: np.ndarray, measure: Callable[[Prediction], ArrayLike]) -> np.ndarray:
        """Predicts for the result of `_queries`, and warns of any trouble.

        `measure` takes a prediction to an array with a column for each query, in the model's units.
        """
        values, trouble, count = [], [], len(query)
        with in_float64(), _progress.shown(f"Predicting {count:,} rows"):
            for out in self._predictions(query):
                values.append(np.asarray(measure(out)))
                trouble.append(list(self._check(out)))
        said = np.zeros(count, bool)
        for kind in zip(*trouble, strict=True):
            rows = np.concatenate([flags for flags, *_ in kind])[:count] & ~said
            if rows.any():
                warn(f"{rows.sum()} of {count} rows {kind[0][1]}.", kind[0][2])
            said |= rows
        return np.hstack(values)[:, :count]


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Computes in float64. A TPU only emulates that, so its host's CPU is used instead."""
    emulated = jax.default_backend() == "tpu"
    with jax.enable_x64(True), jax.default_device("cpu" if emulated else jax.default_device.value):
        yield


def padded_size(n: int) -> int:
    return 64 if n <= 64 else n + -n % 256


def chunks(query: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Splits the queries into chunks of `size` rows, padding the last with its final row."""
    for start in range(0, len(query), size):
        yield query[np.minimum(start + np.arange(size), len(query) - 1)]


def padded(x: np.ndarray, y: np.ndarray, query: np.ndarray, queries: int = QUERIES) -> Prompt:
    """A prompt that is padded to one of a few shapes, since each new shape is compiled."""
    n, extra = len(x), padded_size(len(x)) - len(x)
    query = next(chunks(query, queries))
    return Prompt(
        np.pad(x, ((0, extra), (0, 0))), np.pad(y, (0, extra)), query, np.arange(n + extra) < n
    )


def widened(x: np.ndarray, dim: int | None = None) -> np.ndarray:
    """Adds columns of zeros, which change no distance, up to `dim` or else a multiple of four."""
    return np.pad(x, ((0, 0), (0, -x.shape[1] % 4 if dim is None else dim - x.shape[1])))


def spread_rows(n: int, most: int) -> np.ndarray:
    """A fixed sample of the rows, for choosing hyperparameters on a large table."""
    return np.sort(np.random.default_rng(0).permutation(n)[:most])


def tuning_rows(x: np.ndarray, y: np.ndarray, most: int) -> np.ndarray:
    """`spread_rows`, without the copies of a row that `_weights.merged` drops."""
    rows = _weights.merged(x, y, np.ones(len(y)))[0]
    return rows[spread_rows(len(rows), most)]


def is_no_better(y: np.ndarray, errors: np.ndarray) -> bool:
    """Whether the errors on these held-out, standardised labels are nearly those of their mean.

    Tuning can lower the errors on a few rows by chance, so a small table must do better to pass.
    """
    return bool(y.any()) and not errors @ errors < (1 - np.clip(8 / len(y), 0.1, 0.3)) * (y @ y)


def warn_if_no_better(y: np.ndarray, errors: np.ndarray) -> None:
    if is_no_better(y, errors):
        warn(
            "On held-out rows, the model is hardly better than the mean of y: its squared error "
            f"is {errors @ errors / (y @ y):.0%} of the mean's. Look for outliers in y, or for "
            "columns that say more about it."
        )


def check_passes(job: str, model: Transformer, rows: int, queries: int, passes: int) -> None:
    """Refuses a job of so many `passes` of a model over a table, if it would take hours."""

    def run(model: Transformer, prompt: Prompt) -> jax.Array:
        return jax.lax.fori_loop(0, passes, lambda _, n: n + predict(model, prompt).ok.sum(), 0)

    if passes * model.depth * rows * (rows + queries) > _FEW_PAIRS:
        x = np.zeros((rows, model.dim))
        program = jax.jit(run).trace(model, padded(x, x[:, 0], x, queries))
        limits.check_work(job, [program], "Fit a sample of the rows.", _PROMPTS)
