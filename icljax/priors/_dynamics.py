"""Linear dynamical systems, observed with noise."""

import dataclasses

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
        (k, size), dim = system.observation.shape, system.control.shape[1]
        _check_size(n, size + k + dim)
        x_key, state_key, noise_key = jax.random.split(key, 3)
        x = (self.inputs or Normal())(x_key, (n + 1, dim), self.dtype)
        z = jax.random.normal(state_key, (n + 1, size), self.dtype)
        first = system.mean + matmul(system.spread, z[0])
        pushes = matmul(z, system.process.T).at[0].set(first) + matmul(x, system.control.T)

        def step(state: Array, push: Array) -> tuple[Array, Array]:
            return (state := matmul(system.transition, state) + push), state

        states = jax.lax.scan(step, jnp.zeros_like(first), pushes)[1]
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
