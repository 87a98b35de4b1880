"""Mixtures of GPs, and a GP's evidence, as transformer weights."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from icljax import heads
from icljax._core import checks, depths, limits
from icljax._core.numerics import cast, epsilon, float_type
from icljax._core.types import Numbers
from icljax.construct._gp import _mixture_causal, _mixture_layers
from icljax.construct._gp._gram_schmidt_layers import LAYERS_PER_STEP
from icljax.construct._gp._mixture_target import EvidenceTarget, MixtureTarget
from icljax.kernels import Kernel
from icljax.model import Embedding, Transformer, concat
from icljax.priors import Prior, Processes
from icljax.reference import checked_components


def gp_mixture(
    kernels: Sequence[Kernel],
    noises: Numbers,
    dim: int,
    max_context: int,
    weights: Numbers | None = None,
    *,
    solver: str = "newton_schulz",
    tolerance: float = 1e-6,
    depth: int | None = None,
    max_variance: Numbers | None = None,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer that weighs GPs by their evidence in context, as `reference.gp_mixture` does.

    By default, each GP has a head that runs Newton–Schulz iteration, and sums the iterates' traces
    into ln det A. The prediction is a `GaussianMixture`, whose logits are the logs of each prior
    weight times the marginal likelihood. The stream is about 3·max_context wide for each GP.
    Kernels that differ only in their numbers are compiled once.

    Args:
        kernels: One for each component.
        noises: One standard deviation for each, or one for all.
        dim: The dimension of x.
        max_context: The longest context that it takes. A shorter one costs only its own size.
        weights: The prior's, up to a factor. The default is equal.
        solver: "newton_schulz", or "gram_schmidt" for a causal model. One pass of
            `predict_prefixes` through that gives the weights after every point. It is twice as
            wide, and has four layers to a step.
        tolerance: On the evidence, and on the moments in units of the prior's deviation. It sets
            the depth, for labels of the size that the prior draws. Rounding is left out.
        depth: The number of layers, in place of what `tolerance` needs. It is at least 3, or 7 for
            Gram–Schmidt.
        max_variance: A bound on the mean of κ(x, x) over a context, for the kernels that are not
            `bounded`. Without it, or with traced hyperparameters, the depth covers every condition
            number that `dtype` can resolve: about 30 layers in float32 and 60 in float64, and for
            Gram–Schmidt several times as many.
        dtype: Of the weights.

    >>> kernels = [icl.kernels.RBF(0.1), icl.kernels.RBF(10.0)]
    >>> model = icl.construct.gp_mixture(kernels, [0.1, 0.1], dim=1, max_context=8)
    >>> out = icl.predict(model, icl.Prompt([0, 1, 2], [1, 1, 1], query=[3]))
    >>> print(model.depth, f"{out.weights[0, 1]:.2f}")  # the data favour the smooth one
    17 0.99
    """
    noises, weights = checked_components(kernels, noises, weights)
    parts = list(map(Processes.of, kernels, noises, weights / weights.sum()))
    return _mixture(parts, dim, max_context, solver, tolerance, depth, max_variance, dtype)


