"""The exact posterior when the GP's hyperparameters are drawn from a finite set."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.types import Numbers
from icljax.distributions import GaussianMixture
from icljax.kernels import Kernel
from icljax.prompt import Prompt, sanitize
from icljax.reference._hypotheses import gaussian_process, independent, joined, prediction
from icljax.reference._shapes import check_pairs


def gp_mixture(
    kernels: Sequence[Kernel], noises: Numbers, prompt: Prompt, weights: Numbers | None = None
) -> GaussianMixture:
    """Each GP's posterior, weighted by its prior weight times its marginal likelihood.

    Args:
        kernels: One for each component.
        noises: One standard deviation for each, or one for all.
        prompt: The data. The outputs of vector labels all come from the same component.
        weights: The prior's, up to a factor. The default is equal.

    >>> kernels = [icl.kernels.RBF(0.1), icl.kernels.RBF(10.0)]
    >>> out = icl.reference.gp_mixture(kernels, [0.1, 0.1], icl.Prompt([0, 1, 2], [1, 1, 1], [3]))
    >>> print(f"{out.weights[0, 1]:.2f}")  # the data favour the smooth one
    0.99
    """
    noises, weights = checked_components(kernels, noises, weights)
    check_pairs("A GP", prompt)
    prompt, finite = sanitize(prompt)
    pairs = zip(kernels, noises, strict=True)
    parts = [independent(functools.partial(gaussian_process, *pair), prompt) for pair in pairs]
    return prediction(joined(parts, weights), finite, sampled=False)


def checked_components(
    kernels: Sequence[Kernel], noises: Numbers, weights: Numbers | None
) -> tuple[Array, Array]:
    """The noises and the weights, as arrays."""
    if not isinstance(kernels, list | tuple) or not kernels:
        raise ValueError("kernels must be a list of at least one kernel.")
    for kernel in kernels:
        checks.instance("Each of kernels", kernel, Kernel, "a kernel from icljax.kernels")
    noises = checks.nonnegative("noises", noises, ndim=1)
    if noises.shape not in ((), (count := len(kernels),)):
        raise ValueError(f"noises must be one number, or {count}; got shape {noises.shape}.")
    return jnp.broadcast_to(noises, count), checks.weights(weights, count)
