"""Diagnostics for the constructions that find a GP's evidence.

The error of a determinant cannot be bounded from one residual. So these targets find the exact
answer by a Cholesky factorisation, measure the distance from it, and add that answer's own
rounding.

A causal model has a residual for every point, which bounds that point's factor of the determinant.
So its pass over the prefixes is judged with no factorisation, and no point's flag depends on a
later point.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.linalg import cholesky, cholesky_solve
from icljax._core.numerics import epsilon, matmul
from icljax.construct._gp._bounds import LOST, Guess, Precision
from icljax.construct._gp._gram_schmidt_target import Prefixes, each_prefix
from icljax.distributions import Diagnostics, GaussianMixture, Point, Prediction
from icljax.model import State, Target
from icljax.priors import Processes
from icljax.prompt import Prompt, keep
from icljax.reference import evidence_blur, hypotheses, irregular

_LOST_NATS = 0.5  # an evidence is flagged if rounding could move it by more


class _Exact(NamedTuple):
    """Along the last axis, each GP's values, or bounds on their errors."""

    logits: Float[Array, "*c"]
    means: Float[Array, "m *c"]
    variances: Float[Array, "m *c"]


class _Solved(NamedTuple):
    """With `blur`, the likely rounding of each evidence."""

    values: _Exact
    errors: _Exact
    blur: Float[Array, "*c"]


class MixtureTarget(Target, tag="target.gp_mixture"):
    """Bounds the error by the distance from the exact mixture, plus that mixture's own rounding.

    A moment is flagged if both are large. The mixture's weights are flagged by rounding alone,
    since the model and the exact answer round the kernel matrices alike, and may agree in error.

    Attributes:
        kinds: The GPs.
        tops: For each, the most that the trace of K, plus noise², may be. It is empty if the model
            has no such limit.
    """

    kinds: tuple[Processes, ...]
    tops: tuple[Array, ...]

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        parts = [jax.lax.map(lambda gp: _solve(gp, prompt), kind) for kind in self.kinds]
        solved, traces = _side_by_side(parts)
        beyond = (traces > 1.001 * jnp.concatenate(self.tops)).any() if self.tops else None
        return self._judge(prompt, prediction, *solved).replace(out_of_range=beyond)

    @property
    def _read_at_prefixes(self) -> frozenset[str]:
        return frozenset(f"a_{i}" for i in range(len(self.kinds)))

    def compare_prefixes(
        self, prompt: Prompt, prediction: Prediction, context: State, queries: State
    ) -> Diagnostics | None:
        if not isinstance(prediction, GaussianMixture | Point):  # the head was changed
            return None

        def solve(kind: Processes, a: Array) -> tuple:
            a = a.reshape(len(a), len(kind.noise), -1).swapaxes(0, 1)
            return jax.lax.map(lambda each: _solve_prefixes(prompt, *each), (kind, a))

        def judge(
            prefix: Prompt, row: Prediction, solved: _Solved, rounding: _Exact
        ) -> Diagnostics:
            """As in `compare`, too few steps widen the bounds, and only rounding raises a flag."""
            lost = self._judge(prefix, row, *solved._replace(errors=rounding)).diverged
            return self._judge(prefix, row, *solved).replace(diverged=lost)

        parts = [solve(kind, context[f"a_{i}"]) for i, kind in enumerate(self.kinds)]
        rows = jax.tree.map(lambda a: a[:, None], prediction)
        return jax.tree.map(jnp.ravel, each_prefix(judge, prompt, rows, *_side_by_side(parts)))

    def _judge(
        self, prompt: Prompt, prediction: Prediction, values: _Exact, errors: _Exact, blur: Array
    ) -> Diagnostics:
        logits = jnp.broadcast_to(values.logits[None], values.means.shape)
        exact = GaussianMixture(logits, values.means, values.variances)
        own, own_variance = _mixed_errors(exact, errors)
        distance = jnp.abs(prediction.mean - exact.mean)
        kept = jnp.minimum(distance, own) <= LOST * jnp.sqrt(exact.variance)
        found = Diagnostics(error_bound=_bound(distance + own))
        if hasattr(prediction, "variance"):
            distance = jnp.abs(prediction.variance - exact.variance)
            kept &= jnp.minimum(distance, own_variance) <= LOST * exact.variance
            found = found.replace(variance_bound=_bound(distance + own_variance))
        if isinstance(prediction, GaussianMixture):
            kept &= ~hypotheses.rounding_decides(values.logits, blur)
            kept &= _components_kept(prediction, values, errors, jnp.ptp(prompt.y))
        return found.replace(diverged=~kept)


