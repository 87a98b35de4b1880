"""Diagnostics for a local polynomial construction."""

import jax.numpy as jnp
from jax import Array

from icljax._core.linalg import one_at_a_time
from icljax._core.numerics import divide, epsilon, gram_schmidt
from icljax._core.pytree import static
from icljax.distributions import Diagnostics
from icljax.model import State, Target
from icljax.prompt import Prompt, keep
from icljax.reference import Smoother

# For float32 and float64, by their bytes. Whitening a smaller singular value amplifies rounding.
LEAST_FLOOR = {4: 1e-4, 8: 1e-7}


class LocalPolynomialTarget(Target, tag="target.local_polynomial"):
    """Checks the window's spectrum as well as the direct fit, since clipping can hide divergence.

    Attributes:
        bandwidth, bound, degree, max_context: As given to the constructor.
        floor: The least singular value of the features over √max_context that the solver resolves.
        ceiling: The greatest that it can take.
        softmax: Whether the heads need float64.
    """

    bandwidth: Array
    bound: Array
    floor: Array
    ceiling: Array
    degree: int = static()
    max_context: int = static()
    softmax: bool = static()

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        smoother = Smoother(self.bandwidth, None, self.degree, "pyramid", (0,) * prompt.dim)
        x, y, kept, point = prompt.x, prompt.y, keep(prompt), prompt.query[0]
        rows, weights = smoother.design(x, point)
        weights = jnp.where(kept, weights, 0)
        features = rows * jnp.sqrt(weights / self.max_context)[None]
        singular = one_at_a_time(jnp.linalg.svdvals, gram_schmidt(features)[1])
        least = jnp.maximum(singular[-1], epsilon(y) * singular[0])
        rounding = divide(8 * epsilon(y) * self.bound * singular[0], least)
        fit = smoother.fit(x, y, kept, point)
        exact = jnp.clip(fit.value, -self.bound, self.bound)
        beyond = ((weights > 0) & (jnp.abs(y) > self.bound)).any()
        beyond |= prompt.size > self.max_context
        beyond |= jnp.abs(fit.value) > self.bound + rounding  # the prediction is clipped
        unresolved = least < jnp.maximum(self.floor, LEAST_FLOOR[y.dtype.itemsize])
        return Diagnostics(
            error_bound=jnp.abs(readout[0] - exact) + rounding,
            diverged=~(singular[0] <= self.ceiling),
            out_of_range=beyond | (self.softmax and y.dtype.itemsize < 8),
            empty=fit.empty,
            thin=(fit.thin | unresolved) & ~fit.empty,
        )
