"""The exact GP, by Cholesky factorisation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from icljax._core import checks, limits
from icljax._core.numerics import epsilon, matmul
from icljax.distributions import Diagnostics, Gaussian
from icljax.kernels import Kernel, Linear, Sum
from icljax.prompt import Prompt, keep, sanitize

_TOLERANCE = 0.02
_MOST_WEIGHTS = 256  # beyond this many, and the number of points, a linear term stays in the matrix


def gp(kernel: Kernel, noise: Any, prompt: Prompt) -> Gaussian:
    """The posterior predictive distribution of a zero-mean GP, noise included.

    `noise` is a standard deviation. If it is so small that the kernel matrix is singular to
    rounding, the solve uses the least noise that works, and `ok` is false. It is also false at a
    query where rounding could move the mean or the variance by a few percent.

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
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    return checks.nonnegative("noise", noise)


class _Fit(NamedTuple):
    """The moments of f, the evidence up to a constant, and whether rounding decides each."""

    mean: Float[Array, " m"]
    variance: Float[Array, " m"]
    singular: Bool[Array, " m"]
    evidence: Float[Array, ""]
    vague: Bool[Array, ""]


@jax.jit
def posterior_and_evidence(
    kernel: Kernel, noise: Array, prompt: Prompt
) -> tuple[Gaussian, Array, Array]:
    """The last result says whether rounding decides the evidence."""
    prompt, finite = sanitize(prompt)
    noise = noise.astype(prompt.dtype)
    variance, rest = _linear_part(kernel, prompt)
    if variance is None or prompt.dim > max(len(prompt.x), _MOST_WEIGHTS):
        fit = _by_points(kernel, noise, prompt)
    elif rest is not None:
        fit = _by_points(rest, noise, prompt, variance)
    else:  # weights need noise or more points than dimensions, and points need the opposite
        rows = jnp.argsort(~keep(prompt))[: prompt.dim]
        few = Prompt(prompt.x[rows], prompt.y[rows], prompt.query, keep(prompt)[rows])
        ways = _by_weights(variance, noise, prompt), _by_points(kernel, noise, few)
        many = prompt.size > prompt.dim
        chosen = [many | ways[1].singular] * 3 + [many | ways[1].vague] * 2
        fit = _Fit(*map(jnp.where, chosen, *ways))
    out = Gaussian(
        jnp.where(finite, fit.mean, jnp.nan),
        jnp.where(finite, fit.variance + noise**2, jnp.nan),
        Diagnostics(diverged=fit.singular),
    )
    constant = prompt.size.astype(prompt.dtype) * math.log(2 * math.pi) / 2
    return out, fit.evidence - constant, fit.vague


@jax.jit
def _evidence(kernel: Kernel, noise: Array, prompt: Prompt) -> Array:
    _, evidence, vague = posterior_and_evidence(kernel, noise, prompt)
    return jnp.where(vague, jnp.nan, evidence)


def _linear_part(kernel: Kernel, prompt: Prompt) -> tuple[Array | None, Kernel | None]:
    """The weights' variances in a sum's linear terms, and its other terms.

    Far from 0 the linear terms would swamp the others' digits, so they stay out of the matrix.
    """
    if type(kernel) is Linear:
        return checks.per_dimension("variance", kernel.variance, prompt.dim).astype(
            prompt.dtype
        ), None
    if type(kernel) is not Sum:
        return None, kernel
    parts = zip(*(_linear_part(k, prompt) for k in (kernel.first, kernel.second)), strict=True)
    variance, rest = (b if a is None else a if b is None else a + b for a, b in parts)
    return variance, rest


