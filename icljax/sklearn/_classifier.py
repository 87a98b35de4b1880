"""A pretrained classifier, averaged over orders of the columns and of the classes."""

import os
from collections.abc import Iterator
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_X_y, column_or_1d

from icljax import heads
from icljax._core import checks
from icljax.distributions import Categorical, Diagnostics, Prediction
from icljax.model import Transformer, predict
from icljax.priors import squashed
from icljax.sklearn import _base, _columns, _encoding, _ensemble, _loading, _reading

_QUERIES = 128  # in each call
_REACH = 3  # how many widths of a column's middle 90% a value may lie outside it, and count in full


class PretrainedClassifier(ClassifierMixin, _base.Estimator):
    """Reads the training data as a pretrained classifier's context. Nothing is fitted or tuned.

    Each column is standardised, and squashed smoothly into ±4 as `priors.Tabular` does. A few
    wild values do not set its scale. Constant columns are left out. Labels may be of any type that
    sorts. It refuses more classes than the model has. A table with more rows or columns than the
    model takes is read in subsets, one for each order. It gives a `RangeWarning` for fewer rows
    than the model was trained on, and for a new row that lies 3 standard deviations beyond all the
    training rows.

    Args:
        model: A name for `icljax.pretrained`, the path of a model file, or a `Transformer`.
        context: The shortest and longest that your own model was trained on. The longest is the
            size of a subset, and is 1,024 by default.
        orders: The logits are averaged over this many random orders of the columns and classes.
            Both are first sorted by their statistics, so the result does not depend on the order of
            X's columns, nor on the names of the classes unless two of those tie.

    Attributes:
        model_: The transformer.
        features_: The names of the numbers that X's columns are encoded as.
        classes_: The labels, sorted, as the columns of `predict_proba` are.

    >>> from sklearn.datasets import load_iris
    >>> from icljax.sklearn import PretrainedClassifier
    >>> iris = load_iris()
    >>> fitted = PretrainedClassifier().fit(iris.data, iris.target_names[iris.target])
    >>> print(fitted.predict([[5.0, 3.4, 1.5, 0.2], [6.9, 3.1, 5.8, 2.2]]))
    ['setosa' 'virginica']
    """

    def __init__(
        self,
        model: str | os.PathLike | Transformer = "tabular-d16",
        context: tuple[int, int] | None = None,
        orders: int = 16,
    ):
        self.model, self.context, self.orders = model, context, orders

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """One row for each of X, and one column for each of `classes_`."""
        found = self._measure(self._queries(X), lambda out: cast(Categorical, out).probabilities.T)
        return found[:-1].T

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest label for each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of rows whose label is predicted, for labels of any type that `fit` takes."""
        found, labels = self.predict(X), column_or_1d(_reading.classes(y), warn=True)
        check_consistent_length(found, labels, sample_weight)
        if isinstance(labels[0], str) != isinstance(found[0], str):
            raise ValueError(
                f"y holds labels like {labels[0]!r}, but fit's were like {found[0]!r}."
            )
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        return float(np.average(found == labels, weights=weights))

    def _labels(self, y: ArrayLike, rows: int) -> np.ndarray:
        _, labels = check_X_y(np.zeros((rows, 1)), _reading.classes(y), estimator=self)
        if labels.dtype.kind == "f":  # any other type names classes
            check_classification_targets(labels)
        try:
            self.classes_, numbers = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise ValueError(f"y's labels do not sort ({error}). Convert them to text.") from None
        return numbers

    def _targets(self, y: np.ndarray) -> np.ndarray:
        return _encoding.indicators(y)

    def _room(self) -> int:
        return _loading.found(self.model).dim

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        kept, count = self._varying(0), len(self.classes_)
        kept = kept[_columns.ranked(x[:, kept], self._targets(y))]  # for columns that tie below
        orders = checks.integer("orders", self.orders)
        model, size = _loading.checked(self.model, self.context, len(x), True, orders)
        if count > (most := cast(heads.Categorical, model.head).classes):
            raise ValueError(f"y has {count} classes, but the model takes at most {most}.")
        tame = _tamed(x[:, kept])
        centre, scale = tame.mean(axis=0), np.where(tame.any(axis=0), tame.std(axis=0), 1)
        shapes = np.mean(squashed((tame - centre) / scale + 1), axis=0).round(9)
        order = np.argsort(shapes, kind="stable")
        self._kept, self._bulk = kept[order], (centre[order], scale[order])
        self.model_ = model
        x = self._inputs(x)

        sums = [np.bincount(y, column).round(9) for column in x.T]
        ranks = np.argsort(np.lexsort([*sums, np.bincount(y)]))
        rng, wide = np.random.default_rng(0), len(kept) > model.dim
        leads = _ensemble.leads(x, self._targets(y)) if wide else np.zeros(model.dim)
        subsets = [rng.permutation(own) for own in _ensemble.columns(leads, model.dim, orders)]
        self._names = [rng.permutation(count)[ranks] for _ in range(orders)]
        self._members = [
            _ensemble.Member(x[np.ix_(rows, columns)], names[y[rows]].astype(float), columns)
            for rows, columns, names in zip(
                _ensemble.rows(len(x), size, orders, y), subsets, self._names, strict=True
            )
        ]
        self.context_ = self._members[0][:2]

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        centre, scale = self._bulk
        x = squashed(np.clip((x[:, self._kept] - centre) / scale, -1e9, 1e9))
        return _base.widened(x, max(self.model_.dim, len(self._kept)))

    def _predictions(self, query: np.ndarray) -> Iterator[Prediction]:
        size = self._checked_chunk(len(query), _QUERIES, repeats=len(self._members))
        for chunk in _base.chunks(query, size):
            prompts = (_base.padded(x, y, chunk[:, own], size) for x, y, own in self._members)
            outs = [cast(Categorical, predict(self.model_, prompt)) for prompt in prompts]
            pairs = zip(outs, self._names, strict=True)
            logits = np.mean([np.asarray(out.logits)[:, names] for out, names in pairs], axis=0)
            flags = jax.tree.map(lambda *f: np.any(f, 0), *(o.diagnostics.diverged for o in outs))
            logits = np.c_[logits, np.full(size, -np.inf)]  # a `Categorical` has two or more
            yield Categorical(logits, Diagnostics(diverged=flags))


def _tamed(x: np.ndarray) -> np.ndarray:
    """Clips far values, since one mistyped year would flatten the rest of its column."""
    low, high = np.quantile(x, [0.05, 0.95], axis=0)
    reach = np.where(high > low, _REACH * (high - low), np.inf)
    return np.clip(x, low - reach, high + reach)
