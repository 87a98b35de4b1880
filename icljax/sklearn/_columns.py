"""Statistics of a column of numbers: its scale, its spacing, and what it says about the labels."""

import math
from numbers import Integral

import numpy as np
from scipy.special import betainc, chdtrc
from scipy.stats import rankdata

ROUNDING = 4 * np.finfo(float).eps


def offsets(column: np.ndarray, origin: float) -> np.ndarray:
    """`column − origin` in float64, with the last digits of integers that float64 would round."""
    values = column.astype(float)
    found = values - origin
    if column.dtype.kind in "iuO" and (large := np.abs(values) >= 2**53).any():
        pairs = zip(column[large], values[large], strict=True)
        found[large] += [int(a) - int(b) if isinstance(a, Integral) else 0 for a, b in pairs]
    return found


def standardized(column: np.ndarray) -> tuple[np.ndarray, float, float]:
    """One column with mean 0 and deviation 1, and its shift and scale. A constant's scale is 0."""
    first = float(column[0])
    moves = offsets(column, first)
    mean, span = moves.mean(), np.ptp(moves)
    scale = span and span * (moves / span).std()  # whose squares neither overflow nor vanish
    return (moves - mean) / (scale or np.inf), first + mean, scale


def rounding(column: np.ndarray) -> float:
    """How far arithmetic in the column's dtype may have moved a value, as a share of its size.

    Whole numbers are taken to be exact. So is float16, which stores results and seldom computes.
    """
    kinds = set(map(type, column)) if column.dtype == object else {column.dtype.type}
    if kinds == {np.float16} or not (column.astype(float) % 1).any():
        return 0.0
    return 2 * float(np.finfo(np.float32).eps) if kinds == {np.float32} else ROUNDING


def is_constant(column: np.ndarray, y: np.ndarray) -> bool:
    """Whether its values differ by no more than rounding, as 0.3 and 0.1 + 0.2 do.

    Differences that small may still be real, so the column also has to say nothing about y.
    """
    _, shift, scale = standardized(column)
    values, blur = column.astype(float), rounding(column) * abs(shift)
    if scale == 0 or scale > blur or np.ptp(values) > 8 * blur:
        return bool(scale == 0)
    groups = np.unique(values, return_inverse=True)[1]
    means = np.bincount(groups, y) / np.bincount(groups)
    if len(means) == len(y) or not np.ptp(y):
        return not np.ptp(y)
    unexplained = min(1, np.var(y - means[groups]) / np.var(y))
    # The p-value of a one-way analysis of variance.
    return bool(betainc((len(y) - len(means)) / 2, (len(means) - 1) / 2, unexplained) > 1e-3)


def spacing(column: np.ndarray) -> np.ndarray:
    """The steps between a standardised column's distinct values."""
    steps = np.diff(np.sort(column))
    return steps[steps > 1e-13] if steps.max(initial=0) > 1e-13 else np.ones(1)


def units(x: np.ndarray) -> list[np.ndarray]:
    """One or two candidate units for the standardised columns, for a search to start from.

    The first is 1 for every column. Gaps and outliers inflate a standard deviation, so if there are
    any, the second is about the deviation that each column would have without them.
    """
    typical = np.array([np.median(s) * len(s) / 2.5 for s in map(spacing, x.T)])
    typical = np.where(typical < 1 / 3, typical, 1)
    return [np.ones(len(typical)), typical][: 2 if np.ptp(typical) else 1]


def evidence(terms: np.ndarray, targets: np.ndarray) -> float:
    """How surely some column of `targets` depends linearly on `terms`: minus the log of a p-value.

    A term or a target should be of order 1, since one below 1e-9 is taken for rounding.
    """
    basis, sizes, _ = np.linalg.svd(terms - terms.mean(axis=0), full_matrices=False)
    basis, targets = basis[:, sizes > 1e-9 * len(terms) ** 0.5], targets - targets.mean(axis=0)
    scores = np.sum((basis.T @ targets) ** 2, axis=0) / (targets.var(axis=0) + 1e-18)
    chance = targets.shape[1] * chdtrc(max(1, basis.shape[1]), scores.max())
    return -float(np.log(np.clip(chance, 1e-300, 1)))


def relevance(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The `evidence` that the targets follow each column by itself, smoothly or in steps.

    It is judged on up to 1,024 of the rows.
    """
    rows = np.sort(np.random.default_rng(0).permutation(len(x))[:1024])
    x, targets = x[rows], targets[rows]
    ranks, steps = (rankdata(x, axis=0) - 1) / len(x), np.eye(math.isqrt(len(x)))

    def shapes(u: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.c_[u, u**2], steps[(u * len(steps)).astype(int)]

    return np.array([max(evidence(terms, targets) for terms in shapes(u)) for u in ranks.T])


def ranked(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The columns from the most `relevance` to the least."""
    return np.argsort(-relevance(x, targets), kind="stable")
