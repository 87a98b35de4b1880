"""Weight matrices, written as linear expressions in named registers.

A map takes the residual stream to a few columns. Reading applies it; writing applies its
transpose and adds the result to the stream. An expression holds only the weights that it
names, so the forward pass can see which registers a layer touches without looking at values.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import checks
from icljax._core.numerics import matmul
from icljax._core.pytree import Pytree, static
from icljax._core.scores import Columns

State = dict[str, Array]  # each register's columns, of shape (tokens, width)
Writes = Iterator[tuple[str, Array]]


class Reference(Pytree):
    """Stands for an entry of `Transformer.tied`."""

    name: str = static()


class Tied(Reference):
    """Stands for `model.tied[name]`: a weight, kernel or map that is stored once."""


class PerLayer(Reference):
    """Inside a `Loop`, stands for `model.tied[name][layer]`."""


class Map(Pytree):
    """A linear map from the residual stream. Build one from `Registers`.

    `a + b`, `a - b` and `-a` add no weights. `w * a` adds a number or one per column, and
    `a @ w` a matrix. `concat(a, b)` puts columns side by side.
    """

    __array_ufunc__ = None  # so that a NumPy array leaves `*` to `__rmul__`

    def __add__(self, other: "Map") -> "Map":
        return Sum((self, other)) if isinstance(other, Map) else NotImplemented

    def __sub__(self, other: "Map") -> "Map":
        return self + -other

    def __neg__(self) -> "Map":
        return self.times(-1.0)

    def __mul__(self, weight: Any) -> "Map":
        return Scaled(_weight(weight), self)

    __rmul__ = __mul__

    def __matmul__(self, matrix: Any) -> "Map":
        return Mixed(_weight(matrix), self)

    def times(self, constant: float) -> "Map":
        """Scales by a constant that is part of the structure, so that it never trains."""
        return Fixed(float(constant), self)

    def _slots(self) -> frozenset["tuple[str, int]"]:
        """The name and width of each register that the map touches."""
        return frozenset().union(*(part._slots() for part in self._parts()))

    def _parts(self) -> tuple["Map", ...]:
        return (self.inner,)  # type: ignore[attr-defined]

    def _widths(self) -> tuple[int, ...]:
        """The widths of the column groups that `_read` gives and `_write` takes."""
        return self._parts()[0]._widths()

    def _read(self, state: State) -> Columns:
        raise NotImplementedError

    def _write(self, columns: Columns) -> Writes:
        raise NotImplementedError


class Slot(Map):
    name: str = static()
    width: int = static()

    def _slots(self) -> frozenset[tuple[str, int]]:
        return frozenset([(self.name, self.width)])

    def _widths(self) -> tuple[int, ...]:
        return (self.width,)

    def _read(self, state: State) -> Columns:
        return (state[self.name],)

    def _write(self, columns: Columns) -> Writes:
        yield self.name, columns[0]


class Fixed(Map):
    constant: float = static()
    inner: Map

    def _read(self, state: State) -> Columns:
        return tuple(self.constant * c for c in self.inner._read(state))

    def _write(self, columns: Columns) -> Writes:
        return self.inner._write(tuple(self.constant * c for c in columns))


class Scaled(Map):
    weight: Any
    inner: Map

    def _read(self, state: State) -> Columns:
        return self._scale(self.inner._read(state))

    def _write(self, columns: Columns) -> Writes:
        return self.inner._write(self._scale(columns))

    def _scale(self, columns: Columns) -> Columns:
        if self.weight.ndim == 0:
            return tuple(self.weight * c for c in columns)
        if self.weight.shape != (width(self),):
            raise ValueError(
                f"A weight of shape {self.weight.shape} scales {width(self)} column(s). "
                "Give one number or one per column, or use @ for a matrix."
            )
        weights = regroup((self.weight[None],), self._widths())
        return tuple(w * c for w, c in zip(weights, columns, strict=True))


class Mixed(Map):
    matrix: Any
    inner: Map

    def _widths(self) -> tuple[int, ...]:
        if self.matrix.ndim != 2 or len(self.matrix) != width(self.inner):
            raise ValueError(
                f"A matrix of shape {self.matrix.shape} follows {width(self.inner)} column(s)."
            )
        return (self.matrix.shape[1],)

    def _read(self, state: State) -> Columns:
        return (matmul(read(self.inner, state), self.matrix),)

    def _write(self, columns: Columns) -> Writes:
        return write(self.inner, (matmul(columns[0], self.matrix.T),))


class Sum(Map):
    terms: tuple[Map, ...]

    def _parts(self) -> tuple[Map, ...]:
        return self.terms

    def _widths(self) -> tuple[int, ...]:
        if len({width(term) for term in self.terms}) > 1:
            raise ValueError(f"Cannot add maps of widths {[width(t) for t in self.terms]}.")
        return max((term._widths() for term in self.terms), key=len)

    def _read(self, state: State) -> Columns:
        terms = [regroup(term._read(state), self._widths()) for term in self.terms]
        return tuple(sum(group[1:], group[0]) for group in zip(*terms, strict=True))

    def _write(self, columns: Columns) -> Writes:
        for term in self.terms:
            yield from write(term, columns)


class Concat(Map):
    parts: tuple[Map, ...]

    def _parts(self) -> tuple[Map, ...]:
        return self.parts

    def _widths(self) -> tuple[int, ...]:
        return tuple(w for part in self.parts for w in part._widths())

    def _read(self, state: State) -> Columns:
        return tuple(c for part in self.parts for c in part._read(state))

    def _write(self, columns: Columns) -> Writes:
        remaining = iter(columns)
        for part in self.parts:
            yield from part._write(tuple(itertools.islice(remaining, len(part._widths()))))


def concat(*maps: Map) -> Map:
    """The map whose columns are those of `maps`, side by side."""
    return Concat(maps)


def width(map_: Map) -> int:
    return sum(map_._widths())


def touched(maps: Iterable[Map | None]) -> frozenset[str]:
    """The names of the registers that the maps touch."""
    return frozenset(name for m in maps if m is not None for name, _ in m._slots())


def read(map_: Map, state: State) -> Array:
    return join(map_._read(state))


def write(map_: Map, columns: Columns) -> Writes:
    return map_._write(regroup(columns, map_._widths()))


def join(columns: Columns) -> Array:
    return columns[0] if len(columns) == 1 else jnp.concatenate(columns, axis=-1)


def regroup(columns: Columns, widths: tuple[int, ...]) -> Columns:
    """Cuts the same columns into groups of the given widths."""
    if tuple(c.shape[-1] for c in columns) == widths:
        return columns
    return tuple(jnp.split(join(columns), np.cumsum(widths)[:-1], axis=-1))


def _weight(value: Any) -> Any:
    if isinstance(value, Map):
        raise ValueError("A product of two registers is not linear. Use attention or a gate.")
    return value if isinstance(value, Reference) else checks.floats("A weight", value)
