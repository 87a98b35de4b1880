"""The certified classifier as a transformer. A token is a whole string of numbered symbols."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from icljax import construct
from icljax._core.numerics import float_type
from icljax._core.pytree import static
from icljax.kernels import Kernel
from icljax.model import Transformer
from icljax.prompt import Prompt
from icljax.symbols._data import pairs
from icljax.symbols._kernel import as_numbers, evaluate, or_default
from icljax.symbols._templates import Text, checked, collisions, pattern, tokens

_LONGEST = 6  # a pair's code is below 12!, which fits 32 bits
Pattern = tuple[int, ...]


class PatternKernel(Kernel, tag="kernel.pattern"):
    """A kernel that is blind to names, as a table over the ways in which two strings can overlap.

    It is NaN for a string that has none of the `patterns`.
    """

    patterns: tuple[Pattern, ...] = static()
    values: Array
    bounded = True

    def evaluate(self, a: Array, b: Array) -> Array:
        codes, code = jnp.asarray(_codes(self.patterns)), _code(jnp.concatenate([a, b]))
        place = jnp.searchsorted(codes, code)
        return jnp.where(codes[place] == code, self.values[place], jnp.nan)

    def peak(self, dim: int) -> Array:
        return self.values.max()


def classifier(
    labels: Mapping,
    ridge: float,
    depth: int | None = None,
    kernel: Callable | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """`construct.logistic` with a kernel on strings: the classifier that `certify` bounds.

    Give it a prompt from `as_prompt`. The score is `logits[:, 1]`, so class 1 is the label +1.

    Args:
        labels: +1 or −1 for each template, of at most 6 tokens. A string that has the pattern of
            no template gets NaN.
        ridge, kernel: As in `certify`.
        depth: The default brings the solver's error down to rounding.
        dtype: The weights' floating-point type.

    >>> task = icl.symbols.equality("ABA", "ABB")
    >>> train = {"ABA": ["aca", "ada", "bcb", "bdb"], "ABB": ["egg", "ehh", "fgg", "fhh"]}
    >>> model = icl.symbols.classifier(task, ridge=1.0)
    >>> out = icl.predict(model, icl.symbols.as_prompt(task, train, ["xyx", "xyy"]))
    >>> print(f"{out.logits[0, 1]:.6f}", out.mode)
    0.001385 [1 0]
    """
    patterns = tuple(sorted({pattern(tokens(t)) for t in checked(labels, signs=True)}))
    if (length := len(patterns[0])) > _LONGEST:
        raise ValueError(f"The templates have {length} tokens, and the most is {_LONGEST}.")
    joint = _overlaps(patterns)
    kernel, dtype = or_default(kernel, joint[:, length:]), float_type(dtype)
    values = [evaluate(kernel, row[None, :length], row[None, length:])[0].item() for row in joint]
    table = PatternKernel(patterns, jnp.asarray(values, dtype))
    if depth is None:
        depth = construct.logistic_depth(table, ridge, length, float(jnp.finfo(dtype).eps))
    return construct.logistic(table, ridge, length, depth, dtype=dtype)


def as_prompt(
    labels: Mapping, train: Mapping, queries: Iterable[Text], *, dtype: DTypeLike | None = None
) -> Prompt:
    """The strings of `train` as a context for `classifier`, and `queries` as its queries."""
    found = list(pairs(checked(labels, signs=True), train))
    x, query = as_numbers([text for _, text in found], queries)
    y = [labels[template] > 0 for template, _ in found]
    return Prompt(*(jnp.asarray(a, float_type(dtype)) for a in (x, y, query)))


@functools.cache
def _overlaps(patterns: tuple[Pattern, ...]) -> np.ndarray:
    """Two strings in each row, for every way to share symbols, in the order of their codes."""
    found = []
    for a, b in itertools.product(patterns, repeat=2):
        fresh = [len(a) + symbol for symbol in b]
        for names in collisions(sorted(set(fresh)), sorted(set(a))):
            found.append([*a, *(names[symbol] for symbol in fresh)])
    rows = np.array(found)
    return rows[np.argsort([_code(row) for row in rows])]


def _codes(patterns: tuple[Pattern, ...]) -> np.ndarray:
    return np.array([_code(row) for row in _overlaps(patterns)], np.int32)


def _code(symbols: Array | np.ndarray) -> Array | np.ndarray:
    """A pattern's number. Its digits, in the factorial base, are each symbol's first place."""
    places = np.array([math.factorial(i) for i in range(len(symbols))], np.int32)
    return ((symbols[:, None] == symbols[None]).argmax(axis=1).astype(np.int32) * places).sum()
