"""Distributions of x. A prior's `inputs` may also be any function of (key, shape, dtype)."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.pytree import Pytree, field, static
from icljax._core.types import Numbers

# A function of (key, shape, dtype).
InputSampler: TypeAlias = Callable[[PRNGKeyArray, tuple[int, int], DTypeLike], Array]


class Inputs(Pytree):
    def __call__(self, key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        raise NotImplementedError

    def _row(self, name: str, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        """A field as one row, with a number for each dimension."""
        return checks.per_dimension(name, getattr(self, name), shape[1])[None].astype(dtype)


class Normal(Inputs):
    """Independent normal coordinates. Each argument is one number, or one per dimension."""

    mean: Numbers = field(converter=functools.partial(checks.finite, ndim=1), default=0.0)
    scale: Numbers = field(converter=functools.partial(checks.nonnegative, ndim=1), default=1.0)

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        z = jax.random.normal(key, shape, dtype)
        return self._row("mean", shape, dtype) + self._row("scale", shape, dtype) * z


class Uniform(Inputs):
    """Uniform on a box. Each argument is one number, or one per dimension."""

    low: Numbers = 0.0
    high: Numbers = 1.0

    def __post_init__(self) -> None:
        low, high = (checks.known(getattr(self, name)) for name in ("low", "high"))
        self._set(low=checks.finite("low", self.low, 1), high=checks.finite("high", self.high, 1))
        if low is not None and high is not None and (low > high).any():
            raise ValueError(f"low must not exceed high; got {low} and {high}.")

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        low, high = self._row("low", shape, dtype), self._row("high", shape, dtype)
        return low + (high - low) * jax.random.uniform(key, shape, dtype)


class Ball(Inputs):
    """Uniform in the unit ball."""

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        # A uniform point on a sphere, without two of its coordinates, is uniform in a ball.
        z = jax.random.normal(key, (shape[0], shape[1] + 2), dtype)
        return z[:, :-2] / jnp.linalg.norm(z, axis=1, keepdims=True)


class Custom(Inputs):
    function: InputSampler = static()

    def __call__(self, key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        x = self.function(key, shape, dtype)
        if jnp.shape(x) != shape:
            raise ValueError(f"inputs was asked for shape {shape}, but returned {jnp.shape(x)}.")
        return jnp.asarray(x, dtype)


def as_inputs(name: str, value: object) -> Inputs:
    if not callable(value):
        raise ValueError(
            f"{name} must be priors.Normal(), priors.Uniform() or a function of "
            f"(key, shape, dtype); got {value!r}."
        )
    return value if isinstance(value, Inputs) else Custom(value)