class EvidenceTarget(MixtureTarget, tag="target.gp_evidence"):
    """For a model that predicts one GP's log marginal likelihood."""

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        return super().compare(prompt.replace(query=prompt.query[:0]), prediction)

    def _judge(
        self, prompt: Prompt, prediction: Prediction, values: _Exact, errors: _Exact, blur: Array
    ) -> Diagnostics:
        distance, own = jnp.abs(prediction.mean - values.logits), errors.logits
        kept = jnp.maximum(jnp.minimum(distance, own), blur / 2) <= _LOST_NATS
        return Diagnostics(error_bound=_bound(distance + own), diverged=~kept)


def _side_by_side(parts: list[tuple]) -> tuple:
    """From the results of each kind, with its GPs on the first axis, to all of them on the last."""
    return jax.tree.map(lambda *a: jnp.moveaxis(jnp.concatenate(a), 0, -1), *parts)


def _shift(gp: Processes, x: Array) -> Array | int:
    return 0 if gp.mean is None else gp.mean.at(x)


def _solve(gp: Processes, prompt: Prompt) -> tuple[_Solved, Array]:
    """One GP by a Cholesky factorisation, and its tr K + noise²."""
    kept, s2 = keep(prompt), gp.noise**2
    gram = jnp.where(kept[:, None] & kept[None], gp.kernel(prompt.x), 0)
    matrix = gram + jnp.diag(jnp.where(kept, s2, 1))
    t = jnp.column_stack([prompt.y - _shift(gp, prompt.x), gp.kernel(prompt.x, prompt.query)])
    t = jnp.where(kept[:, None], t, 0)
    factor = cholesky(matrix)
    a, logs = cholesky_solve(factor, t), 2 * jnp.log(jnp.diag(factor))
    guesses = Guess(t.T, a.T, (t - matmul(matrix, a)).T)
    labels, columns = (Guess(*(v[rows] for v in guesses)) for rows in (0, slice(1, None)))
    probe = cholesky_solve(factor, irregular(kept, a)[:, None])[:, 0]
    return _assess(gp, prompt, labels, columns, logs, probe), jnp.trace(gram) + s2


def _solve_prefixes(prompt: Prompt, gp: Processes, a: Array) -> tuple[_Solved, _Exact]:
    """One GP at every prefix, from a model's weights `a`, and what rounding adds to its errors."""
    found, s2 = Prefixes.of(gp.kernel, gp.noise, prompt, a), gp.noise**2
    # A point's exact variance is less than the one found, by rᵀA⁻¹r for its residual r.
    least = jnp.maximum(found.variances - jnp.sum(found.columns.r**2, axis=1) / s2, s2)
    ends = jnp.log(jnp.stack([jnp.maximum(found.variances, s2), least]))

    def one(prefix: Prompt, labels: Guess, columns: Guess, probe: Array) -> tuple:
        high, low = jnp.where(keep(prefix)[None], ends, 0)
        solved = _assess(gp, prefix, labels, columns, high, probe)
        errors = solved.errors._replace(logits=solved.errors.logits + jnp.sum(high - low) / 2)
        labels, columns = (guess._replace(r=jnp.zeros_like(guess.r)) for guess in (labels, columns))
        rounding = _assess(gp, prefix, labels, columns, high, probe).errors
        return solved._replace(errors=errors), rounding

    labels, probe = map(found.solved, (prompt.y - _shift(gp, prompt.x), irregular(keep(prompt), a)))
    return each_prefix(one, prompt, labels, Guess(*(v[:, None] for v in found.columns)), probe.a)


def _assess(
    gp: Processes, prompt: Prompt, labels: Guess, columns: Guess, logs: Array, probe: Array
) -> _Solved:
    """One GP's values and errors. `logs` add up to ln det A, and `probe` is A⁻¹·`irregular`."""
    s2, n, query_shift = gp.noise**2, prompt.size.astype(prompt.dtype), _shift(gp, prompt.query)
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
    diagonal = jnp.where(keep(prompt), gp.kernel.diagonal(prompt.x), 0)
    return _Solved(values, errors, evidence_blur(diagonal, jnp.column_stack([labels.a, probe])))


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
