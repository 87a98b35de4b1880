"""How training tasks grow harder."""

import copy
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.pytree import Converted, Pytree, field
from icljax._core.types import Count, Numbers
from icljax._evaluate import sizes
from icljax.priors import FunctionPrior, Logistic, Mixture, Prior, Tabular

_Prior = TypeVar("_Prior", bound=Prior)
_NARROWABLE = (FunctionPrior, Logistic, Tabular)


class Curriculum(Pytree):
    """Starting values, from which training moves linearly to the real ones. Nothing recompiles.

    Attributes:
        steps: When the curriculum ends.
        context: The longest context at the start.
        dim: How many coordinates of x are non-zero at the start.
        weights: The starting weights, for a prior that is a `Mixture`.
    """

    steps: Count
    context: Count | None = None
    dim: Count | None = None
    weights: Converted[Numbers | None, Float[Array, " priors"] | None] = field(
        converter=lambda _, weights: checks.weights(weights, len(weights)), default=None
    )

    def __post_init__(self) -> None:
        for name in ("steps", "context", "dim"):
            value = getattr(self, name)
            if (value is not None or name == "steps") and checks.known(value) is not None:
                sizes.count(f"The curriculum's {name}", value)

    def _at(self, step: Count, prior: Prior, longest: int) -> tuple[Prior, Array | None]:
        """The prior and the longest context at a step."""
        done = jnp.minimum(jnp.asarray(step, float) / jnp.asarray(self.steps, float), 1)

        def ramp(start: ArrayLike, end: ArrayLike) -> Array:
            start, end = jnp.asarray(start, float), jnp.asarray(end, float)
            return start + done * (end - start)

        def count(start: Count, end: Count) -> Array:
            return jnp.minimum(jnp.round(ramp(start, end)).astype(int), end)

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
            if not isinstance(prior, Mixture) or len(prior.priors) != len(self.weights):
                raise ValueError(
                    f"The curriculum has {len(self.weights)} weights, so the prior must be a "
                    "Mixture of that many."
                )
            start, end = (w / w.sum() for w in (self.weights, prior.weights))
            prior = _with(prior, weights=ramp(start, end))
        return prior, None if self.context is None else count(self.context, longest)


def _with(node: _Prior, **fields: Array) -> _Prior:
    """Like `replace`, but skips the constructor, whose checks need known values."""
    node = copy.copy(node)
    node._set(**fields)
    return node
