"""The depth at which a construction reaches a tolerance."""

import math
from typing import Any

import numpy as np

from icljax._core import checks, schedules
from icljax.construct._gp._build import SOLVERS, bounds, choose_attention
from icljax.construct._linear._build import OPTIONS
from icljax.kernels import Kernel


def gp_depth(
    kernel: Kernel,
    noise: Any,
    max_context: int,
    tolerance: float,
    *,
    attention: str | None = None,
    solver: str = "chebyshev",
    spectrum: Any = None,
) -> int:
    """A depth at which `gp`, given the same arguments, errs by at most `tolerance`.

    It takes the worst spectrum that `max_context` points allow, and labels of the size that the
    prior draws (yᵀA⁻¹y ≈ n), so most prompts need less. Rounding is left out. For a kernel with
    a linear part, `tolerance` is in units of the prior's standard deviation at the query.

    >>> icl.construct.gp_depth(icl.kernels.RBF(0.8), noise=0.2, max_context=128, tolerance=1e-3)
    180
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    checks.one_of("solver", solver, SOLVERS)
    normalized = choose_attention(kernel, attention) in ("normalized", "softmax")
    n, noise = checks.integer("max_context", max_context), checks.positive("noise", noise)
    lo, hi = interval(bounds(kernel, noise, n, normalized) if spectrum is None else spectrum)
    deviation = 1.0 if kernel._peak() is None else math.sqrt(kernel._peak())
    shrink = number("tolerance", tolerance) / (deviation * max(deviation, math.sqrt(n)))
    shrink = math.sqrt(shrink) if solver == "chebyshev" else shrink  # its read-out squares errors
    if solver == "richardson":
        steps = _geometric(1 - lo / hi if spectrum is None else (hi - lo) / (hi + lo), shrink)
    elif spectrum is not None:
        steps = _chebyshev(lo, hi, shrink)
    else:
        steps = _chebyshev(lo, schedules.MARGIN * hi, shrink)
        while schedules.resolvable(steps) > lo / hi:
            steps += 1 + steps // 100
    return steps + SOLVERS[solver].OVERHEAD


def least_squares_depth(spectrum: Any, tolerance: float, *, solver: str = "gd") -> int:
    """A depth at which `least_squares` shrinks the error in w by the factor `tolerance`.

    It holds for every context whose eigenvalues lie in `spectrum`. Rounding is left out.

    >>> [icl.construct.least_squares_depth((1e-4, 1), 1e-6, solver=s) for s in ("gd", "whitening")]
    [69078, 9]
    """
    checks.one_of("solver", solver, OPTIONS)
    (lo, hi), shrink = interval(spectrum), number("tolerance", tolerance)
    if solver in ("gd", "chebyshev"):
        return first_order_steps(solver, lo, hi, shrink)
    if solver == "momentum":  # a double root at the interval's ends adds a linear factor
        rate, steps = _accelerated_rate(lo, hi), 1
        while (more := _geometric(rate, shrink / (1 + steps * (1 + rate)))) > steps:
            steps = more
        return steps
    step, power = (schedules.newton_step, 1)
    if solver == "whitening":
        step, power = schedules.whitening_step, 2
    floor, steps = (lo / hi) ** (1 / power), 0
    while steps == 0 or 1 - floor**power > max(shrink, 1e-14):
        floor, steps = step(floor, np)[1], steps + 1
    return steps + 1


def first_order_steps(solver: str, lo: float, hi: float, shrink: float) -> int:
    if solver == "gd":
        return _geometric((hi - lo) / (hi + lo), shrink)
    return _chebyshev(lo, hi, shrink)


def _geometric(rate: float, shrink: float) -> int:
    if rate >= 1:
        raise ValueError("The condition number is beyond float64, so no depth is enough.")
    return max(1, math.ceil(math.log(shrink) / math.log(rate))) if rate > 0 else 1


def _accelerated_rate(lo: float, hi: float) -> float:
    return (math.sqrt(hi) - math.sqrt(lo)) / (math.sqrt(hi) + math.sqrt(lo))


def _chebyshev(lo: float, hi: float, shrink: float) -> int:
    return _geometric(_accelerated_rate(lo, hi), shrink / 2)


def interval(spectrum: Any) -> tuple[float, float]:
    lo, hi = schedules.interval(spectrum, np.dtype(np.float32))
    return number("spectrum", lo), number("spectrum", hi)


def number(name: str, value: Any) -> float:
    checks.positive(name, value)
    if (concrete := checks.known(value)) is None:
        raise ValueError(f"A depth is a shape, so {name} cannot be traced. Call this outside jit.")
    return float(concrete)
