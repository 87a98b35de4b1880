"""Priors of classes, made from priors of functions. A task's `truth` is its likeliest class."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks
from icljax._core.numerics import float_type
from icljax._core.pytree import Converted, field, static
from icljax._core.types import Count, Numbers, Scalar
from icljax.priors._base import Prior, PriorLike, as_prior
from icljax.priors._functions import FunctionPrior, Linear, variances
from icljax.priors._inputs import InputSampler, as_inputs
from icljax.prompt import Prompt, Task

_LINKS = {"logit": jax.random.gumbel, "probit": jax.random.normal}
_SPARE = 64  # points from which a task's cuts are estimated


class ClassPrior(Prior):
    """The base of priors of classes. Each has the field `classes`, and this keyword.

    Attributes:
        active_classes: Only this many of the classes occur. It may be traced.
    """

    active_classes: Count | None = dataclasses.field(default=None, kw_only=True)

    if TYPE_CHECKING:  # it is a field of each subclass, in a place of its own

        @property
        def classes(self) -> int: ...

    def __post_init__(self) -> None:
        self._set(classes=checks.integer("classes", self.classes, 2))
        active = self.active_classes
        if active is not None and checks.known(active) is not None:
            checks.one_of("active_classes", int(active), range(2, self.classes + 1))

    @property
    def _count(self) -> Array:
        active = self.classes if self.active_classes is None else self.active_classes
        return jnp.minimum(active, self.classes)


class Linked(ClassPrior):
    """Functions from `prior`, such as a GP, through a link. Their label noise is not used.

    As in `construct.logistic`, a model of two classes has one function f, and class 1 has
    probability sigmoid(f), or Φ(f) with "probit". More classes have a function each, and the class
    is the largest after adding Gumbel noise, which is a softmax, or standard normal noise.

    >>> prior = icl.priors.Linked(icl.priors.GP(icl.kernels.RBF(1.0, 3.0), 0.0, dim=2), classes=3)
    >>> print(jnp.unique(prior.sample(jax.random.key(0), n=500).prompt.y))
    [0. 1. 2.]
    """

    prior: FunctionPrior
    classes: int = static(default=2)
    link: str = static(default="logit")

    def __post_init__(self) -> None:
        example = "a prior of functions, such as GP or Linear. For a mixture, mix linked priors"
        checks.instance("prior", self.prior, FunctionPrior, example)
        self.prior._check_scalar("Linked, which draws a function for each class itself,")
        checks.one_of("link", self.link, _LINKS)
        super().__post_init__()

    @property
    def _reusable(self) -> bool:
        return self.prior._reusable

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        (x_key, noise_key), two = jax.random.split(key), self.classes == 2

        def values(key: PRNGKeyArray) -> tuple[Array, Array | None]:
            task = self.prior._observe(key, x_key, 0, n + m)
            return task.prompt.query, task.truth

        keys = jax.random.split(function_key, 1 if two else self.classes)
        x, f = jax.vmap(values, out_axes=(None, 1))(keys)
        assert f is not None
        noise = _LINKS[self.link](noise_key, (n + m, self.classes), f.dtype)
        if two:
            f = jnp.hstack([jnp.zeros_like(f), f])
            noise = noise.at[:, 0].multiply(self.link == "logit")
        f = jnp.where(jnp.arange(self.classes)[None] < self._count, f, -jnp.inf)
        y = jnp.argmax(f + noise, axis=1).astype(x.dtype)
        return Task(Prompt(x[:n], y[:n], x[n:]), y[n:], jnp.argmax(f[n:], axis=1))


class Logistic(ClassPrior):
    """`Linked(Linear(dim, variance=variance), classes)`: logistic regression's own model.

    `inputs`, `active_dim` and `dtype` are those of `Linear`. The mode of its posterior on n points
    is `reference.logistic(kernels.Linear(variance), 1/n, prompt, classes)`.
    """

    dim: int = field(converter=checks.integer, static=True)
    classes: int = static(default=2)
    variance: Numbers = field(converter=variances, default=1.0)
    inputs: InputSampler | None = field(converter=as_inputs, default=None, kw_only=True)
    active_dim: Count | None = dataclasses.field(default=None, kw_only=True)
    dtype: DTypeLike = static(default=None, kw_only=True)
    _reusable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(dtype=float_type(self.dtype))

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        options = {name: getattr(self, name) for name in ("inputs", "active_dim", "dtype")}
        linear = Linear(self.dim, 0.0, self.variance, **options)
        linked = Linked(linear, self.classes, active_classes=self.active_classes)
        return linked._observe(function_key, key, n, m)


class Cut(ClassPrior):
    """Any regression prior, with its noisy labels cut into ordered classes.

    Attributes:
        prior: The prior, or a function of (key, n, m).
        classes: The number of classes.
        edges: The classes − 1 increasing cuts, in the labels' units. By default each task has its
            own, at the quantiles of 64 more of its labels, so its classes are about equally common.

    >>> prior = icl.priors.Cut(icl.priors.ReLUNetwork(dim=3), classes=4)
    >>> print(jnp.unique(prior.sample(jax.random.key(0), n=100).prompt.y))
    [0. 1. 2. 3.]
    """

    prior: Converted[PriorLike, Prior] = field(converter=lambda _, prior: as_prior(prior))
    classes: int = static(default=2)
    edges: Converted[Numbers | None, Array | None] = field(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.edges is not None:
            values, edges = checks.known(self.edges), checks.finite("edges", self.edges, ndim=1)
            rising = values is None or (values.ravel()[1:] > values.ravel()[:-1]).all()
            if edges.shape != (self.classes - 1,) or not rising:
                raise ValueError(
                    f"{self.classes} classes need a list of {self.classes - 1} increasing edges; "
                    f"got {self.edges}."
                )
            self._set(edges=edges)

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> Task:
        task = self.prior.sample(key, n, m + _SPARE * (self.edges is None))
        checks.instance("What the prior draws", task, Task, "an icljax.Task")
        if task.prompt.outputs > 1 or (task.prompt.ordered and self.edges is None):
            raise ValueError("Cut needs one number for each label, and for a sequence its edges.")
        if task.truth is not None and task.truth.shape != task.target.shape:
            raise ValueError("Cut needs a prior of numbers, but this one draws classes or symbols.")
        edges, ranks, dtype = self.edges, jnp.arange(1, self.classes), task.target.dtype
        if edges is None:
            levels = jnp.minimum(ranks.astype(dtype) / self._count.astype(dtype), 1)
            edges = jnp.quantile(task.target[m:], levels)
        edges = jnp.where(ranks < self._count, edges.astype(dtype), jnp.inf)

        def cut(y: Array) -> Scalar:
            return jnp.where(jnp.isfinite(y), jnp.searchsorted(edges, y).astype(y.dtype), jnp.nan)

        prompt = task.prompt.replace(y=cut(task.prompt.y), query=task.prompt.query[:m])
        truth = None if task.truth is None else cut(task.truth[:m])
        return Task(prompt, cut(task.target[:m]), truth)
