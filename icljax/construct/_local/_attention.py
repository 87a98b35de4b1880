"""A linear head Σᵢ (q·kᵢ)·vᵢ, as itself or by other kinds of attention."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import matmul
from icljax.kernels import Kernel
from icljax.model import Attention, Map, Registers

KINDS = ("linear", "relu", "softmax")
_DOMINANT, _SMALL = 2.0**100, 2.0**-22


class Rectified(Kernel, tag="kernel.rectified"):
    """The score of ReLU attention, max(q·k, 0). It is not a covariance."""

    def matrix(self, a: Array, b: Array) -> Array:
        return jnp.maximum(matmul(a, b.T), 0)


@dataclasses.dataclass(frozen=True)
class LinearHeads:
    """Makes heads of the given kind that do the work of one linear head.

    Two ReLU heads equal a linear one, since relu(s) − relu(−s) = s. Two softmax heads give
    (exp(δs) − exp(−δs))/2δ, once a large self weight has made their denominators constant. That
    errs by (δs)²/6 and by eps/δ, so it needs float64.
    """

    kind: str

    @property
    def marker(self) -> float:
        """The size of a feature that the query may hold without changing the context.

        Linear and ReLU heads have no mask, as in the paper, so it must be tiny. Softmax would
        round a tiny one away, and masks the query's key instead.
        """
        return 1.0 if self.kind == "softmax" else 2.0**-40

    def __call__(self, query: Map, key: Map, value: Map, output: Map) -> list[Attention]:
        if self.kind == "linear":
            return [Attention(query, key, value, output, keys="all")]
        head = functools.partial(Attention, kind="kernel", keys="all", kernel=Rectified())
        if self.kind == "softmax":
            head = functools.partial(Attention, kind="softmax", self_weight=jnp.asarray(_DOMINANT))
            query, output = query.times(_SMALL), output.times(_DOMINANT / (2 * _SMALL))
        return [head(query, key, value, output), head(-query, key, value, -output)]

    def center(self, r: Registers) -> list[Attention]:
        """Subtracts the query's x from every token's."""
        if self.kind == "softmax":
            return [Attention(r.one, r.one, -r.x, r.x, "softmax", "query")]
        return self(r.one, r.is_query, -r.x, r.x)[:1]  # these scores are never negative
