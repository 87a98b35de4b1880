"""A constructed local polynomial, with its degree and bandwidth by cross-validation."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from icljax import construct
from icljax._core import checks
from icljax.distributions import Prediction
from icljax.model import Transformer, predict
from icljax.prompt import Prompt
from icljax.sklearn import _base
from icljax.sklearn._local_search import Search, check_size, promising
from icljax.sklearn._local_windows import windows
from icljax.sklearn._regressor import Regressor
from icljax.sklearn._warnings import RangeWarning

_BOUND = 5  # on a prediction, in the labels' greatest distance from their mean
_SHAKY = 0.5  # the standard error, in standard deviations of y, at which a fit is given up


class LocalPolynomialRegressor(Regressor):
    """Local polynomial regression by `construct.local_polynomial`, with gated products.

    The degree and the bandwidth, unless given, minimise the leave-one-out error. Each column gets
    its own bandwidth, and is left out if it does not lower that error. The search does a bounded
    amount of work, so on a large and wide table it tries only the most promising columns.

    A row gets a lower degree, with a warning, if its window cannot support the polynomial.
    Predictions are clipped to five times the labels' greatest distance from their mean.

    Args:
        degree: The default tries 0, 1 and 2, as far as the rows and columns allow.
        bandwidth: In standard deviations of each column: one number, or one for each column of X or
            each of `features_`, where infinity leaves it out.

    Attributes:
        features_: The names of the numbers that X's columns are encoded as.
        model_: The transformer, which takes the standardised features numbered in `columns_`.
        degree_: The degree of `model_`.
        bandwidth_: The bandwidth given, or else the best single number for all the columns.
        bandwidth_factors_: Each feature's bandwidth is `bandwidth_` times its factor, which is
            infinite if the feature is left out.
    """

    def __init__(self, degree: int | None = None, bandwidth: ArrayLike | None = None):
        self.degree, self.bandwidth = degree, bandwidth

    def _room(self) -> int:
        return 10

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        (n, columns), varying = x.shape, self._varying(0)
        degree = None if self.degree is None else checks.integer("degree", self.degree, 0)
        if self.bandwidth is None:
            varying = varying[promising(x[:, varying], y)]
        check_size(n, len(varying), degree)
        search = Search(x[:, varying], y, degree, _bound(y), len(self._varying()))
        if self.bandwidth is None:
            best = search.best()
            common = search.common(best.degree) if len(varying) > 1 else best.widths[0]
            self.bandwidth_: ArrayLike = np.float64(common)
            factors = np.divide(best.widths, common)
        else:
            best = search.with_widths(self._given(varying))
            self.bandwidth_, factors = self.bandwidth, np.where(np.isinf(best.widths), np.inf, 1)
        errors = search.held_out(best).errors
        _base.warn_if_no_better(search.held, errors)
        self._noise = np.mean(errors**2)
        used = [j for j in np.argsort(varying) if np.isfinite(best.widths[j])]
        self.degree_, self.columns_ = best.degree, varying[used]
        self.bandwidth_factors_ = np.full(columns, np.inf)
        self.bandwidth_factors_[varying] = factors
        self.context_, self._widths = (self._inputs(x), y), np.take(best.widths, used)
        self._range = np.array(-np.inf), np.array(np.inf)  # a far query has an empty window instead
        self.model_ = self._built(self.degree_)

    def _built(self, degree: int) -> Transformer:
        x, y = self.context_
        arguments = x.shape[1], degree, self._widths, _base.padded_size(len(x)), _bound(y)
        return construct.local_polynomial(*arguments, products="gated", derivatives=False)

    def _given(self, varying: np.ndarray) -> np.ndarray:
        """The bandwidth of each varying column."""
        widths = np.asarray(checks.real("bandwidth", self.bandwidth), float)
        if widths.shape == (self.n_features_in_,):
            widths = widths[self._encoding.sources]
        if widths.shape == self.features_.shape:
            widths = widths[varying]
        elif widths.shape == varying.shape:  # the constant ones were left out
            widths = widths[np.argsort(np.argsort(varying))]
        shaped = widths.shape in ((), (1,), varying.shape)
        if not (shaped and (widths > 0).all() and np.isfinite(widths).any()):
            raise ValueError(
                f"bandwidth must be a positive number, or one for each of {self.n_features_in_} "
                f"column(s), and not all infinite; got {self.bandwidth!r}."
            )
        return np.broadcast_to(widths, varying.shape)

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.columns_]

    def _predictions(self, query: np.ndarray) -> Iterator[Prediction]:
        built = functools.cache(self._built)

        def supported(degree: int, prompt: Prompt) -> Prediction:
            """Each query at the highest degree that its window supports. A lower one is `thin`."""
            out = predict(self.model_ if degree == self.degree_ else built(degree), prompt)
            if degree == 0 or not (weak := self._weak(degree, prompt, out)).any():
                return out
            lower = supported(degree - 1, prompt)
            lower = lower.replace(diagnostics=lower.diagnostics.replace(thin=weak))
            return jax.tree.map(functools.partial(np.where, weak), lower, out)

        prompts = self._prompts(query, self._checked_chunk(len(query)))
        return (supported(self.degree_, prompt) for prompt in prompts)

    def _weak(self, degree: int, prompt: Prompt, out: Prediction) -> np.ndarray:
        """Where the polynomial is not determined, or is shaky and noisier than a single label."""
        rows, widths = np.random.default_rng(0).permutation(len(self.context_[0])), self._widths
        x, y = (part[rows] for part in self.context_)  # so that a large window is sampled fairly
        query = np.clip(np.asarray(prompt.query) / widths, -1e30, 1e30)
        _, gains, *_ = windows(x / widths, y, degree, query)
        return np.asarray(out.diagnostics.thin) | (gains > 1) & (gains * self._noise > _SHAKY**2)

    def _check(self, out: Prediction) -> Iterator[_base.Trouble]:
        empty, thin = np.asarray(out.diagnostics.empty), np.asarray(out.diagnostics.thin)
        text = "have no training point within the bandwidth, and get y's mean"
        yield empty, text, RangeWarning
        reached = np.abs(out.mean) >= (1 - 1e-9) * _bound(self.context_[1])
        text = "are clipped, as the polynomial goes far beyond the range of y"
        yield np.asarray(out.diagnostics.out_of_range) | reached, text, RangeWarning
        text = "have too few neighbours to fix the polynomial, and get a lower degree"
        yield thin, text, RangeWarning
        yield from super()._check(out)


def _bound(y: np.ndarray) -> float:
    return _BOUND * np.abs(y).max() or 1.0
