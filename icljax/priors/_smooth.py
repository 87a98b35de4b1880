"""Priors on functions of a stated smoothness."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.numerics import matmul
from icljax._core.pytree import static
from icljax._core.types import Scalar
from icljax.priors._functions import FunctionPrior
from icljax.priors._inputs import Inputs, Uniform


class Fourier(FunctionPrior):
    """f(x) = Σ aᵣ·cos(wᵣ·x + φᵣ)/√terms, by default at x uniform on [0, 1]^dim.

    The frequencies are w ~ N(0, frequency²·I), the phases are uniform, and a is normal with
    variance (1 + |w|²)^−(smoothness + dim/2). The defaults are the tasks of Ching et al.
    (arXiv 2601.15014).
    """

    dim: int = static(default=3)
    noise: Scalar = 0.01
    smoothness: Scalar = 3.0
    frequency: Scalar = 3.14
    terms: int = static(default=256)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("terms", self.terms)
        self._set(**{n: checks.positive(n, getattr(self, n)) for n in ("smoothness", "frequency")})

    def _numbers(self, points: int) -> int:
        return (points + self.dim) * int(self.terms)

    def _default_inputs(self) -> Inputs:
        return Uniform(0.0, 1.0)

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        normal_key, phase_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, (self.dim + 1, self.terms), x.dtype)
        w = jnp.asarray(self.frequency, x.dtype) * normal[1:]
        power = jnp.asarray(self.smoothness, x.dtype) + self.dim / 2
        amplitudes = normal[0] * (1 + jnp.sum(w**2, axis=0)) ** (-power / 2)
        return _waves(phase_key, x, w, amplitudes) / math.sqrt(self.terms)


class Holder(FunctionPrior):
    """f(x) = Σⱼ (ωⱼ/4)^−smoothness·cos(ωⱼ·θⱼ·x + φⱼ), by default at x uniform on [−1, 1]^dim.

    There is one wave in each of `octaves` octaves, ωⱼ = 4·2^(j + v), with v, the directions θ and
    the phases uniform. Every draw is exactly as rough as `smoothness` says at every scale, which
    makes rates visible. The draws lie in one Hölder ball, or for a whole number a Zygmund ball.
    """

    dim: int = static()
    noise: Scalar = 0.0
    smoothness: Scalar = 2.0
    octaves: int = static(default=10)

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.integer("octaves", self.octaves) > (most := jnp.finfo(self.dtype).maxexp - 28):
            raise ValueError(
                f"octaves={self.octaves} is too many: above {most}, the frequencies overflow "
                f"{self.dtype}."
            )
        self._set(smoothness=checks.positive("smoothness", self.smoothness))

    def _numbers(self, points: int) -> int:
        return (points + self.dim) * int(self.octaves)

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
