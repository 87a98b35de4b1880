"""Reading a table's columns and its labels, and working out what each column holds.

That is decided from the values and not from the dtype, since libraries give the same file
different dtypes: to one, a date or a number beside "NA" is still text.
"""

import contextlib
import datetime
import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Hashable
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import _safe_indexing, check_array

from icljax.sklearn._warnings import warn

Cell: TypeAlias = Any
# The text that pandas writes or reads as a missing value, in lower case.
_MISSING = {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "none"}
_DAY_FORMATS = [
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%m/%Y", "%d.%m.%Y", "%d.%m.%y"),
    *("%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y", "%b %Y", "%B %Y"),
]
_SAMPLE = 256  # distinct values that decide how a column is read
_MOST = 0.8  # of those must be readable, and then the rest count as missing


class Column(NamedTuple):
    """A column of X. Its values are numbers in their own dtype, or objects with None for a gap."""

    name: Hashable
    values: np.ndarray
    categorical: bool = False  # by its dtype

    @property
    def title(self) -> str:
        return f"Column {self.name!r} of X"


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


def reader(column: Column) -> str | None:
    """The key in `_READERS` that turns this column into numbers, or None if it holds categories."""
    if column.values.dtype != object:
        return "numbers"
    distinct = {c if isinstance(c, Hashable) else id(c): c for c in column.values if c is not None}
    sample = list(distinct.values())[:: 1 + len(distinct) // _SAMPLE]
    readings = {}
    for name, read in _READERS.items():
        readings[name] = [found for cell in sample if (found := _tried(read, cell)) is not None]
        if len(readings[name]) == len(sample) and not name.startswith("dates like"):
            return name
    most = max(map(len, readings.values()))
    if most <= _MOST * len(sample):
        return None
    best = {name: found for name, found in readings.items() if len(found) == most}
    return _likeliest(column, best)


def _likeliest(column: Column, readings: dict[str, list[float]]) -> str:
    """The first of these readers. If they give different dates, the one that spreads them evenly.

    So 01/02/2024 in a monthly series is the first of February, and not the second of January.
    """
    first, *others = readings
    if not first.startswith("dates") or all(readings[o] == readings[first] for o in others):
        return first
    name = min(readings, key=lambda name: np.diff(np.sort(readings[name])).max(initial=0))
    text = f"{column.title} holds dates that can be read day first or month first, and is taken to"
    warn(f"{text} hold {name}. To be sure, convert it to dates.", DataConversionWarning)
    return name


def quantities(column: Column, name: str, strict: bool = False) -> np.ndarray:
    """The column as numbers, with NaN in its gaps. Dates and durations are in days.

    A value that cannot be read is a gap. If `strict`, a column of only such values is refused.
    """
    values = column.values
    if values.dtype == object or name.startswith(("dates", "durations")):
        present = [row for row, cell in enumerate(values) if not _is_missing(cell)]
        found = np.full(len(values), np.nan, object)
        found[present] = [_tried(_READERS[name], values[row]) for row in present]
        if unread := [row for row in present if found[row] is None]:
            text = f"{column.title} should hold {name}, but row {unread[0]} is "
            text += f"{str(values[unread[0]])[:40]!r}."
            if strict and len(unread) == len(present):
                raise ValueError(text)
            warn(f"{text} {len(unread)} such value(s) count as missing.", DataConversionWarning)
        found[unread], values = np.nan, found
    for row in np.flatnonzero(np.isinf(values.astype(float)))[:1]:
        raise ValueError(
            f"{column.title} contains infinity, first in row {row}. Drop those rows, or put NaN "
            "there if the value is unknown."
        )
    return values


def categories(column: Column) -> list[Hashable]:
    """Each row's category. A gap is one too, and "1" is the same as 1."""
    for row, cell in enumerate(column.values):
        if not isinstance(cell, Hashable):
            _refuse(column.title, row, cell, f"{type(cell).__name__} objects", "Drop the column.")

    @functools.cache
    def category(cell: Cell) -> Hashable:
        number = _tried(_number, cell)
        return None if _is_missing(cell) else cell if number is None else number

    return list(map(category, column.values))


def warn_if_unread(column: Column) -> None:
    """Warns of a column that is ignored as names, if it looks like numbers with a unit."""
    texts = [cell for cell in column.values if isinstance(cell, str)]
    numerals = [text for text in texts if re.match(r"\W*\d", text)]
    units = {re.sub(r"[\d\W]", "", text) for text in numerals}
    if len(numerals) > _MOST * len(texts) and len(units) <= 3:
        odd = next((text for text in numerals if _tried(_number, text) is None), numerals[0])
        text = f"{column.title} is taken for names, and ignored. If values such as {odd[:40]!r}"
        warn(f"{text} are numbers or times, convert it.", DataConversionWarning)


def numbers(y: ArrayLike) -> list[np.ndarray]:
    """A regressor's labels in their own dtype, with an array for each output."""
    labels = _array(y)
    if labels.ndim not in (1, 2) or not labels.size:
        raise ValueError(f"y must have the shape (rows,) or (rows, outputs); got {labels.shape}.")
    labels = labels.reshape(len(labels), -1)
    plain = labels.dtype.kind in "biuf" and not np.isnan(labels).any()
    for (row, _), cell in np.ndenumerate(() if plain else labels):
        _check("y", row, cell)
        if _is_missing(cell):
            raise ValueError(f"y contains NaN or a missing value, first in row {row}. Drop it.")
        if _tried(_number, cell) is None:
            kind = "text" if isinstance(cell, str) else f"{type(cell).__name__} objects"
            _refuse("y", row, cell, kind, "Convert it to numbers, or use PretrainedClassifier.")
    return list(labels.T)


def classes(y: ArrayLike) -> np.ndarray:
    """A classifier's labels, exactly as they are. Any one type will do, but none may be missing."""
    labels = _array(y)
    for row, label in enumerate(labels.ravel()):
        if not isinstance(label, str) and _is_missing(label):
            raise ValueError(
                f"y holds NaN or a missing label, first in row {row}. Drop those rows."
            )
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
    cells = np.full(len(values), None)
    for row, cell in enumerate(values):
        _check(column.title, row, cell)
        cell = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
        cell = unicodedata.normalize("NFKC", cell).strip() if isinstance(cell, str) else cell
        if not _is_missing(cell):
            cells[row] = cell
    return column._replace(values=cells)


def _check(title: str, row: int, cell: Cell) -> None:
    if isinstance(cell, list | tuple | set | np.ndarray):
        _refuse(title, row, cell, "sequences", "Give each of their entries a column of its own.")
    if isinstance(cell, complex | np.complexfloating):
        advice = "Complex data not supported: use its real and imaginary parts."
        _refuse(title, row, cell, "complex numbers", advice)


def _refuse(title: str, row: int, cell: Cell, kind: str, advice: str) -> None:
    raise ValueError(f"{title} holds {kind}, first in row {row}: {str(cell)[:40]!r}. {advice}")


def _is_missing(cell: Cell) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in _MISSING
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def _tried(read: Callable[[Cell], Cell], cell: Cell) -> Cell:
    """The cell as a number, or None if it cannot be read in this way."""
    try:
        return read(cell)
    except (TypeError, ValueError):
        return None


def _number(cell: Cell) -> Cell:
    """A number, or text that Python reads as one or as a boolean."""
    if isinstance(cell, Number | np.bool_) and not isinstance(cell, np.timedelta64):
        return cell
    text = _groups(r"([^_]*)", cell)[0].lower()
    with contextlib.suppress(ValueError):
        return int({"false": "0", "true": "1"}.get(text, text))
    return float(text)


def _amount(cell: Cell, comma: str, point: str) -> Cell:
    """A number as a spreadsheet shows it, such as "$1,200.50", "−3 %" or "(45)" for −45."""
    if not isinstance(cell, str):
        return _number(cell)
    digits = rf"(\d*|[1-9]\d{{0,2}}(?:[{comma} ]\d{{3}})+)(?:[{point}](\d+))?"
    before, whole, fraction, after = _groups(rf"([-−+($€£¥₹ ]*){digits}([-)%€ ]*)", cell)
    sign = "-" if re.search("[-−(]", before + after) else ""
    return _number(sign + re.sub(r"\D", "", whole) + (fraction and f".{fraction}"))


def _date(cell: Cell, form: str = "%Y-%m-%d") -> float:
    """Days since 1970 in UTC, which a time with no zone is taken to be in. ISO text will do too."""
    if isinstance(cell, np.datetime64):
        return _duration(cell.astype("datetime64[us]") - np.datetime64(0, "us"))
    if isinstance(cell, str):
        cell = _tried(datetime.datetime.fromisoformat, cell) or _parsed(cell, form)
    cell = getattr(cell, "start_time", cell)  # of a pandas Period
    if not isinstance(cell, datetime.datetime):
        cell = datetime.datetime.combine(cell, datetime.time())
    origin = datetime.datetime(1970, 1, 1, tzinfo=cell.tzinfo and datetime.UTC)
    return _duration(cell - origin)


def _duration(cell: Cell) -> float:
    """In days. A time of day is the duration since midnight."""
    if isinstance(cell, str):
        days, clock = _groups(r"(?:(-?\d+) days?[, +]*)?(.*)", cell)
        return int(days or 0) + _duration(_clock(clock or "0:00"))
    if isinstance(cell, datetime.time):
        cell = datetime.datetime.combine(datetime.date.min, cell, None) - datetime.datetime.min
    if not isinstance(cell, datetime.timedelta | np.timedelta64):
        raise TypeError(cell)
    return float(np.timedelta64(cell) / np.timedelta64(1, "D"))


def _parsed(text: str, form: str) -> datetime.datetime:
    """Reads a day in this format, and any time of day that follows it."""
    day, clock = _groups(r"(.*?)(?:,? +(\d+:.*))?", text)
    return datetime.datetime.combine(datetime.datetime.strptime(day, form), _clock(clock or "0:00"))


def _clock(text: str) -> datetime.time:
    hour, rest, half = _groups(r"(\d\d?)(:.*?) ?([AP]M)?(?: UTC)?", text.upper())
    hour = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
    return datetime.time.fromisoformat(f"{hour:02}{rest}")


def _groups(pattern: str, text: str) -> tuple[Any, ...]:
    if not (match := re.fullmatch(pattern, text)):
        raise ValueError(text)
    return match.groups("")


# Each raises for a cell that it cannot read.
_READERS: dict[str, Callable[[Cell], Cell]] = {
    "numbers": _number,
    "numbers like 1,234.5": functools.partial(_amount, comma=",", point="."),
    "numbers like 1.234,5": functools.partial(_amount, comma=".", point=","),
    "dates": _date,
    "durations": _duration,
    **{
        f"dates like {datetime.date(2024, 3, 31):{form}}": functools.partial(_date, form=form)
        for form in _DAY_FORMATS
    },
}
