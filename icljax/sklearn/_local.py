"""A constructed local polynomial, with its degree and bandwidth by cross-validation."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from icljax import _checks, construct, reference
from icljax.prompt import Prompt
from icljax.sklearn import _base

_BANDWIDTHS = np.geomspace(0.05, 25.6, 19)  # for each column, as the window is an L1 ball
_MOST_ROWS, _MOST_MONOMIALS = 2048, 21


class LocalPolynomialRegressor(_base.Regressor):
    """Local polynomial regression by `construct.local_polynomial`, with gated products.

    What is not given has the least leave-one-out error, on up to 2,048 rows, among the settings
    whose windows mostly fix the polynomial. Predictions are clipped
    to twice the labels' greatest distance from their mean.

    Args:
        degree: The default tries 0, 1 and 2, as far as the rows and columns allow.
        bandwidth: In standard deviations of each column.

    Attributes:
        model_: The transformer, which takes standardised data.
        degree_, bandwidth_: Those in use.
    """

    def __init__(self, degree: int | None = None, bandwidth: float | None = None):
        self.degree, self.bandwidth = degree, bandwidth

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        varying = x.any(axis=0)  # a constant column would make every window thin
        self.columns_ = np.flatnonzero(varying) if varying.any() else np.arange(1)
        x = x[:, self.columns_]
        (n, dim), rows = x.shape, _base.tuning_rows(x, y, _MOST_ROWS)
        most = min(_MOST_MONOMIALS, n // 4) if varying.any() else 0
        degrees = [0] + [p for p in (1, 2) if math.comb(dim + p, p) <= most]
        degrees = degrees if self.degree is None else [_checks.integer("degree", self.degree, 0)]
        bandwidths = dim * _BANDWIDTHS[::-1] if self.bandwidth is None else [self.bandwidth]
        options = [(degree, h) for degree in degrees for h in bandwidths]
        if len(options) > 1 and len(rows) > 1:
            prompt = _base.padded(x[rows], y[rows], x[_base.spread_rows(n, _base.QUERIES)])
            options.sort(key=lambda o: float(reference.cross_validation_error(o[0], o[1], prompt)))
            filled = (pair for pair in options if _filled(*pair, prompt))
            options[0] = next(filled, options[0])
        self.degree_, self.bandwidth_ = options[0]
        self.context_, bound = (x, y), 2 * np.abs(y).max() or 1.0
        self.model_ = construct.local_polynomial(
            *(dim, self.degree_, self.bandwidth_, _base.padded_size(n), bound),
            products="gated",
        )

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.columns_]

    def _check(self, out: Any) -> Iterator[tuple[Any, str, type[Warning]]]:
        empty, thin = out.diagnostics.empty, out.diagnostics.thin
        yield (
            empty,
            "have no training point within the bandwidth, and get y's mean",
            _base.RangeWarning,
        )
        yield thin, "have too few neighbours to fix the polynomial", _base.RangeWarning
        yield from super()._check(out)


def _filled(degree: int, bandwidth: float, prompt: Prompt) -> bool:
    """A column with few distinct values makes every window thin at a high degree."""
    return (
        not degree or float(reference.local_polynomial(degree, bandwidth, prompt).ok.mean()) > 0.9
    )
