"""Central prediction intervals."""

from typing import Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.types import Numbers


@runtime_checkable
class Predictive(Protocol):
    """A prediction with a distribution, built in or a user's own."""

    def cdf(self, y: Numbers, /) -> Array: ...
    def quantile(self, level: Numbers, /) -> Array: ...


def coverage(out: Predictive, y: Numbers, level: float = 0.9) -> Array:
    """1 where `y` lies in the central interval of probability `level`, 0 outside, else NaN.

    >>> print(icl.analysis.coverage(icl.Gaussian([0, 0], 1), [1.6, 1.7]))
    [1. 0.]
    """
    rank = out.cdf(y)
    return jnp.where(
        jnp.isnan(rank), rank, (jnp.abs(rank - 0.5) <= _level(level) / 2).astype(rank.dtype)
    )


def interval_width(out: Predictive, level: float = 0.9) -> Array:
    """The width of that interval."""
    return out.quantile((1 + _level(level)) / 2) - out.quantile((1 - level) / 2)


def _level(level: float) -> float:
    if (value := checks.known(level)) is not None and not (value.ndim == 0 and 0 < value < 1):
        raise ValueError(f"level must be a number between 0 and 1, such as 0.9; got {level}.")
    return level
