"""A prior of counts, made from a prior of functions."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from icljax._core import checks
from icljax._core.pytree import field
from icljax._core.types import Scalar
from icljax.distributions import poisson
from icljax.priors._base import Prior
from icljax.priors._functions import FunctionPrior
from icljax.prompt import Prompt, Task


class Poisson(Prior):
    """Counts whose rate is exp(mean + f), for a function f from `prior`, such as a GP.

    The label noise of `prior` is not used. A task's `truth` is the rate.

    >>> prior = icl.priors.Poisson(icl.priors.GP(icl.kernels.RBF(), 0.0, dim=1), mean=2.0)
    >>> y = prior.sample(jax.random.key(0), n=50).prompt.y
    >>> print((y == y.round()).all(), y.min() >= 0)
    True True
    """

    prior: FunctionPrior
    mean: Scalar = field(converter=checks.finite, default=0.0)

    def __post_init__(self) -> None:
        example = "a prior of functions, such as GP or Linear. For a mixture, mix priors of counts"
        checks.instance("prior", self.prior, FunctionPrior, example)
        self.prior._check_scalar("Poisson")

    @property
    def _reusable(self) -> bool:
        return self.prior._reusable

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        x_key, count_key = jax.random.split(key)
        task = self.prior._observe(function_key, x_key, 0, n + m)
        assert task.truth is not None
        x = task.prompt.query
        rate = jnp.exp(jnp.asarray(self.mean, x.dtype) + task.truth)
        y = poisson(count_key, rate)
        return Task(Prompt(x[:n], y[:n], x[n:]), y[n:], rate[n:], rate[:n])
