"""Ridge regression by Newton's iteration for the inverse, P ← a·P·(2 − a·H·P).

Scale x so that H = C + λ has eigenvalues of at most 1, where C = XᵀX/n. Every P is a polynomial
in C, so H·P = α + C·B for a number α and another polynomial B. Tokens hold zⱼ = P·xⱼ and
bⱼ = B·xⱼ, and since meanᵢ (v·xᵢ)·bᵢ = B·C·v, a step is

    zⱼ ← a(2 − aα)·zⱼ − a²·meanᵢ (zⱼ·xᵢ)·bᵢ
    bⱼ ← a(2 − 2aα)·bⱼ − a²·meanᵢ (bⱼ·xᵢ)·bᵢ,    α ← aα·(2 − aα).

The registers store z − x and b − x, so that both start at zero with P = B = I and α = λ.
"""

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import depths, schedules
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.model import Attention, Block, Embedding, Loop, PerLayer, Registers, Skip, Transformer


class LinearNewtonSchulz(LinearSolver):
    """Newton's iteration for the inverse of H, at one step a layer, then one layer to apply it."""

    name, options, least_depth = "newton_schulz", ("spectrum",), 2

    def build(self, problem: LinearProblem, depth: int) -> Transformer:
        dim, ridge, steps, hi = problem.dim, problem.ridge, depth - 1, self.limit(problem)
        reach = schedules.reachable(schedules.newton_step, steps, least=1e-5)
        lo = problem.spectrum[0] if problem.spectrum else hi * reach
        gain, needed = schedules.gains(schedules.newton_step, jnp.maximum(lo, ridge) / hi, steps)

        def advance(alpha: Array, a: Array) -> tuple[Array, Array]:
            return a * alpha * (2 - a * alpha), alpha

        alpha = jax.lax.scan(advance, ridge / hi, gain)[1]
        weights = {
            "z_gain": jnp.where(needed, gain * (2 - gain * alpha) - 1, 0),
            "b_gain": jnp.where(needed, gain * (2 - 2 * gain * alpha) - 1, 0),
            "quadratic_gain": jnp.where(needed, gain**2, 0),
        }
        r = Registers(x=dim, y=1, z=dim, b=dim, fit=1)
        z, b, quadratic = r.x + r.z, r.x + r.b, PerLayer("quadratic_gain")
        step = Block(
            attention=[
                Attention(z, r.x, -b, quadratic * r.z, mean=True),
                Attention(b, r.x, -b, quadratic * r.b, mean=True),
            ],
            skips=[Skip(z, PerLayer("z_gain") * r.z), Skip(b, PerLayer("b_gain") * r.b)],
        )
        predict = Block(Attention(z, r.x, r.y, r.fit, mean=True))
        embedding = Embedding(dim, x_scale=jnp.sqrt(hi))
        return Transformer(r, embedding, (Loop(step, steps), predict), r.fit, tied=weights)

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return 1 + depths.newton(schedules.newton_step, 1, lo / hi, tolerance)

    def limit(self, problem: LinearProblem) -> Array:
        return problem.spectrum[1] if problem.spectrum else 16 * problem.dim + problem.ridge
