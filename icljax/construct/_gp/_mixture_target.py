"""Diagnostics for the constructions that find a GP's evidence.

The error of a determinant cannot be bounded from a residual. So these targets find the exact answer
by a Cholesky factorisation, measure the distance from it, and add that answer's own rounding.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.linalg import cholesky, cholesky_solve
from icljax._core.numerics import epsilon, matmul
from icljax.construct._gp._bounds import LOST, Guess, Precision
from icljax.distributions import Diagnostics, GaussianMixture, Prediction
from icljax.model import Target
from icljax.priors import Processes
from icljax.prompt import Prompt, keep
from icljax.reference import evidence_blur, hypotheses, irregular

_LOST_NATS = 0.5  # an evidence is flagged if rounding could move it by more


class _Exact(NamedTuple):
    """Along the last axis, each GP's values, or bounds on their errors."""

    logits: Float[Array, "*c"]
    means: Float[Array, "m *c"]
    variances: Float[Array, "m *c"]


class MixtureTarget(Target, tag="target.gp_mixture"):
    """Bounds the error by the distance from the exact mixture, plus that mixture's own rounding.

    A moment is flagged if both are large. The mixture's weights are flagged by rounding alone,
    since the model and the exact answer round the kernel matrices alike, and may agree in error.

    Attributes:
        kinds: The GPs.
        tops: For each, the most that the trace of K, plus noise², may be.
    """

    kinds: tuple[Processes, ...]
    tops: tuple[Array, ...]

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        values, errors, blur, beyond = self._solved(prompt)
        logits = jnp.broadcast_to(values.logits[None], values.means.shape)
        exact = GaussianMixture(logits, values.means, values.variances)
        own, own_variance = _mixed_errors(exact, errors)
        distance = jnp.abs(prediction.mean - exact.mean)
        kept = jnp.minimum(distance, own) <= LOST * jnp.sqrt(exact.variance)
        found = Diagnostics(error_bound=_bound(distance + own), out_of_range=beyond)
        if hasattr(prediction, "variance"):
            distance = jnp.abs(prediction.variance - exact.variance)
            kept &= jnp.minimum(distance, own_variance) <= LOST * exact.variance
            found = found.replace(variance_bound=_bound(distance + own_variance))
        if isinstance(prediction, GaussianMixture):
            kept &= ~hypotheses.rounding_decides(values.logits, blur)
            kept &= _components_kept(prediction, values, errors, jnp.ptp(prompt.y))
        return found.replace(diverged=~kept)

    def _solved(self, prompt: Prompt) -> tuple[_Exact, _Exact, Array, Array]:
        """`_solve` for every GP, with whether any trace is too large as the last result."""
        parts = [jax.lax.map(lambda gp: _solve(gp, prompt), kind) for kind in self.kinds]
        values, errors, blur, traces = jax.tree.map(lambda *a: jnp.concatenate(a).T, *parts)
        return values, errors, blur, (traces > 1.001 * jnp.concatenate(self.tops)).any()


class EvidenceTarget(MixtureTarget, tag="target.gp_evidence"):
    """For a model that predicts one GP's log marginal likelihood."""

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        values, errors, blur, beyond = self._solved(prompt.replace(query=prompt.query[:0]))
        distance, own = jnp.abs(prediction.mean - values.logits), errors.logits
        kept = jnp.maximum(jnp.minimum(distance, own), blur / 2) <= _LOST_NATS
        return Diagnostics(error_bound=_bound(distance + own), diverged=~kept, out_of_range=beyond)


def _solve(gp: Processes, prompt: Prompt) -> tuple[_Exact, _Exact, Array, Array]:
    """One GP's values, their error bounds, the evidence's likely rounding, and tr K + noise²."""
    kept, s2, n = keep(prompt), gp.noise**2, prompt.size.astype(prompt.dtype)
    shift, query_shift = (0 if gp.mean is None else gp.mean.at(x) for x in (prompt.x, prompt.query))
    gram = jnp.where(kept[:, None] & kept[None], gp.kernel(prompt.x), 0)
    matrix = gram + jnp.diag(jnp.where(kept, s2, 1))
    t = jnp.column_stack([prompt.y - shift, gp.kernel(prompt.x, prompt.query)])
    t = jnp.where(kept[:, None], t, 0)
    factor = cholesky(matrix)
    a, logs = cholesky_solve(factor, t), 2 * jnp.log(jnp.diag(factor))
    guesses = Guess(t.T, a.T, (t - matmul(matrix, a)).T)
    labels, columns = (Guess(*(v[rows] for v in guesses)) for rows in (0, slice(1, None)))
    precision = Precision.of(gp.kernel, gp.noise, prompt)
    means, mean_errors = jax.vmap(precision.product, (0, None))(columns, labels)
    explained, variance_errors = jax.vmap(precision.product)(columns, columns)
    misfit, misfit_error = precision.product(labels, labels)

    total, eps = gp.kernel.diagonal(prompt.query) + s2, precision.eps
    evidence = -(misfit + logs.sum() + n * math.log(2 * math.pi)) / 2
    # A change E of the matrix moves ln det by Σ A⁻¹ᵢⱼ·Eᵢⱼ, where ‖A⁻¹‖ is at most √n/σ².
    log_error = eps * (jnp.sum(precision.scale**2) / s2 + jnp.abs(logs).sum() + n)
    values = _Exact(
        gp.log_weight + evidence, query_shift + means, jnp.maximum(total - explained, s2)
    )
    errors = _Exact(
        (misfit_error + log_error) / 2,
        mean_errors + eps * jnp.abs(query_shift),
        variance_errors + eps * total,
    )
    solved = jnp.hstack([a[:, :1], cholesky_solve(factor, irregular(kept, a)[:, None])])
    return values, errors, evidence_blur(jnp.diag(gram), solved), jnp.trace(gram) + s2


def _components_kept(found: GaussianMixture, exact: _Exact, errors: _Exact, spread: Array) -> Array:
    """Whether every component keeps its digits. The GPs were reordered, so they pair by rank."""
    kept = jnp.array(True)
    for name, size in (
        ("means", spread + jnp.sqrt(exact.variances)),
        ("variances", exact.variances),
    ):
        values, own = getattr(exact, name), getattr(errors, name)
        ranks = jnp.argsort(jnp.argsort(values))
        claimed = jnp.take_along_axis(jnp.sort(getattr(found, name)), ranks, axis=1)
        kept &= (jnp.minimum(jnp.abs(claimed - values), own) <= LOST * size).all(axis=1)
    return kept


def _mixed_errors(exact: GaussianMixture, errors: _Exact) -> tuple[Array, Array]:
    """Bounds on the errors of a mixture's mean and variance, from those of its components."""
    low, high = exact.logits - errors.logits[None], exact.logits + errors.logits[None]
    most = jnp.minimum(jnp.exp(high - jax.nn.logsumexp(low, 1, keepdims=True)), 1)
    moved = most - jnp.exp(low - jax.nn.logsumexp(high, 1, keepdims=True))
    apart, eps = jnp.abs(exact.means - exact.mean[:, None]), 8 * epsilon(most)
    mean = jnp.sum(most * errors.means + moved * apart, 1) + eps * jnp.abs(exact.mean)
    within = errors.variances + errors.means * (2 * apart + errors.means)
    between = jnp.abs(exact.variances + apart**2 - exact.variance[:, None])
    return mean, jnp.sum(most * within + moved * between, 1) + mean**2 + eps * exact.variance


def _bound(value: Array) -> Array:
    return jnp.where(jnp.isnan(value), jnp.inf, value)
