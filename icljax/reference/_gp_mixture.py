"""The exact posterior when the GP's hyperparameters are drawn from a finite set."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from icljax import _checks
from icljax.distributions import Diagnostics, GaussianMixture
from icljax.kernels import Kernel
from icljax.prompt import Prompt
from icljax.reference._gp import gp, gp_log_marginal_likelihood


def gp_mixture(
    kernels: Sequence[Kernel], noises: Any, prompt: Prompt, weights: Any = None
) -> GaussianMixture:
    """Each GP's posterior, weighted by its prior weight times its marginal likelihood.

    Args:
        kernels: One for each component.
        noises: One standard deviation for each.
        prompt: The data.
        weights: The prior's, up to a factor. The default is equal.

    >>> kernels = [icl.kernels.RBF(0.1), icl.kernels.RBF(10.0)]
    >>> out = icl.reference.gp_mixture(kernels, [0.1, 0.1], icl.Prompt([0, 1, 2], [1, 1, 1], [3]))
    >>> print(f"{out.weights[0, 1]:.2f}")  # the data favour the smooth one
    0.99
    """
    if not isinstance(kernels, list | tuple) or not kernels:
        raise ValueError("kernels must be a list of at least one kernel.")
    noises = _checks.nonnegative("noises", noises, ndim=1)
    if noises.shape != (len(kernels),):
        raise ValueError(f"noises must be {len(kernels)} numbers; got shape {noises.shape}.")
    weights = _checks.weights([1] * len(kernels) if weights is None else weights, len(kernels))
    pairs = list(zip(kernels, noises, strict=True))
    parts = [gp(*pair, prompt) for pair in pairs]
    evidence = jnp.stack([gp_log_marginal_likelihood(*pair, prompt) for pair in pairs])
    means = jnp.column_stack([part.mean for part in parts])
    return GaussianMixture(
        jnp.broadcast_to(jnp.log(weights).astype(prompt.dtype) + evidence, means.shape),
        means,
        jnp.column_stack([part.variance for part in parts]),
        Diagnostics(diverged=jnp.broadcast_to(jnp.isnan(evidence).any(), len(means))),
    )
