"""The Laplace approximation for a latent GP (Rasmussen and Williams, section 3.4).

The unknown is the vector a for which f = mean + K·a. At the mode it equals the slope of the log
likelihood. W is that likelihood's curvature, and each solve factorises B = I + √W·K·√W.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.linalg import cholesky, cholesky_solve, solve_lower
from icljax._core.numerics import cast, epsilon, matmul
from icljax._core.types import Numbers, Scalar
from icljax.distributions import (
    Counts,
    Diagnostics,
    GaussianMixture,
    LatentCategorical,
    blanked,
    check_classes,
    check_counts,
    gathered,
    is_class,
    is_count,
    log_bernoulli,
    log_poisson,
)
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._gp_mixture import checked_components
from icljax.reference._hypotheses import rounding_decides
from icljax.reference._logistic import errors, newton
from icljax.reference._shapes import check_pairs

_LOST, _LOST_NATS = 0.05, 0.5  # errors in a moment and in an evidence that raise a flag
_USUAL = 1 / 8  # rounding is seldom more than this share of its bound
_QUADRATURE = 1e-9  # a bound on the relative error of a class's probability


class _Likelihood(NamedTuple):
    log: Callable[[Array, Array], Array]
    slope: Callable[[Array, Array], Array]
    log_curvature: Callable[[Array], Array]
    is_label: Callable[[Array], Array]
    prediction: Callable[[GaussianMixture], Counts | LatentCategorical]


_LIKELIHOODS = {
    "bernoulli": _Likelihood(
        log_bernoulli,
        lambda y, f: errors(y[:, None], f[:, None])[:, 0],
        lambda f: jax.nn.log_sigmoid(f) + jax.nn.log_sigmoid(-f),
        functools.partial(is_class, classes=2),
        LatentCategorical.of,
    ),
    "poisson": _Likelihood(log_poisson, lambda y, f: y - jnp.exp(f), lambda f: f, is_count, Counts),
}


def latent_gp(
    kernel: Kernel | Sequence[Kernel],
    likelihood: str,
    prompt: Prompt,
    weights: Numbers | None = None,
    *,
    mean: Scalar = 0.0,
) -> LatentCategorical | Counts:
    """The Laplace approximation to the posterior of a GP that is seen through classes or counts.

    The prediction is a `Categorical` or `Counts`, with three more attributes. `latent` is the
    `GaussianMixture` of f at each query, `weights` are the kernels' probabilities, and
    `log_evidence` approximates log p(y | x). A result that rounding has spoilt is flagged
    `diverged`. Neither that flag nor the error bound counts the error of the approximation itself.

    Args:
        kernel: The covariance of f, or a list of kernels to weigh by their evidence.
        likelihood: With "bernoulli", a label is 1 with probability sigmoid(f), and otherwise 0.
            With "poisson", it is a count whose mean is exp(f).
        prompt: The data.
        weights: The prior's for each kernel, up to a factor. The default is equal.
        mean: The prior mean of f. If it is not known, add its variance to the kernel.

    >>> prompt = icl.Prompt([0, 1, 2], [3, 10, 40], query=[1.5])
    >>> out = icl.reference.latent_gp(icl.kernels.RBF(2.0), "poisson", prompt, mean=2.0)
    >>> print(f"{out.mean[0]:.1f} {out.latent.mean[0]:.3f} {out.log_evidence[0]:.3f}")
    22.1 3.082 -12.942
    """
    kernels, weights, mean = checked_latent(kernel, likelihood, weights, mean)
    check_pairs("A latent GP", prompt, vectors=False)
    if likelihood == "poisson":
        check_counts(prompt.y, prompt.mask)
    else:
        check_classes(prompt.y, 2, prompt.mask)
    n, m = prompt.y.shape[-1], len(prompt.query)
    size = (len(kernels) + 4) * n * (n + m) * prompt.dtype.itemsize
    check_memory(f"A fit to {n:,} points", size, "Use fewer.")
    return _latent_gp(*cast((kernels, weights, mean), prompt.dtype), prompt, likelihood)


def checked_latent(
    kernel: Kernel | Sequence[Kernel], likelihood: str, weights: Numbers | None, mean: Scalar
) -> tuple[tuple[Kernel, ...], Array, Array]:
    """The kernels, their weights as shares of 1, and the mean."""
    checks.one_of("likelihood", likelihood, _LIKELIHOODS)
    checks.instance("kernel", kernel, Kernel | list | tuple, "a kernel, or a list of kernels")
    kernels = (kernel,) if isinstance(kernel, Kernel) else tuple(kernel)
    shares = checked_components(kernels, 0.0, weights)[1]
    return kernels, shares / shares.sum(), checks.finite("mean", mean)


def spoilt(exact: GaussianMixture, logits: Array, means: Array, variances: Array) -> Array:
    """For each query, whether errors of these sizes in the components matter."""
    counted = jax.nn.softmax(exact.logits + logits) > 1e-3
    floor = epsilon(means) * (1 + jnp.abs(exact.means))
    close = (means <= _LOST * jnp.sqrt(exact.variances) + 4 * floor) & (logits <= _LOST_NATS)
    close &= variances <= _LOST * exact.variances + floor**2
    apart = (counted & ~close) | ~jnp.isfinite(logits + means + variances)
    return apart.any(axis=1) | rounding_decides(exact.logits, logits)


@functools.partial(jax.jit, static_argnums=4)
def _latent_gp(
    kernels: tuple[Kernel, ...], weights: Array, mean: Array, prompt: Prompt, name: str
) -> LatentCategorical | Counts:
    (prompt, finite), likelihood = sanitize(prompt), _LIKELIHOODS[name]
    x, query, known = prompt.x, prompt.query, likelihood.is_label(prompt.y)
    prompt = prompt.replace(y=jnp.where(known, prompt.y, jnp.nan))
    each = [(kernel(x), kernel(x, query), kernel.diagonal(query)) for kernel in kernels]
    matrices = [jnp.stack(matrix) for matrix in zip(*each, strict=True)]
    found = jax.lax.map(lambda one: _laplace(likelihood, prompt, mean, *one), matrices)
    (evidence, *moments), bounds = jax.tree.map(jnp.transpose, found)
    latent = GaussianMixture(evidence + log_shares(weights)[None], *moments)
    out = likelihood.prediction(latent)
    fixed, label, bounds = jax.lax.stop_gradient((latent, out.mean, bounds))
    flags = Diagnostics(
        error_bound=_error_bound(fixed, label, name == "poisson", *bounds),
        diverged=spoilt(fixed, *(_USUAL * bound for bound in bounds)),
        out_of_range=~known.all(),
    )
    return blanked(out, finite).replace(diagnostics=gathered(flags, shape=finite.shape))


def log_shares(weights: Array) -> Array:
    """A weight of 0 has a finite log, since an infinity would spoil a dense matrix's products."""
    return jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -1e30)


