"""Turning a table's columns into features, which are numbers with no gaps.

Every column gives at least one feature, and a column of numbers with no gaps gives only itself.
Nothing depends on the order of the columns or on the names of the categories.
"""

import collections
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from icljax.sklearn import _reading
from icljax.sklearn._columns import evidence
from icljax.sklearn._reading import Column

_CYCLES = {"day": 1, "week": 7, "year": 365.2425}
_FEW = 12  # categories in a column, each of which may get a feature of its own
_SMOOTH = 2  # a category's mean label counts the table's mean as so many more rows


class Feature(NamedTuple):
    suffix: str  # which follows the column's name
    unit: bool = False  # it is an indicator or lies on a circle, so it is not to be rescaled


class Encoding:
    """How each column is encoded. `fit` returns one, and the features of the rows that it saw.

    Attributes:
        names: Of the features.
        sources: The column that each feature comes from.
        units: Whether each feature already has a scale of 1.
        plain: Whether the table held only numbers, with no gaps.
    """

    def __init__(self, parts: list["_Quantities | _Categories"], names: Iterable[str]):
        self.parts = parts
        self.names = [n + f.suffix for n, p in zip(names, parts, strict=True) for f in p.features]
        self.sources = np.repeat(np.arange(len(parts)), [len(part.features) for part in parts])
        self.units = np.array([feature.unit for part in parts for feature in part.features])
        self.plain = all(part.plain for part in parts)

    def transform(self, columns: list[Column]) -> list[np.ndarray]:
        return [f for p, column in zip(self.parts, columns, strict=True) for f in p.apply(column)]


def fit(columns: list[Column], targets: np.ndarray, room: int) -> tuple[Encoding, list[np.ndarray]]:
    """Encodes a table, whose labels are the columns of `targets`.

    Categories are one-hot if the table then has at most `room` features that vary. If `room` is 0,
    every column gives exactly one feature.
    """
    parts = [_part(column) for column in columns]
    found = [p.fit(column, targets, room > 0) for p, column in zip(parts, columns, strict=True)]
    if sum((values != values[0]).any() for features in found for values in features) > room:
        for j, part in enumerate(parts):
            if isinstance(part, _Categories) and part.features[0].unit:
                found[j] = part.fit(columns[j], targets, False)
    names = (c.name if isinstance(c.name, str) else f"x{c.name}" for c in columns)
    return Encoding(parts, names), [values for features in found for values in features]


def indicators(labels: Iterable[Hashable]) -> np.ndarray:
    """A column of 0 or 1 for each class but the commonest, in an order that names do not affect."""
    labels = list(labels)
    classes = list(_levels(labels))[:_FEW]
    return np.equal.outer(labels, classes[1:] or classes).astype(float)  # type: ignore[arg-type]


class _Quantities:
    """Numbers or times. Gaps take the median, and a date also gives its place in a cycle."""

    def __init__(self, form: str):
        self.form = form

    def fit(self, column: Column, targets: np.ndarray, extras: bool) -> list[np.ndarray]:
        values = _reading.quantities(column, self.form)
        floats = values.astype(float)
        gaps = np.isnan(floats)
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        self.fill = imputer.fit(floats[:, None]).statistics_[0]
        self.complete = not gaps.any()
        self.flagged = extras and not self.complete
        self.plain = self.form == "numbers" and self.complete
        dated = extras and self.form.startswith("dates")
        self.cycles = _cycles(floats[~gaps], targets[~gaps]) if dated else []
        self.features = [Feature("")] + [Feature(" is missing", True)] * self.flagged
        self.features += [Feature(f" {f}({c})", True) for c in self.cycles for f in ("cos", "sin")]
        return self._features(values)

    def apply(self, column: Column) -> list[np.ndarray]:
        return self._features(_reading.quantities(column, self.form, strict=self.complete))

    def _features(self, values: np.ndarray) -> list[np.ndarray]:
        floats = values.astype(float)
        if (gaps := np.isnan(floats)).any():
            values = values.copy()
            values[gaps] = self.fill
        circles = [np.nan_to_num(f) for c in self.cycles for f in _circle(floats, _CYCLES[c])]
        return [values, *[gaps] * self.flagged, *circles]


