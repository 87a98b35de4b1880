"""Reading a table's columns and its labels, and working out what each column holds.

That is decided from the values and not from the dtype, since libraries give the same file
different dtypes: to one, a date or a number beside "NA" is still text. So whatever is not a number
is first written as text, and one of the `FORMATS` reads that.
"""

import datetime
import itertools
import unicodedata
from collections.abc import Hashable
from numbers import Number
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import _safe_indexing, check_array

from icljax.sklearn._formats import FORMATS, STANDARD, number
from icljax.sklearn._warnings import warn

# The text that pandas writes or reads as a missing value, in lower case.
_MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "none"}
_MOST = 0.8  # of a column's distinct values must be in one format. The rest count as missing
_2000, _2040 = 10_957, 25_567  # in days since 1970
_SAMPLE = 64  # distinct values that a format is tried on first


class Column(NamedTuple):
    """A column of X. Its values have a numeric dtype, or are numbers, text and None for a gap."""

    name: Hashable
    values: np.ndarray
    categorical: bool = False  # by its dtype

    @property
    def title(self) -> str:
        return f"Column {self.name!r} of X"

    @property
    def texts(self) -> pd.Series:
        """The values that are present, indexed by their rows."""
        return pd.Series(self.values).dropna().astype(str)


def names(X: ArrayLike) -> list[Hashable]:
    """Of a data frame's columns. An array has none."""
    frame = hasattr(X, "shape") and hasattr(X, "columns")
    return list(getattr(X, "column_names", X.columns)) if frame else []  # type: ignore[union-attr]


def columns(X: ArrayLike, least: int = 1) -> list[Column]:
    """The columns of an array or a data frame, which must have at least so many rows."""
    if labels := names(X):
        table = np.empty(np.shape(X), bool)
        found = [_column(name, _safe_indexing(X, j, axis=1)) for j, name in enumerate(labels)]
    else:
        table = X if issparse(X) else _array(X)  # type: ignore[assignment]
        plain = isinstance(table, np.ndarray) and table.ndim == 2
        found = list(itertools.starmap(_column, enumerate(table.T))) if plain else []
    check_array(table, dtype=None, ensure_all_finite=False, ensure_min_samples=least)
    return found


