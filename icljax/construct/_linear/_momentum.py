"""Gradient descent's layers with a constant momentum."""

from icljax._core import depths, schedules
from icljax._core.types import Numbers
from icljax.construct._linear._descent import LinearDescent
from icljax.construct._linear._solver import LinearProblem


class LinearMomentum(LinearDescent):
    """Polyak's heavy ball."""

    name, options = "momentum", ("spectrum", "step_size", "momentum", "preconditioner")

    def schedule(self, problem: LinearProblem, steps: int) -> dict[str, Numbers]:
        eta, beta = schedules.heavy_ball(*problem.spectrum) if problem.spectrum else (0.5, 0.5)
        return {"step_size": eta, "momentum": beta}

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return depths.heavy_ball(lo, hi, tolerance)
