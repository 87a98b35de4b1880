"""Refusing a run or an evaluation that is too large, before any of it is computed."""

from collections.abc import Sequence

import jax

from icljax._core import checks, cores, hardware, limits, memory
from icljax._core.types import Context, PyTree
from icljax.priors import context_range

_PROMPTS = 8  # an evaluation or one step of training may be as much work as this many prompts
# The largest value of each size that a run names, and what it counts.
_LIMITS = {
    "steps": (10**9, "steps"),
    "steps_per_dispatch": (10**9, "steps"),
    "batch_size": (10**7, "tasks a step"),
    "tasks": (10**8, "tasks"),
    "evaluate_tasks": (10**8, "tasks"),
    "context": (10**7, "points"),
    "queries": (10**7, "points"),
    "dim": (10**6, "dimensions"),
}


def count(name: str, value: object, minimum: int = 1) -> int:
    """Checks an integer against the limit for the last word of its name."""
    number, (most, unit) = checks.integer(name, value, minimum), _LIMITS[name.split()[-1]]
    limits.check_count(f"{name}={number}", number, unit, most, "Lower it.")
    return number


def context(value: Context) -> tuple[int, int]:
    shortest, longest = context_range(value)
    return shortest, count("context", longest, 0)


def nbytes(tree: PyTree) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def check_program(
    job: str,
    traced: jax.stages.Traced,
    devices: Sequence[jax.Device],
    advice: str,
    besides: int = 0,
) -> None:
    """Refuses a program that is too much work for a device, or would not fit in its memory.

    `besides` is the bytes that are in use already. Of a training run, only one step is counted.
    """
    if jax.config.values["jax_disable_jit"]:
        return
    with hardware.using(devices=tuple(devices)):
        limits.check_work(job, [traced], advice, _PROMPTS)
    cores.check_shareable(traced.jaxpr.jaxpr, devices)
    if cores.are_hidden(devices):
        besides += memory.available() - cores.spare_bytes()
    limits.check_buffers(job, traced, advice, max(cores.on_this_cpu(devices), 1), besides)
