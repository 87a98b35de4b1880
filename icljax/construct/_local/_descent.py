"""A local fit by gradient descent, after Ching et al. (arXiv 2601.15014)."""

import functools

import jax.numpy as jnp
from jax import Array

from icljax._core import depths
from icljax.construct import relu
from icljax.construct._local._solver import LocalProblem, LocalSolver
from icljax.model import Block, FeedForward, Loop, PerLayer, Tied, Transformer, concat


class LocalDescent(LocalSolver):
    """Every token carries the coefficients w. The head adds η·Σᵢ (rᵢ − w·fᵢ)·fᵢ to the velocity.

    The feed-forward step moves that into w, and keeps the share that the next step wants.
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
        """How many it takes, for eigenvalues in [lo, hi]."""
        return depths.descent(lo, hi, tolerance)

    def schedule(self, lo: Array, hi: Array, steps: int) -> tuple[Array, Array | None]:
        """The step size, or one for each step; and each step's momentum, if there is any."""
        return 2 / (lo + hi), None
