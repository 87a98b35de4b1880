"""Calculations that the diagnostics of several constructions share."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.scores import Rule, attend
from icljax.kernels import Kernel, Linear
from icljax.prompt import Prompt, keep


def grew(prompt: Prompt, fit: Float[Array, "n 1"], factor: float) -> Bool[Array, ""]:
    """Whether a fit is `factor` times further from the labels than the zero that it started at."""
    start, end = (jnp.where(keep(prompt), e, 0) for e in (prompt.y, prompt.y - fit[:, 0]))
    return ~(jnp.linalg.norm(end) <= factor * jnp.linalg.norm(start))


def kernel_times(kernel: Kernel, prompt: Prompt, *columns: Array) -> tuple[Array, ...]:
    """The context's kernel matrix times each array of columns, without storing that matrix."""
    q, rule = prompt.x, Rule("kernel", kernel)
    if type(kernel) is Linear:
        variance = checks.per_dimension("variance", kernel.variance, prompt.dim)
        q, rule = q * variance[None], Rule("linear")
    return attend(rule, q, prompt.x, columns, mask=prompt.mask)
