"""Richardson's layers with Chebyshev's steps."""

from icljax.construct._gp._chebyshev import schedule, steps
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._richardson import GPRichardson, iteration
from icljax.model import PerLayer, Skip, Transformer, concat


class GPMomentum(GPRichardson):
    """Richardson's iteration with a velocity. Every token updates

        vⱼ ← β·vⱼ + η·(Σᵢ κᵢⱼ·(tᵢ − uᵢ) − σ²·uⱼ) / Dⱼ,    uⱼ ← uⱼ + vⱼ.

    Its error is first order, but it spends no layers on the read-out, which counts with few.
    """

    name, options = "momentum", ("spectrum", "step_size", "momentum")

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        r = problem.registers("u_y", "u_k", "v_y", "v_k")
        u, v = concat(r.u_y, r.u_k), concat(r.v_y, r.v_k)
        skips = [Skip(v, -v), Skip(PerLayer("momentum") * v, u + v)]
        return iteration(problem, depth, r, u + v, skips, schedule(problem, depth - 1))

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        return 1 + steps(problem, problem.shrinkage(tolerance))
