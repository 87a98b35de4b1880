"""The demo's data: three centuries of yearly sunspot counts."""

from importlib import resources
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PRNGKeyArray

import icljax as icl

HELD_OUT, YEARS = 77, np.arange(1700.0, 2009.0)


class Series(NamedTuple):
    """The labels are the square roots of the counts, standardised on the context."""

    task: icl.Task
    shift: float
    scale: float

    def counts(self, labels: ArrayLike) -> np.ndarray:
        return np.maximum(self.shift + self.scale * np.asarray(labels), 0) ** 2


def load() -> Series:
    """The queries are `HELD_OUT` years, drawn at random."""
    with resources.files(__package__).joinpath("sunspots.csv").open(encoding="utf-8") as file:
        years, counts = np.random.default_rng(0).permutation(np.loadtxt(file, delimiter=",")).T
    roots = np.sqrt(counts)
    shift, scale = roots[HELD_OUT:].mean(), roots[HELD_OUT:].std()
    y = (roots - shift) / scale
    prompt = icl.Prompt(years[HELD_OUT:], y[HELD_OUT:], years[:HELD_OUT])
    return Series(icl.Task(prompt, y[:HELD_OUT]), shift, scale)


def distinct_years(key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    """A prior's `inputs`."""
    return jax.random.choice(key, jnp.asarray(YEARS, dtype), shape, replace=False)
