"""Least squares by whitening the inputs with Newton–Schulz steps.

    xⱼ ← 1.5a·xⱼ − 0.5a³·meanᵢ (xⱼ·xᵢ)·xᵢ

drives every singular value of X/√n in [√(lo/hi), 1] to 1. The least-squares prediction does not
change under a linear map of x, and for white inputs it is one step of gradient descent.
"""

import jax.numpy as jnp
from jax import Array

from icljax._core import checks, depths, schedules
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.model import Attention, Block, Embedding, Loop, PerLayer, Registers, Skip, Transformer


class LinearWhitening(LinearSolver):
    """Newton–Schulz steps that whiten the inputs, then one gradient step. It takes no ridge."""

    name, options, least_depth = "whitening", ("spectrum",), 2

    def build(self, problem: LinearProblem, depth: int) -> Transformer:
        if problem.penalized and checks.known(problem.ridge) != 0:
            raise ValueError(
                "Whitening makes the inputs' covariance the identity, which leaves no way to "
                "add a ridge. Use solver='newton_schulz', whose depth is also logarithmic."
            )
        dim, steps, hi = problem.dim, depth - 1, self.limit(problem)
        reach = schedules.reachable(schedules.whitening_step, steps, least=1e-7**0.5) ** 2
        lo = problem.spectrum[0] if problem.spectrum else hi * reach
        gain, needed = schedules.gains(schedules.whitening_step, jnp.sqrt(lo / hi), steps)
        weights = {
            "linear_gain": jnp.where(needed, 1.5 * gain - 1, 0),
            "cubic_gain": jnp.where(needed, 0.5 * gain**3, 0),
        }
        r = Registers(x=dim, y=1, fit=1)
        whiten = Block(
            Attention(r.x, r.x, -r.x, PerLayer("cubic_gain") * r.x, mean=True),
            Skip(r.x, PerLayer("linear_gain") * r.x),
        )
        predict = Block(Attention(r.x, r.x, r.y, r.fit, mean=True))
        embedding = Embedding(dim, x_scale=jnp.sqrt(hi))
        return Transformer(r, embedding, (Loop(whiten, steps), predict), r.fit, tied=weights)

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return 1 + depths.newton(schedules.whitening_step, 2, lo / hi, tolerance)

    def limit(self, problem: LinearProblem) -> Array:
        return problem.spectrum[1] if problem.spectrum else 16 * problem.dim + problem.ridge
