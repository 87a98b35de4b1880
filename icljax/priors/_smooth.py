"""Priors on functions of a stated smoothness."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.numerics import matmul
from icljax._core.pytree import field
from icljax._core.types import Scalar
from icljax.priors._functions import Parametric
from icljax.priors._inputs import Inputs, Uniform


class Fourier(Parametric):
    """f(x) = Σ aᵣ·cos(wᵣ·x + φᵣ)/√terms, by default at x uniform on [0, 1]^dim.

    The frequencies are w ~ N(0, frequency²·I), the phases are uniform, and a is normal with
    variance (1 + |w|²)^−(smoothness + dim/2). The defaults are the tasks of Ching et al.
    (arXiv 2601.15014).
    """

    dim: int = field(converter=checks.integer, default=3, static=True)
    noise: Scalar = field(converter=checks.nonnegative, default=0.01)
    smoothness: Scalar = field(converter=checks.positive, default=3.0)
    frequency: Scalar = field(converter=checks.positive, default=3.14)
    terms: int = field(converter=checks.integer, default=256, static=True)

    def _numbers(self, points: int) -> int:
        return (points + self.dim) * self.terms

    def _default_inputs(self) -> Inputs:
        return Uniform(0.0, 1.0)

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        normal_key, phase_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, (self.dim + 1, self.terms), x.dtype)
        w = jnp.asarray(self.frequency, x.dtype) * normal[1:]
        power = jnp.asarray(self.smoothness, x.dtype) + self.dim / 2
        amplitudes = normal[0] * (1 + jnp.sum(w**2, axis=0)) ** (-power / 2)
        return _waves(phase_key, x, w, amplitudes) / math.sqrt(self.terms)


class Holder(Parametric):
    """f(x) = Σⱼ (ωⱼ/4)^−smoothness·cos(ωⱼ·θⱼ·x + φⱼ), by default at x uniform on [−1, 1]^dim.

    There is one wave in each of `octaves` octaves, ωⱼ = 4·2^(j + v), with v, the directions θ and
    the phases uniform. Every draw is exactly as rough as `smoothness` says at every scale, so an
    estimator's error falls at the rate that theory predicts. The draws lie in one Hölder ball, or
    in a Zygmund ball if `smoothness` is a whole number.
    """

    smoothness: Scalar = field(converter=checks.positive, default=2.0)
    octaves: int = field(converter=checks.integer, default=10, static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.octaves > (most := jnp.finfo(self.dtype).maxexp - 28):
            raise ValueError(
                f"octaves={self.octaves} is too many: above {most}, the frequencies overflow "
                f"{self.dtype}."
            )

    def _numbers(self, points: int) -> int:
        return (points + self.dim) * self.octaves

    def _default_inputs(self) -> Inputs:
        return Uniform(-1.0, 1.0)

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        offset_key, direction_key, phase_key = jax.random.split(key, 3)
        offset = jax.random.uniform(offset_key, (), x.dtype)
        scales = 2 ** (jnp.arange(self.octaves, dtype=x.dtype) + offset)
        w = jax.random.normal(direction_key, (self.dim, self.octaves), x.dtype)
        w *= (4 * scales / jnp.linalg.norm(w, axis=0))[None]
        return _waves(phase_key, x, w, scales ** -jnp.asarray(self.smoothness, x.dtype))


def _waves(key: PRNGKeyArray, x: Array, frequencies: Array, amplitudes: Array) -> Array:
    phases = jax.random.uniform(key, (1, len(amplitudes)), x.dtype, maxval=2 * math.pi)
    return matmul(jnp.cos(matmul(x, frequencies) + phases), amplitudes)