def format_of(column: Column) -> str | None:
    """The key in `FORMATS` that reads most of the column, or None if it holds categories."""
    if column.values.dtype != object or all(number(c) is not None for c in column.values if c):
        return "numbers"
    texts = column.texts.drop_duplicates()
    sample, readings = texts.iloc[:: 1 + len(texts) // _SAMPLE], pd.DataFrame(index=texts.index)
    if not sample.str.contains(r"\d").any():
        return None
    for form, read in FORMATS.items():
        if read(sample).count():
            readings[form] = read(texts).astype(float)
            if form in STANDARD and readings[form].notna().all():
                return form
    if not (counts := readings.count()).max() > _MOST * len(texts):
        return None
    best, *rivals = counts.index[counts == counts.max()]
    if best in STANDARD or len(texts) == 1:
        return best
    for rival in rivals:
        for row in readings[best].compare(readings[rival]).index[:1]:
            fix = "Convert it with pandas.to_datetime(format=...), or write its dates year first."
            if best.startswith("numbers"):
                fix = "Convert it to numbers, as pandas.read_csv(thousands=..., decimal=...) does."
            raise ValueError(
                f"{column.title} is ambiguous: it may hold {best} or {rival}, which differ on "
                f"{texts[row]!r} in row {row}. {fix}"
            )
    if "2024" not in best and best.startswith("dates") and (days := readings[best]).min() < _2000:
        for row in days.index[days > _2040][:1]:  # pandas takes 68 for 2068, and 69 for 1969
            raise ValueError(
                f"{column.title} is ambiguous: {texts[row]!r} in row {row} may be in either "
                "century. Write its years with four digits."
            )
    return best


def quantities(column: Column, form: str, strict: bool = False) -> np.ndarray:
    """The column as numbers, with NaN in its gaps. Dates and durations are in days.

    A value that cannot be read is a gap. If `strict`, a column of only such values is refused.
    """
    values = column.values
    if form != "numbers" or (values.dtype == object and any(isinstance(c, str) for c in values)):
        texts = column.texts
        if len(unread := texts[(found := FORMATS[form](texts)).isna()]):
            text = f"{column.title} should hold {form}, but row {unread.index[0]} is "
            text += f"{unread.iloc[0][:40]!r}."
            if strict and len(unread) == len(texts):
                raise ValueError(text)
            warn(f"{text} {len(unread)} such value(s) count as missing.", DataConversionWarning)
        values = found.reindex(range(len(values))).to_numpy()
    for row in np.flatnonzero(np.isinf(values.astype(float)))[:1]:
        raise ValueError(
            f"{column.title} contains infinity, first in row {row}. Drop those rows, or put NaN "
            "there if the value is unknown."
        )
    return values


def categories(column: Column) -> list[Hashable]:
    """Each row's category. A gap is one too, and "1" is the same as 1."""
    cells = np.where(pd.isna(column.values), None, column.values)  # type: ignore[call-overload]
    known = {cell: cell if number(cell) is None else number(cell) for cell in set(cells)}
    return [known[cell] for cell in cells]


def warn_if_unread(column: Column) -> None:
    """Warns of a column that is ignored as names, if it looks like numbers with a unit."""
    texts = pd.Series([cell for cell in column.values if isinstance(cell, str)], dtype=object)
    numerals = texts[texts.str.match(r"\W*\d")]
    units = numerals.str.replace(r"[\d\W]", "", regex=True)
    if len(numerals) > _MOST * len(texts) and units.nunique() <= 3:
        odd = min(numerals, key=lambda text: number(text) is not None)
        text = f"{column.title} is taken for names, and ignored. If values such as {odd[:40]!r}"
        warn(f"{text} are numbers or times, convert it.", DataConversionWarning)


def numbers(y: ArrayLike) -> list[np.ndarray]:
    """A regressor's labels in their own dtype, with an array for each output."""
    labels = _array(y)
    if labels.ndim not in (1, 2) or not labels.size:
        raise ValueError(f"y must have the shape (rows,) or (rows, outputs); got {labels.shape}.")
    labels = labels.reshape(len(labels), -1)
    plain = labels.dtype.kind in "biuf" and not np.isnan(labels).any()
    for (row, _), label in np.ndenumerate(() if plain else labels):
        if (cell := _cell("y", row, label)) is None:
            raise ValueError(f"y contains NaN or a missing value, first in row {row}. Drop it.")
        if number(cell) is None:
            kind = "text" if isinstance(label, str) else f"{type(label).__name__} objects"
            _refuse("y", row, label, kind, "Convert it to numbers, or use PretrainedClassifier.")
    return list(labels.T)


def classes(y: ArrayLike) -> np.ndarray:
    """A classifier's labels, exactly as they are. Any one type will do, but none may be missing."""
    labels = _array(y)
    for row in np.flatnonzero(pd.isna(labels))[:1]:
        raise ValueError(f"y holds NaN or a missing label, first in row {row}. Drop those rows.")
    if len({isinstance(label, str) for label in labels.ravel()}) > 1:
        raise ValueError("y mixes text with other labels. Convert them all to one type.")
    typed = np.asarray(y)  # a list gets a dtype, unless that would round its integers
    return labels if typed.dtype.kind == "f" and (typed.astype(object) != labels).any() else typed


def _array(values: ArrayLike) -> np.ndarray:
    if np.ma.is_masked(values):
        return np.where(np.ma.asarray(values).mask, np.array(None), values)
    return np.asarray(values, object if isinstance(values, list | tuple) else None)


def _column(name: Hashable, series: ArrayLike) -> Column:
    dtype = str(getattr(series, "dtype", "")).lower()
    values = np.empty(0) if dtype.endswith("int128") else np.asarray(series)  # NumPy has no int128
    if values.dtype.kind == "f" and dtype.startswith(("int", "uint")):  # floats would round them
        values = np.array(series.to_list(), "O")  # type: ignore[union-attr]
    column = Column(name, values, dtype.startswith(("categor", "enum")))
    if values.dtype.kind in "biuf" and values.ndim == 1:
        return column
    cells = np.array([_cell(column.title, *pair) for pair in enumerate(values)], object)
    if 2 * len(rows := [i for i, cell in enumerate(values) if isinstance(cell, dict)]) > len(cells):
        _refuse(column.title, rows[0], values[rows[0]], "dict objects", "Give each key a column.")
    return column._replace(values=cells)


def _cell(title: str, row: int, cell: object) -> object:
    """A number as it is, None for a gap, and anything else as text."""
    if isinstance(cell, list | tuple | set | np.ndarray):
        _refuse(title, row, cell, "sequences", "Give each of their entries a column of its own.")
    if isinstance(cell, complex | np.complexfloating):
        advice = "Complex data not supported: use its real and imaginary parts."
        _refuse(title, row, cell, "complex numbers", advice)
    if isinstance(cell, datetime.timedelta | np.timedelta64):
        cell = pd.Timedelta(cell)
    if isinstance(cell, Number | np.bool_):
        return cell if cell == cell else None
    if isinstance(cell, datetime.datetime) and cell.tzinfo:
        cell = cell.astimezone(datetime.UTC)  # pandas cannot read back an old zone's odd offset
    cell = cell.start_time if isinstance(cell, pd.Period) else cell
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    text = unicodedata.normalize("NFKC", text).strip()
    return None if text.lower() in _MISSING else text


def _refuse(title: str, row: int, cell: object, kind: str, advice: str) -> None:
    raise ValueError(f"{title} holds {kind}, first in row {row}: {str(cell)[:40]!r}. {advice}")
