"""A pretrained classifier, averaged over orders of the columns and of the classes."""

import os
from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_X_y, column_or_1d

from icljax import heads
from icljax._core import checks
from icljax.distributions import Categorical, Diagnostics, Prediction
from icljax.model import Transformer, predict
from icljax.priors import squashed
from icljax.prompt import Prompt
from icljax.sklearn import _base, _encoding, _loading, _reading

_QUERIES = 128  # in each call
_REACH = 3  # how many widths of a column's middle 90% a value may lie outside it, and count in full


class PretrainedClassifier(ClassifierMixin, _base.Estimator):
    """Reads the training data as a pretrained classifier's context. Nothing is fitted or tuned.

    Each column is standardised, and squashed smoothly into ±4 as `priors.Tabular` does. A few
    wild values do not set its scale. Constant columns are left out. Labels may be of any type that
    sorts. It refuses more columns or classes than the model has. It gives a `RangeWarning` for more
    or fewer rows than the model was trained on, and for a new row that lies 3 standard deviations
    beyond all the training rows.

    Args:
        model: A name for `icljax.pretrained`, the path of a model file, or a `Transformer`.
        context: The shortest and longest that your own model was trained on, for the warning.
        orders: The logits are averaged over this many random orders of the columns and classes.
            Both are first sorted by their statistics, so unless two tie, the result depends neither
            on the order of X's columns nor on the names of the classes.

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
        return found[: len(self.classes_)].T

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
        kept, count = self._varying(), len(self.classes_)
        orders = checks.integer("orders", self.orders)
        model = _loading.checked(self.model, self.context, len(x), len(kept), True, orders)
        if count > (most := cast(heads.Categorical, model.head).classes):
            raise ValueError(f"y has {count} classes, but the model takes at most {most}.")
        tame = _tamed(x[:, kept])
        centre, scale = tame.mean(axis=0), np.where(tame.any(axis=0), tame.std(axis=0), 1)
        order = np.argsort(np.mean(squashed((tame - centre) / scale + 1), axis=0).round(9))
        self._kept, self._bulk = kept[order], (centre[order], scale[order])
        self.model_ = model
        self.context_ = self._inputs(x), y

        sums = [np.bincount(y, column).round(9) for column in self.context_[0].T]
        ranks = np.argsort(np.lexsort([*sums, np.bincount(y)]))
        rng = np.random.default_rng(0)
        self._columns = np.array([rng.permutation(model.dim) for _ in range(orders)])
        self._names = np.array([rng.permutation(count)[ranks] for _ in range(orders)])

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        centre, scale = self._bulk
        return super()._inputs(squashed(np.clip((x[:, self._kept] - centre) / scale, -1e9, 1e9)))

    def _predictions(self, query: np.ndarray) -> Iterator[Prediction]:
        count, classes = len(self.classes_), cast(heads.Categorical, self.model_.head).classes
        names = np.pad(self._names, ((0, 0), (0, classes - count)))
        size = self._checked_chunk(len(query), _QUERIES, repeats=len(names))
        for prompt in self._prompts(query, size):
            yield _averaged(self.model_, prompt, self._columns, names, count)


def _tamed(x: np.ndarray) -> np.ndarray:
    """Clips far values, since one mistyped year would flatten the rest of its column."""
    low, high = np.quantile(x, [0.05, 0.95], axis=0)
    reach = np.where(high > low, _REACH * (high - low), np.inf)
    return np.clip(x, low - reach, high + reach)


@jax.jit
def _averaged(
    model: Transformer, prompt: Prompt, columns: Array, names: Array, count: int
) -> Categorical:
    """In order i, the model's column j is `columns[i, j]`, and class c is called `names[i, c]`."""

    def one(order: tuple[Array, Array]) -> tuple[Array, Array]:
        (columns, names), y = order, prompt.y.astype(int)
        x, query = prompt.x[:, columns], prompt.query[:, columns]
        out = predict(model, Prompt(x, names[y].astype(x.dtype), query, prompt.mask))
        return out.logits[:, names], out.diagnostics.diverged

    logits, diverged = jax.lax.map(one, (columns, names))
    logits = jnp.where(jnp.arange(names.shape[1])[None] < count, logits.mean(axis=0), -jnp.inf)
    return Categorical(logits, Diagnostics(diverged=jax.tree.map(lambda a: a.any(0), diverged)))
