"""A local fit by gradient descent's layers, with Chebyshev's steps."""

from jax import Array

from icljax._core import depths, limits, schedules
from icljax.construct._local._descent import LocalDescent


class LocalChebyshev(LocalDescent):
    """The step sizes and momenta whose error is the least over the window's spectrum."""

    name = "chebyshev"

    def steps(self, lo: float, hi: float, tolerance: float) -> int:
        return depths.chebyshev(lo, hi, tolerance)

    def schedule(self, lo: Array, hi: Array, steps: int) -> tuple[Array, Array]:
        job = f"A schedule of {steps:,} steps"
        limits.check_memory(job, 8 * steps * lo.dtype.itemsize, "Use solver='whitening'.")
        return schedules.chebyshev(lo, hi, steps)
