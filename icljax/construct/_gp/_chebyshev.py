"""Chebyshev iteration on the dual variables, and the schedule that it shares with momentum."""

import math

from jax import Array

from icljax._core import depths, schedules
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._solver import GPSolver
from icljax.model import Block, Loop, PerLayer, Skip, Tied, Transformer, concat


class GPChebyshev(GPSolver):
    """Chebyshev's steps on a ≈ A⁻¹t, with a second-order read-out. Every token updates

        vⱼ ← β·vⱼ + η·(tⱼ − σ²·aⱼ − Σᵢ κᵢⱼ·aᵢ) / Dⱼ,    aⱼ ← aⱼ + vⱼ.

    The first layer writes k and the last two read out, so there are depth − 3 steps.
    """

    name, options, least_depth = "chebyshev", ("spectrum", "step_size", "momentum"), 4

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        r = problem.registers("a_y", "a_k", "v_y", "v_k", "r_y", "r_k", "mean", "variance")
        t, a, v = concat(r.y, r.k), concat(r.a_y, r.a_k), concat(r.v_y, r.v_k)
        eta, beta = PerLayer("step_size"), PerLayer("momentum")
        step = Block(
            problem.preconditioned(r, -a, t - Tied("noise_variance") * a, eta * (a + v)),
            skips=[Skip(v, -v), Skip(beta * v, a + v)],
        )
        blocks = (Block(problem.column(r, r.k)), Loop(step, depth - 3), *problem.read_out(r))
        return problem.model(r, blocks, concat(r.mean, r.variance), **schedule(problem, depth - 3))

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        return 3 + steps(problem, math.sqrt(problem.shrinkage(tolerance)))


def schedule(problem: GPProblem, steps: int) -> dict[str, Array]:
    """The user's step sizes and momenta, or Chebyshev's."""
    given = {"step_size": problem.step_size, "momentum": problem.momentum}
    weights = schedules.given(steps, problem.noise.dtype, **given)
    if len(weights) == len(given):
        return weights
    lo, hi = problem.spectrum or schedules.within_reach(*problem.bounds(), steps)
    return dict(zip(given, schedules.chebyshev(lo, hi, steps), strict=True)) | weights


def steps(problem: GPProblem, shrink: float) -> int:
    """How many steps of `schedule` multiply the error by at most `shrink`."""
    if problem.spectrum:
        return depths.chebyshev(*depths.interval(problem.spectrum), shrink)
    lo, hi = depths.interval(problem.bounds())
    count = depths.chebyshev(lo, schedules.MARGIN * hi, shrink)
    while schedules.resolvable(count) > lo / hi:
        count += 1 + count // 100
    return count
