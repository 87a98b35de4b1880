"""A local fit by gradient descent, after Ching et al. (arXiv 2601.15014)."""

import functools

import jax.numpy as jnp
from jax import Array

from icljax._core import depths, limits, schedules
from icljax.construct import relu
from icljax.construct._local._solver import LocalProblem, LocalSolver
from icljax.model import Block, FeedForward, Loop, PerLayer, Tied, Transformer, concat


class LocalDescent(LocalSolver):
    """Gradient descent. Subclass it and define `steps` and `schedule` to try other step sizes.

    Every token carries the coefficients w. The head adds η·Σᵢ (rᵢ − w·fᵢ)·fᵢ to the velocity. The
    feed-forward step adds the velocity to w, and multiplies it by the next step's momentum.
    """

    name, options = "gd", ("density", "spectrum")

    def build(self, problem: LocalProblem) -> Transformer:
        lo, hi = problem.spectrum or (problem.interior[0] / 4, 2 * problem.interior[1])
        count = functools.partial(self.steps, lo, hi)
        if (steps := depths.for_tolerance(count, problem.tolerance, problem.derivatives)) >= 2**31:
            raise ValueError(f"That takes {steps:.1e} layers. Use solver='whitening'.")
        ends = jnp.array([lo, hi], problem.bound.dtype)
        step_size, momentum = self.schedule(ends[0], ends[1], steps)
        r = problem.registers(w=problem.count, velocity=problem.count)
        mass = problem.density * problem.bandwidth.prod()
        tied, output = {"step_size": step_size / (problem.max_context * mass)}, r.w - r.velocity
        if momentum is not None:
            tied["momentum"] = jnp.append(momentum[1:], 0 * momentum[0])
            output += PerLayer("momentum") * r.velocity
        eta = (PerLayer if step_size.ndim else Tied)("step_size")
        move = relu.linear(r.velocity, output)
        step = Block(
            problem.heads(concat(r.one, r.w), concat(r.r, -r.f), r.f, eta * r.velocity),
            feed_forward=FeedForward(move.hidden, move.output),
        )
        last = Block(feed_forward=relu.clip(r.w[0], r.out, r.one).layer())
        floor, ceiling = jnp.sqrt(ends * mass)
        return problem.model(r, [Loop(step, steps), last], (floor, ceiling), False, **tied)

    def steps(self, lo: float, hi: float, tolerance: float) -> int:
        """How many steps shrink the error by `tolerance`, for eigenvalues in [lo, hi]."""
        return depths.descent(lo, hi, tolerance)

    def schedule(self, lo: Array, hi: Array, steps: int) -> tuple[Array, Array | None]:
        """The step size, or one for each step; and each step's momentum, if there is any."""
        return 2 / (lo + hi), None


class LocalChebyshev(LocalDescent):
    """The step sizes and momenta whose error is the least over the window's spectrum."""

    name = "chebyshev"

    def steps(self, lo: float, hi: float, tolerance: float) -> int:
        return depths.chebyshev(lo, hi, tolerance)

    def schedule(self, lo: Array, hi: Array, steps: int) -> tuple[Array, Array]:
        job = f"A schedule of {steps:,} steps"
        limits.check_memory(job, 8 * steps * lo.dtype.itemsize, "Use solver='whitening'.")
        return schedules.chebyshev(lo, hi, steps)
