"""The ways in which text may spell a number, a date or a duration.

Each format is a function from a series of text to numbers, with a gap where the text is not in that
format. Dates and durations are in days, and pandas parses them.
"""

import contextlib
import datetime
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

_DAY = np.timedelta64(1, "D")
_DATES = [
    *("%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y", "%m-%d-%Y", "%d-%m-%Y", "%Y/%m/%d"),
    *("%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"),
    *("%b %d, %Y", "%B %d, %Y", "%A, %B %d, %Y", "%A, %d %B %Y", "%b %Y", "%B %Y", "%m/%Y"),
]


def number(cell: object) -> object:
    """Python reads it, since `pd.to_numeric` would round long integers. None if it is no number."""
    if not isinstance(cell, str):
        return cell
    for kind in () if "_" in cell else (int, float):
        with contextlib.suppress(ValueError):
            return kind(cell)
    return {"false": 0, "true": 1}.get(cell.lower())


def _numbers(texts: pd.Series) -> pd.Series:
    return pd.Series([*map(number, texts)], texts.index, object)


def _amounts(texts: pd.Series, comma: str, point: str, currencies: str) -> pd.Series:
    """Numbers as a spreadsheet shows them, such as "$1,200.50", "−3 %" or "(45)" for −45."""
    digits = rf"(?:\d*|[1-9]\d{{0,2}}(?:[{comma} ]\d{{3}})+)(?:[{point}]\d+)?"
    bare = texts.str.extract(rf"^[-−+( {currencies}]*({digits})[-)%$€ ]*$", expand=False)
    sign = np.where(texts.str.contains("[-−(]"), "-", "")
    return _numbers(sign + bare.fillna("").str.translate(str.maketrans(point, ".", comma + " ")))


def _days(texts: pd.Series, form: str) -> pd.Series:
    """Since 1970 in UTC, which a time with no zone is taken to be in."""
    moments = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return (moments - pd.Timestamp("1970-01-01", tz="UTC")) / _DAY


def _dates(texts: pd.Series, form: str) -> pd.Series:
    """A moment in ISO's format, or else a day in this format and any time that follows it."""
    moments = _days(texts, "ISO8601")
    parts = texts[moments.isna()].str.extract(r"(?s)^(?P<day>.*?)(?:,? +(?P<time>\d+:.*))?$")
    if (days := _days(parts.day, form).dropna()).empty:
        return moments
    return moments.fillna(days + _times(parts.time[days.index].fillna("00:00")))


def _times(texts: pd.Series) -> pd.Series:
    return _days("1970-01-01 " + texts[texts.str.match(r"\d\d?:\d\d")], "mixed")


def _durations(texts: pd.Series) -> pd.Series:
    """A time of day is the duration since midnight."""
    spans = texts.where(texts.str.match(r"-?\d+(?: days?|:\d\d:\d\d)"))  # pandas takes even "1-2"
    return _times(texts).combine_first(pd.to_timedelta(spans, errors="coerce") / _DAY)


FORMATS: dict[str, Callable[[pd.Series], pd.Series]] = {
    "numbers": _numbers,
    "numbers like 1,234.5": partial(_amounts, comma=",", point=".", currencies="€$£¥₹"),
    "numbers like 1.234,5": partial(_amounts, comma=".", point=",", currencies="€"),
    "dates": partial(_dates, form="%Y-%m-%d"),
    "durations": _durations,
    **{f"dates like {datetime.date(2024, 3, 31):{f}}": partial(_dates, form=f) for f in _DATES},
}
STANDARD = "numbers", "dates", "durations"  # as programs write them, so these are never in doubt
