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
from icljax.kernels import Kernel, Linear, per_dimension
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
    """log p(y | x) for the prompt's context, or NaN if the labels have no density to rounding."""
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
    """The last result says whether rounding decides the evidence."""
    prompt, finite = sanitize(prompt)
    noise = noise.astype(prompt.dtype)
    if isinstance(kernel, Linear) and len(prompt.x) > prompt.dim:
        # Rounding would fill the null space of the larger Gram matrix, so use the smaller one.
        rows = jnp.argsort(~keep(prompt))[: prompt.dim]
        few = Prompt(prompt.x[rows], prompt.y[rows], prompt.query, keep(prompt)[rows])
        ways = _by_weights(kernel, noise, prompt), _by_points(kernel, noise, few)
        found = [jnp.where(prompt.size > prompt.dim, a, b) for a, b in zip(*ways, strict=True)]
    else:
        found = list(_by_points(kernel, noise, prompt))
    mean, variance, evidence, singular, vague = found
    out = Gaussian(
        jnp.where(finite, mean, jnp.nan),
        jnp.where(finite, variance + noise**2, jnp.nan),
        Diagnostics(diverged=jnp.broadcast_to(singular, finite.shape)),
    )
    return out, evidence - prompt.size.astype(prompt.dtype) * math.log(2 * math.pi) / 2, vague


@jax.jit
def _evidence(kernel: Kernel, noise: Array, prompt: Prompt) -> Array:
    _, evidence, singular = posterior_and_evidence(kernel, noise, prompt)
    return jnp.where(singular, jnp.nan, evidence)


def _by_points(kernel: Kernel, noise: Array, prompt: Prompt) -> tuple[Array, ...]:
    """The mean and variance of f, and the evidence up to a constant.

    Then whether rounding decides the moments, and whether it decides the evidence.
    """
    kept = keep(prompt)
    factor, singular = _factor(kernel(prompt.x), noise, kept)
    whitened = solve_triangular(factor, jnp.where(kept, prompt.y, 0), lower=True)
    k = jnp.where(kept[:, None], kernel(prompt.x, prompt.query), 0)
    v = solve_triangular(factor, k, lower=True)
    variance = jnp.maximum(kernel.diagonal(prompt.query) - jnp.sum(v**2, axis=0), 0)
    evidence = -jnp.sum(whitened**2 / 2 + jnp.log(jnp.diag(factor)))
    return matmul(whitened, v), variance, evidence, singular, singular


def _by_weights(kernel: Linear, noise: Array, prompt: Prompt) -> tuple[Array, ...]:
    """The same, from the weights' posterior. QR of [X; noise·I] avoids squaring the condition."""
    kept, dim, eps = keep(prompt), prompt.dim, epsilon(prompt.x)
    least = float(jnp.finfo(prompt.dtype).tiny) ** 0.25
    prior = per_dimension("variance", kernel.variance, dim).astype(prompt.dtype)
    x, y = jnp.where(kept[:, None], prompt.x, 0), jnp.where(kept, prompt.y, 0)
    sigma = jnp.maximum(noise, least)
    # Too small to change the result, but enough that a variance of 0 keeps its derivative.
    nudge = jax.lax.stop_gradient(eps * sigma**2 / (1 + jnp.sum(x**2, axis=0)))
    scale = jnp.sqrt(prior + jnp.where(prior > 0, 0, nudge + least**3))[None]
    x *= scale
    rounding = eps * jnp.linalg.norm(jax.lax.stop_gradient(x), axis=0)
    q, r = jnp.linalg.qr(jnp.vstack([x, jnp.diag(jnp.maximum(sigma, rounding))]))
    inverse = solve_triangular(r, jnp.eye(dim, dtype=r.dtype))
    weights, query = matmul(inverse, matmul(y, q[:-dim])), prompt.query * scale
    residual, spare = y - matmul(x, weights), (prompt.size - dim).astype(y.dtype)
    misfit = jnp.sum((residual / sigma) ** 2) + jnp.sum(weights**2)
    evidence = -misfit / 2 - jnp.log(jnp.abs(jnp.diag(r))).sum() - spare * jnp.log(sigma)
    variance = jnp.sum(matmul(query, sigma * inverse) ** 2, axis=1)
    blur = 100 * eps * jnp.abs(y).max()  # below this noise, the labels must lie on a plane
    singular = ~(jnp.linalg.norm(rounding[:, None] * inverse) < 1e-3)
    singular |= (noise <= blur) & (jnp.abs(residual).max() > 10 * blur)
    return matmul(query, weights), variance, evidence, singular, singular | (noise <= blur)


def _factor(gram: Array, noise: Array, kept: Array) -> tuple[Array, Array]:
    """L with L·Lᵀ = gram + noise²·I where kept and I elsewhere, and whether rounding decides it."""
    gram = jnp.where(kept[:, None] & kept[None], gram, 0)
    floor = rounding_floor(gram)
    factor = jnp.linalg.cholesky(gram + jnp.diag(jnp.where(kept, jnp.maximum(noise**2, floor), 1)))
    # An irregular vector finds the smallest eigenvalue, to which the floor may be negligible.
    irregular = jnp.where(kept, jnp.cos(jnp.cumsum(kept).astype(gram.dtype) ** 2), 0)
    inverse_norm = jnp.linalg.norm(cho_solve((jax.lax.stop_gradient(factor), True), irregular))
    return factor, (noise**2 < floor) & ~(floor * inverse_norm < 1e-3)
