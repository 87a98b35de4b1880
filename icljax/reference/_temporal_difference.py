"""TD(0) with linear features, on all of a trajectory's transitions at once."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, limits, schedules
from icljax._core.linalg import one_at_a_time
from icljax._core.numerics import divide, epsilon, matmul, norm, where_rows
from icljax._core.pytree import field
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, keep
from icljax.reference._steps import finished, lags, sanitized, seen


def temporal_difference(
    discount: Numbers,
    prompt: Prompt,
    *,
    steps: int | None = None,
    step_size: Numbers = 0.5,
    prefixes: bool = False,
) -> "Value":
    """Estimates the value of the state that a trajectory has reached, as w·φ.

    The prompt is a sequence. Its xₜ holds the features φₜ of a state, yₜ is the reward rₜ for
    leaving that state, and the query is the state that comes next. So n points and the query make n
    transitions. From w = 0, a step of TD(0) is

        w ← w + step_size·mean((rₜ + discount·w·φₜ₊₁ − w·φₜ)·φₜ)

    The result is a `Point` that also has `weights`, with a row w for each query. Use those to value
    other states, because a query always counts as the end of the last transition.

    Args:
        discount: From 0 to 1.
        prompt: Such as `Prompt.sequence(rewards, features)`, with one more row of features.
        steps: How many to take. They are flagged `diverged` if they have made the mean in the
            equation longer. None gives the w at which that mean is 0, known as LSTD, which is the
            steps' limit if they converge. It has an `error_bound` for its rounding, and is flagged
            if the transitions do not determine it. A feature that has always been 0 gets no weight.
        step_size: One number, or one for each step.
        prefixes: Value each state of the context from the transitions up to it.

    >>> prompt = icl.Prompt.sequence([1, 0, 2], x=[[1, 0], [0, 1], [1, 1], [1, 0]])
    >>> for steps in (1, 2, None):
    ...     w = icl.reference.temporal_difference(0.5, prompt, steps=steps).weights[0]
    ...     print(f"{w[0]:.3f} {w[1]:.3f}")
    0.500 0.333
    0.847 0.583
    1.556 1.333
    """
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if not prompt.dim or prompt.outputs > 1:
        raise ValueError(
            f"TD(0) needs the states' features as x and one reward a step as y, but they have "
            f"shapes {prompt.x.shape} and {prompt.y.shape}."
        )
    rows = len(prompt.x) + len(prompt.query)
    job, needed = f"TD(0) on {prompt.dim:,} features", 4 * rows * prompt.dim**2
    limits.check_memory(job, needed * prompt.dtype.itemsize, "Use fewer features or steps.")
    sizes = None if steps is None else step_sizes(step_size, steps, prompt.dtype)
    return _predict(checks.share("discount", discount), sizes, prompt, prefixes)


class Value(Point):
    """The estimated value of each query's state, with the `weights` that give it."""

    weights: Float[Array, "m d"] = field(kw_only=True)


def step_sizes(step_size: Numbers, steps: int, dtype: jnp.dtype) -> Array:
    steps = checks.integer("steps", steps)
    limits.check_count("TD(0)", steps, "steps", 10**8, "Lower steps.")
    return schedules.per_step("step_size", step_size, steps, dtype)


