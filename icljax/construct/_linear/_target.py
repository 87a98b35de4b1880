"""Diagnostics for a least-squares construction."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from icljax._core.linalg import one_at_a_time
from icljax._core.numerics import divide, matmul, norm
from icljax.construct._diagnosis import diagnose_outputs, first_output, grew
from icljax.distributions import Diagnostics
from icljax.model import State, Target
from icljax.prompt import Prompt
from icljax.reference import design, rounding, solve


class LeastSquaresTarget(Target, tag="target.least_squares"):
    """Measures the error directly, since the exact solution costs no more than a few layers.

    Attributes:
        ridge: The penalty.
        preconditioner: Decides which direction a first-order solver finds stiffest.
        limit: The top eigenvalue that a Newton-type solver can take, or None for other solvers.
    """

    ridge: Array
    preconditioner: Array | None = None
    limit: Array | None = None

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        return diagnose_outputs(self._of_output, prompt, context, query, readout)

    def _of_output(
        self, prompt: Prompt, context: State, query: State, readout: Array
    ) -> Diagnostics:
        point, fit = prompt.query[0], context["fit"]
        x, y = design(prompt)
        _, fitted = design(prompt.replace(y=fit[:, 0]))
        exact = solve(self.ridge, prompt)
        slack, lost = rounding(self.ridge, prompt, exact, point)
        start = matmul(x, matmul(y, x))
        residual = matmul(x, matmul(y - fitted, x)) - self.ridge * fitted
        out_of_range = jnp.array(False)
        if self.limit is not None:
            top = one_at_a_time(jnp.linalg.eigvalsh, matmul(x.T, x))[-1] + self.ridge
            out_of_range = top > 1.001 * self.limit
        return Diagnostics(
            residual=divide(norm(residual), norm(start)),
            error_bound=jnp.abs(readout[0] - matmul(point, exact.weights)) + slack,
            diverged=grew(prompt, fit, 1.01) | lost,
            out_of_range=out_of_range,
        )

    def unstable(self, prompt: Prompt, run: Callable[[Array], State]) -> Array | None:
        if self.limit is not None:
            return None
        prompt, run = first_output(prompt, run)
        x, _ = design(prompt)
        power = matmul(x.T, x) + self.ridge * jnp.eye(prompt.dim, dtype=x.dtype)
        power = power if self.preconditioner is None else matmul(self.preconditioner, power)
        for _ in range(8):  # each column of the 256th power lies along the stiffest direction
            power = divide(power, jnp.abs(power).max())
            power = matmul(power, power)
        labels = matmul(prompt.x, power[:, jnp.argmax(jnp.linalg.norm(power, axis=0))])
        return grew(prompt.replace(y=labels), run(labels)["fit"], 1.001)
