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
from icljax.sklearn import _base, _columns, _ensemble, _loading
from icljax.sklearn._regressor import DistributionRegressor
from icljax.sklearn._warnings import RangeWarning

_GAINS, _FOLDS = (1, 0.5, 0.25, 2), 4
_REACH = math.sqrt(3)  # the half-width of a uniform distribution, in standard deviations
_TRIALS = 26  # the settings that a fit tries, at the most
_CLEAR = 2  # a lead that chance gives some column in about one table of twenty
_NOISY = 0.25  # labels are noisy if held-out rows leave this share of their variance
_MEMBERS = 8  # of an ensemble, at the most
_WILD = 12.0  # a label is out of range beyond this many standard deviations of the prior's
_Setting = tuple[int, float, float]  # the number of columns in a subset, the zoom and the gain


class PretrainedRegressor(DistributionRegressor):
    """Reads the training data as a pretrained model's context. No weight changes.

    It chooses a scale for x and one for y, by the model's error on held-out rows. For a standard
    model, x is scaled to lie in a box with the mean and variance of its pretraining inputs.
    Constant columns are left out. If the model takes more columns than X has, the rest are held at
    their pretraining mean. `return_std` and quantiles need a model that predicts a distribution.
    The order of X's columns does not matter, except that your own model gets plain numbers in it.

    A table with more rows or columns than the model takes is read in up to eight subsets, and the
    prediction is the mixture of theirs.

    Args:
        model: A name for `icljax.pretrained`, the path of a model file, or a `Transformer`.
        context: The shortest and longest that your own model was trained on. The longest is the
            size of a subset, and is 1,024 by default.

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
        model, size = _loading.checked(self.model, self.context, len(x), False, _TRIALS * _FOLDS)
        if model.embedding.ranges is not None and model.embedding.y_limit is None:
            # The labels' scale is tested on held-out rows below, so flag only wild labels.
            model = model.replace(embedding=model.embedding.replace(y_limit=_WILD))
        self.model_, self._kept = model, self._varying(model.dim)
        if shipped := self.model in tuple(storage.SHIPPED):  # yours may give each column a role
            varying = self._varying(0)
            self._kept = varying[_columns.ranked(x[:, varying], y[:, None])]
        x = self._inputs(x)
        plans, order = _plans(x, y, model.dim, size), np.random.default_rng(0).permutation(size)
        folds = [fold[: _base.QUERIES] for fold in np.array_split(order, _FOLDS) if len(fold)]

        def members(width: int, zoom: float, gain: float) -> list[_ensemble.Member]:
            self.zoom_, self.gain_ = zoom, gain
            return [
                _ensemble.Member(self._placed(x[np.ix_(rows, own)]), self._scaled(y[rows]), own)
                for rows, own in plans[width]
            ]

        @functools.cache
        def trial(setting: _Setting) -> tuple[float, np.ndarray]:
            """The loss on the held-out rows, and their labels and errors. Members take turns."""
            ensemble, (shift, unit) = members(*setting), self._label_units()
            total, found = 0.0, []
            for held, (inputs, labels, _) in zip(folds, itertools.cycle(ensemble)):
                prompt = _base.padded(inputs, labels, inputs[held])
                mask = np.array(prompt.mask)
                mask[held] = False
                out = predict(model, prompt.replace(mask=mask))
                total += _held_out(out, labels[held], unit)
                errors = np.asarray(out.mean)[: len(held)] - labels[held]
                found.append([(labels[held] - shift) / unit, errors / unit])
            return total if np.isfinite(total) else np.inf, np.hstack(found)

        def least(settings: Iterable[_Setting]) -> _Setting:
            return min(settings, key=lambda setting: trial(setting)[0])

        def zooms(width: int) -> list[float]:
            if model.embedding.calibrated is None:
                return (2.0 ** np.arange(-3, 3) / math.sqrt(width)).tolist()
            return (_REACH / (np.abs(x).max() or 1) * np.array([1, 0.7, 0.5, 0.25])).tolist()

        def with_gain(start: _Setting) -> _Setting:
            best = least((*start[:2], gain) for gain in _GAINS)
            # For a model trained at one noise level, the gain sets the deviation, so it is refined.
            for step in () if isinstance(model.head, heads.Point) else (2**0.5, 2**0.25):
                best = least((*start[:2], best[2] * factor) for factor in (1, step, 1 / step))
            return best

        def unexplained(setting: _Setting) -> float:
            return np.nan_to_num(np.mean(trial(setting)[1][1] ** 2), nan=np.inf)

        scan = [(width, zoom, 1.0) for width in plans for zoom in zooms(width)]
        starts = [least(scan)]
        # At a gain of 1, the smooth fit that noisy labels need loses only by being too confident.
        if unexplained(starts[0]) > _NOISY:
            starts.append(min(scan, key=unexplained))
        width, zoom, gain = least(map(with_gain, starts))
        _base.warn_if_no_better(*trial((width, zoom, gain))[1])
        self._members = members(width, zoom, gain)
        self.context_, limit = self._members[0][:2], np.abs(x).max() + 3
        if model.embedding.calibrated is not None:  # the shipped ones were trained on uniform x
            limit = (1.05 * _REACH if shipped else 4) / zoom
        self._range = -limit, limit

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        return x[:, self._kept]

    def _placed(self, x: np.ndarray) -> np.ndarray:
        """A member's columns, moved to where the model's inputs lie."""
        embedding, x = self.model_.embedding, self.zoom_ * _base.widened(x, self.model_.dim)
        return x if embedding.calibrated is None else embedding.x_shift + embedding.x_scale * x

    def _predictions(self, query: np.ndarray) -> Iterator[Prediction]:
        size = self._checked_chunk(len(query), repeats=len(self._members))
        for chunk in _base.chunks(query, size):
            prompts = (
                _base.padded(x, y, self._placed(chunk[:, own]), size) for x, y, own in self._members
            )
            yield _ensemble.mixed([predict(self.model_, prompt) for prompt in prompts])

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


def _plans(
    x: np.ndarray, y: np.ndarray, dim: int, size: int
) -> dict[int, list[tuple[np.ndarray, np.ndarray]]]:
    """The rows and columns of each member, for each width that is worth trying.

    Columns of noise blur a model's distances, so a wide table also tries only as many as matter.
    """
    (n, count), widths = x.shape, [min(x.shape[1], dim)]
    leads, members = np.zeros(count), min(_MEMBERS, math.ceil(n / size))
    if count > dim:
        leads, members = _ensemble.leads(x, y[:, None]), _MEMBERS
        widths.append(int(np.clip(np.sum(leads > _CLEAR), 1, dim)))
    rows = _ensemble.rows(n, size, members)
    return {w: list(zip(rows, _ensemble.columns(leads, w, members), strict=True)) for w in widths}


_crps = jax.jit(lambda out, y: out.crps(y))


def _held_out(out: Prediction, y: np.ndarray, unit: float) -> float:
    """The CRPS of a distribution, or the squared error of a mean, in standardised units."""
    full = np.resize(y, out.mean.shape)
    if isinstance(out, Point):
        return float(np.sum(((np.asarray(out.mean) - full) / unit)[: len(y)] ** 2))
    return float(np.sum(np.asarray(_crps(out, full))[: len(y)]) / unit)