class Transitions(NamedTuple):
    """Means over transitions. A step of TD(0) is along `vector` − `matrix`·w.

    Attributes:
        matrix: Of φₜ·(φₜ − discount·φₜ₊₁)ᵀ.
        vector: Of φₜ·rₜ.
        left, right, reward: The root mean squares of φₜ, of |φₜ| + discount·|φₜ₊₁|, and of rₜ.
    """

    matrix: Float[Array, "*m d d"]
    vector: Float[Array, "*m d"]
    left: Float[Array, "*m d"]
    right: Float[Array, "*m d"]
    reward: Float[Array, "*m"]

    @classmethod
    def of(cls, discount: Array, prompt: Prompt, prefixes: bool) -> "Transitions":
        """Those up to each query, or with `prefixes` up to each point, of a sanitized prompt."""
        discount = discount.astype(prompt.dtype)

        def terms(before: Array, state: Array) -> Transitions:
            last, reward = before[:-1], before[-1]
            matrix, right = jnp.outer(last, last - discount * state), jnp.abs(last)
            return cls(
                matrix, last * reward, last**2, (right + discount * abs(state)) ** 2, reward**2
            )

        before = lags(prompt, jnp.column_stack([prompt.x, prompt.y]), 1)
        each = (where_rows(keep(prompt), a, 0) for a in jax.vmap(terms)(before[:-1], prompt.x))
        if prefixes:
            sums, count = [jnp.cumsum(a, axis=0) for a in each], seen(prompt)[:-1]
        else:
            last = jax.vmap(terms, (None, 0))(before[-1], prompt.query)
            sums = [a.sum(axis=0, keepdims=True) + b for a, b in zip(each, last, strict=True)]
            count = jnp.full(len(prompt.query), prompt.size)
        matrix, vector, *squares = (jax.vmap(divide)(a, count.astype(a.dtype)) for a in sums)
        return cls(matrix, vector, *(jnp.sqrt(jax.lax.stop_gradient(a)) for a in squares))

    def direction(self, w: Array) -> Array:
        return self.vector - matmul(self.matrix, w)

    def progress(self, w: Array) -> Diagnostics:
        """Judges an iterate that started from 0."""
        start, now = jax.lax.stop_gradient((norm(self.vector), norm(self.direction(w))))
        rounding = 8 * epsilon(w) * norm(self.left) * self.reward
        return Diagnostics(residual=divide(now, start), diverged=~(now <= 1.01 * start + rounding))

    def limit(self, state: Array) -> tuple[Array, Diagnostics]:
        """The fixed point, and what rounding does to its value of a state."""
        used, eps = self.left > 0, epsilon(state)
        units = jnp.outer(jnp.where(used, self.left, 1), jnp.where(used, self.right, 1))
        both = used[:, None] & used[None]
        scaled = jnp.where(both, self.matrix / units, jnp.eye(len(state), dtype=state.dtype))
        inverse = one_at_a_time(jnp.linalg.inv, scaled)
        singular = ~(8 * eps * jnp.abs(inverse).sum() < 1)
        inverse = jnp.where(both & ~singular, inverse / units.T, 0)
        w = jnp.zeros_like(state)
        for _ in range(3):  # the inverse has no derivative, and the later steps give w its own
            w += matmul(inverse, self.direction(w))
        reach = matmul(jnp.abs(matmul(state, inverse)), self.left)
        change = reach * (self.reward + matmul(self.right, jnp.abs(w))) + jnp.abs(state * w).sum()
        lost = singular | ~(eps * change <= 1e-2 * (self.reward + jnp.abs(matmul(state, w))))
        bound = jax.lax.stop_gradient(jnp.where(singular, jnp.inf, 4 * eps * change))
        return w, Diagnostics(error_bound=bound, diverged=lost)


@functools.partial(jax.jit, static_argnums=3)
def _predict(discount: Array, sizes: Array | None, given: Prompt, prefixes: bool) -> Value:
    def solve(means: Transitions, state: Array) -> tuple[Array, Diagnostics]:
        if sizes is None:
            return means.limit(state)
        step = lambda w, size: (w + size * means.direction(w), None)  # noqa: E731
        w = jax.lax.scan(step, jnp.zeros_like(state), sizes)[0]
        return w, means.progress(w)

    prompt, finite = sanitized(given, prefixes)
    w, found = jax.vmap(solve)(Transitions.of(discount, prompt, prefixes), prompt.query)
    empty = (seen(prompt)[:-1] if prefixes else jnp.full(len(w), prompt.size)) == 0
    out = Value(jnp.sum(w * prompt.query, axis=1), found.replace(empty=empty), weights=w)
    return finished(out, given, finite, prefixes)
