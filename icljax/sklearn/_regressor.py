"""What the regressors share: labels in raw units, several outputs, and predictive distributions."""

from collections.abc import Callable
from typing import Self, TypeVar, cast, overload

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_X_y

from icljax.distributions import Binned, Gaussian, GaussianMixture, Point, Prediction
from icljax.sklearn import _base, _columns, _reading

_Arrays = TypeVar("_Arrays", np.ndarray, tuple[np.ndarray, ...])


class Regressor(RegressorMixin, _base.Estimator):
    """An estimator of numbers, which standardises y too.

    With several outputs, it fits a copy of itself to each, and holds those in `estimators_`.
    """

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The mean for each row."""
        return self._each_output(lambda fit, _: fit._mean(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _fit_table(
        self, X: ArrayLike, y: ArrayLike, table: list[_reading.Column], **options: ArrayLike | None
    ) -> None:
        if len(outputs := _reading.numbers(y)) > 1:
            self.estimators_ = [clone(self).fit(X, output, **options) for output in outputs]
        else:
            self._fit_output(X, outputs[0], table, **options)

    def _fit_output(self, X: ArrayLike, y: np.ndarray, table: list[_reading.Column]) -> None:
        super()._fit_table(X, y, table)

    def _labels(self, y: ArrayLike, rows: int) -> np.ndarray:
        check_X_y(np.zeros((rows, 1)), np.asarray(y, float), estimator=self)
        labels, self.y_shift_, self.y_scale_ = _columns.standardized(np.asarray(y))
        return labels

    def _each_output(self, answer: Callable[[Self, int], _Arrays]) -> _Arrays:
        """The answer of each output's estimator, given its number. Several go on a last axis."""
        if not hasattr(self, "estimators_"):
            return answer(self, 0)
        answers = [answer(fit, i) for i, fit in enumerate(self.estimators_)]
        return jax.tree.map(lambda *arrays: np.stack(arrays, axis=-1), *answers)

    def _mean(self, X: ArrayLike) -> np.ndarray:
        (mean,) = self._measure(self._queries(X), lambda out: [out.mean])
        shift, scale = self._to_labels()
        return shift + scale * mean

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
        if not return_std:
            return super().predict(X)
        return self._each_output(lambda fit, _: fit._moments(X))

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> np.ndarray:
        """Quantiles of y, with a row for each row of X and a column for each quantile."""
        levels = np.reshape(np.asarray(quantiles, float), (-1, 1))
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"quantiles must lie between 0 and 1; got {quantiles!s}.")
        return self._each_output(lambda fit, _: fit._quantiles(X, levels))

    def log_expected_improvement(self, X: ArrayLike, best: ArrayLike) -> np.ndarray:
        """For each row, the log of the mean of max(y − best, 0), with the noise in y included.

        It keeps its digits far in the tail, where the improvement itself would round to 0. `best`
        is one number, or one for each output. To minimise y, fit −y.
        """
        levels, count = np.ravel(best).astype(float), len(getattr(self, "estimators_", [self]))
        if len(levels) not in (1, count) or not np.isfinite(levels).all():
            raise ValueError(f"best must be a finite number, or one for each output; got {best!s}.")
        levels = np.broadcast_to(levels, count)
        return self._each_output(lambda fit, i: fit._log_improvement(X, levels[i]))

    def _moments(self, X: ArrayLike) -> tuple[np.ndarray, ...]:
        query, (shift, scale) = self._queries(X), self._to_labels()
        mean, variance = self._measure(query, lambda out: [out.mean, _distribution(out).variance])
        return shift + scale * mean, scale * np.sqrt(variance)

    def _quantiles(self, X: ArrayLike, levels: np.ndarray) -> np.ndarray:
        query, (shift, scale) = self._queries(X), self._to_labels()
        return shift + scale * self._measure(query, lambda o: _distribution(o).quantile(levels)).T

    def _log_improvement(self, X: ArrayLike, best: float) -> np.ndarray:
        query, (shift, scale) = self._queries(X), self._to_labels()
        if not scale:  # y was constant
            return np.full(len(query), np.log(shift - best) if shift > best else -np.inf)
        level = (best - shift) / scale
        (found,) = self._measure(
            query, lambda o: [_distribution(o).log_expected_improvement(level)]
        )
        return np.log(scale) + found


def _distribution(out: Prediction) -> Gaussian | Binned | GaussianMixture:
    if isinstance(out, Point):
        raise ValueError("This model predicts only a mean, so it has no deviation or quantiles.")
    return cast(Gaussian, out)