class _Problem(NamedTuple):
    """To find the mode of one GP. `gram` is 0 on the padding, where a stays 0."""

    likelihood: _Likelihood
    kept: Array
    y: Array
    mean: Array
    gram: Array

    def f(self, a: Array) -> Array:
        return self.mean + matmul(self.gram, a)

    def miss(self, a: Array) -> Array:
        return jnp.where(self.kept, a - self.likelihood.slope(self.y, self.f(a)), 0)

    def linearised(self, a: Array) -> tuple[Array, Array, Array]:
        """√W, the factor of B, and the Newton step to subtract from a."""
        least = math.log(jnp.finfo(a.dtype).tiny) / 2
        root = jnp.exp(jnp.maximum(self.likelihood.log_curvature(self.f(a)), least) / 2)
        factor = cholesky(jnp.eye(len(a), dtype=a.dtype) + root[:, None] * self.gram * root[None])
        return root, factor, root * cholesky_solve(factor, (self.miss(a) / root)[:, None])[:, 0]

    def propose(self, a: Array) -> tuple[Array, Callable, Array]:
        change = matmul(self.gram, step := self.linearised(a)[2])

        def improves(share: Array) -> Array:
            """The objective is convex, so it has fallen if these two slopes sum to a descent."""
            return matmul(self.miss(a - share * step) + self.miss(a - share / 2 * step), change) > 0

        return step, improves, jnp.abs(change).max() > epsilon(a) ** 0.5


