"""Means over tasks, with standard errors."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._pytree import Pytree


class Estimate(Pytree):
    """A mean over independent tasks. `a - b` and `a / b` pair two that were made on the same ones.

    Attributes:
        values: The score of each task, averaged over its queries. For a ratio, they are each
            task's first-order effect on it, so that `stderr` is that of the delta method.
    """

    values: Float[Array, " tasks"]

    @property
    def mean(self) -> Array:
        return self.values.mean(axis=-1)

    @property
    def stderr(self) -> Array:
        return self.values.std(axis=-1, ddof=1) / math.sqrt(self.values.shape[-1])

    def __sub__(self, other: Any) -> "Estimate":
        return Estimate(self.values - self._paired(other).values)

    def __truediv__(self, other: Any) -> "Estimate":
        other = self._paired(other)
        ratio, unit = (self.mean / other.mean)[..., None], other.mean[..., None]
        return Estimate(ratio + (self.values - ratio * other.values) / unit)

    def _paired(self, other: Any) -> "Estimate":
        if not isinstance(other, Estimate):  # constants, shaped as the mean is
            return Estimate(jnp.broadcast_to(jnp.asarray(other)[..., None], self.values.shape))
        if (ours := self.values.shape[-1]) != (theirs := other.values.shape[-1]):
            raise ValueError(f"Estimates pair task by task, but these have {ours} and {theirs}.")
        return other

    def __str__(self) -> str:
        if self.values.ndim > 1:
            return f"{self.mean} ± {self.stderr}"
        return f"{self.mean:.4g} ± {self.stderr:.2g}"
