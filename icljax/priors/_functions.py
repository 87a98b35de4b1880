"""Priors that draw a function, then observe it with noise at random inputs."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from icljax import kernels, reference
from icljax._core import checks
from icljax._core.limits import check_count, check_memory
from icljax._core.linalg import cholesky
from icljax._core.numerics import float_type, matmul
from icljax._core.pytree import field, static
from icljax._core.types import Count, Numbers, Scalar
from icljax.distributions import Gaussian
from icljax.priors._base import Prior
from icljax.priors._inputs import Inputs, InputSampler, Normal, as_inputs
from icljax.priors._processes import Mean, Processes
from icljax.prompt import Prompt, Task
from icljax.reference import Components, hypotheses, rounding_floor

_MOST_VALUES = 10**11
variances = functools.partial(checks.nonnegative, ndim=1)


class FunctionPrior(Prior):
    """The base of priors that draw a function, and observe it with noise at random inputs.

    Each has the fields `dim` and `noise` (a standard deviation), and these keywords.

    Attributes:
        inputs: The distribution of x. The default is standard normal, unless the prior says so.
        active_dim: Coordinates of x from this one on are zero. It may be traced.
        dtype: Of the tasks.
        outputs: How many numbers each label has. Each is from a function of its own, and all are
            seen at the same inputs.
    """

    inputs: InputSampler | None = field(converter=as_inputs, default=None, kw_only=True)
    active_dim: Count | None = dataclasses.field(default=None, kw_only=True)
    dtype: DTypeLike = static(default=None, kw_only=True)
    outputs: int = field(converter=checks.integer, default=1, static=True, kw_only=True)

    if TYPE_CHECKING:  # these are fields of `GP` and `Parametric`, which order them differently

        @property
        def dim(self) -> int: ...
        @property
        def noise(self) -> Scalar: ...

    def __post_init__(self) -> None:
        self._set(dtype=float_type(self.dtype))

    @property
    def _inputs(self) -> InputSampler:
        """The default is not stored, since it may depend on `dim`, which `replace` can change."""
        with jax.ensure_compile_time_eval():
            return self._default_inputs() if self.inputs is None else self.inputs

    def _default_inputs(self) -> Inputs:
        return Normal()

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        self._check_points(n + m)
        x_key, noise_key = jax.random.split(key)
        x = self._inputs(x_key, (n + m, self.dim), self.dtype)
        x = jnp.where(self._active()[None], x, 0)
        f, noise = self._with_noise(function_key, x, jnp.asarray(self.noise, x.dtype))
        y = f + noise * jax.random.normal(noise_key, f.shape, f.dtype)
        return Task(Prompt(x[:n], y[:n], x[n:]), y[n:], f[n:], f[:n])

    def _check_points(self, points: int) -> None:
        numbers = points * (self.dim + 3 * self.outputs) + self._numbers(points)
        size = numbers * jnp.dtype(self.dtype).itemsize
        job = f"Drawing a function from {type(self).__name__} at {points:,} points"
        check_memory(job, size, "Use fewer points, or a smaller prior.")

    def _numbers(self, points: int) -> int:
        """About how many numbers are held in memory to evaluate a function at so many points."""
        return 0

    def _active(self) -> Array:
        return jnp.arange(self.dim) < (self.dim if self.active_dim is None else self.active_dim)

    def _with_noise(self, key: PRNGKeyArray, x: Array, noise: Array) -> tuple[Array, Array]:
        """The function's values, and the standard deviation of the noise to add to them."""
        raise NotImplementedError

    def _moments(self) -> tuple[kernels.Kernel, Mean | None] | None:
        """The covariance and the mean, if the prior is a Gaussian process."""
        return None

    def _check_outputs(self, prompt: Prompt) -> None:
        if prompt.outputs != self.outputs:
            raise ValueError(
                f"The prior has outputs={self.outputs}, but y has shape {prompt.y.shape}."
            )

    def _check_scalar(self, user: str) -> None:
        if self.outputs > 1:
            raise ValueError(f"{user} needs a prior with one output; got outputs={self.outputs}.")

    def _check_dim(self, prompt: Prompt) -> None:
        super()._check_dim(prompt)
        self._check_outputs(prompt)

    def _components(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        self._check_outputs(prompt)
        return hypotheses.independent(lambda one: self._of_output(one, key, samples), prompt)

    def _of_output(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        """The posterior, given the labels of one output."""
        if (moments := self._moments()) is None:
            return super()._components(prompt, key, samples)
        kernel, mean = moments
        return hypotheses.gaussian_process(kernel, self.noise, prompt, mean and mean.at)

    def _processes(self) -> list[Processes]:
        if (moments := self._moments()) is None:
            return super()._processes()
        self._check_scalar("construct.from_prior")
        kernel, mean = moments
        return [Processes.of(kernel, self.noise, mean=mean)]


class Parametric(FunctionPrior):
    """A prior that draws a function's parameters, and so can evaluate it anywhere.

    A subclass defines `_function`. That is enough for a `Pool` and for a `sampled_posterior`.
    """

    dim: int = field(converter=checks.integer, static=True)
    noise: Scalar = field(converter=checks.nonnegative, default=0.0)
    _reusable = True

    def _function(self, key: PRNGKeyArray, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        """The values at `x` of the function that this key draws."""
        raise NotImplementedError

    def _with_noise(self, key: PRNGKeyArray, x: Array, noise: Array) -> tuple[Array, Array]:
        return self._values(self.outputs, key, x), noise

    def _values(self, outputs: int, key: PRNGKeyArray, x: Array) -> Array:
        """`_function` for each output. One at a time, they need no more memory than one does."""
        if outputs == 1:
            return self._function(key, x)
        return jax.lax.map(lambda key: self._function(key, x), jax.random.split(key, outputs)).T

    def _of_output(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        if key is None or self._moments():
            return super()._of_output(prompt, key, samples)
        self._check_hypotheses(samples, prompt, "Lower samples.")
        keys = jax.random.split(key, samples)
        return hypotheses.each(lambda key: self._given(key, prompt), keys, None)

    def _given(self, function_key: PRNGKeyArray, prompt: Prompt) -> Components:
        """The hypothesis that the function is the one that this key draws."""
        if checks.known(self.noise) == 0:
            raise ValueError("Without noise, a function that misses any label has no weight.")
        function = functools.partial(self._values, prompt.outputs, function_key)
        return hypotheses.one_function(function, jnp.asarray(self.noise), prompt)

    def _check_hypotheses(self, count: int, prompt: Prompt, advice: str) -> None:
        n, m, job = len(prompt.x), len(prompt.query), f"A posterior over {count:,} hypotheses"
        self._check_points(n + m)
        count *= self.outputs
        check_memory(job, count * (4 * m + 4) * prompt.y.dtype.itemsize, advice)
        check_count(job, count * (n + m), "values of f", _MOST_VALUES, advice)


class GP(FunctionPrior):
    """A zero-mean Gaussian process, by default at x ~ N(0, I/dim).

    To factorise the kernel matrix, it adds a jitter of up to 4·eps·(n + m)·amplitude² to the
    diagonal, which shows as white noise in `truth`. The labels get that much less noise, so their
    distribution is exact unless noise² is below the jitter. If it is, use float64.

    >>> prior = icl.priors.GP(icl.kernels.RBF(0.8), noise=0.2, dim=2)
    >>> task = prior.sample(jax.random.key(0), n=128, m=16)
    >>> task.prompt.x.shape, prior.posterior(task.prompt).mean.shape
    ((128, 2), (16,))
    """

    kernel: kernels.Kernel
    noise: Scalar = field(converter=checks.nonnegative)
    dim: int = field(converter=checks.integer, static=True)

    def __post_init__(self) -> None:
        checks.instance("kernel", self.kernel, kernels.Kernel, "a kernel from icljax.kernels")
        super().__post_init__()

    def posterior(self, prompt: Prompt, prefixes: bool = False) -> Gaussian:
        """`reference.gp` for this prior. `prefixes` predicts each point from those before it."""
        self._check_dim(prompt)
        return reference.gp(self.kernel, self.noise, prompt, prefixes=prefixes)

    def _moments(self) -> tuple[kernels.Kernel, None]:
        return self.kernel, None

    def _default_inputs(self) -> Inputs:
        return Normal(scale=1 / math.sqrt(self.dim))

    def _numbers(self, points: int) -> int:
        return 3 * points**2

    def _with_noise(self, key: PRNGKeyArray, x: Array, noise: Array) -> tuple[Array, Array]:
        gram = self.kernel(x)
        jitter = 2 * rounding_floor(gram)
        factor = cholesky(gram + jitter * jnp.eye(len(x), dtype=x.dtype))
        left = jnp.sqrt(jnp.maximum(noise**2 - jitter, jnp.finfo(x.dtype).tiny))
        shape = (len(x), self.outputs) if self.outputs > 1 else (len(x),)
        return matmul(factor, jax.random.normal(key, shape, x.dtype)), left


class Linear(Parametric):
    """f(x) = w·x, with independent normal weights of the given `variance` (or one each)."""

    variance: Numbers = field(converter=variances, default=1.0)

    def posterior(self, prompt: Prompt, prefixes: bool = False) -> Gaussian:
        """`reference.gp` for this prior. `prefixes` predicts each point from those before it."""
        self._check_dim(prompt)
        return reference.gp(kernels.Linear(self.variance), self.noise, prompt, prefixes=prefixes)

    def _moments(self) -> tuple[kernels.Kernel, None]:
        return kernels.Linear(self.variance), None

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        variance = checks.per_dimension("variance", self.variance, self.dim).astype(x.dtype)
        return matmul(x, jnp.sqrt(variance) * jax.random.normal(key, (self.dim,), x.dtype))


class SparseLinear(Parametric):
    """f(x) = w·x, where `nonzero` weights are standard normal (Garg et al., arXiv 2208.01066)."""

    nonzero: int = field(converter=checks.integer, default=3, static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nonzero > self.dim:
            raise ValueError(f"nonzero={self.nonzero} exceeds dim={self.dim}.")

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        support_key, weight_key = jax.random.split(key)
        luck = jnp.where(self._active(), jax.random.uniform(support_key, (self.dim,)), -1)
        support = jax.lax.top_k(luck, self.nonzero)[1]
        return matmul(x[:, support], jax.random.normal(weight_key, (self.nonzero,), x.dtype))


class ReLUNetwork(Parametric):
    """f(x) = Σ aᵢ·relu(wᵢ·x), with wᵢ ~ N(0, I) and aᵢ ~ N(0, 2/hidden) (Garg et al.)."""

    hidden: int = field(converter=checks.integer, default=100, static=True)

    def _numbers(self, points: int) -> int:
        return (points + self.dim) * self.hidden

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        weights = jax.random.normal(key, (self.dim + 1, self.hidden), x.dtype)
        units = jnp.maximum(matmul(x, weights[1:]), 0)
        return matmul(units, weights[0]) * math.sqrt(2 / self.hidden)


class DecisionTree(Parametric):
    """A full binary tree with standard normal leaves (Garg et al.).

    Each node tests the sign of a coordinate chosen at random.
    """

    depth: int = field(converter=checks.integer, default=4, static=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth > 20:
            raise ValueError(f"A tree has 2^depth leaves, so depth={self.depth} is too deep.")

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        node_key, leaf_key = jax.random.split(key)
        size = 2**self.depth
        coordinates = jax.random.randint(node_key, size, 0, self._active().sum())
        node = jnp.ones(len(x), int)  # the children of node i are 2i and 2i + 1
        for _ in range(self.depth):
            node = 2 * node + (x[jnp.arange(len(x)), coordinates[node]] > 0).astype(int)
        return jax.random.normal(leaf_key, size, x.dtype)[node - size]