def from_prior(
    prior: Prior,
    max_context: int,
    *,
    solver: str = "newton_schulz",
    tolerance: float = 1e-6,
    depth: int | None = None,
    max_variance: Numbers | None = None,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """The `gp_mixture` that equals `prior.posterior`, with the components in the same order.

    It takes `GP`, `Linear`, `Besov` with Meyer wavelets, `MultiIndex` with such a link and a list
    of frames, and any `Mixture` of those. The other arguments are those of `gp_mixture`.

    >>> prior = icl.priors.Mixture([icl.priors.Besov(1, 0.5, s, levels=4) for s in (0.5, 3.0)])
    >>> prompt = prior.sample(jax.random.key(0), n=32, m=4).prompt
    >>> out = icl.predict(icl.construct.from_prior(prior, max_context=32), prompt)
    >>> print(abs(out.mean - prior.posterior(prompt).mean).max() < 1e-4)
    True
    """
    checks.instance("prior", prior, Prior, "a prior from icljax.priors")
    parts, dim = prior._processes(), prior._leaves()[0].dim
    return _mixture(parts, dim, max_context, solver, tolerance, depth, max_variance, dtype)


def gp_log_marginal_likelihood(
    kernel: Kernel,
    noise: Numbers,
    dim: int,
    max_context: int,
    *,
    solver: str = "newton_schulz",
    tolerance: float = 1e-6,
    depth: int | None = None,
    max_variance: Numbers | None = None,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer whose prediction, at any query, is log p(y | x) for the context.

    It has the layers of a `gp_mixture` of one, and takes the same arguments.

    >>> model = icl.construct.gp_log_marginal_likelihood(icl.kernels.RBF(), 0.2, 1, max_context=3)
    >>> print(f"{icl.predict(model, icl.Prompt([0, 0.5, 1.5], [1, 2, -1], [0])).mean[0]:.3f}")
    -10.740

    With `solver="gram_schmidt"`, `predict_prefixes` gives the evidence of every prefix in one pass.
    Entry t is for the first t points, so the first is 0.

    >>> model = icl.construct.gp_log_marginal_likelihood(
    ...     icl.kernels.RBF(), 0.2, 1, max_context=4, solver="gram_schmidt"
    ... )
    >>> out = icl.predict_prefixes(model, icl.Prompt([0, 0.5, 1.5, 1], [1, 2, -1, 0], query=[]))
    >>> print(*(f"{evidence:.3f}" for evidence in out.mean))
    0.000 -1.419 -3.998 -10.740
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    parts = [Processes.of(kernel, checks.positive("noise", noise))]
    model = _mixture(parts, dim, max_context, solver, tolerance, depth, max_variance, dtype)
    target = EvidenceTarget(**vars(model.target))
    return model.replace(readout=model.registers.logit_0, head=heads.Point(), target=target)


def _mixture(
    parts: Sequence[Processes],
    dim: int,
    max_context: int,
    solver: str,
    tolerance: float,
    depth: int | None,
    max_variance: Numbers | None,
    dtype: DTypeLike | None,
) -> Transformer:
    checks.one_of("solver", solver, ("newton_schulz", "gram_schmidt"))
    dim, size = checks.integer("dim", dim), checks.integer("max_context", max_context)
    kinds, order = _by_kind(parts, float_type(dtype))
    noises = jnp.concatenate([kind.noise for kind in kinds])[np.array(order)]
    checks.positive("Each GP's noise", noises, ndim=1)
    tops = [_top(kind, dim, size, max_variance) for kind in kinds]
    causal = solver == "gram_schmidt"
    if depth is None:
        depth = _depth(kinds, tops, size, depths.number("tolerance", tolerance) / size, causal)
    depth = checks.integer("depth", depth, 3 + LAYERS_PER_STEP * causal)
    limits.check_count("The solver", depth, "layers", 10**4, "Leave depth at its default.")
    if causal:
        r, blocks, tied = _mixture_causal.layers(kinds, dim, size, depth)
    else:
        r, blocks, tied = _mixture_layers.layers(kinds, tops, dim, size, depth - 2)
    names = ("mean", "variance", "logit")
    moments = (concat(*(r[f"{name}_{i}"] for i in range(len(kinds)))) for name in names)
    return Transformer(
        r,
        Embedding(dim, position="one_hot"),
        blocks,
        concat(*(m if order == sorted(order) else m[order] for m in moments)),
        heads.MomentMixture(floor=noises**2),
        tied,
        shared=True,
        target=MixtureTarget(tuple(kinds), () if causal else tuple(tops)),
    )


def _by_kind(parts: Sequence[Processes], dtype: np.dtype) -> tuple[list[Processes], list[int]]:
    """Stacks the GPs that differ only in their numbers, and says where each one went."""
    kinds: dict[tuple, list[Processes]] = {}
    places: dict[tuple, list[int]] = {}
    count = 0
    for part in parts:
        form = jax.tree.structure(part), *(leaf.shape[1:] for leaf in jax.tree.leaves(part))
        kinds.setdefault(form, []).append(part)
        places.setdefault(form, []).extend(range(count, count := count + len(part.noise)))
    joined = [jax.tree.map(lambda *a: jnp.concatenate(a), *kind) for kind in kinds.values()]
    return cast(joined, dtype), np.argsort(np.concatenate(list(places.values()))).tolist()


def _top(kind: Processes, dim: int, size: int, max_variance: Numbers | None) -> Array:
    """A bound on the largest eigenvalue of each GP's A."""
    point = jnp.zeros((1, dim), kind.noise.dtype)
    jax.eval_shape(jax.vmap(lambda gp: gp.kernel(point)), kind)  # checks the number of lengthscales
    if max_variance is not None:
        max_variance = checks.positive("max_variance", max_variance).astype(point.dtype)
    if kind.kernel.bounded:
        max_variance = jax.vmap(lambda gp: jnp.asarray(gp.kernel.peak(dim), point.dtype))(kind)
    if max_variance is None:
        return kind.noise**2 / epsilon(point)
    return size * jnp.asarray(max_variance) + kind.noise**2


def _depth(
    kinds: Sequence[Processes], tops: Sequence[Array], size: int, shrink: float, causal: bool
) -> int:
    """t Newton–Schulz steps leave an error of (1 − λ)^(2^t), for any M's least eigenvalue λ."""
    ratios = checks.known(jnp.concatenate([k.noise**2 for k in kinds]) / jnp.concatenate(tops))
    least = max(epsilon(tops[0]), 0 if ratios is None else float(ratios.min()))
    if causal:
        return 3 + LAYERS_PER_STEP * depths.gram_schmidt(least, 1, shrink, size)
    return 2 + math.ceil(math.log2(max(1, -math.log(shrink)) / (least / 2)))
