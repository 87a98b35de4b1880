"""A pretrained model, with the data scaled to suit it."""

import itertools
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

from icljax import storage
from icljax._numerics import cast
from icljax.distributions import Point
from icljax.model import Transformer, predict
from icljax.sklearn import _base

_TRAINED_ON = {"gp-d16": (64, 256), "fourier-d3": (15, 35), "besov-d1": (16, 256)}
_GAINS, _FOLDS, _REACH = (1, 0.5, 0.25, 2), 4, math.sqrt(3)  # a uniform law's, in deviations


class PretrainedRegressor(_base.DistributionRegressor):
    """Reads the training data as a pretrained model's context. No weight changes.

    It chooses a scale for x and one for y, by the model's error on held-out rows. A standard model
    gets x inside a box with its prior's mean and variance. Missing columns are filled with their
    mean. `return_std` and quantiles need a model that predicts a distribution.

    Args:
        model: A name for `icljax.pretrained`, the path of a model file, or a `Transformer`.
        context: The shortest and longest that your own model was trained on, for the warning.

    Attributes:
        model_: The transformer.
        zoom_, gain_: The factors on standardised x and y.
    """

    def __init__(self, model: Any = "gp-d16", context: tuple[int, int] | None = None):
        self.model, self.context = model, context

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        model, (n, columns) = self._load(), x.shape
        if columns > model.dim:
            raise ValueError(f"X has {columns} columns, but the model takes at most {model.dim}.")
        named = _TRAINED_ON.get(self.model) if isinstance(self.model, str) else None
        shortest, longest = self.context or named or (n, n)
        if not shortest <= n <= longest:
            text = f"The model was trained on {shortest} to {longest} rows, and X has {n}."
            warnings.warn(text, _base.RangeWarning, stacklevel=3)

        self.model_, rng = model, np.random.default_rng(0)
        zooms = 2.0 ** np.arange(-3, 3) / math.sqrt(columns)
        if model.embedding.x_scale is not None:
            zooms = _REACH / (np.abs(x).max() or 1) * np.array([1, 0.7, 0.5, 0.25])
        folds = [f[: _base.QUERIES] for f in np.array_split(rng.permutation(n), _FOLDS) if len(f)]

        def loss(scales: tuple[float, float]) -> float:
            self.zoom_, self.gain_ = scales
            inputs, labels, total = self._inputs(x), self._labels(y), 0.0
            for held in folds:
                prompt = _base.padded(inputs, labels, inputs[held])
                mask = np.array(prompt.mask)
                mask[held] = False
                out = predict(model, prompt.replace(mask=mask))
                total += _held_out(out, labels[held], self._label_unit())
            return total if np.isfinite(total) else np.inf

        self.zoom_, self.gain_ = min(itertools.product(zooms.tolist(), _GAINS), key=loss)
        self.context_ = (self._inputs(x), self._labels(y))

    def _load(self) -> Transformer:
        model = self.model
        if isinstance(model, str) and model in _TRAINED_ON:
            model = storage.pretrained(model)
        elif isinstance(model, str | os.PathLike) and os.path.exists(model):
            model = storage.load(model)
        if not isinstance(model, Transformer):
            names = ", ".join(map(repr, _TRAINED_ON))
            raise ValueError(
                f"model must be one of {names}, a file or a Transformer; got {model!r}."
            )
        return jax.device_get(cast(model, float))

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        x, embedding = self.zoom_ * super()._inputs(x), self.model_.embedding
        if embedding.x_scale is None:
            return x
        if outside := int((np.abs(x) > 1.05 * _REACH).any(axis=1).sum()):
            text = (
                f"{outside} of {len(x)} rows lie outside the range that the model was trained on."
            )
            warnings.warn(text, _base.RangeWarning, stacklevel=4)
        return embedding.x_shift + embedding.x_scale * x

    def _label_unit(self) -> float:
        return self.gain_ * float(self.model_.embedding._label_units()[1])

    def _labels(self, y: np.ndarray) -> np.ndarray:
        return float(self.model_.embedding._label_units()[0]) + self._label_unit() * y

    def _to_labels(self) -> tuple[float, float]:
        scale = self.y_scale_ / self._label_unit()
        return self.y_shift_ - scale * float(self.model_.embedding._label_units()[0]), scale

    def _check(self, out: Any) -> Iterator[tuple[Any, str, type[Warning]]]:
        yield from super()._check(out)
        if out.diagnostics.query_residual is not None:
            left = np.asarray(out.diagnostics.residual) * np.asarray(out.diagnostics.query_residual)
            yield left > 0.1, "have not converged in this model's layers", ConvergenceWarning


def _held_out(out: Any, y: np.ndarray, unit: float) -> float:
    """The CRPS of a distribution, or the squared error of a mean, in standardised units."""
    full = np.resize(y, out.mean.shape)
    if isinstance(out, Point):
        return float(np.sum(((np.asarray(out.mean) - full) / unit)[: len(y)] ** 2))
    return float(np.sum(np.asarray(out.crps(full))[: len(y)]) / unit)
