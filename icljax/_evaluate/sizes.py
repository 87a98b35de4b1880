"""Refusing a run or an evaluation that is too large, before any of it is computed."""

from collections.abc import Sequence

import jax

from icljax._core import checks, hardware, limits
from icljax._core.types import Context, PyTree
from icljax.priors import context_range

_PROMPTS = 8  # an evaluation or one step of training may be as much work as this many prompts
_STEPS, _POINTS = (10**9, "steps"), (10**7, "points")
_LIMITS = {
    "steps": _STEPS,
    "steps_per_dispatch": _STEPS,
    "batch_size": (10**7, "tasks a step"),
    "tasks": (10**8, "tasks"),
    "evaluate_tasks": (10**8, "tasks"),
    "context": _POINTS,
    "queries": _POINTS,
    "dim": (10**6, "dimensions"),
}


def count(name: str, value: object, minimum: int = 1, owner: str = "") -> int:
    """Checks an integer against the limit for its name."""
    number, (most, unit) = checks.integer(owner + name, value, minimum), _LIMITS[name]
    limits.check_count(f"{owner}{name}={number}", number, unit, most, "Lower it.")
    return number


def context(value: Context) -> tuple[int, int]:
    shortest, longest = context_range(value)
    return shortest, count("context", longest, 0)


def nbytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_program(
    job: str,
    traced: jax.stages.Traced,
    devices: Sequence[jax.Device],
    advice: str,
    besides: int = 0,
) -> None:
    """Refuses a program that is too much work for each device, or would not fit beside `besides`.

    A run's steps are in a loop of no fixed length, so only one of them is counted.
    """
    if jax.config.values["jax_disable_jit"]:
        return
    with hardware.using(devices=tuple(devices)):
        limits.check_work(job, [traced], advice, _PROMPTS)
    # A host's CPU devices share its memory.
    sharing = sum(d.platform == "cpu" and d.process_index == jax.process_index() for d in devices)
    limits.check_buffers(job, traced, advice, max(sharing, 1), besides)
