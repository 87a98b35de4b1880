"""Diagnostics for a GP construction."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import divide, epsilon
from icljax._core.pytree import static
from icljax.construct._diagnosis import diagnose_outputs, first_output
from icljax.construct._gp._bounds import Guess, Precision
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
        solver: The solver's name, which is enough to find a built-in one.
        instance: The solver itself, if a user wrote it.
    """

    kernel: Kernel
    noise: Array
    attention: str = static()
    solver: str = static()
    self_weight: bool = static()
    instance: GPSolver | None = None

    def compare(self, prompt: Prompt, prediction: Prediction) -> Diagnostics:
        """Flags points too far apart for softmax. An empty context is ok: it gives the prior."""
        if self.attention != "softmax" or not isinstance(self.kernel, RBF):
            return Diagnostics(out_of_range=jnp.array(False))
        kept = keep(prompt)[:, None]
        lengthscale = checks.per_dimension("lengthscale", self.kernel.lengthscale, prompt.dim)
        center = divide(jnp.where(kept, prompt.x, 0).sum(0), prompt.size.astype(prompt.dtype))
        offsets = jnp.where(kept, (prompt.x - center[None]) / lengthscale[None], 0)
        limit = _SOFTMAX_RADIUS * math.sqrt(float(jnp.finfo(jnp.float32).eps) / epsilon(offsets))
        return Diagnostics(out_of_range=jnp.linalg.norm(offsets, axis=1).max() > limit)

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        return diagnose_outputs(self._of_output, prompt, context, query, readout)

    def _of_output(
        self, prompt: Prompt, context: State, query: State, readout: Array
    ) -> Diagnostics:
        solver, problem = self._parts(prompt)
        kept, s2, norm = keep(prompt), self.noise**2, jnp.linalg.norm
        context = {name: jnp.where(kept[:, None], value, 0) for name, value in context.items()}
        y = jnp.where(kept, prompt.y, 0)
        k = jnp.where(kept, self.kernel(prompt.x, prompt.query)[:, 0], 0)
        found = solver.solution(problem, prompt, context, query)
        a_y, a_k = (jnp.where(kept, a, 0) for a in found)
        k_a_y, k_a_k = problem.multiply(prompt, a_y, a_k)
        labels, column = Guess(y, a_y, y - s2 * a_y - k_a_y), Guess(k, a_k, k - s2 * a_k - k_a_k)
        precision = Precision.of(self.kernel, self.noise, prompt)

        def bound(claimed: Array, guess: Guess) -> Array:
            estimate, error = precision.product(column, guess)
            return jnp.abs(claimed - estimate) + error

        total = self.kernel.diagonal(prompt.query)[0] + s2
        return Diagnostics(
            residual=divide(norm(labels.r), norm(y)),
            query_residual=divide(norm(column.r), norm(k)),
            error_bound=bound(readout[0], labels),
            variance_bound=bound(total - readout[1], column) + precision.eps * total,
            diverged=solver.diverged(problem, prompt, context, query, readout),
        )

    def unstable(self, prompt: Prompt, run: Callable[[Array], State]) -> Array | None:
        solver, problem = self._parts(prompt)
        return solver.unstable(problem, *first_output(prompt, run))

    def _parts(self, prompt: Prompt) -> tuple[GPSolver, GPProblem]:
        problem = GPProblem(
            self.kernel, self.noise, prompt.dim, self.attention, self_weight=self.self_weight
        )
        return self.instance or GPSolver._find(self.solver), problem
