"""Richardson iteration on the fitted values, after Kang, Lee and Cheng (arXiv 2605.26713)."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import depths, schedules
from icljax._core.numerics import divide, epsilon
from icljax.construct._diagnosis import grew
from icljax.construct._gp import _chebyshev
from icljax.construct._gp._bounds import rounding_decides
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._solver import GPSolver
from icljax.kernels import Linear
from icljax.model import (
    Block,
    Loop,
    Map,
    PerLayer,
    Registers,
    Skip,
    State,
    Tied,
    Transformer,
    concat,
)
from icljax.prompt import Prompt, keep


class GPRichardson(GPSolver):
    """The construction of Kang, Lee and Cheng (arXiv 2605.26713). Every token updates

        uⱼ ← uⱼ + η·(Σᵢ κᵢⱼ·(tᵢ − uᵢ) − σ²·uⱼ) / Dⱼ,

    and the query's u tends to kᵀA⁻¹t. The first layer writes k, so there are depth − 1 steps.
    """

    name, least_depth = "richardson", 2
    options: ClassVar[tuple[str, ...]] = ("spectrum", "step_size", "self_weight")

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        r = problem.registers("u_y", "u_k")
        step_size = _step_size(problem) if problem.step_size is None else problem.step_size
        weights = schedules.given(depth - 1, problem.noise.dtype, step_size=step_size)
        return _model(problem, depth, r, concat(r.u_y, r.u_k), [], weights)

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        lo, hi = depths.interval(problem.spectrum or problem.bounds())
        rate = (hi - lo) / (hi + lo) if problem.spectrum else 1 - lo / hi
        return 1 + depths.geometric(rate, problem.shrinkage(tolerance))

    def solution(
        self, problem: GPProblem, prompt: Prompt, context: State, query: State
    ) -> tuple[Array, Array]:
        """At the fixed point u = K·a, so t − u = σ²·a."""
        k, s2 = problem.kernel(prompt.x, prompt.query), problem.noise**2
        return (prompt.y - context["u_y"][:, 0]) / s2, (k - context["u_k"])[:, 0] / s2

    def diverged(
        self, problem: GPProblem, prompt: Prompt, context: State, query: State, moments: Array
    ) -> Array:
        # Its `solution` is far too large until it converges, so the test of rounding gets zeros.
        norm, zero = jnp.linalg.norm, jnp.zeros_like(prompt.y)
        stable = ~rounding_decides(problem.kernel, problem.noise, prompt, (zero, zero), zero[0])
        for t in ("y", "k"):
            stable &= norm(context[t] - context[f"u_{t}"]) <= 3 * norm(context[t]) + 1e-15
        if not problem.self_weight:  # the query's row diverges alone; kᵀA⁻¹k is at most ‖k‖²/σ²
            prior = problem.kernel.diagonal(prompt.query)[0] + problem.noise**2
            limit = 2 * (norm(context["k"]) / problem.noise) ** 2 + 4 * epsilon(prior) * prior
            stable &= jnp.abs(prior - moments[1]) <= limit
        return ~stable

    def unstable(self, problem: GPProblem, prompt: Prompt, run: Callable[[Array], State]) -> Array:
        """Runs with the top eigenvector as the labels, where too large a step shows at once."""
        kept = keep(prompt)

        def power_step(_: int, vector: Array) -> Array:
            (vector,) = problem.multiply(prompt, vector)
            return divide(vector, jnp.linalg.norm(vector))

        labels = kept.astype(prompt.dtype)  # the top eigenvector, if each row sums to 1
        if not problem.normalized:
            start = jnp.where(kept, 2 + jnp.cos(jnp.cumsum(labels) ** 2), 0)
            steps = 64 if type(problem.kernel) is Linear else 8  # a linear kernel's are cheap
            labels = jax.lax.fori_loop(0, steps, power_step, start)
        return grew(prompt.replace(y=labels), run(labels)["u_y"], 1.01)


class GPMomentum(GPRichardson):
    """Richardson's iteration with a velocity. Every token updates

        vⱼ ← β·vⱼ + η·(Σᵢ κᵢⱼ·(tᵢ − uᵢ) − σ²·uⱼ) / Dⱼ,    uⱼ ← uⱼ + vⱼ.

    The steps are Chebyshev's. The error is of first order, where the "chebyshev" solver's is of
    second order, but no layers go to a read-out, which helps a very shallow model.
    """

    name, options = "momentum", ("spectrum", "step_size", "momentum")

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        r = problem.registers("u_y", "u_k", "v_y", "v_k")
        u, v = concat(r.u_y, r.u_k), concat(r.v_y, r.v_k)
        skips = [Skip(v, -v), Skip(PerLayer("momentum") * v, u + v)]
        return _model(problem, depth, r, u + v, skips, _chebyshev.schedule(problem, depth - 1))

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        return 1 + _chebyshev.steps(problem, problem.shrinkage(tolerance))


def _model(
    problem: GPProblem,
    depth: int,
    r: Registers,
    moves: Map,
    skips: list[Skip],
    weights: dict[str, Array],
) -> Transformer:
    """The layers of both solvers. Each adds its step to `moves`, and applies the `skips`."""
    t, u = concat(r.y, r.k), concat(r.u_y, r.u_k)
    own, output = -(Tied("noise_variance") * u), PerLayer("step_size") * moves
    step = Block(problem.preconditioned(r, t - u, own, output), skips)
    blocks = (Block(problem.column(r, r.k)), Loop(step, depth - 1))
    return problem.model(r, blocks, concat(r.u_y, problem.prior_variance(r) - r.u_k), **weights)


def _step_size(problem: GPProblem) -> Array:
    if problem.spectrum:
        return 2 / (problem.spectrum[0] + problem.spectrum[1])
    if not problem.normalized:
        return 1 / problem.bounds()[1]
    if problem.self_weight:
        return jnp.ones_like(problem.noise)
    return 1 / (1 + problem.noise**2 / problem.kernel.peak(problem.dim))