class _Categories:
    """A row of `table` for each category. The last is their mean, and serves for any new one."""

    plain = False

    def fit(self, column: Column, targets: np.ndarray, one_hot: bool) -> list[np.ndarray]:
        cells = _reading.categories(column)
        self.levels = _levels(cells)
        codes, count = self._codes(cells), len(self.levels)
        each, rows = np.arange(count)[:, None], None
        if count == 1 or (count > 2 and _identifies(codes)):
            table, self.features = np.zeros((count, 1)), [Feature("")]
            if count > 1:
                _reading.warn_if_unread(column)
        elif count > max(2, min(_FEW, len(codes) / 3)):
            table, rows = _means_of_many(codes, targets)
            self.features = _numbered(table)
        else:
            encoder = OneHotEncoder(drop="if_binary", sparse_output=False)
            table = np.asarray(encoder.fit_transform(each))
            if count == 2 or one_hot:
                shown = list(self.levels)[-table.shape[1] :]
                suffixes = (" is missing" if level is None else f"={level}" for level in shown)
                self.features = [Feature(suffix, count > 2) for suffix in suffixes]
            else:  # means that differ only by chance would leak the labels, and ranks do not
                differ = evidence(table[codes], targets) > math.log(100)
                table = _means(codes, targets, count) if differ else each.astype(float)
                self.features = _numbered(table)
        self.table = np.vstack([table, np.average(table, 0, np.bincount(codes))])
        return list((self.table[codes] if rows is None else rows).T)

    def apply(self, column: Column) -> list[np.ndarray]:
        if not self.table.any():
            return [np.zeros(len(column.values))]
        return list(self.table[self._codes(_reading.categories(column))].T)

    def _codes(self, cells: list[Hashable]) -> np.ndarray:
        return np.array([self.levels.get(cell, -1) for cell in cells])


def _part(column: Column) -> _Quantities | _Categories:
    """An empty column is taken for one category, so that any later values are ignored."""
    # Numbers that seldom repeat say nothing as categories.
    declared = column.categorical and 2 * column.texts.nunique() <= len(column.values)
    form = None if declared or pd.isna(column.values).all() else _reading.format_of(column)
    return _Categories() if form is None else _Quantities(form)


def _levels(cells: list[Hashable]) -> dict[Hashable, int]:
    """Numbers the categories from the commonest down, and ties by the row where each first is."""
    return {cell: i for i, (cell, _) in enumerate(collections.Counter(cells).most_common())}


def _identifies(codes: np.ndarray) -> bool:
    """Whether nearly every row has a name of its own, allowing for copies of rows."""
    counts = np.bincount(codes)
    return bool(2 * len(counts) >= len(codes) and counts[0] < 10)


def _numbered(table: np.ndarray) -> list[Feature]:
    return [Feature(f" {i}" if table.shape[1] > 1 else "") for i in range(table.shape[1])]


def _means(codes: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """For each category, how far the mean of each target lies above that of all the rows."""
    encoder = TargetEncoder([np.arange(count)], target_type="continuous", smooth=_SMOOTH)
    fits = (encoder.fit(codes[:, None], target) for target in targets.T)
    return np.transpose([fit.encodings_[0] - fit.target_mean_ for fit in fits])


def _means_of_many(codes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`_means`, and each row's value from the other folds, which does not leak its own label.

    Both are 0 for a target that those values do not predict.
    """
    rows, count = np.zeros(targets.shape), codes.max() + 1
    for others, fold in KFold(min(10, len(codes)), shuffle=True, random_state=0).split(codes):
        rows[fold] = _means(codes[others], targets[others], count)[codes[fold]]
    products = rows * (targets - targets.mean(axis=0))
    useful = products.sum(axis=0) > 2 * np.linalg.norm(products, axis=0) + 1e-9
    return _means(codes, targets, count) * useful, rows * useful


def _circle(days: np.ndarray, period: float) -> list[np.ndarray]:
    angle = 2 * np.pi * (days % period / period)
    return [np.cos(angle), np.sin(angle)]


def _cycles(days: np.ndarray, targets: np.ndarray) -> list[str]:
    """The cycles that the dates cover twice, and that the labels follow beyond their trend."""
    trend = np.vander((days - days.mean()) / (np.ptp(days) or 1), 4)
    rest = targets - trend @ np.linalg.lstsq(trend, targets)[0]

    def followed(period: float) -> bool:
        waves = np.transpose(_circle(days, period) + _circle(days, period / 2))
        return np.ptp(days) >= 1.9 * period and evidence(waves, rest) > math.log(1000)

    return [name for name, period in _CYCLES.items() if followed(period)]
