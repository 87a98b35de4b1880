"""The risk against a posterior, and the local polynomial baseline."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import icljax as icl
from icljax import priors, reference
from icljax._core.types import Numbers
from icljax.analysis import Estimate
from icljax.experiments._adapt._shared import NOISE


class Grid(NamedTuple):
    """The candidates of a local polynomial with Gaussian weights."""

    bandwidths: tuple[float, ...]
    ridges: tuple[float, ...]
    degrees: tuple[int, ...] = (0, 1, 2)
    periodic: bool = False  # fit on a circle of circumference 1


@functools.partial(jax.jit, static_argnums=0)
def cross_validated(grid: Grid, prompts: icl.Prompt) -> Array:
    """In each task, the candidate with the least leave-one-out error."""
    pairs = jnp.array(list(itertools.product(grid.bandwidths, grid.ridges)), prompts.dtype)

    def candidate(prompt: icl.Prompt, degree: int, pair: Array) -> tuple[Array, Array]:
        options: dict = {"kernel": "gaussian", "ridge": pair[1]}
        problem = degree, pair[0], prompt
        error = reference.cross_validation_error(*problem, **options)
        return error, reference.local_polynomial(*problem, **options).mean

    def wrapped(x: Array) -> Array:
        return jnp.hstack([jnp.cos(2 * jnp.pi * x), jnp.sin(2 * jnp.pi * x)]) / (2 * jnp.pi)

    def one(prompt: icl.Prompt) -> Array:
        if grid.periodic:
            prompt = prompt.replace(x=wrapped(prompt.x), query=wrapped(prompt.query))
        found = [jax.lax.map(functools.partial(candidate, prompt, d), pairs) for d in grid.degrees]
        errors, fits = map(jnp.concatenate, zip(*found, strict=True))
        return fits[jnp.argmin(errors)]

    return jax.lax.map(one, prompts)


def risk(fit: Numbers, best: priors.Posterior) -> Estimate:
    """The variance of f under `best`, plus the fit's squared distance from its mean.

    `best` is the posterior of the prior that drew the tasks. So this has the same mean as the
    squared error against f, and far less noise.
    """
    mean, variance = np.asarray(best.mean, float), np.asarray(best.variance, float)
    return Estimate(np.mean(variance - NOISE**2 + (np.asarray(fit) - mean) ** 2, axis=1))
