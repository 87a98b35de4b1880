"""Brief text for arrays and tables."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from icljax._core.checks import is_traced

_SHOWN = 6  # numbers of an array


def brief(value: object) -> str:
    """A small array as its numbers, a large or traced one as its type and shape."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        shown = [*map(brief, value[:_SHOWN]), *["…"] * (len(value) > _SHOWN)]
        return f"({', '.join(shown)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {brief(each)}" for name, each in value.items()) + "}"
    if not isinstance(value, jax.Array | np.ndarray):
        return repr(value)
    readable = not is_traced(value) and getattr(value, "is_fully_addressable", True)
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    if value.size > _SHOWN or is_key or not readable:
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    text = np.array2string(np.asarray(value), formatter={"float_kind": "{:.4g}".format})
    return " ".join(text.split())


def fields(node: object) -> str:
    """A dataclass as a call, without the fields that are at their defaults."""
    given = [(f, getattr(node, f.name)) for f in dataclasses.fields(node)]  # type: ignore[arg-type]
    shown = (f"{f.name}={brief(value)}" for f, value in given if value is not f.default)
    return f"{type(node).__name__}({', '.join(shown)})"


def table(lines: Sequence[Iterable[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
