"""Separating the linear and constant terms of a kernel, which can be fitted by their weights."""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks
from icljax.kernels import Constant, Kernel, Linear, Product, Sum
from icljax.prompt import Prompt

_Term = TypeVar("_Term", Array, Kernel)


class Terms(NamedTuple):
    """κ(a, b) = Σ linear·a·b + constant + rest(a, b), with None for a term that is absent."""

    linear: Float[Array, " d"] | None = None
    constant: Float[Array, ""] | None = None
    rest: Kernel | None = None

    def variances(self) -> Float[Array, " weights"]:
        """The prior variance of the weight on each column of `features`."""
        return jnp.hstack([v for v in (self.linear, self.constant) if v is not None])

    def features(self, prompt: Prompt) -> Prompt:
        def columns(x: Array) -> Array:
            pairs = (self.linear, x), (self.constant, jnp.ones_like(x[:, :1]))
            return jnp.hstack([column for term, column in pairs if term is not None])

        return prompt.replace(x=columns(prompt.x), query=columns(prompt.query))


def split(kernel: Kernel, dim: int) -> Terms:
    """Finds the terms in sums and multiples. Subclasses may have other formulas, so are skipped."""
    if type(kernel) is Linear:
        return Terms(linear=checks.per_dimension("variance", kernel.variance, dim))
    if type(kernel) is Constant:
        return Terms(constant=jnp.asarray(kernel.variance))
    if type(kernel) is Sum:
        a, b = split(kernel.first, dim), split(kernel.second, dim)
        return Terms(_add(a.linear, b.linear), _add(a.constant, b.constant), _add(a.rest, b.rest))
    if type(kernel) is Product:
        a, b = split(kernel.first, dim), split(kernel.second, dim)
        for (linear, factor, rest), other in (a, b), (b, a):
            if factor is not None and linear is None and rest is None:
                return Terms._make(None if term is None else term * factor for term in other)
    return Terms(rest=kernel)


def _add(a: _Term | None, b: _Term | None) -> _Term | None:
    return b if a is None else a if b is None else a + b
