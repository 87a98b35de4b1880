"""Rates of convergence: measured, and as the theory of local polynomials gives them."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from icljax._core import checks
from icljax._core.types import Numbers
from icljax.analysis._estimate import Estimate


class Rate(NamedTuple):
    slope: float
    stderr: float
    interval: tuple[float, float]


def fit_rate(sizes: Numbers, risks: Iterable[Estimate | Numbers], confidence: float = 0.95) -> Rate:
    """The least-squares slope of the log of the mean risk against the log of the size.

    Returns a named tuple of the `slope`, its `stderr` and a confidence `interval`. Those allow for
    the sampling of tasks, by the delta method, but not for any bend in the curve.

    Args:
        sizes: At least two different context lengths.
        risks: For each size, an `Estimate` or one number per task. Each size needs equally many
            tasks, which may be the same ones or fresh.
        confidence: The chance that the interval holds the true slope.

    >>> print(f"{icl.analysis.fit_rate([10, 1000], [[3, 5], [0.03, 0.05]]).slope:.1f}")
    -1.0
    """
    sizes = np.asarray(sizes, float)  # not through JAX, whose integers may have 32 bits
    checks.positive("sizes", sizes, ndim=1)
    logs = np.log(sizes)
    rows = [np.asarray(getattr(risk, "values", risk), float) for risk in risks]
    shapes = [row.shape for row in rows]
    if len(rows) != logs.size or len(set(shapes)) != 1 or rows[0].ndim != 1 or rows[0].size < 2:
        raise ValueError(
            f"{logs.size} sizes need as many equal rows of 2 or more tasks; got {shapes}."
        )
    values = np.array(rows)
    means = values.mean(axis=1)
    if np.ptp(logs) == 0 or not np.all(np.isfinite(means) & (means > 0)):
        raise ValueError(f"A rate needs different sizes and positive mean risks; got {means}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1; got {confidence}.")
    weights = (logs - logs.mean()) / np.sum((logs - logs.mean()) ** 2)
    slope = float(weights @ np.log(means))
    stderr = float(np.std((weights / means) @ values, ddof=1) / math.sqrt(values.shape[1]))
    margin = statistics.NormalDist().inv_cdf((1 + confidence) / 2) * stderr
    return Rate(slope, stderr, (slope - margin, slope + margin))


class LocalPolynomialOrders(NamedTuple):
    risk: float
    size: float
    log_covering_number: float
    prompts: float


def local_polynomial_orders(n: int, smoothness: float, dim: int) -> LocalPolynomialOrders:
    """The orders of growth in the theorems of Ching et al. (arXiv 2601.15014), at context length n.

    Returns:
        A named tuple, in which every constant is taken as 1:

        - `risk` is the minimax rate, n^(−2α/(2α + d)).
        - `size` is log n: the blocks, and the parameters, that come within 1/n of that estimator.
        - `log_covering_number` is log³ n, for such transformers at a resolution polynomial in 1/n.
        - `prompts` is Γ, that number over the risk. So many suffice to pretrain to that rate.

    >>> print(round(icl.analysis.local_polynomial_orders(25, smoothness=3, dim=3).prompts))
    285
    """
    n, alpha = checks.integer("n", n, 2), float(checks.positive("smoothness", smoothness))
    risk, size = n ** (-2 * alpha / (2 * alpha + checks.integer("dim", dim))), math.log(n)
    return LocalPolynomialOrders(risk, size, size**3, size**3 / risk)
