"""Least squares by Newton–Schulz steps, in a depth that is logarithmic in the condition number."""

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks, depths, schedules
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.model import Attention, Block, Loop, Map, PerLayer, Registers, Skip, Transformer


class _Newton(LinearSolver):
    """A solver that takes one step a layer, and predicts in its last layer.

    Its embedding scales x so that H has eigenvalues of at most 1, which the steps need.
    """

    options, least_depth = ("spectrum",), 2

    def limit(self, problem: LinearProblem) -> Array:
        return problem.spectrum[1] if problem.spectrum else 16 * problem.dim + problem.ridge

    def _spectrum(self, problem: LinearProblem, ratio: float) -> tuple[Array, Array]:
        """The user's (lo, hi), or by default the limit and `ratio` times the limit."""
        return problem.spectrum or (self.limit(problem) * ratio, self.limit(problem))

    def _model(
        self, problem: LinearProblem, r: Registers, blocks: tuple, tied: dict
    ) -> Transformer:
        embedding = problem.embedding().replace(x_scale=jnp.sqrt(self.limit(problem)))
        return Transformer(r, embedding, blocks, r.fit, tied=tied)


class LinearWhitening(_Newton):
    """Whitens the inputs, then takes one gradient step. It takes no ridge.

        xⱼ ← 1.5a·xⱼ − 0.5a³·meanᵢ (xⱼ·xᵢ)·xᵢ

    drives every singular value of X/√n in [√(lo/hi), 1] to 1. The least-squares prediction does not
    change under a linear map of x, and for white inputs it is one step of gradient descent.
    """

    name = "whitening"

    def build(self, problem: LinearProblem, depth: int) -> Transformer:
        if problem.penalized and checks.known(problem.ridge) != 0:
            raise ValueError(
                "Whitening makes the inputs' covariance the identity, which leaves no way to "
                "add a ridge. Use solver='newton_schulz', whose depth is also logarithmic."
            )
        rule, steps = schedules.whitening_step, depth - 1
        lo, hi = self._spectrum(problem, schedules.reachable(rule, steps, least=1e-7**0.5) ** 2)
        a, needed = schedules.gains(rule, jnp.sqrt(lo / hi), steps)
        r = Registers(x=problem.dim, y=problem.outputs, fit=problem.outputs)
        whiten = Block(
            Attention(r.x, r.x, -r.x, PerLayer("cubic_gain") * r.x, mean=True),
            Skip(r.x, PerLayer("linear_gain") * r.x),
        )
        blocks = Loop(whiten, steps), Block(Attention(r.x, r.x, r.y, r.fit, mean=True))
        gains = _where_needed(needed, linear_gain=1.5 * a - 1, cubic_gain=0.5 * a**3)
        return self._model(problem, r, blocks, gains)

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return 1 + depths.newton(schedules.whitening_step, 2, lo / hi, tolerance)


class LinearNewtonSchulz(_Newton):
    """Newton's iteration for the inverse of H, P ← a·P·(2 − a·H·P).

    Write H = C + λ, where C = XᵀX/n. Every P is a polynomial in C, so H·P = α + C·B for a number α
    and another polynomial B. Tokens hold zⱼ = P·xⱼ and bⱼ = B·xⱼ, and since
    meanᵢ (v·xᵢ)·bᵢ = B·C·v, a step is

        zⱼ ← a(2 − aα)·zⱼ − a²·meanᵢ (zⱼ·xᵢ)·bᵢ
        bⱼ ← a(2 − 2aα)·bⱼ − a²·meanᵢ (bⱼ·xᵢ)·bᵢ,    α ← aα·(2 − aα).

    The registers store z − x and b − x, so that both start at zero with P = B = I and α = λ.
    """

    name = "newton_schulz"

    def build(self, problem: LinearProblem, depth: int) -> Transformer:
        rule, steps = schedules.newton_step, depth - 1
        lo, hi = self._spectrum(problem, schedules.reachable(rule, steps, least=1e-5))
        dim, outputs, floor = problem.dim, problem.outputs, jnp.maximum(lo, problem.ridge) / hi
        r = Registers(x=dim, y=outputs, z=dim, b=dim, fit=outputs)
        loop, gains = inverting(r.x, r.z, r.b, problem.ridge / hi, floor, steps, mean=True)
        last = Block(Attention(r.x + r.z, r.x, r.y, r.fit, mean=True))
        return self._model(problem, r, (loop, last), gains)

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return 1 + depths.newton(schedules.newton_step, 1, lo / hi, tolerance)


def inverting(
    x: Map, z: Map, b: Map, ridge: Array, floor: Array, steps: int, mean: bool
) -> tuple[Loop, dict[str, Array]]:
    """The loop of `LinearNewtonSchulz` and its weights, for eigenvalues of H in [floor, 1].

    It leaves H⁻¹x − x in the register `z`. Without `mean`, H holds a sum over the context.
    """
    a, needed = schedules.gains(schedules.newton_step, floor, steps)

    def advance(alpha: Array, a: Array) -> tuple[Array, Array]:
        return a * alpha * (2 - a * alpha), alpha

    _, alpha = jax.lax.scan(advance, ridge, a)
    quadratic = PerLayer("quadratic_gain")
    step = Block(
        [Attention(x + each, x, -(x + b), quadratic * each, mean=mean) for each in (z, b)],
        [Skip(x + z, PerLayer("z_gain") * z), Skip(x + b, PerLayer("b_gain") * b)],
    )
    gains = {"z_gain": a * (2 - a * alpha) - 1, "b_gain": a * (2 - 2 * a * alpha) - 1}
    return Loop(step, steps), _where_needed(needed, **gains, quadratic_gain=a**2)


def _where_needed(needed: Array, **gains: Array) -> dict[str, Array]:
    """The layers whose steps are not `needed` get gains of 0, so they change nothing."""
    return {name: jnp.where(needed, gain, 0) for name, gain in gains.items()}
