"""The kernel of linear regression."""

import functools

from jax import Array

from icljax._core import checks
from icljax._core.numerics import matmul
from icljax._core.pytree import field
from icljax._core.types import Numbers
from icljax.kernels._base import Kernel


class Linear(Kernel, tag="kernel.linear"):
    """Σ variance·a·b: Bayesian linear regression with independent normal weights.

    Attributes:
        variance: The weights' prior variance: one number, or one per dimension.
    """

    variance: Numbers = field(converter=functools.partial(checks.nonnegative, ndim=1), default=1.0)

    def matrix(self, a: Array, b: Array) -> Array:
        return matmul(a * checks.per_dimension("variance", self.variance, a.shape[1])[None], b.T)

    def variances(self, a: Array) -> Array:
        return matmul(a**2, checks.per_dimension("variance", self.variance, a.shape[1]))
