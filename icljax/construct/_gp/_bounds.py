"""Error bounds for a GP's moments, from the residuals of approximate solutions and rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.numerics import epsilon, matmul
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep

LOST = 0.05  # a moment is flagged if rounding could move it by more than this share


class Guess(NamedTuple):
    """A right-hand side t, any vector a, and r = t − A·a. All are 0 on the padding."""

    t: Float[Array, " n"]
    a: Float[Array, " n"]
    r: Float[Array, " n"]


class Precision(NamedTuple):
    """A model of rounding: an entry Aᵢⱼ, alone or in a sum, errs by at most eps·scaleᵢ·scaleⱼ."""

    eps: Float[Array, ""]
    scale: Float[Array, " n"]
    noise_variance: Float[Array, ""]

    @classmethod
    def of(cls, kernel: Kernel, noise: Array, prompt: Prompt) -> "Precision":
        eps = epsilon(prompt.y) * (4 + jnp.sqrt(prompt.size.astype(prompt.dtype)))
        scale = jnp.where(keep(prompt), jnp.sqrt(kernel.diagonal(prompt.x) + noise**2), 0)
        return cls(eps, scale, noise**2)

    def size(self, a: Float[Array, " n"]) -> Float[Array, ""]:
        return jnp.linalg.norm(self.scale * a)

    def product(self, u: Guess, v: Guess) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """An estimate of tᵤᵀA⁻¹tᵥ, and a bound on its error.

        That product is tᵤ·aᵥ + aᵤ·rᵥ + rᵤᵀA⁻¹rᵥ, and A⁻¹ is at most 1/σ².
        """
        estimate, norm = matmul(u.t, v.a) + matmul(u.a, v.r), jnp.linalg.norm
        size_u, size_v = self.size(u.a), self.size(v.a)
        slack = self.eps * norm(self.scale)  # how much the residuals' own rounding could hide
        remainder = (norm(u.r) + slack * size_u) * (norm(v.r) + slack * size_v)
        rounding = self.eps * (size_u * size_v + norm(u.t * v.a) + jnp.abs(estimate))
        return estimate, remainder / self.noise_variance + rounding


def rounding_decides(
    kernel: Kernel, noise: Array, prompt: Prompt, solution: tuple[Array, Array], variance: Array
) -> Bool[Array, ""]:
    """Whether rounding could move one query's mean or variance by a few percent.

    `solution` holds about A⁻¹y and A⁻¹k, and `variance` is the predictive one.
    """
    precision = Precision.of(kernel, noise, prompt)
    size_y, size_k = map(precision.size, solution)
    prior = kernel.diagonal(prompt.query)[0] + noise**2
    eps, variance = precision.eps / 2, jnp.maximum(variance, noise**2)
    kept = eps * size_y * size_k <= LOST * (jnp.ptp(prompt.y) + jnp.sqrt(variance))
    return ~(kept & (eps * (prior + size_k**2) <= LOST * variance))
