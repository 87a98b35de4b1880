"""A local fit by whitening its features."""

import math

import jax.numpy as jnp
import numpy as np

from icljax._core import schedules
from icljax.construct import relu
from icljax.construct._local._solver import LocalProblem, LocalSolver
from icljax.construct._local._target import LEAST_FLOOR
from icljax.model import Block, FeedForward, Loop, PerLayer, Transformer


class LocalWhitening(LocalSolver):
    """f ← 1.5a·(f − a²/(3n)·Σᵢ (f·fᵢ)·fᵢ) whitens the features, whose singular values are ≤ √n.

    The query's marker goes through the same linear maps, so that one more head reads off the fit.
    """

    name = "whitening"

    def build(self, problem: LocalProblem) -> Transformer:
        r, n, dtype = problem.registers(fit=1), problem.max_context, problem.bound.dtype
        floor = min(problem.tolerance, 0.01 * math.sqrt(problem.interior[0]))
        floor = max(floor, LEAST_FLOOR[dtype.itemsize])
        gains = jnp.array(_gains(floor, problem.tolerance ** (1 + problem.derivatives)), dtype)
        scale = relu.linear(r.f, PerLayer("linear_gain") * r.f)
        step = Block(
            problem.heads(r.f, r.f, -r.f, PerLayer("cubic_gain") * r.f),
            feed_forward=FeedForward(scale.hidden, scale.output),
        )
        last = Block(
            problem.heads(r.f, r.f, r.r, r.fit.times(1 / (n * problem.marker))),
            feed_forward=relu.clip(r.fit, r.out, r.one).layer(),
        )
        tied = {"cubic_gain": gains**2 / (3 * n), "linear_gain": 1.5 * gains - 1}
        return problem.model(r, [Loop(step, len(gains)), last], (floor, 1.0), True, **tied)


def _gains(floor: float, tolerance: float) -> list[float]:
    """The gains of the steps that take every singular value above `floor` to about 1."""
    gains = []
    while 1 - floor > max(tolerance / 100, 1e-15):
        gain, floor = schedules.whitening_step(floor, np)
        gains.append(float(gain))
    return gains
