"""Exact GP regression: checking the arguments, and turning a fit into a prediction."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks, limits
from icljax._core.numerics import epsilon
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Gaussian, JointGaussian
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._gp_fit import Fit, fit


def gp(
    kernel: Kernel, noise: Numbers, prompt: Prompt, *, query_noise: Numbers | None = None
) -> Gaussian:
    """The posterior predictive distribution of a zero-mean GP, noise included.

    If the noise is so small that the kernel matrix is singular to rounding, the solve uses the
    least noise that works, and `ok` is false. It is also false at a query where rounding could move
    the mean or the variance by a few percent.

    Args:
        kernel: The prior's covariance.
        noise: The labels' standard deviation: one number, or one for each context point. On
            padding it may be anything.
        prompt: The data.
        query_noise: The same at the queries, where 0 predicts the function itself. The default is
            `noise` if that is one number, and otherwise 0.

    >>> out = icl.reference.gp(icl.kernels.RBF(), 0.1, icl.Prompt([0, 0], [1, 3], query=[0]))
    >>> print(f"{out.mean[0]:.3f} {out.variance[0]:.3f}")
    1.990 0.015
    """
    noise = _noise(kernel, noise, prompt)
    return posterior_and_evidence(kernel, noise, prompt, _query_noise(query_noise, prompt))[0]


def gp_joint(
    kernel: Kernel, noise: Numbers, prompt: Prompt, *, query_noise: Numbers | None = None
) -> JointGaussian:
    """As `gp`, with the covariance between the queries, so that a draw is a whole function.

    >>> prompt = icl.Prompt([0.0], [1.0], query=[3.0, 3.1])
    >>> out = icl.reference.gp_joint(icl.kernels.RBF(), 0.1, prompt, query_noise=0)
    >>> print(f"{out.covariance[0, 1]:.3f}", out.sample(jax.random.key(0), (5,)).shape)
    0.995 (5, 2)
    """
    noise = _noise(kernel, noise, prompt)
    return _joint(kernel, noise, prompt, _query_noise(query_noise, prompt))


def gp_log_marginal_likelihood(kernel: Kernel, noise: Numbers, prompt: Prompt) -> Float[Array, ""]:
    """log p(y | x) for the prompt's context, or NaN if the covariance is singular to rounding.

    `noise` is one standard deviation, or one for each context point.
    """
    return _evidence(kernel, _noise(kernel, noise, prompt), prompt)


def _noise(kernel: Kernel, noise: Numbers, prompt: Prompt) -> Array:
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    array = _one_or_each("noise", noise, prompt.x.shape[-2], "context point")
    if array.ndim == 0:
        return checks.nonnegative("noise", noise)
    values, kept = checks.known(noise), checks.known(True if prompt.mask is None else prompt.mask)
    if values is not None and kept is not None:
        for i in np.argwhere(kept & ~(np.isfinite(values) & (values >= 0)))[:1, -1]:
            raise ValueError(f"noise must be finite and at least 0; got {values[i]} at point {i}.")
    return array


def _query_noise(noise: Numbers | None, prompt: Prompt) -> Array | None:
    if noise is None:
        return None
    _one_or_each("query_noise", noise, prompt.query.shape[-2], "query")
    return checks.nonnegative("query_noise", noise, ndim=1)


def _one_or_each(name: str, value: Numbers, count: int, item: str) -> Array:
    array = checks.floats(name, value)
    if array.shape not in ((), (count,)):
        raise ValueError(
            f"{name} must be a single number, or {count}, one for each {item}, but it has shape "
            f"{array.shape}. Use jax.vmap for a batch."
        )
    return array


@jax.jit
def posterior_and_evidence(
    kernel: Kernel, noise: Array, prompt: Prompt, query_noise: Array | None = None
) -> tuple[Gaussian, Array, Array]:
    """The prediction, the log evidence, and the latter's rounding error, which may be infinite."""
    out, found, _ = _marginals(kernel, noise, prompt, query_noise, joint=False)
    constant = prompt.size.astype(prompt.dtype) * math.log(2 * math.pi) / 2
    return out, found.evidence - constant, jnp.where(found.vague, jnp.inf, found.blur)


@jax.jit
def _evidence(kernel: Kernel, noise: Array, prompt: Prompt) -> Array:
    prompt = sanitize(prompt)[0]
    _, evidence, blur = posterior_and_evidence(kernel, noise, prompt.replace(query=prompt.x[:0]))
    return jnp.where(jnp.isinf(blur), jnp.nan, evidence)


@jax.jit
def _joint(
    kernel: Kernel, noise: Array, prompt: Prompt, query_noise: Array | None
) -> JointGaussian:
    m = prompt.query.shape[-2]
    job, needed = f"A joint GP on {m:,} queries", 3 * m**2 * prompt.dtype.itemsize
    limits.check_memory(job, needed, "Use fewer, or reference.gp.")
    out, found, finite = _marginals(kernel, noise, prompt, query_noise, joint=True)
    covariance = (found.covariance + found.covariance.T) / 2
    covariance = jnp.where(finite[:, None] & finite[None], covariance, jnp.nan)
    covariance = jnp.where(jnp.eye(m, dtype=bool), out.variance[None], covariance)
    rounding = epsilon(covariance) * jax.lax.stop_gradient(found.cancelled + out.variance)
    return JointGaussian(out.mean, covariance, out.diagnostics, rounding)


def _marginals(
    kernel: Kernel, noise: Array, prompt: Prompt, query_noise: Array | None, joint: bool
) -> tuple[Gaussian, Fit, Bool[Array, " m"]]:
    """The prediction at each query, the fit behind it, and which queries were finite."""
    prompt, finite = sanitize(prompt)
    noise = noise.astype(prompt.dtype)
    if query_noise is None:
        query_noise = jnp.zeros((), prompt.dtype) if noise.ndim else noise
    if noise.ndim:  # padding gets the largest noise, so that it does not change the smallest
        noise = jnp.where(keep(prompt), noise if noise.size else 0, jnp.zeros_like(prompt.y))
        noise = jnp.where(keep(prompt), noise, jax.lax.stop_gradient(noise).max())
    added = query_noise.astype(prompt.dtype) ** 2
    found = fit(kernel, noise, prompt, added, joint)
    mean, variance = (jnp.where(finite, a, jnp.nan) for a in (found.mean, found.variance + added))
    return Gaussian(mean, variance, Diagnostics(diverged=found.singular)), found, finite
