"""The base class of the solvers for a GP."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.numerics import matmul
from icljax.construct._gp._bounds import rounding_decides
from icljax.construct._gp._problem import GPProblem
from icljax.construct._solver import Solver
from icljax.model import State, Transformer
from icljax.prompt import Prompt


class GPSolver(Solver):
    """The base of the solvers for `construct.gp`. A subclass defines `build`.

    The diagnostics work with no more code if the model keeps its iterates in the registers `a_y`
    and `a_k`, and ends with `problem.read_out`. Otherwise define `solution` too. It and `diverged`
    are given a prompt of one query and the last layer's registers, as `model.Target.diagnose` is,
    with 0 on the padding.

    With vector labels, these methods are called for one output at a time. They then see scalar
    labels, and that output's column of each register that `problem.registers` widened.
    """

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        """A model of `depth` layers, from `problem.model`. If it has no target, it is given one."""
        raise self._lacks("build(self, problem, depth)")

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        """The layers needed for an error of `tolerance`. `construct.gp_depth` calls it."""
        raise self._lacks("depth(self, problem, tolerance)")

    def solution(
        self, problem: GPProblem, prompt: Prompt, context: State, query: State
    ) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Estimates of A⁻¹y and A⁻¹k. Poor ones make the error bound loose, but never wrong."""
        if not {"a_y", "a_k"} <= context.keys():
            raise self._lacks("solution, and has no registers a_y and a_k to take it from")
        return context["a_y"][:, 0], context["a_k"][:, 0]

    def diverged(
        self,
        problem: GPProblem,
        prompt: Prompt,
        context: State,
        query: State,
        moments: Float[Array, " 2"],
    ) -> Bool[Array, ""]:
        """By default, whether the solution is further from the true one than 0 is, in A's norm.

        It is also true if rounding could move a moment by a few percent. The residuals are the
        model's own if it has the registers `r_y` and `r_k`, so that a model whose kernel was
        changed by training counts as inexact and not as diverged.
        """
        solution = self.solution(problem, prompt, context, query)
        stable = ~rounding_decides(problem.kernel, problem.noise, prompt, solution, moments[1])
        for name, a in zip("yk", solution, strict=True):
            t = context[name][:, 0]
            if f"r_{name}" in context:
                r = context[f"r_{name}"][:, 0]
            else:
                r = t - problem.noise**2 * a - problem.multiply(prompt, a)[0]
            along, tiny = matmul(a, t), jnp.finfo(a.dtype).tiny ** 0.5
            stable &= along + matmul(a, r) >= -0.01 * jnp.abs(along) - tiny
        return ~stable

    def unstable(
        self, problem: GPProblem, prompt: Prompt, run: Callable[[Array], State]
    ) -> Bool[Array, ""] | None:
        """As in `model.Target`, for a solver whose divergence is too slow for `diverged` to see."""
        return None
