"""Linear dynamical systems, observed with noise."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax import reference
from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.numerics import cast, float_type, matmul
from icljax._core.pytree import field, static
from icljax._core.types import Numbers, Scalar
from icljax.distributions import Gaussian
from icljax.priors._base import Prior
from icljax.priors._functions import variances
from icljax.priors._inputs import InputSampler, Normal, as_inputs
from icljax.prompt import Prompt, Task
from icljax.reference import Components, System

_SQUARINGS = 40


class LinearSystem(Prior):
    """Sequences from one linear system. The fields are the arguments of `reference.kalman`.

    That filter is its exact `posterior`. A task's `truth` is the filter's mean, so "risk" is the
    squared error above the least that any method can have. With a `control`, `inputs` is the
    distribution of x, which by default is standard normal.

    >>> prior = icl.priors.LinearSystem(0.9, 1.0, process_covariance=0.1, noise_covariance=0.5)
    >>> task = prior.sample(jax.random.key(0), n=20)
    >>> print(jnp.allclose(prior.posterior(task.prompt).mean, task.truth, atol=1e-6))
    True
    """

    transition: Numbers
    observation: Numbers
    process_covariance: Numbers
    noise_covariance: Numbers
    _: dataclasses.KW_ONLY
    control: Numbers | None = None
    initial_mean: Numbers = 0.0
    initial_covariance: Numbers = 1.0
    inputs: InputSampler | None = field(converter=as_inputs, default=None)
    dtype: DTypeLike = static(default=None)
    _reusable = True

    def __post_init__(self) -> None:
        if self.observation is None:
            raise ValueError("observation is needed. To observe each step at its x, use Drift.")
        System.of(**(given := self._arguments()))
        arrays = {name: checks.floats(name, a) for name, a in given.items() if a is not None}
        self._set(dtype=float_type(self.dtype), **arrays)

    def posterior(self, prompt: Prompt, prefixes: bool = False) -> Gaussian:
        return reference.kalman(prompt=prompt, prefixes=prefixes, **self._arguments())

    def _components(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        raise ValueError("A LinearSystem's posterior is exact, but it cannot be mixed or sampled.")

    def _arguments(self) -> dict:
        return {name: a for name, a in vars(self).items() if name not in ("inputs", "dtype")}

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        system = cast(System.of(**self._arguments()), self.dtype)
        assert system.observation is not None
        (k, size), dim = system.observation.shape, system.control.shape[1]
        _check_size(n, size + k + dim)
        x_key, state_key, noise_key = jax.random.split(key, 3)
        x = (self.inputs or Normal())(x_key, (n + 1, dim), self.dtype)
        z = jax.random.normal(state_key, (n + 1, size), self.dtype)
        first = system.mean + matmul(system.spread, z[0])
        pushes = matmul(z, system.process.T).at[0].set(first) + matmul(x, system.control.T)
        states = _states(lambda state: matmul(system.transition, state), pushes)
        noise = matmul(jax.random.normal(noise_key, (n + 1, k), self.dtype), system.noise.T)
        y = matmul(states, system.observation.T) + noise
        return Task.sequence(y, x, self.posterior(Prompt.sequence(y, x), prefixes=True).mean)


class RandomSystems(Prior):
    """Each task is a sequence from a new `LinearSystem`, after Balim, Du et al. (arXiv 2308.08536).

    There is no exact `posterior`, since the system is unknown. A task's `truth` is the mean of the
    Kalman filter that knows it. So "risk" is a model's squared error above that filter's.

    Attributes:
        state: How many coordinates the hidden state has. The first state is standard normal.
        outputs: How many numbers each label has. The observation's entries are N(0, 1/state).
        radius: The transition has normal entries, and is scaled to have this spectral radius.
        noise, process_noise: The standard deviations of what each label and each state gains.
        dim: How many inputs drive the state. They are standard normal, and the control's entries
            are N(0, 1/dim).
        dtype: Of the tasks.

    >>> prior, key = icl.priors.RandomSystems(state=4, outputs=2), jax.random.key(0)
    >>> task, system = prior.sample(key, n=20), prior.system(key)
    >>> print(jnp.allclose(system.posterior(task.prompt).mean, task.truth, atol=1e-5))
    True
    """

    state: int = field(converter=checks.integer, default=10, static=True)
    outputs: int = field(converter=checks.integer, default=5, static=True)
    radius: Scalar = field(converter=checks.nonnegative, default=0.95)
    noise: Scalar = field(converter=checks.nonnegative, default=0.1)
    process_noise: Scalar = field(converter=checks.nonnegative, default=0.1)
    dim: int = static(default=0, kw_only=True)
    dtype: DTypeLike = static(default=None, kw_only=True)
    _reusable = True

    def __post_init__(self) -> None:
        self._set(dim=checks.integer("dim", self.dim, 0), dtype=float_type(self.dtype))
        exact = checks.known(self.noise) == 0
        if exact and (self.outputs > self.state or checks.known(self.process_noise) == 0):
            raise ValueError(
                "With noise=0, some labels here would be certain, and the filter would divide by "
                "their variance. Give a small positive noise."
            )

    def system(self, key: PRNGKeyArray) -> LinearSystem:
        """The system behind the task that `sample` draws from this key."""
        checks.key(key)
        return self._system(jax.random.split(key)[0])

    def _system(self, key: PRNGKeyArray) -> LinearSystem:
        size, k = self.state, self.outputs
        _check_size(0, size + k + self.dim)
        z = jax.random.normal(key, (size + k + self.dim, size), self.dtype)
        transition = z[:size] * jnp.asarray(self.radius, z.dtype) / _spectral_radius(z[:size])
        observation, noises = z[size : size + k] / size**0.5, (self.process_noise**2, self.noise**2)
        control = z[size + k :].T / self.dim**0.5 if self.dim else None
        return LinearSystem(transition, observation, *noises, control=control, dtype=self.dtype)

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        return self._system(function_key)._observe(function_key, key, n, m)


class Drift(Prior):
    """Sequences from a regression whose weights drift.

        yₜ = wₜ·xₜ + noise,    wₜ = √(1 − rate²)·wₜ₋₁ + rate·(a fresh draw of the weights)

    So the weights have the same distribution at every step. The exact `posterior` is a Kalman
    filter. A task's `truth` is wₜ·xₜ.

    Attributes:
        dim: The dimension of x.
        noise: The standard deviation of each label about its truth.
        rate: From 0, which keeps the weights fixed as `Linear` does, to 1, which draws new ones at
            each step. At a small rate, their correlation falls to 1/e in about 2/rate² steps.
        variance: Of the weights, which are independent normals. One number, or one for each.
        inputs: The distribution of x. The default is standard normal.
        dtype: Of the tasks.

    >>> prior = icl.priors.Drift(dim=3, noise=0.3, rate=0.1)
    >>> task = prior.sample(jax.random.key(0), n=20)
    >>> task.context_truth.shape, prior.posterior(task.prompt, prefixes=True).mean.shape
    ((20,), (20,))
    """

    dim: int = field(converter=checks.integer, static=True)
    noise: Scalar = field(converter=checks.positive, default=0.1)
    rate: Scalar = field(converter=checks.share, default=0.1)
    variance: Numbers = field(converter=variances, default=1.0)
    inputs: InputSampler | None = field(converter=as_inputs, default=None, kw_only=True)
    dtype: DTypeLike = static(default=None, kw_only=True)
    _reusable = True

    def __post_init__(self) -> None:
        self._set(dtype=float_type(self.dtype))

    def posterior(self, prompt: Prompt, prefixes: bool = False) -> Gaussian:
        """`reference.kalman` for this prior. `prefixes` predicts each step from those before it."""
        self._check_dim(prompt)
        _check_size(0, self.dim)
        noise, rate, variance = self._numbers(prompt.dtype)
        transition = jnp.sqrt(1 - rate**2) * jnp.eye(self.dim, dtype=prompt.dtype)
        system = transition, None, rate**2 * variance, noise**2
        return reference.kalman(*system, prompt, initial_covariance=variance, prefixes=prefixes)

    def _components(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        raise ValueError("A Drift's posterior is exact, but it cannot be mixed or sampled.")

    def _numbers(self, dtype: DTypeLike) -> tuple[Array, ...]:
        variance = checks.per_dimension("variance", self.variance, self.dim)
        return tuple(jnp.asarray(a, dtype) for a in (self.noise, self.rate, variance))

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        job = f"Drawing {n:,} steps of {self.dim:,} weights"
        check_memory(job, 4 * (n + 1) * self.dim * jnp.dtype(self.dtype).itemsize, "Use fewer.")
        (noise, rate, variance), shape = self._numbers(self.dtype), (n + 1, self.dim)
        x_key, noise_key = jax.random.split(key)
        x = (self.inputs or Normal())(x_key, shape, self.dtype)
        fresh = jnp.sqrt(variance)[None] * jax.random.normal(function_key, shape, self.dtype)
        weights = _states(lambda w: jnp.sqrt(1 - rate**2) * w, fresh.at[1:].multiply(rate))
        truth = jnp.sum(weights * x, axis=1)
        y = truth + noise * jax.random.normal(noise_key, truth.shape, self.dtype)
        return Task.sequence(y, x, truth)


def _states(move: Callable[[Array], Array], pushes: Array) -> Array:
    """The first state is the first push. Each later one is the last, moved and then pushed."""

    def step(state: Array, push: Array) -> tuple[Array, Array]:
        return (state := move(state) + push), state

    return jax.lax.scan(step, jnp.zeros_like(pushes[0]), pushes)[1]


@jax.jit
def _spectral_radius(matrix: Array) -> Array:
    """The limit of |Aᵖ|^(1/p), by repeated squaring. Unlike eigenvalues, it runs on any device."""

    def square(power: Array, _: None) -> tuple[Array, Array]:
        size = jnp.abs(power).max()
        return matmul(power / size, power / size), jnp.log(size)

    logs = jax.lax.scan(square, matrix, length=_SQUARINGS)[1]
    return jnp.exp(matmul(logs, 0.5 ** jnp.arange(_SQUARINGS, dtype=matrix.dtype)))


def _check_size(n: int, width: int) -> None:
    job = f"Drawing {n:,} steps of a system with {width:,} coordinates in all"
    check_memory(job, 16 * width * (n + 2 * width), "Use fewer of either.")
