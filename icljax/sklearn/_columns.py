"""Reading a table's columns: refusing what is not a number, and finding their scales."""

import datetime
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc
from sklearn.utils import _safe_indexing

ROUNDING = 4 * np.finfo(float).eps
MISSING = "Drop those rows, or fill them in, as SimpleImputer does."
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class _NotNumbers(ValueError, TypeError):
    """scikit-learn raises ValueError for text and TypeError for objects, so this is both."""


def columns(X: ArrayLike) -> list[np.ndarray]:
    """The columns of X, each in its own dtype. Refuses any that does not hold numbers."""
    if hasattr(X, "columns"):
        names = list(getattr(X, "column_names", X.columns))
        found = [np.asarray(_safe_indexing(X, j, axis=1)) for j in range(len(names))]
    else:
        table = _array(X)
        table = table[:, None] if table.ndim == 1 and table.dtype != object else table
        found = list(table.T) if table.ndim == 2 else []
        names = list(range(len(found)))
    for name, column in zip(names, found, strict=True):
        _check(f"Column {name!r} of X", column)
    return found


def numbers(y: ArrayLike) -> np.ndarray:
    """A regressor's labels in their own dtype."""
    _check("y", column := _array(y).ravel())
    return column


def classes(y: ArrayLike) -> np.ndarray:
    """A classifier's labels, exactly as they are. Any one type will do, but none may be missing."""
    labels = _array(y)
    for row, label in enumerate(labels.ravel()):
        if label is None or type(label).__name__ == "NAType" or label != label:
            raise ValueError(
                f"y holds NaN or a missing label, first in row {row}. Drop those rows."
            )
    if len({isinstance(label, str) for label in labels.ravel()}) > 1:
        raise ValueError("y mixes text with other labels. Convert them all to one type.")
    typed = np.asarray(y)  # a list gets a dtype, unless that would round its integers
    return labels if typed.dtype.kind == "f" and (typed.astype(object) != labels).any() else typed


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


def _array(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, object if isinstance(values, list | tuple) else None)


def _check(name: str, column: np.ndarray) -> None:
    for row, cell in enumerate(() if column.dtype.kind in "biuf" else column):
        if fault := _fault(cell):
            shown = f"{str(cell)[:40]!r}"
            raise _NotNumbers(f"{name} holds {fault[0]}, first in row {row}: {shown}. {fault[1]}")


def _fault(cell: object) -> tuple[str, str] | None:
    """What a cell is, if it cannot be read as a number, and what to do. None is read as NaN."""
    kind = type(cell).__name__
    if kind in ("NAType", "NaTType"):
        return "missing values", MISSING
    if isinstance(cell, _TIMES) or kind == "Period":
        return "times", "Convert it to numbers, such as days."
    if isinstance(cell, complex | np.complexfloating):
        return "complex numbers", "Complex data not supported: use its real and imaginary parts."
    try:
        float(0 if cell is None else cell)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        if isinstance(cell, str | bytes):
            return "text", "Drop it, or encode it as numbers, as OneHotEncoder does for categories."
        if isinstance(cell, list | tuple | np.ndarray):
            return "sequences", "Give each of their entries a column of its own."
        return f"{kind} objects", f"Drop it, or convert it to numbers: {error}."
    return None
