"""Posteriors as mixtures of normal components, which are exact or sampled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.numerics import epsilon, norm
from icljax._core.types import Scalar
from icljax.distributions import Diagnostics, Gaussian, GaussianMixture
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep
from icljax.reference._gp import posterior_and_evidence

LEAST_SAMPLE_SIZE = 50
_MOST_MOVED = 0.03


class Components(NamedTuple):
    """Hypotheses, along the last axis. Each makes a normal prediction at every query.

    `logits` are the logs of the prior weight times the evidence, and `blur` is their rounding
    error. A `singular` prediction is spoilt by rounding. A `sampled` one was drawn from the prior.
    """

    logits: Float[Array, " c"]
    blur: Float[Array, " c"]
    means: Float[Array, "m c"]
    variances: Float[Array, "m c"]
    singular: Bool[Array, "m c"]
    sampled: Bool[Array, " c"]


def gaussian_process(
    kernel: Kernel, noise: Scalar, prompt: Prompt, mean: Callable | None = None
) -> Components:
    if mean is not None:
        prompt = prompt.replace(y=prompt.y - mean(prompt.x))
    out, evidence, blur = posterior_and_evidence(kernel, noise, prompt)
    means = out.mean if mean is None else out.mean + mean(prompt.query)
    return _one(evidence, blur, means, out.variance, jnp.isinf(blur) | out.diagnostics.diverged)


def one_function(function: Callable, noise: Array, prompt: Prompt) -> Components:
    """The hypothesis that the labels are this function's values plus noise."""
    noise, n = noise.astype(prompt.dtype), len(prompt.x)
    values = function(jnp.vstack([prompt.x, prompt.query]))
    evidence = jnp.where(keep(prompt), Gaussian(values[:n], noise**2).log_prob(prompt.y), 0).sum()
    pull = jnp.where(keep(prompt), values[:n] * (prompt.y - values[:n]), 0) / noise**2
    means, blur = values[n:], epsilon(pull) * norm(jax.lax.stop_gradient(pull))
    return _one(evidence, blur, means, jnp.full_like(means, noise**2), jnp.zeros_like(means, bool))


def _one(*fields: Array) -> Components:
    return Components._make(field[..., None] for field in (*fields, jnp.array(False)))


def each(
    hypothesis: Callable[[Array], Components], items: Array, weights: Array | None
) -> Components:
    """One hypothesis for each item. Without weights, the items are draws from the prior."""
    found = jax.lax.map(hypothesis, items)
    found = Components(*(jnp.moveaxis(a[..., 0], 0, -1) for a in found))
    if weights is None:
        found, weights = found._replace(sampled=~found.sampled), jnp.ones(len(items))
    return found._replace(logits=found.logits + _log_shares(weights, found.logits))


def joined(parts: Sequence[Components], weights: Array) -> Components:
    shares = _log_shares(weights, parts[0].logits)
    parts = [p._replace(logits=p.logits + share) for p, share in zip(parts, shares, strict=True)]
    return Components(*(jnp.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))


def prediction(found: Components, finite: Bool[Array, " m"], sampled: bool) -> GaussianMixture:
    lost = found.singular.any(axis=-1) | rounding_decides(found.logits, found.blur)
    diagnostics = Diagnostics(diverged=lost)
    if sampled:
        weights = jax.nn.softmax(jax.lax.stop_gradient(found.logits), where=found.sampled)
        size = jnp.broadcast_to(1 / jnp.sum(weights**2), finite.shape)
        diagnostics = diagnostics.replace(sample_size=size, collapsed=~(size >= LEAST_SAMPLE_SIZE))
    means = jnp.where(finite[:, None], found.means, jnp.nan)
    logits = jnp.broadcast_to(found.logits[None], means.shape)
    return GaussianMixture(logits, means, found.variances, diagnostics)


def rounding_decides(logits: Float[Array, " c"], blur: Float[Array, " c"]) -> Bool[Array, ""]:
    """Whether the logits' rounding errors could move the weights by a few percent in all."""
    logs, blur = jax.lax.stop_gradient(
        (jax.nn.log_softmax(logits), blur + epsilon(blur) * abs(logits))
    )
    raised = jax.nn.sigmoid(logs - jnp.log1p(-jnp.exp(logs)) + blur)
    return jnp.sum(raised - jnp.exp(logs), where=logits > -jnp.inf) > _MOST_MOVED


def _log_shares(weights: Array, like: Array) -> Array:
    return jnp.log(weights / weights.sum()).astype(like.dtype)
