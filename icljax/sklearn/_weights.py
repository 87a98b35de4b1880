"""A weight for each row, which divides the variance of its noise."""

import math

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

_NEGLIGIBLE = 1e-12  # of the largest weight. The solvers would lose their digits on such a row


def checked(sample_weight: ArrayLike | None, rows: int) -> np.ndarray:
    """One weight for each row, which is 0 if the row is to be dropped."""
    given = 1 if sample_weight is None else sample_weight
    given = np.full(rows, given) if np.isscalar(given) else given
    weights = check_array(given, dtype=float, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have the shape ({rows},); got {weights.shape}.")
    for row in np.flatnonzero(weights < 0)[:1]:
        raise ValueError(f"sample_weight must not be negative; got {weights[row]} in row {row}.")
    weights = np.where(weights > _NEGLIGIBLE * weights.max(), weights, 0)
    if np.count_nonzero(weights) < 2:
        raise ValueError("sample_weight must be above zero in at least two rows.")
    return weights


def moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The weighted mean and deviation of values that are standardised without the weights.

    No row counts for more than all the others, so that one exact label cannot shrink the scale.
    """
    if not np.ptp(weights) or not np.ptp(values):
        return 0, 1
    shares = np.minimum(weights, np.sort(weights)[:-1].sum())
    mean = float(np.average(values, weights=shares))
    return mean, float(np.average((values - mean) ** 2, weights=shares)) ** 0.5


def merged(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One of each set of copies of a row, and the set's weight over the usual number of copies.

    Kept apart, copies would look like labels without noise. But if any input has two different
    labels, its rows are repeated measurements, and all rows stay.
    """
    _, first, group, counts = np.unique(x, True, True, True, axis=0)
    if len(first) == len(x) or (y != y[first][group.ravel()]).any():
        return np.arange(len(x)), weights
    # The fit passes through the few commonest rows, so they tell nothing of the noise.
    usual = np.minimum(counts, np.sort(counts)[-1 - math.isqrt(len(counts) - 1)]).mean()
    order = np.argsort(first)
    return first[order], np.bincount(group.ravel(), weights)[order] / usual


def all_repeat(x: np.ndarray) -> bool:
    """Whether every input comes more than once."""
    return bool(np.unique(x, return_counts=True, axis=0)[1].min() > 1)
