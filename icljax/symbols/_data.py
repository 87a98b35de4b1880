"""A user's strings, checked and numbered."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from icljax._core import checks
from icljax.symbols._templates import (
    Template,
    Text,
    checked,
    is_wildcard,
    literals,
    substitution,
    tokens,
)


class Data(NamedTuple):
    """Strings as numbers, one in each row. The numbers below `literals` are the task's literals.

    `wild` marks the places that a wildcard fills, and a string's colour is its template's number.
    """

    symbols: np.ndarray
    wild: np.ndarray
    colors: np.ndarray
    labels: np.ndarray
    literals: int

    def rows(self, index: slice | list[int] | np.ndarray) -> "Data":
        return self._replace(**{name: getattr(self, name)[index] for name in self._fields[:4]})

    def fresh_copies(self, copy: int) -> np.ndarray:
        """The strings with new values for their wildcards, which differ for each `copy`."""
        found = (np.unique(row, return_index=True, return_inverse=True) for row in self.symbols)
        first = np.array([places[which] for _, places, which in found])
        return np.where(self.wild, self.literals + copy * first.shape[1] + first, self.symbols)

    def refined(self) -> "Data":
        """Treats a wildcard whose value is a literal as that literal, which makes new colours."""
        data = self._replace(wild=self.symbols >= self.literals)
        keys = np.column_stack([self.colors, data.fresh_copies(0)])
        return data._replace(colors=np.unique(keys, axis=0, return_inverse=True)[1].ravel())


def pairs(labels: Mapping, train: Mapping) -> Iterator[tuple[Template, Text]]:
    """Yields each string with its template. Raises if it does not fit that template."""
    checks.instance("train", train, Mapping, "a dict from each template to a list of its strings")
    for template, strings in train.items():
        checks.one_of("A template in train", template, labels)
        if isinstance(strings, str) or not hasattr(strings, "__iter__"):
            raise ValueError(f"train[{template!r}] must be a list of strings; got {strings!r}.")
        for text in strings:
            substitution(template, text)
            yield template, text


def numbered(labels: Mapping, train: Mapping, test: Sequence | None = None) -> Data:
    """The training strings, in order, and then the test string if there is one."""
    labels = checked(labels, signs=True)
    found = list(pairs(labels, train))
    if not found:
        raise ValueError("train holds no strings.")
    if test is not None:
        if not isinstance(test, tuple | list) or len(test) != 2:
            raise ValueError(f"test must be (template, string), as ('ABA', 'xyx'); got {test!r}.")
        template = test[0] if isinstance(test[0], str) else tokens(test[0])
        checks.one_of("The test's template", template, labels)
        found += pairs(labels, {template: [test[1]]})
    number = {literal: i for i, literal in enumerate(literals(*labels))}
    count, color = len(number), {template: i for i, template in enumerate(labels)}
    return Data(
        np.array([[number.setdefault(s, len(number)) for s in tokens(text)] for _, text in found]),
        np.array([list(map(is_wildcard, tokens(template))) for template, _ in found]),
        np.array([color[template] for template, _ in found]),
        np.array([float(labels[template]) for template, _ in found]),
        count,
    )


def diversity(train: Mapping) -> float:
    """The diversity ρ: one over the greatest share of a template's strings that use one symbol.

    >>> icl.symbols.diversity({"ABA": ["aca", "ada", "bcb", "bdb"]})
    2.0
    """
    uses: collections.Counter = collections.Counter()
    totals: collections.Counter = collections.Counter()
    for template, text in pairs(train, train):
        totals[template] += 1
        uses.update((template, symbol) for symbol in substitution(template, text).values())
    return min((totals[template] / count for (template, _), count in uses.items()), default=np.inf)
