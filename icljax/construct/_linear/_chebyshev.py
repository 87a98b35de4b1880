"""Gradient descent's layers with Chebyshev's steps."""

from icljax._core import depths, schedules
from icljax._core.types import Numbers
from icljax.construct._linear._descent import LinearDescent
from icljax.construct._linear._solver import LinearProblem


class LinearChebyshev(LinearDescent):
    """The step sizes and momenta whose error is the least over the whole `spectrum`."""

    name, options = "chebyshev", ("spectrum", "preconditioner")

    def schedule(self, problem: LinearProblem, steps: int) -> dict[str, Numbers]:
        if problem.spectrum is None:
            raise ValueError(
                "Chebyshev steps need spectrum=(lo, hi), bounds on the eigenvalues of "
                "XᵀX/n + ridge·I."
            )
        eta, beta = schedules.chebyshev(*problem.spectrum, steps)
        return {"step_size": eta, "momentum": beta}

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return depths.chebyshev(lo, hi, tolerance)
