"""Calculations that the diagnostics of several constructions share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.scores import Rule, attend
from icljax.distributions import Diagnostics
from icljax.kernels import Kernel, Linear
from icljax.model import State
from icljax.prompt import Prompt, keep


def is_per_output(register: str) -> bool:
    """Whether a register of this name has a column for each output."""
    return register in ("y", "mean", "fit") or register.endswith("_y")


def diagnose_outputs(
    diagnose: Callable[[Prompt, State, State, Array], Diagnostics],
    prompt: Prompt,
    context: State,
    query: State,
    readout: Array,
) -> Diagnostics:
    """Applies a `Target.diagnose` for scalar labels to each output's own columns.

    What does not depend on the labels is computed once for them all.
    """
    if (count := prompt.outputs) == 1:
        return diagnose(prompt, context, query, readout)

    def one(j: Array) -> Diagnostics:
        states = (_columns(state, j, count) for state in (context, query))
        own = readout.reshape(-1, count)[:, j]
        return diagnose(prompt.replace(y=prompt.y[:, j]), next(states), next(states), own)

    return jax.vmap(one)(jnp.arange(count))


def first_output(
    prompt: Prompt, run: Callable[[Array], State]
) -> tuple[Prompt, Callable[[Array], State]]:
    """The arguments of `Target.unstable`, for scalar labels. The outputs share their steps."""
    if (count := prompt.outputs) == 1:
        return prompt, run

    def alike(labels: Array) -> State:
        return _columns(run(jnp.tile(labels[:, None], (1, count))), 0, count)

    return prompt.replace(y=prompt.y[:, 0]), alike


def _columns(state: State, j: Array | int, count: int) -> State:
    own = (name for name, a in state.items() if is_per_output(name) and a.shape[-1] == count)
    return state | {name: state[name][..., j][..., None] for name in own}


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
