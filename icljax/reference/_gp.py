"""Exact GP regression: checking the arguments, and turning a fit into a prediction."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks, limits
from icljax._core.numerics import epsilon
from icljax._core.pytree import Pytree
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Gaussian, JointGaussian
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize, sanitize_prefixes
from icljax.reference._gp_fit import Factor, Fit, factorise, fit, padded_noise
from icljax.reference._gp_prefixes import fit_prefixes
from icljax.reference._shapes import check_pairs, each_output


def gp(
    kernel: Kernel,
    noise: Numbers,
    prompt: Prompt,
    *,
    query_noise: Numbers | None = None,
    prefixes: bool = False,
) -> Gaussian:
    """The posterior predictive distribution of a zero-mean GP, noise included.

    If the noise is so small that the kernel matrix is singular to rounding, the solve uses the
    least noise that works, and `ok` is false. It is also false at a query where rounding could move
    the mean or the variance by a few percent.

    Args:
        kernel: The prior's covariance.
        noise: The labels' standard deviation: one number, or one for each context point. On
            padding it may be anything.
        prompt: The data. The outputs of vector labels are independent, and share one factorisation.
        query_noise: The same at the queries, where 0 predicts the function itself. The default is
            `noise` if that is one number, and otherwise 0.
        prefixes: Take the context's points as the queries, and predict each from those before it.
            One factorisation serves them all. Padding is flagged `empty`.

    >>> out = icl.reference.gp(icl.kernels.RBF(), 0.1, icl.Prompt([0, 0], [1, 3], query=[0]))
    >>> print(f"{out.mean[0]:.3f} {out.variance[0]:.3f}")
    1.990 0.015
    """
    noise = _noise(kernel, noise, prompt)
    count = (prompt.x if prefixes else prompt.query).shape[-2]
    return _posterior(kernel, noise, prompt, _query_noise(query_noise, count), prefixes)


class EncodedGP(Pytree):
    """A GP and its context, with the kernel matrix factorised. `gp_encode` makes one."""

    kernel: Kernel
    noise: Array
    prompt: Prompt  # it has no queries
    factor: Factor | None

    def predict(self, query: Numbers, *, query_noise: Numbers | None = None) -> Gaussian:
        """What `gp` gives for these queries, in about n² operations for each."""
        if self.prompt.x.ndim != 2:
            raise ValueError("This holds a batch of contexts. Use jax.vmap to predict from each.")
        prompt = self.prompt.replace(query=checks.real("query", query).astype(self.prompt.dtype))
        query_noise = _query_noise(query_noise, len(prompt.query))
        return _predict(self.kernel, self.noise, prompt, self.factor, query_noise)


def gp_encode(kernel: Kernel, noise: Numbers, prompt: Prompt) -> EncodedGP:
    """Factorises a prompt's context once, for many later queries. The prompt's own are ignored.

    It is to `gp` what `icljax.encode` is to `icljax.predict`. The result holds n² numbers.

    >>> encoded = icl.reference.gp_encode(icl.kernels.RBF(), 0.1, icl.Prompt([0, 0], [1, 3], []))
    >>> print(f"{encoded.predict([0.0]).mean[0]:.3f}")
    1.990
    """
    noise, prompt = _noise(kernel, noise, prompt), prompt.replace(query=prompt.query[..., :0, :])
    return EncodedGP(kernel, noise, prompt, _factor(kernel, noise, prompt))


def gp_joint(
    kernel: Kernel, noise: Numbers, prompt: Prompt, *, query_noise: Numbers | None = None
) -> JointGaussian:
    """As `gp`, with the covariance between the queries, so that a draw is a whole function.

    Each label must be one number.

    >>> prompt = icl.Prompt([0.0], [1.0], query=[3.0, 3.1])
    >>> out = icl.reference.gp_joint(icl.kernels.RBF(), 0.1, prompt, query_noise=0)
    >>> print(f"{out.covariance[0, 1]:.3f}", out.sample(jax.random.key(0), (5,)).shape)
    0.995 (5, 2)
    """
    noise = _noise(kernel, noise, prompt)
    check_pairs("gp_joint", prompt, vectors=False)
    return _joint(kernel, noise, prompt, _query_noise(query_noise, prompt.query.shape[-2]))


def gp_log_marginal_likelihood(kernel: Kernel, noise: Numbers, prompt: Prompt) -> Float[Array, ""]:
    """log p(y | x) for the prompt's context, or NaN if the covariance is singular to rounding.

    `noise` is one standard deviation, or one for each context point. With vector labels, it is the
    sum over the outputs.
    """
    return _evidence(kernel, _noise(kernel, noise, prompt), prompt)


def _noise(kernel: Kernel, noise: Numbers, prompt: Prompt) -> Array:
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    check_pairs("A GP", prompt)
    array = _one_or_each("noise", noise, prompt.x.shape[-2], "context point")
    if array.ndim == 0:
        return checks.nonnegative("noise", noise)
    values, kept = checks.known(noise), checks.known(True if prompt.mask is None else prompt.mask)
    if values is not None and kept is not None:
        for i in np.argwhere(kept & ~(np.isfinite(values) & (values >= 0)))[:1, -1]:
            raise ValueError(f"noise must be finite and at least 0; got {values[i]} at point {i}.")
    return array


def _query_noise(noise: Numbers | None, count: int) -> Array | None:
    if noise is None:
        return None
    _one_or_each("query_noise", noise, count, "query")
    return checks.nonnegative("query_noise", noise, ndim=1)


def _one_or_each(name: str, value: Numbers, count: int, item: str) -> Array:
    array = checks.floats(name, value)
    if array.shape not in ((), (count,)):
        raise ValueError(
            f"{name} must be a single number, or {count}, one for each {item}, but it has shape "
            f"{array.shape}. Use jax.vmap for a batch."
        )
    return array


@functools.partial(jax.jit, static_argnums=4)
def _posterior(
    kernel: Kernel, noise: Array, prompt: Prompt, query_noise: Array | None, prefixes: bool
) -> Gaussian:
    if prefixes:
        return each_output(lambda one: _prefixes(kernel, noise, one, query_noise), prompt)
    return _predict(kernel, noise, prompt, _factor(kernel, noise, prompt), query_noise)


@jax.jit
def _factor(kernel: Kernel, noise: Array, prompt: Prompt) -> Factor | None:
    prompt = sanitize(prompt)[0]
    return factorise(kernel, _noises(noise, None, prompt)[0], prompt)


@jax.jit
def _predict(
    kernel: Kernel, noise: Array, prompt: Prompt, factor: Factor | None, query_noise: Array | None
) -> Gaussian:
    def one(j: Array) -> Gaussian:
        output = prompt.replace(y=prompt.y[:, j])
        return _marginals(kernel, noise, output, factor and factor.of_output(j), query_noise)[0]

    if prompt.outputs == 1:
        return _marginals(kernel, noise, prompt, factor, query_noise)[0]
    return jax.vmap(one, out_axes=1)(jnp.arange(prompt.outputs))


def _prefixes(kernel: Kernel, noise: Array, given: Prompt, query_noise: Array | None) -> Gaussian:
    # A label that is too large to square would overflow in the solve, as an infinite one does.
    prompt, finite = sanitize_prefixes(given, lambda y: jnp.isfinite(y * y))
    noise, added = _noises(noise, query_noise, prompt)
    mean, variance, lost = fit_prefixes(kernel, noise, prompt, added)
    mean, variance = (jnp.where(finite, a, jnp.nan) for a in (mean, variance + added))
    out = Gaussian(mean, variance, Diagnostics(diverged=lost, empty=~keep(prompt)))
    return jax.tree.map(lambda a: a[: len(given.x)], out)  # an empty context has gained a row


@jax.jit
def posterior_and_evidence(
    kernel: Kernel, noise: Array, prompt: Prompt
) -> tuple[Gaussian, Array, Array]:
    """The prediction, the log evidence, and the latter's rounding error, which may be infinite."""
    out, found, _ = _marginals(kernel, noise, prompt, _factor(kernel, noise, prompt), None)
    constant = prompt.size.astype(prompt.dtype) * math.log(2 * math.pi) / 2
    return out, found.evidence - constant, jnp.where(found.vague, jnp.inf, found.blur)


