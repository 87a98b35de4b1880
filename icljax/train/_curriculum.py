"""How training tasks grow harder."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from icljax._core import checks, compiling
from icljax._core.pytree import Pytree, field, static
from icljax._core.types import Count, Numbers
from icljax._evaluate import sizes
from icljax.priors import FunctionPrior, Logistic, Mixture, Prior, Tabular

_Prior = TypeVar("_Prior", bound=Prior)
_MOST_TRIED = 2**17  # steps at which a function is checked
_NARROWABLE = (FunctionPrior, Logistic, Tabular)


class _Schedule(Pytree):
    """Holds a function of the step in a field whose other values are leaves."""

    function: Callable[[Array], ArrayLike] = static()

    def __call__(self, step: Count) -> Array:
        try:  # with an integer step, 2 ** (step // 500) would overflow and wrap around to 0
            value = self.function(jnp.asarray(step, float))
        except (TypeError, IndexError, ValueError):  # it needs an integer, such as for an index
            value = self.function(jnp.asarray(step))
        return jnp.asarray(value, float)


def _start_or_schedule(name: str, value: Numbers | Callable) -> Numbers | _Schedule:
    if callable(value):
        schedule = value if isinstance(value, _Schedule) else _Schedule(value)
        try:
            jax.eval_shape(schedule, 0)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                f"The curriculum's {name} runs under jax.jit, so it cannot use NumPy or branch on "
                "the step. Write it in jax.numpy, with jnp.where."
            ) from error
        first = schedule(0)
        if name == "weights":
            checks.weights(first, first.size)
        else:
            checks.finite(f"What the curriculum's {name} returns", first)
        return schedule
    if name == "weights":
        return checks.weights(value, len(value))  # type: ignore[arg-type]
    return value if checks.known(value) is None else sizes.count(f"The curriculum's {name}", value)


def _start() -> Any:  # noqa: ANN401
    return field(converter=_start_or_schedule, default=None)


class Curriculum(Pytree):
    """Makes the tasks easier early in training. Nothing recompiles as they change.

    Each of `context`, `dim` and `weights` may be a starting value, which moves linearly to the real
    one over `steps`. Or it may be any function from the step to the value, such as an optax
    schedule. The first step is 0. A count is rounded, and kept between 1 and the real one.

    Attributes:
        steps: When the starting values have reached the real ones. Functions do not need it.
        context: The longest context.
        dim: How many coordinates of x are non-zero.
        weights: Those of a prior that is a `Mixture`.

    >>> stairs = icl.train.Curriculum(dim=lambda step: 5 + step // 2000)
    """

    steps: Count | None = _start()
    context: Count | Callable | None = _start()
    dim: Count | Callable | None = _start()
    weights: Numbers | Callable | None = _start()

    def __post_init__(self) -> None:
        starts = [v for v in (self.context, self.dim, self.weights) if v is not None]
        if callable(self.steps) or (self.steps is None and not all(map(callable, starts))):
            raise ValueError(
                "A curriculum's starting values need steps, an integer that says when they reach "
                "the real ones. Or give context, dim or weights as a function of the step."
            )

    def _schedules(self) -> dict[str, Callable]:
        return {name: value for name, value in vars(self).items() if callable(value)}

    def _check(self, steps: int) -> None:
        """Refuses a function that gives no usable value at some step of a run."""
        tried = np.unique(np.linspace(0, max(steps - 1, 0), _MOST_TRIED).astype(np.int32))
        for name, schedule in self._schedules().items():
            if (values := checks.known(compiling.small(jax.vmap(schedule))(tried))) is None:
                continue
            values = values.reshape(len(tried), -1)
            wrong, wanted = np.isnan(values).any(axis=1), "a number"
            if name == "weights":  # one that is negative counts as 0
                wrong |= np.isposinf(values).any(axis=1) | ~(values > 0).any(axis=1)
                wanted = "finite numbers, of which one is positive"
            if wrong.any():
                raise ValueError(
                    f"The curriculum's {name} must be {wanted}; at step {tried[wrong.argmax()]:,} "
                    f"it gives {values[wrong.argmax()].squeeze()}."
                )

    def _at(self, step: Count, prior: Prior, longest: int) -> tuple[Prior, Array | None]:
        """The prior and the longest context at a step."""

        def now(start: Numbers | Callable, end: ArrayLike) -> Array:
            if callable(start):
                return start(step)
            done = jnp.minimum(jnp.asarray(step, float) / jnp.asarray(self.steps, float), 1)
            start, end = jnp.asarray(start, float), jnp.asarray(end, float)
            return start + done * (end - start)

        def count(start: Count | Callable, end: Count) -> Array:
            return jnp.round(jnp.clip(now(start, end), 1, jnp.asarray(end, float))).astype(int)

        def narrowed(node: object) -> object:
            if self.dim is None or not isinstance(node, _NARROWABLE):
                return node
            full = node.dim if node.active_dim is None else node.active_dim
            return _with(node, active_dim=count(self.dim, full))

        if self.dim is not None:
            nodes, structure = jax.tree.flatten(prior, lambda n: isinstance(n, _NARROWABLE))
            if not any(isinstance(node, _NARROWABLE) for node in nodes):
                raise ValueError(
                    "A curriculum over dim needs a built-in prior of pairs, not a sampler."
                )
            prior = jax.tree.unflatten(structure, map(narrowed, nodes))
        if self.weights is not None:
            start = self.weights if callable(self.weights) else _shares(self.weights)
            size = len(start(step) if callable(start) else start)
            if not isinstance(prior, Mixture) or len(prior.priors) != size:
                raise ValueError(
                    f"The curriculum has {size} weights, so the prior must be a Mixture of that "
                    "many."
                )
            prior = _with(prior, weights=jnp.maximum(now(start, _shares(prior.weights)), 0))
        return prior, None if self.context is None else count(self.context, longest)


def _shares(weights: Numbers) -> Array:
    return jnp.asarray(weights) / jnp.sum(jnp.asarray(weights))


def _with(node: _Prior, **fields: Array) -> _Prior:
    """Like `replace`, but skips the constructor, whose checks need known values."""
    node = copy.copy(node)
    node._set(**fields)
    return node
