"""Stochastic gradient descent on the squared error, with one step for each point."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.numerics import epsilon, matmul
from icljax._core.types import Numbers
from icljax.distributions import Point
from icljax.prompt import Prompt
from icljax.reference._online import Estimate, Learner, added, checked_decay
from icljax.reference._shapes import check_pairs

_RUNAWAY = 100  # times step_size·Σy², which |w|² cannot pass while step_size·|x|² < 1.99


def online_sgd(
    step_size: Numbers, prompt: Prompt, decay: Numbers = 1.0, *, prefixes: bool = False
) -> Point:
    """Starts from w = 0, and at each point sets w ← decay·w and w ← w + step_size·(y − w·x)·x.

    It is stable if step_size·|x|² stays below 2. Where longer steps have made w grow beyond what
    stable ones could, a prediction is flagged `diverged`. `prefixes` and the error bound are as in
    `online_ridge`.

    >>> prompt = icl.Prompt([[1, 0], [0.6, 0.8], [0, 1]], [1, 2, -1], query=[1, 1])
    >>> print(f"{icl.reference.online_sgd(0.5, prompt).mean[0]:.4f}")
    0.8500
    """
    check_pairs("online_sgd", prompt)
    return OnlineSGD.of(step_size, decay).predict("online_sgd", prompt, prefixes)


class _Descent(NamedTuple):
    """For one output. The state has a first axis of outputs.

    Attributes:
        w, owed: The weights, and what rounding has left out of them.
        blur: The covariance of the rounding errors so far, in units of the machine's epsilon. Later
            steps shrink or stretch them as they would any other error.
        labels, size: The sum of the squared labels and their number, which fade as |w|² does.
    """

    w: Float[Array, " d"]
    owed: Float[Array, " d"]
    blur: Float[Array, "d d"]
    labels: Float[Array, ""]
    size: Float[Array, ""]


class OnlineSGD(Learner, tag="learner.sgd"):
    step_size: Array

    @classmethod
    def of(cls, step_size: Numbers, decay: Numbers) -> "OnlineSGD":
        return cls(checked_decay(decay), 0, checks.positive("step_size", step_size))

    def start(self, d: int, k: int) -> _Descent:
        return _Descent(*(jnp.zeros((k, *shape)) for shape in ([d], [d], [d, d], [], [])))

    def step(self, state: _Descent, rows: Array, kept: Bool[Array, " n"]) -> _Descent:
        return self.along(state, rows, kept)[0]

    def along(self, state: _Descent, rows: Array, kept: Array) -> tuple[_Descent, Estimate]:
        def point(state: _Descent, each: tuple[Array, Array]) -> tuple[_Descent, Estimate]:
            x, y = jnp.split(each[0], [state.w.shape[1]])
            moved = jax.vmap(self._moved, (0, None, 0, None))(state, x, y, each[1])
            return moved, self.at(state, x)

        return jax.lax.scan(point, state, (rows, kept))

    def at(self, state: _Descent, query: Float[Array, " d"]) -> Estimate:
        """A layer's errors may all have one sign, and then add up in full."""
        blur = jnp.sqrt(jnp.abs(matmul(matmul(state.blur, query), query)))
        rounding = epsilon(query) * (blur + matmul(jnp.abs(state.w), jnp.abs(query)))
        stable = jnp.sum(state.w**2, axis=1) <= _RUNAWAY * self.step_size * state.labels
        plain = 8 * jnp.sqrt(1 + state.size) * rounding
        return Estimate(matmul(state.w, query), jnp.where(stable, rounding, jnp.inf), plain)

    def _moved(self, old: _Descent, x: Array, y: Array, kept: Array) -> _Descent:
        decay, pull = jnp.where(kept, self.fading(x), 1), self.step_size * x
        change = pull * (y - decay * matmul(x, old.w)) + decay * old.owed
        # A decay near 1 is a small change too.
        base = jnp.where(decay > 0.5, 1, decay)
        w, owed = added(base * old.w, change - (base - decay) * old.w)

        blur, reach = decay**2 * old.blur, jnp.abs(y) + decay * matmul(jnp.abs(x), jnp.abs(old.w))
        along = matmul(blur, x)
        cross = jnp.outer(pull, (matmul(x, along) + reach**2) / 2 * pull - along)
        blur += cross + cross.T + jnp.diag(jnp.where(kept, w**2, 0))
        sums = decay**2 * old.labels + y**2, decay**2 * old.size + kept.astype(y.dtype)
        return _Descent(w, owed, *jax.lax.stop_gradient((blur, *sums)))
