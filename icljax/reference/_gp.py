"""The exact GP, by Cholesky factorisation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Float

from icljax import _checks
from icljax._numerics import epsilon, matmul
from icljax.distributions import Diagnostics, Gaussian
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize


def gp(kernel: Kernel, noise: Any, prompt: Prompt) -> Gaussian:
    """The posterior predictive distribution of a zero-mean GP, noise included.

    `noise` is a standard deviation. If it is so small that the kernel matrix is singular to
    rounding, the solve uses the least noise that works, and `ok` is false.

    >>> out = icl.reference.gp(icl.kernels.RBF(), 0.1, icl.Prompt([0, 0], [1, 3], query=[0]))
    >>> print(f"{out.mean[0]:.3f} {out.variance[0]:.3f}")
    1.990 0.015
    """
    return posterior_and_evidence(kernel, _noise(kernel, noise), prompt)[0]


def gp_log_marginal_likelihood(kernel: Kernel, noise: Any, prompt: Prompt) -> Float[Array, ""]:
    """log p(y | x) for the prompt's context, or NaN where `gp` would not be `ok`."""
    return _evidence(kernel, _noise(kernel, noise), prompt)


def rounding_floor(gram: Float[Array, "n n"]) -> Float[Array, ""]:
    """What must be added to a kernel matrix's diagonal to outweigh its rounding errors."""
    floor = 2 * epsilon(gram) * jnp.abs(jax.lax.stop_gradient(gram)).sum(axis=1).max()
    return jnp.maximum(floor, jnp.finfo(gram.dtype).tiny ** 0.5)


def _noise(kernel: Kernel, noise: Any) -> Array:
    _checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    return _checks.nonnegative("noise", noise)


@jax.jit
def posterior_and_evidence(
    kernel: Kernel, noise: Array, prompt: Prompt
) -> tuple[Gaussian, Array, Array]:
    prompt, finite = sanitize(prompt)
    noise = noise.astype(prompt.dtype)
    factor, whitened, singular = _factor(kernel, noise, prompt)
    k = jnp.where(keep(prompt)[:, None], kernel(prompt.x, prompt.query), 0)
    v = solve_triangular(factor, k, lower=True)
    variance = jnp.maximum(kernel.diagonal(prompt.query) - jnp.sum(v**2, axis=0), 0) + noise**2
    out = Gaussian(
        jnp.where(finite, matmul(whitened, v), jnp.nan),
        jnp.where(finite, variance, jnp.nan),
        Diagnostics(diverged=jnp.broadcast_to(singular, finite.shape)),
    )
    terms = whitened**2 / 2 + jnp.log(jnp.diag(factor)) + math.log(2 * math.pi) / 2
    return out, -jnp.where(keep(prompt), terms, 0).sum(), singular


@jax.jit
def _evidence(kernel: Kernel, noise: Array, prompt: Prompt) -> Array:
    _, evidence, singular = posterior_and_evidence(kernel, noise, prompt)
    return jnp.where(singular, jnp.nan, evidence)


def _factor(kernel: Kernel, noise: Array, prompt: Prompt) -> tuple[Array, Array, Array]:
    """L with L·Lᵀ = K + noise²·I, then L⁻¹y, then whether rounding decides the answer."""
    kept = keep(prompt)
    gram = jnp.where(kept[:, None] & kept[None], kernel(prompt.x), 0)
    floor = rounding_floor(gram)
    factor = jnp.linalg.cholesky(gram + jnp.diag(jnp.where(kept, jnp.maximum(noise**2, floor), 1)))
    # An irregular vector finds the smallest eigenvalue, to which the floor may be negligible.
    irregular = jnp.where(kept, jnp.cos(jnp.cumsum(kept).astype(gram.dtype) ** 2), 0)
    inverse_norm = jnp.linalg.norm(cho_solve((jax.lax.stop_gradient(factor), True), irregular))
    singular = (noise**2 < floor) & ~(floor * inverse_norm < 1e-3)
    return factor, solve_triangular(factor, jnp.where(kept, prompt.y, 0), lower=True), singular
