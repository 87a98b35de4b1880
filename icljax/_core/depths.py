"""How many steps multiply an iteration's error by `shrink`, for eigenvalues in [lo, hi]."""

import math
from collections.abc import Callable

import jax
import numpy as np

from icljax._core import checks, schedules
from icljax._core.types import Numbers


def geometric(rate: float, shrink: float) -> int:
    if rate >= 1:
        raise ValueError("The condition number is beyond float64, so no depth is enough.")
    return max(1, math.ceil(math.log(shrink) / math.log(rate))) if rate > 0 else 1


def descent(lo: float, hi: float, shrink: float) -> int:
    return geometric((hi - lo) / (hi + lo), shrink)


def chebyshev(lo: float, hi: float, shrink: float) -> int:
    return geometric(_accelerated_rate(lo, hi), shrink / 2)


def heavy_ball(lo: float, hi: float, shrink: float) -> int:
    """At the ends of the interval the error is about k·rateᵏ, so this iterates to find k."""
    rate, steps = _accelerated_rate(lo, hi), 1
    while (more := geometric(rate, shrink / (1 + steps * (1 + rate)))) > steps:
        steps = more
    return steps


def newton(step: Callable, power: int, ratio: float, shrink: float) -> int:
    """For a `step` of `schedules`, which acts on the eigenvalues' `power`th roots."""
    floor, steps = ratio ** (1 / power), 0
    while steps == 0 or 1 - floor**power > max(shrink, 1e-14):
        floor, steps = step(floor, np)[1], steps + 1
    return steps


def gram_schmidt(lo: float, hi: float, shrink: float, n: int) -> int:
    """A rule fitted to the slowest problems that we have tried, since we have no proof of the rate.

    Those had up to 2,048 points. Each doubling of the condition number costs about a step, or more
    on a long context, and the last steps each double the digits. After n steps it is exact.
    """
    per_doubling, last = max(0.7, math.log2(n) / 4 - 1), math.log2(max(4, -math.log(shrink))) - 1
    return min(n, math.ceil(per_doubling * math.log2(hi / lo) + last))


def for_tolerance(depth: Callable[[float], int], tolerance: float, derivatives: bool) -> int:
    """`depth(tolerance)`, or with `derivatives` a depth at which those are as accurate.

    After k steps the error is a polynomial of degree k in the eigenvalues, whose slope is at most
    2k² times its size (Markov's inequality). Newton's steps reach a far higher degree, but one more
    of them squares the error.
    """
    values = depth(tolerance := number("tolerance", tolerance))
    return max(depth(tolerance / (2 * values**2)), values + 1) if derivatives else values


def interval(spectrum: Numbers) -> tuple[float, float]:
    """Reads a `spectrum=(lo, hi)` argument that sets a depth, and so cannot be traced."""
    with jax.ensure_compile_time_eval():  # so that plain numbers stay known under jit
        lo, hi = schedules.interval(spectrum, np.dtype(np.float32))
    return number("spectrum", lo), number("spectrum", hi)


def number(name: str, value: Numbers) -> float:
    checks.positive(name, value)
    if (concrete := checks.known(value)) is None:
        raise ValueError(f"A depth is a shape, so {name} cannot be traced. Call this outside jit.")
    return float(concrete)


def _accelerated_rate(lo: float, hi: float) -> float:
    return (math.sqrt(hi) - math.sqrt(lo)) / (math.sqrt(hi) + math.sqrt(lo))
