"""Markov reward processes, whose states are seen through their features."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.linalg import qr, solve_lower
from icljax._core.numerics import float_type, matmul
from icljax._core.pytree import field, static
from icljax._core.types import Scalar
from icljax.priors._base import Prior
from icljax.prompt import Task


class RewardProcess(Prior):
    """Each task is a trajectory of a new Markov reward process (Wang et al., arXiv 2405.13861).

    A step's x holds the features of its state, and its y is the reward for leaving that state. The
    query is the next state. The `truth` is each state's value: the expected sum of the discounted
    rewards from there on. A model should predict that and not y, so its loss is "risk", and scores
    against the labels are refused.

    Attributes:
        dim: How many features a state has. Each is uniform on [−1, 1].
        states: How many there are. The first is uniform, and each row of transition probabilities
            is drawn from a flat Dirichlet distribution.
        discount: At least 0, and less than 1.
        noise: The standard deviation of a reward about its mean.
        linear: The value is w·x, with w uniform on [−1, 1], and the mean rewards follow from that.
            If False, those are uniform on [−1, 1], and the features may not be able to give the
            value.
        dtype: Of the tasks.

    >>> prior, model = icl.priors.RewardProcess(dim=3), icl.construct.temporal_difference(3, 40)
    >>> print(icl.evaluate(jax.random.key(0), model, prior, 64, context=100)["risk"].mean < 0.05)
    True
    """

    dim: int = field(converter=checks.integer, default=3, static=True)
    states: int = field(converter=checks.integer, default=10, static=True)
    discount: Scalar = field(converter=checks.nonnegative, default=0.9)
    noise: Scalar = field(converter=checks.nonnegative, default=0.0)
    linear: bool = static(default=True)
    dtype: DTypeLike = static(default=None, kw_only=True)
    _reusable, _predicts_labels = True, False

    def __post_init__(self) -> None:
        self._set(dtype=float_type(self.dtype))
        if (discount := checks.known(self.discount)) is not None and discount >= 1:
            raise ValueError(
                f"discount must be less than 1, or a value is infinite; got {discount}."
            )

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        size, dtype = self.states, self.dtype
        job = f"Drawing {n:,} steps of a process with {size:,} states"
        check_memory(job, 16 * (size + n) * (self.dim + 4) + 16 * size**2, "Use fewer of either.")
        moves_key, feature_key, reward_key = jax.random.split(function_key, 3)
        moves = jax.random.exponential(moves_key, (size, size), dtype)
        moves /= moves.sum(axis=1, keepdims=True)
        features = jax.random.uniform(feature_key, (size, self.dim), dtype, -1, 1)
        bellman = jnp.eye(size, dtype=dtype) - jnp.asarray(self.discount, dtype) * moves
        if self.linear:
            values = matmul(features, jax.random.uniform(reward_key, (self.dim,), dtype, -1, 1))
            rewards = matmul(bellman, values)
        else:
            rewards, (q, r) = jax.random.uniform(reward_key, (size,), dtype, -1, 1), qr(bellman)
            values = solve_lower(r.T, matmul(rewards, q)[:, None], transpose=True)[:, 0]

        def step(state: Array, luck: Array) -> tuple[Array, Array]:
            return jnp.sum(luck >= jnp.cumsum(moves[state])[:-1], dtype=state.dtype), state

        first_key, path_key, noise_key = jax.random.split(key, 3)
        first = jax.random.randint(first_key, (), 0, size)
        path = jax.lax.scan(step, first, jax.random.uniform(path_key, (n + 1,), dtype))[1]
        noise = jnp.asarray(self.noise, dtype) * jax.random.normal(noise_key, (n + 1,), dtype)
        return Task.sequence(rewards[path] + noise, features[path], values[path])
