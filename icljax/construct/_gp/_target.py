"""Diagnostics for a GP construction."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import divide, epsilon, matmul
from icljax._core.pytree import static
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._solver import GPSolver
from icljax.distributions import Diagnostics, Prediction
from icljax.kernels import RBF, Kernel
from icljax.model import State, Target
from icljax.prompt import Prompt, keep

_SOFTMAX_RADIUS = 30  # lengthscales from the context's mean, in float32


class GPTarget(Target, tag="target.gp"):
    """Bounds the error with residuals recomputed from this kernel and noise.

    Attributes:
        solver: Its name, by which one of icljax's own is looked up.
        instance: The solver itself, if it is the user's.
    """

    kernel: Kernel
    noise: Array
    attention: str = static()
    solver: str = static()
    self_weight: bool = static()
    instance: GPSolver | None = None

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        """An empty context gives the prior, and is not flagged."""
        if self.attention != "softmax" or not isinstance(self.kernel, RBF):
            return Diagnostics(out_of_range=jnp.array(False))
        kept = keep(prompt)[:, None]
        lengthscale = checks.per_dimension("lengthscale", self.kernel.lengthscale, prompt.dim)
        center = divide(jnp.where(kept, prompt.x, 0).sum(0), prompt.size.astype(prompt.dtype))
        offsets = jnp.where(kept, (prompt.x - center[None]) / lengthscale[None], 0)
        limit = _SOFTMAX_RADIUS * math.sqrt(float(jnp.finfo(jnp.float32).eps) / epsilon(offsets))
        return Diagnostics(out_of_range=jnp.linalg.norm(offsets, axis=1).max() > limit)

    def diagnose(self, prompt: Prompt, context: State, readout: Array) -> Diagnostics:
        (solver, problem), norm = self._parts(prompt), jnp.linalg.norm
        kept, s2 = keep(prompt), self.noise**2
        context = {name: jnp.where(kept[:, None], value, 0) for name, value in context.items()}
        y = jnp.where(kept, prompt.y, 0)
        k = jnp.where(kept, self.kernel(prompt.x, prompt.query)[:, 0], 0)
        a_y, a_k = (jnp.where(kept, a, 0) for a in solver.solution(problem, prompt, context))
        k_a_y, k_a_k = problem.multiply(prompt, a_y, a_k)
        r_y, r_k = y - s2 * a_y - k_a_y, k - s2 * a_k - k_a_k

        # For any a, kᵀA⁻¹t = k·a_t + a_k·r_t + r_kᵀA⁻¹r_t, and A⁻¹ is at most 1/σ².
        eps = epsilon(y) * (4 + jnp.sqrt(prompt.size.astype(y.dtype)))
        scale = jnp.where(kept, jnp.sqrt(self.kernel.diagonal(prompt.x) + s2), 0)

        def bound(claimed: Array, a: Array, r: Array) -> Array:
            estimate = matmul(k, a) + matmul(a_k, r)
            size, size_k = norm(scale * a), norm(scale * a_k)
            slack = eps * norm(scale)  # how much the residuals' own rounding could hide
            remainder = (norm(r_k) + slack * size_k) * (norm(r) + slack * size) / s2
            rounding = eps * (size_k * size + norm(k * a) + jnp.abs(estimate))
            return jnp.abs(claimed - estimate) + remainder + rounding

        total = self.kernel.diagonal(prompt.query)[0] + s2
        return Diagnostics(
            residual=divide(norm(r_y), norm(y)),
            query_residual=divide(norm(r_k), norm(k)),
            error_bound=bound(readout[0], a_y, r_y),
            variance_bound=bound(total - readout[1], a_k, r_k) + eps * total,
            diverged=solver.diverged(problem, prompt, context, readout),
        )

    def unstable(self, prompt: Prompt, run: Callable[[Array], State]) -> Array | None:
        solver, problem = self._parts(prompt)
        return solver.unstable(problem, prompt, run)

    def _parts(self, prompt: Prompt) -> tuple[GPSolver, GPProblem]:
        problem = GPProblem(
            self.kernel, self.noise, prompt.dim, self.attention, self_weight=self.self_weight
        )
        return self.instance or GPSolver._find(self.solver), problem
