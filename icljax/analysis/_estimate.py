"""Means over tasks, with standard errors."""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Real

from icljax._core import checks
from icljax._core.pytree import Pytree
from icljax._core.types import Numbers


class Estimate(Pytree):
    """A mean over independent tasks, with its standard error.

    Given two estimates that were made on the same tasks, `a - b` and `a / b` compare them task by
    task, which gives a much smaller standard error.

    Attributes:
        values: The score of each task, averaged over its queries. For a ratio, they are each
            task's first-order effect on it, so that `stderr` is that of the delta method.
    """

    values: Real[Array | np.ndarray, "*rows tasks"]

    @property
    def mean(self) -> Array | np.ndarray:
        return self.values.mean(axis=-1)

    @property
    def stderr(self) -> Array | np.ndarray:
        # The deviations are scaled to size 1 first, so that no square underflows or overflows.
        deviations = self.values - self.mean[..., None]
        unit = abs(deviations).max(axis=-1, keepdims=True)
        unit = self._xp.where(unit > 0, unit, 1)
        spread = (deviations / unit).std(axis=-1, ddof=1) * unit[..., 0]
        return spread / math.sqrt(self.values.shape[-1])

    @property
    def _xp(self) -> ModuleType:
        """NumPy for NumPy's arrays, so that float64 stays float64 even in JAX's 32-bit mode."""
        return np if isinstance(self.values, np.ndarray) else jnp

    def __sub__(self, other: "Estimate | Numbers") -> "Estimate":
        return Estimate(self.values - self._paired(other).values)

    def __truediv__(self, other: "Estimate | Numbers") -> "Estimate":
        other = self._paired(other)
        ratio, unit = (self.mean / other.mean)[..., None], other.mean[..., None]
        return Estimate(ratio + (self.values - ratio * other.values) / unit)

    def _paired(self, other: "Estimate | Numbers") -> "Estimate":
        if not isinstance(other, Estimate):  # constants, shaped as the mean is
            xp = jnp if checks.known(other) is None else self._xp
            return Estimate(xp.broadcast_to(xp.asarray(other)[..., None], self.values.shape))
        if (ours := self.values.shape[-1]) != (theirs := other.values.shape[-1]):
            raise ValueError(f"Estimates pair task by task, but these have {ours} and {theirs}.")
        return other

    def __repr__(self) -> str:
        concrete = isinstance(self.values, jax.Array | np.ndarray) and self.values.ndim > 0
        if not concrete or checks.known(self.values) is None:
            return super().__repr__()
        if self.values.ndim > 1:
            return f"{self.mean} ± {self.stderr}"
        return f"{self.mean:.4g} ± {self.stderr:.2g}"
