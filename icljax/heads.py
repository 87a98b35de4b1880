"""Heads turn the numbers read from each query's row into a prediction."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax import distributions
from icljax._pytree import Pytree

__all__ = ["Gaussian", "Head", "Moments", "Point"]


class Head(Pytree):
    """The base of all heads. Their leaves are constants, which training leaves alone."""

    @property
    def width(self) -> int:
        """How many numbers the head reads."""
        raise NotImplementedError

    def _predict(self, outputs: Float[Array, "m width"], shift: Any, scale: Any) -> Any:
        """The prediction, given that the model saw labels as (y − shift)/scale."""
        raise NotImplementedError


class Point(Head):
    """Reads a mean."""

    @property
    def width(self) -> int:
        return 1

    def _predict(self, outputs: Array, shift: Any, scale: Any) -> distributions.Point:
        return distributions.Point(shift + scale * outputs[:, 0])


class Gaussian(Head):
    """Reads a mean and a number whose softplus is the standard deviation."""

    @property
    def width(self) -> int:
        return 2

    def _predict(self, outputs: Array, shift: Any, scale: Any) -> distributions.Gaussian:
        deviation = scale * (jax.nn.softplus(outputs[:, 1]) + 1e-6)
        return distributions.Gaussian(shift + scale * outputs[:, 0], deviation**2)


class Moments(Head):
    """Reads a mean and a variance as they stand, as constructions write them.

    Attributes:
        floor: The least variance to report, since rounding can push it below zero.
    """

    floor: Any = 0.0

    @property
    def width(self) -> int:
        return 2

    def _predict(self, outputs: Array, shift: Any, scale: Any) -> distributions.Gaussian:
        variance = jnp.maximum(scale**2 * outputs[:, 1], self.floor)
        return distributions.Gaussian(shift + scale * outputs[:, 0], variance)
