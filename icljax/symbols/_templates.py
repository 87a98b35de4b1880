"""Templates. A task is a dict from each template to its label.

A template is a string, or a tuple of tokens. A capital letter is a wildcard, and any other token
is a literal. A label is +1 or −1, or for copying, the wildcard or literal to output.
"""

import itertools
import math
import string
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from icljax._core import checks
from icljax._core.limits import check_count

Tokens = tuple[Hashable, ...]
Template = str | Tokens
Text = Iterable[Hashable]  # a string, or a list or array of tokens
_WILDCARDS = frozenset(string.ascii_uppercase)
_MOST_PAIRS = 10**7


def equality(positive: Text = "ABA", negative: Text = "ABB") -> dict:
    """The task of telling one pattern of equal symbols from another."""
    if tokens(positive) == tokens(negative):
        raise ValueError(f"The two patterns are both {positive!r}.")
    keys = (p if isinstance(p, str) else tokens(p) for p in (positive, negative))
    return checked(dict(zip(keys, (1, -1), strict=True)))


def majority(length: int = 5) -> dict:
    """The task of telling whether the last symbol is the commoner of two. `length` is odd.

    >>> icl.symbols.majority(3)
    {'ABA': 1, 'BAA': 1, 'BBA': -1}
    """
    if checks.integer("length", length, 3) % 2 == 0 or length > 11:
        raise ValueError(f"length must be odd and at most 11; got {length}.")
    words = ("".join(start) + "A" for start in itertools.product("AB", repeat=length - 1))
    return {word: 1 if 2 * word.count("A") > length else -1 for word in words if "B" in word}


def copying(length: int = 2, position: int = 0) -> dict:
    """The task of repeating one of `length` symbols, after the literal ">".

    >>> icl.symbols.copying()
    {'AB>': 'A'}
    """
    if not checks.integer("position", position, 0) < checks.integer("length", length) <= 26:
        raise ValueError(f"position < length <= 26 must hold; got {position} and {length}.")
    return {string.ascii_uppercase[:length] + ">": string.ascii_uppercase[position]}


def tokens(text: Text) -> Tokens:
    try:
        found = tuple(text.tolist() if hasattr(text, "tolist") else text)
        hash(found)
    except TypeError:
        raise ValueError(f"Expected a string or a list of tokens; got {text!r}.") from None
    return found


def is_wildcard(token: Hashable) -> bool:
    return token in _WILDCARDS


def wildcards(template: Text) -> list:
    return list(dict.fromkeys(filter(is_wildcard, tokens(template))))


def literals(*templates: Text) -> list:
    return list(dict.fromkeys(t for each in templates for t in tokens(each) if not is_wildcard(t)))


def pattern(items: Iterable[Hashable]) -> tuple[int, ...]:
    """Numbers the symbols in order of appearance, which keeps only their equalities."""
    seen: dict = {}
    return tuple(seen.setdefault(item, len(seen)) for item in items)


def collisions(own: Sequence[int], taken: Sequence[int]) -> Iterator[dict[int, int]]:
    """Every way in which some of one string's symbols, `own`, can become another's, `taken`.

    Each maps all of `own` to different symbols. The first renames none of them.
    """
    for values in itertools.product(*([symbol, *taken] for symbol in own)):
        if len(set(values)) == len(own):
            yield dict(zip(own, values, strict=True))


def is_sign(label: object) -> bool:
    return isinstance(label, int | float | np.number) and label in (1, -1)


def substitution(template: Text, text: Text) -> dict:
    """The value of each wildcard in a string. Raises if the template cannot produce it."""
    slots, values = tokens(template), tokens(text)
    pairs = list(zip(slots, values, strict=False))
    if pattern(slots) != pattern(values) or any(a != b for a, b in pairs if not is_wildcard(a)):
        raise ValueError(
            f"{text!r} does not fit the template {template!r}. Each wildcard takes a symbol of "
            "its own, which is none of that template's literals."
        )
    return {slot: value for slot, value in pairs if is_wildcard(slot)}


def checked(labels: Mapping, signs: bool = False) -> dict:
    """Refuses a task whose labels are malformed or contradict each other."""
    if not isinstance(labels, Mapping) or not labels:
        raise ValueError("labels must be a dict of templates, such as {'ABA': 1, 'ABB': -1}.")
    lengths = {len(tokens(template)) for template in labels}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(f"The templates must have one length, not 0; got {sorted(lengths)}.")
    taken = set(literals(*labels))
    if not all(map(is_sign, labels.values())):
        for template, label in labels.items():
            if signs and not is_sign(label):
                raise ValueError(f"The label of {template!r} must be +1 or −1; got {label!r}.")
            if not signs and label not in (*wildcards(template), *taken):
                raise ValueError(
                    f"The labels must all be +1 or −1, or all be tokens to copy; {template!r} has "
                    f"{label!r}."
                )
    groups: dict = {}
    for template in labels:
        groups.setdefault(pattern(tokens(template)), []).append(template)
    pairs = sum(math.comb(len(group), 2) for group in groups.values())
    job = f"Checking {len(labels):,} templates for contradictions"
    check_count(job, pairs, "pairs", _MOST_PAIRS, "Use wildcards in place of some literals.")
    for group in groups.values():
        for first, second in itertools.combinations(group, 2):
            _check_pair(first, second, labels, taken)
    return dict(labels)


def _check_pair(first: Template, second: Template, labels: Mapping, taken: set) -> None:
    """Raises if the most general string that fits both templates would have two labels."""
    names = itertools.chain(string.ascii_lowercase, (f"s{i}" for i in itertools.count()))
    fresh = dict(zip(wildcards(first), (n for n in names if n not in taken), strict=False))
    example = tuple(
        a if not is_wildcard(a) else b if not is_wildcard(b) else fresh[a]
        for a, b in zip(tokens(first), tokens(second), strict=True)
    )
    try:
        answers = {substitution(t, example).get(labels[t], labels[t]) for t in (first, second)}
    except ValueError:
        return
    if len(answers) > 1:
        plain = isinstance(first, str) and isinstance(second, str)
        shown = "".join(map(str, example)) if plain else example
        raise ValueError(f"{first!r} and {second!r} both give {shown!r}, with different labels.")