def _by_points(kernel: Kernel, noise: Array, prompt: Prompt, linear: Array | None = None) -> _Fit:
    """`linear` adds a linear kernel with those variances, whose weights fit what is left."""
    kept, (n, m) = keep(prompt), (len(prompt.x), len(prompt.query))
    needed = 3 * n * (n + m) * prompt.dtype.itemsize
    limits.check_memory(f"An exact GP on {n:,} points and {m:,} queries", needed, "Use fewer.")
    gram = kernel(prompt.x)
    factor, singular, noiseless = _factor(gram, noise, kept)

    def whitened(columns: Array) -> Array:
        return solve_triangular(factor, jnp.where(kept[:, None], columns, 0), lower=True)

    y, v = whitened(prompt.y[:, None])[:, 0], whitened(kernel(prompt.x, prompt.query))
    prior, log_determinant = kernel.diagonal(prompt.query), jnp.log(jnp.diag(factor)).sum()
    mean, variance = matmul(y, v), jnp.maximum(prior - jnp.sum(v**2, axis=0), 0)
    fit = _Fit(mean, variance, jnp.broadcast_to(singular, m), -jnp.sum(y**2) / 2, singular)
    if linear is not None:
        x = whitened(prompt.x)
        left = Prompt(x, y, prompt.query - matmul(v.T, x), kept)
        more = _by_weights(linear, jnp.ones_like(noise), left)
        flags = {"singular": more.singular | singular, "vague": more.vague | singular}
        fit = more._replace(mean=mean + more.mean, variance=variance + more.variance, **flags)
        y = y - matmul(x, _weights(linear, jnp.ones_like(noise), left)[0])

    # The moments' change when each entry of the matrix moves by its rounding.
    solved = solve_triangular(factor.T, jnp.column_stack([y, v]))
    sizes = jnp.linalg.norm(jnp.sqrt(jnp.diag(gram))[:, None] * solved, axis=0)
    eps = epsilon(y) * (1 + jnp.sqrt(prompt.size.astype(y.dtype)) / 2)
    total, spread = fit.variance + noise**2, jnp.abs(jnp.where(kept, prompt.y, 0)).max()
    blurred = eps * sizes[0] * sizes[1:] > _TOLERANCE * (spread + jnp.sqrt(total))
    # Without noise, the variance at a context point is 0, and has no digits to lose.
    exempt = noiseless if kernel.stationary else noise == 0
    blurred |= ~exempt & (eps * (prior + sizes[1:] ** 2) > _TOLERANCE * total)
    return fit._replace(singular=fit.singular | blurred, evidence=fit.evidence - log_determinant)


def _weights(prior: Array, noise: Array, prompt: Prompt) -> tuple[Array, ...]:
    """The weights' posterior mean; and in the prior's units, their scales, R and x's rounding.

    QR of [X; noise·I] avoids squaring the condition number.
    """
    kept, eps = keep(prompt), epsilon(prompt.x)
    x, y = jnp.where(kept[:, None], prompt.x, 0), jnp.where(kept, prompt.y, 0)
    # Too small to change the result, but enough that a variance of 0 keeps its derivative.
    nudge = jax.lax.stop_gradient(eps * noise**2 / (1 + jnp.sum(x**2, axis=0)))
    scale = jnp.sqrt(prior + jnp.where(prior > 0, 0, nudge + _least(x) ** 3))
    x *= scale[None]
    rounding = eps * jnp.linalg.norm(jax.lax.stop_gradient(x), axis=0)
    q, r = jnp.linalg.qr(jnp.vstack([x, jnp.diag(jnp.maximum(noise, rounding))]))
    return scale * solve_triangular(r, matmul(y, q[: len(y)])), scale, r, rounding


def _by_weights(prior: Array, noise: Array, prompt: Prompt) -> _Fit:
    kept, dim, sigma = keep(prompt), prompt.dim, jnp.maximum(noise, _least(noise))
    weights, scale, r, rounding = _weights(prior, sigma, prompt)
    inverse = solve_triangular(r, jnp.eye(dim, dtype=r.dtype))
    y, residual = (jnp.where(kept, a, 0) for a in (prompt.y, prompt.y - matmul(prompt.x, weights)))
    misfit = jnp.sum((residual / sigma) ** 2) + jnp.sum((weights / scale) ** 2)
    spare = (prompt.size - dim).astype(y.dtype)
    evidence = -misfit / 2 - jnp.log(jnp.abs(jnp.diag(r))).sum() - spare * jnp.log(sigma)
    variance = jnp.sum(matmul(prompt.query * scale[None], sigma * inverse) ** 2, axis=1)
    blur = 100 * epsilon(y) * jnp.abs(y).max()  # below this noise, the labels must lie on a plane
    singular = ~(jnp.linalg.norm(rounding[:, None] * inverse) < 1e-3)
    singular |= (noise <= blur) & (jnp.abs(residual).max() > 10 * blur)
    mean, vague = matmul(prompt.query, weights), singular | (noise <= blur)
    return _Fit(mean, variance, jnp.broadcast_to(singular, mean.shape), evidence, vague)


def _least(like: Array) -> float:
    return float(jnp.finfo(like.dtype).tiny) ** 0.25


def _factor(gram: Array, noise: Array, kept: Array) -> tuple[Array, Array, Array]:
    """L with L·Lᵀ = gram + noise²·I where kept and I elsewhere.

    Then whether rounding decides it, and whether the noise is below the matrix's rounding.
    """
    gram = jnp.where(kept[:, None] & kept[None], gram, 0)
    floor = rounding_floor(gram)
    factor = jnp.linalg.cholesky(gram + jnp.diag(jnp.where(kept, jnp.maximum(noise**2, floor), 1)))
    # An irregular vector finds the smallest eigenvalue, to which the floor may be negligible.
    irregular = jnp.where(kept, jnp.cos(jnp.cumsum(kept).astype(gram.dtype) ** 2), 0)
    inverse_norm = jnp.linalg.norm(cho_solve((jax.lax.stop_gradient(factor), True), irregular))
    return factor, (noise**2 < floor) & ~(floor * inverse_norm < 1e-3), noise**2 < floor
