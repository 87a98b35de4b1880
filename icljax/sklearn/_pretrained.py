"""A pretrained model, with the data scaled to suit it."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from icljax import heads, storage
from icljax.distributions import Point, Prediction
from icljax.model import Transformer, predict
from icljax.sklearn import _base, _loading
from icljax.sklearn._warnings import RangeWarning

_GAINS, _FOLDS = (1, 0.5, 0.25, 2), 4
_REACH = math.sqrt(3)  # the half-width of a uniform distribution, in standard deviations
_TRIALS = 13  # the pairs of scales that a fit tries, at the most
_WILD = 12.0  # a label is out of range beyond this many standard deviations of the prior's


class PretrainedRegressor(_base.DistributionRegressor):
    """Reads the training data as a pretrained model's context. No weight changes.

    It chooses a scale for x and one for y, by the model's error on held-out rows. For a standard
    model, x is scaled to lie in a box with the mean and variance of its pretraining inputs.
    Constant columns are left out. If the model takes more columns than X has, the rest are held at
    their pretraining mean. `return_std` and quantiles need a model that predicts a distribution.

    Args:
        model: A name for `icljax.pretrained`, the path of a model file, or a `Transformer`.
        context: The shortest and longest that your own model was trained on, for the warning.

    Attributes:
        model_: The transformer.
        features_: The names of the numbers that X's columns are encoded as.
        zoom_, gain_: The factors on standardised x and y.
    """

    def __init__(
        self,
        model: str | os.PathLike | Transformer = "gp-d16",
        context: tuple[int, int] | None = None,
    ):
        self.model, self.context = model, context

    def _room(self) -> int:
        return _loading.found(self.model).dim

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        self._kept = self._varying()
        n, columns = len(x), len(self._kept)
        model = _loading.checked(self.model, self.context, n, columns, False, _TRIALS * _FOLDS)
        if model.embedding.ranges is not None and model.embedding.y_limit is None:
            # The labels' scale is tested on held-out rows below, so flag only wild labels.
            model = model.replace(embedding=model.embedding.replace(y_limit=_WILD))
        self.model_, rng = model, np.random.default_rng(0)
        zooms = 2.0 ** np.arange(-3, 3) / math.sqrt(columns)
        if model.embedding.calibrated is not None:
            zooms = _REACH / (np.abs(x).max() or 1) * np.array([1, 0.7, 0.5, 0.25])
        folds = [f[: _base.QUERIES] for f in np.array_split(rng.permutation(n), _FOLDS) if len(f)]

        @functools.cache
        def trial(scales: tuple[float, float]) -> tuple[float, np.ndarray]:
            """The loss on the held-out rows, and the error at each."""
            self.zoom_, self.gain_ = scales
            inputs, labels, unit = self._inputs(x), self._scaled(y), self._label_units()[1]
            total, errors = 0.0, []
            for held in folds:
                prompt = _base.padded(inputs, labels, inputs[held])
                mask = np.array(prompt.mask)
                mask[held] = False
                out = predict(model, prompt.replace(mask=mask))
                total += _held_out(out, labels[held], unit)
                errors.append((np.asarray(out.mean)[: len(held)] - labels[held]) / unit)
            return total if np.isfinite(total) else np.inf, np.concatenate(errors)

        def least(zooms: Iterable[float], gains: Iterable[float]) -> tuple[float, float]:
            return min(itertools.product(zooms, gains), key=lambda scales: trial(scales)[0])

        zoom, _ = least(zooms.tolist(), [1])
        _, gain = least([zoom], _GAINS)
        # For a model trained at one noise level, the gain sets the deviation, so it is refined.
        for step in () if isinstance(model.head, heads.Point) else (2**0.5, 2**0.25):
            _, gain = least([zoom], [gain, gain * step, gain / step])
        _base.warn_if_no_better(y[np.concatenate(folds)], trial((zoom, gain))[1])
        self.zoom_, self.gain_ = zoom, gain
        self.context_, limit = (self._inputs(x), self._scaled(y)), np.abs(x).max() + 3
        if model.embedding.calibrated is not None:  # the shipped ones were trained on uniform x
            limit = (1.05 * _REACH if self.model in tuple(storage.SHIPPED) else 4) / zoom
        self._range = -limit, limit

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        embedding, x = self.model_.embedding, self.zoom_ * super()._inputs(x[:, self._kept])
        return x if embedding.calibrated is None else embedding.x_shift + embedding.x_scale * x

    def _check(self, out: Prediction) -> Iterator[_base.Trouble]:
        if (outside := out.diagnostics.out_of_range) is not None:
            yield outside, "lie outside the range that the model was made for", RangeWarning
        yield from super()._check(out)

    def _label_units(self) -> tuple[float, float]:
        """What a standardised label is shifted by, and multiplied by."""
        embedding = self.model_.embedding
        if embedding.calibrated is None or embedding.y_shift is None or embedding.y_scale is None:
            return 0.0, self.gain_
        return float(embedding.y_shift), self.gain_ * float(embedding.y_scale)

    def _scaled(self, y: np.ndarray) -> np.ndarray:
        shift, unit = self._label_units()
        return shift + unit * y

    def _to_labels(self) -> tuple[float, float]:
        shift, unit = self._label_units()
        return self.y_shift_ - self.y_scale_ / unit * shift, self.y_scale_ / unit


_crps = jax.jit(lambda out, y: out.crps(y))


def _held_out(out: Prediction, y: np.ndarray, unit: float) -> float:
    """The CRPS of a distribution, or the squared error of a mean, in standardised units."""
    full = np.resize(y, out.mean.shape)
    if isinstance(out, Point):
        return float(np.sum(((np.asarray(out.mean) - full) / unit)[: len(y)] ** 2))
    return float(np.sum(np.asarray(_crps(out, full))[: len(y)]) / unit)
