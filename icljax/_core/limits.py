"""Refusing a job that cannot finish, before any of it runs. See docs/reference/limits.md."""

import functools
import math
import os
from collections.abc import Callable, Hashable, Sequence

import jax

from icljax._core import cost, hardware, memory
from icljax._core.types import PyTree

_OVERRIDE = "ICLJAX_NO_LIMITS"
_MOST_ON_A_CPU, _MOST_ON_AN_ACCELERATOR = 2**46, 2**55  # operations on one prompt
_SMALL = 2**31  # operations that take too little time and memory to be worth a check


def check_memory(job: str, needed: float, advice: str) -> None:
    """Refuses a job whose arrays alone, `needed` bytes of them, are more than it may use."""
    if needed > (have := _memory()):
        _refuse(f"{job} needs about {_size(needed)}, and {_size(have)} is available.", advice)


def check_count(job: str, count: float, unit: str, most: float, advice: str) -> None:
    """Refuses a job that would fit in memory, but run for hours."""
    if count > most:
        _refuse(f"{job} takes {_count(count)} {unit}, and the limit is {_count(most)}.", advice)


def check_work(
    job: str, programs: Sequence[jax.stages.Traced], advice: str, times: int = 1
) -> None:
    """Refuses programs that together would pass `times` the limit on one prompt's operations."""
    costs = [cost.Cost(), *(cost.live(program.jaxpr.jaxpr) for program in programs)]
    check_memory(job, max(each.bytes for each in costs), advice)
    most = _MOST_ON_A_CPU if hardware.device().platform == "cpu" else _MOST_ON_AN_ACCELERATOR
    check_count(job, sum(each.operations for each in costs), "operations", times * most, advice)


def check_buffers(
    job: str, program: jax.stages.Traced, advice: str, copies: int = 1, besides: int = 0
) -> None:
    """Compiles a program, and refuses it if `copies` of its buffers and `besides` would not fit.

    JAX keeps the compiled program for the call that follows.
    """
    if used := program.lower().compile().memory_analysis():
        each = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
        check_memory(job, (each - used.alias_size_in_bytes) * copies + besides, advice)


def call(job: str, advice: str, function: jax.stages.Wrapped, *arguments: PyTree) -> PyTree:
    """Calls a jitted function, unless it is too much work or will not fit in memory."""
    if not jax.config.values["jax_disable_jit"]:
        check_work(job, [program := function.trace(*arguments)], advice)
        if not hardware.any_traced(arguments, program.jaxpr.consts):
            check_buffers(job, program, advice)
    return function(*arguments)


def call_often(
    describe: Callable[[], tuple[str, str]],
    function: jax.stages.Wrapped,
    arrays: tuple,
    *options: Hashable,
) -> PyTree:
    """As `call`, for a function that is called so often that the checks would slow it down.

    A small job skips them, and `jit` remembers by its shapes that it is small. `describe` gives the
    job and the advice. The function takes the arrays, and then the static options.
    """
    if jax.config.values["jax_disable_jit"]:
        return function(*arrays, *options)
    result = _call_if_small(function, arrays, options)
    return call(*describe(), function, *arrays, *options) if result is None else result


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def _call_if_small(function: jax.stages.Wrapped, arrays: tuple, options: tuple) -> PyTree:
    program = function.trace(*arrays, *options).jaxpr.jaxpr
    return function(*arrays, *options) if cost.of(program).operations <= _SMALL else None


def _refuse(reason: str, advice: str) -> None:
    if not os.environ.get(_OVERRIDE):
        raise ValueError(f"{reason} {advice} To try anyway, set {_OVERRIDE}=1.")


def _memory() -> int:
    own = (hardware.default_device().memory_stats() or {}).get("bytes_limit")
    return own or memory.available()


def _size(size: float) -> str:
    return f"{_count(size // 10**9)} GB" if size >= 10**10 else f"{size / 10**9:.2g} GB"


def _count(count: float) -> str:
    if count < 10**13:
        return f"{int(count):,}"
    power = int(math.log10(count))  # a Python integer may be too large for a float
    return f"{count / 10**power:.1f}e{power}"
