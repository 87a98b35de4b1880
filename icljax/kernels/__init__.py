"""Covariance functions. Each is a pytree whose hyperparameters are leaves.

Kernels add and multiply, with each other and with numbers. Subclass `Kernel` for your own.

>>> kernel = icl.kernels.RBF(lengthscale=[0.5, 2.0]) + 0.1 * icl.kernels.Linear()
>>> kernel(jnp.zeros((3, 2)), jnp.ones((4, 2))).shape, kernel.stationary
((3, 4), False)
"""

from icljax.kernels._base import Constant, Kernel, Product, Sum
from icljax.kernels._inducing import inducing_factor, inducing_features
from icljax.kernels._linear import Linear
from icljax.kernels._stationary import RBF, Matern, Periodic, RationalQuadratic

__all__ = [
    "RBF",
    "Constant",
    "Kernel",
    "Linear",
    "Matern",
    "Periodic",
    "Product",
    "RationalQuadratic",
    "Sum",
]