@jax.jit
def _evidence(kernel: Kernel, noise: Array, prompt: Prompt) -> Array:
    prompt = sanitize(prompt)[0]
    prompt = prompt.replace(query=prompt.x[:0])
    evidence, blur = each_output(lambda p: posterior_and_evidence(kernel, noise, p)[1:], prompt, 0)
    return jnp.where(jnp.isinf(blur), jnp.nan, evidence).sum()


@jax.jit
def _joint(
    kernel: Kernel, noise: Array, prompt: Prompt, query_noise: Array | None
) -> JointGaussian:
    m = prompt.query.shape[-2]
    job, needed = f"A joint GP on {m:,} queries", 3 * m**2 * prompt.dtype.itemsize
    limits.check_memory(job, needed, "Use fewer, or reference.gp.")
    factor = _factor(kernel, noise, prompt)
    out, found, finite = _marginals(kernel, noise, prompt, factor, query_noise, joint=True)
    covariance = (found.covariance + found.covariance.T) / 2
    covariance = jnp.where(finite[:, None] & finite[None], covariance, jnp.nan)
    covariance = jnp.where(jnp.eye(m, dtype=bool), out.variance[None], covariance)
    rounding = epsilon(covariance) * jax.lax.stop_gradient(found.cancelled + out.variance)
    return JointGaussian(out.mean, covariance, out.diagnostics, rounding)


def _marginals(
    kernel: Kernel,
    noise: Array,
    prompt: Prompt,
    factor: Factor | None,
    query_noise: Array | None,
    joint: bool = False,
) -> tuple[Gaussian, Fit, Bool[Array, " m"]]:
    """The prediction at each query, the fit behind it, and which queries were finite."""
    prompt, finite = sanitize(prompt)
    noise, added = _noises(noise, query_noise, prompt)
    found = fit(kernel, noise, prompt, factor, added, joint)
    mean, variance = (jnp.where(finite, a, jnp.nan) for a in (found.mean, found.variance + added))
    return Gaussian(mean, variance, Diagnostics(diverged=found.singular)), found, finite


def _noises(noise: Array, query_noise: Array | None, prompt: Prompt) -> tuple[Array, Array]:
    """The deviation of the context's noise, and the variance of the queries'."""
    noise = noise.astype(prompt.dtype)
    if query_noise is None:
        query_noise = jnp.zeros((), prompt.dtype) if noise.ndim else noise
    return padded_noise(noise, prompt), query_noise.astype(prompt.dtype) ** 2