def _laplace(
    likelihood: _Likelihood, prompt: Prompt, mean: Array, gram: Array, cross: Array, prior: Array
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """One GP's evidence, means and variances at the queries, and bounds on their rounding."""
    kept, y, norm = keep(prompt), prompt.y, functools.partial(jnp.linalg.norm, axis=0)
    gram = jnp.where(kept[:, None] & kept[None], gram, 0)
    cross, given = jnp.where(kept[:, None], cross, 0), (kept, y, mean, gram)
    problem, fixed = (_Problem(likelihood, *g) for g in (given, jax.lax.stop_gradient(given)))
    a = newton(fixed.propose, jnp.zeros_like(y))
    # Two more steps leave it at the mode, and give it the mode's first three derivatives.
    a = jax.lax.fori_loop(0, 2, lambda _, a: a - problem.linearised(a)[2], a)
    f, (root, factor, step) = problem.f(a), problem.linearised(a)
    half = solve_lower(factor, root[:, None] * cross)
    variances, logs = jnp.maximum(prior - jnp.sum(half**2, axis=0), 0), jnp.log(jnp.diag(factor))
    terms = jnp.where(kept, likelihood.log(y, f) - a * (f - mean) / 2 - logs, 0)
    means = mean + matmul(a, cross)

    # An entry of K, alone or in a sum, errs by at most eps·scaleᵢ·scaleⱼ.
    eps, scale = epsilon(a) * (4 + math.sqrt(len(a))), jnp.sqrt(jnp.diag(gram))
    v = root[:, None] * solve_lower(factor, half, transpose=True)
    size_a, size_v = norm(scale * a), norm(scale[:, None] * v) + jnp.sqrt(prior)
    drift = 2 * jnp.abs(matmul(gram, step)) + eps * (size_a * scale + jnp.abs(f) + 1)  # of each f
    misfit = eps * (size_a**2 + norm((root * scale) ** 2) + jnp.abs(terms).sum() + 1)
    bounds = (
        jnp.broadcast_to(misfit + 2 * jnp.sum(drift * jnp.minimum(logs, 1)), means.shape),
        2 * jnp.abs(matmul(step, cross))
        + eps * (size_a * size_v + (1 + norm(v)) * jnp.abs(f).max()),
        eps * size_v**2 + variances * drift.max(),
    )
    return (jnp.broadcast_to(terms.sum(), means.shape), means, variances), bounds


def _error_bound(
    f: GaussianMixture, label: Array, counts: bool, logits: Array, means: Array, variances: Array
) -> Array:
    """On the mean of the label, given the bounds on each component's errors.

    With either likelihood, the log of a component's mean moves by at most δmean + δvariance/2.
    """
    logs, eps = jax.nn.log_softmax(f.logits), 8 * epsilon(label)
    blur = logits + jax.nn.logsumexp(logs + logits, 1, keepdims=True) + eps * jnp.abs(f.logits)
    gain = -jnp.logaddexp(logs, jnp.log1p(-f.weights) - blur)  # the most that a log weight rises
    size = f.means + f.variances / 2 if counts else jnp.zeros_like(logs)
    rise = jnp.abs(gain) + means + variances / 2 + eps * (1 + jnp.abs(size))
    bound = jnp.sum(jnp.exp(logs + size + rise) * -jnp.expm1(-rise), axis=1) + _QUADRATURE * label
    return jnp.where(jnp.isnan(bound), jnp.inf, bound)
