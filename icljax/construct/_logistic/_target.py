"""How far a classifier's probabilities can be from kernel logistic regression's."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import epsilon, matmul
from icljax._core.pytree import static
from icljax.construct._diagnosis import kernel_times
from icljax.distributions import Diagnostics
from icljax.kernels import Kernel
from icljax.model import State, Target
from icljax.prompt import Prompt, keep
from icljax.reference import classification


class LogisticTarget(Target, tag="target.logistic"):
    """Bounds the error from the gradient of the objective, without solving the problem.

    Whatever is in the register `a` defines a function h = Σ aᵢ·κ(xᵢ, ·)/n. The objective is
    strongly convex, so h is within ‖gradient‖/ridge of the solution. The bound adds the read-out's
    distance from h. The model has `diverged` if h is a worse fit than 0.
    """

    kernel: Kernel
    ridge: Array
    classes: int = static()

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        kept = keep(prompt)[:, None]
        share = kept.astype(prompt.dtype) / jnp.maximum(kept.sum(), 1).astype(prompt.dtype)
        c = share * jnp.where(kept, context["a"], 0)
        y = classification.columns(prompt.y, self.classes)
        (h,) = kernel_times(self.kernel, prompt, c)
        pull = self.ridge * c - share * classification.errors(y, h)
        lengths, eps = jnp.sqrt(self.kernel.diagonal(prompt.x))[:, None], epsilon(h)
        squares = jnp.sum(pull * kernel_times(self.kernel, prompt, pull)[0])
        gradient = jnp.sqrt(jnp.abs(squares) + 4 * eps * jnp.sum(lengths * jnp.abs(pull)) ** 2)
        distance = gradient / self.ridge + 4 * eps * jnp.sum(lengths * jnp.abs(c))

        named = classification.logits(matmul(self.kernel(prompt.query, prompt.x), c))[0]
        gap = jnp.abs(jax.nn.softmax(readout) - jax.nn.softmax(named)).max()
        reach = slope(self.classes) * jnp.sqrt(self.kernel.diagonal(prompt.query)[0])
        logs = jax.nn.log_softmax(classification.logits(h))
        fit = -jnp.sum(share * jnp.take_along_axis(logs, prompt.y.astype(int)[:, None], axis=1))
        objective = fit + self.ridge * jnp.sum(c * h) / 2
        return Diagnostics(
            error_bound=jnp.minimum(gap + reach * distance + 4 * eps, 1),
            diverged=~(objective <= math.log(self.classes) * (1 + math.sqrt(eps))),
        )


def slope(classes: int) -> float:
    """The most that a probability moves for a unit step in the scores."""
    return 0.25 if classes == 2 else math.sqrt(2) / 4
