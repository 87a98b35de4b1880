"""Posteriors as mixtures of normal components, which are exact or sampled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.numerics import epsilon, norm, where_rows
from icljax._core.types import Scalar
from icljax.distributions import Diagnostics, Gaussian, GaussianMixture
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep
from icljax.reference._gp import posterior_and_evidence
from icljax.reference._shapes import each_output

LEAST_SAMPLE_SIZE = 50
_MOST_MOVED = 0.03


class Components(NamedTuple):
    """Hypotheses, along the last axis. Each makes a normal prediction at every query.

    `logits` are the logs of the prior weight times the evidence, and `blur` is their rounding
    error. A `singular` prediction is spoilt by rounding. A `sampled` one was drawn from the prior.

    With vector labels, each array has an axis of outputs before its last. Each output's `logits`
    then hold the evidence of the other outputs too.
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
    evidence = where_rows(keep(prompt), Gaussian(values[:n], noise**2).log_prob(prompt.y), 0).sum()
    pull = where_rows(keep(prompt), values[:n] * (prompt.y - values[:n]), 0).ravel() / noise**2
    means, blur = values[n:], epsilon(pull) * norm(jax.lax.stop_gradient(pull))
    evidence, blur = (jnp.broadcast_to(a, means.shape[1:]) for a in (evidence, blur))
    return _one(evidence, blur, means, jnp.full_like(means, noise**2), jnp.zeros_like(means, bool))


def independent(posterior: Callable[[Prompt], Components], prompt: Prompt) -> Components:
    """The posterior for outputs that are drawn independently, given the posterior for one."""
    if prompt.outputs == 1:
        return posterior(prompt)
    found = each_output(posterior, prompt, Components(0, 0, 1, 1, 1, 0))  # type: ignore[arg-type]

    def others(values: Array) -> Array:
        apart = ~jnp.eye(prompt.outputs, dtype=bool)
        return jnp.where(apart, values[None], 0).sum(axis=1, keepdims=True)

    weights = jax.nn.softmax(jax.lax.stop_gradient(found.logits))
    return found._replace(
        logits=found.logits + others(jax.nn.logsumexp(found.logits, axis=1)),
        blur=found.blur + others(jnp.sum(weights * found.blur, axis=1, where=weights > 0)),
    )


def _one(*fields: Array) -> Components:
    return Components._make(
        field[..., None] for field in (*fields, jnp.zeros_like(fields[0], bool))
    )


def each(
    hypothesis: Callable[[Array], Components], items: Array, weights: Array | None
) -> Components:
    """One hypothesis for each item. Without weights, the items are draws from the prior."""
    found = jax.lax.map(hypothesis, items)
    found = Components(*(jnp.moveaxis(a[..., 0], 0, -1) for a in found))
    if weights is None:
        found, weights = found._replace(sampled=~found.sampled), jnp.ones(len(items))
    shares = jnp.broadcast_to(_log_shares(weights, found.logits), found.logits.shape)
    return found._replace(logits=found.logits + shares)


def joined(parts: Sequence[Components], weights: Array) -> Components:
    shares = _log_shares(weights, parts[0].logits)
    parts = [p._replace(logits=p.logits + share) for p, share in zip(parts, shares, strict=True)]
    return Components(*(jnp.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))


def prediction(found: Components, finite: Bool[Array, " m"], sampled: bool) -> GaussianMixture:
    lost = found.singular.any(axis=-1) | rounding_decides(found.logits, found.blur)[None]
    diagnostics = Diagnostics(diverged=lost)
    if sampled:
        weights = jax.nn.softmax(jax.lax.stop_gradient(found.logits), where=found.sampled)
        size = jnp.broadcast_to(1 / jnp.sum(weights**2, axis=-1).max(), lost.shape)
        diagnostics = diagnostics.replace(sample_size=size, collapsed=~(size >= LEAST_SAMPLE_SIZE))
    means = where_rows(finite, found.means, jnp.nan)
    logits = jnp.broadcast_to(found.logits[None], means.shape)
    return GaussianMixture(logits, means, found.variances, diagnostics)


def rounding_decides(logits: Float[Array, "*k c"], blur: Float[Array, "*k c"]) -> Bool[Array, "*k"]:
    """Whether the logits' rounding errors could move the weights by a few percent in all."""
    logs, blur = jax.lax.stop_gradient(
        (jax.nn.log_softmax(logits), blur + epsilon(blur) * abs(logits))
    )
    raised = jax.nn.sigmoid(logs - jnp.log1p(-jnp.exp(logs)) + blur)
    return jnp.sum(raised - jnp.exp(logs), axis=-1, where=logits > -jnp.inf) > _MOST_MOVED


def _log_shares(weights: Array, like: Array) -> Array:
    return jnp.log(weights / weights.sum()).astype(like.dtype)
