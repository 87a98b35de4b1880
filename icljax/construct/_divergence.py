"""The test for divergence that the first-order solvers share."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax.prompt import Prompt, keep


def grew(prompt: Prompt, fit: Float[Array, "n 1"], factor: float) -> Bool[Array, ""]:
    """Whether a fit is `factor` times further from the labels than the zero that it started at."""
    start, end = (jnp.where(keep(prompt), e, 0) for e in (prompt.y, prompt.y - fit[:, 0]))
    return ~(jnp.linalg.norm(end) <= factor * jnp.linalg.norm(start))
