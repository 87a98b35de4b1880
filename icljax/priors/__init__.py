"""Distributions over tasks. `prior.sample(key, n, m)` draws one, and works under jit and vmap."""

from icljax.priors._base import Prior, from_function
from icljax.priors._combine import FixedPrompts, Mixture, Pool
from icljax.priors._functions import GP, DecisionTree, Linear, ReLUNetwork, SparseLinear
from icljax.priors._inputs import Normal, Uniform
from icljax.priors._smooth import Fourier, Holder

__all__ = [
    "GP",
    "DecisionTree",
    "FixedPrompts",
    "Fourier",
    "Holder",
    "Linear",
    "Mixture",
    "Normal",
    "Pool",
    "Prior",
    "ReLUNetwork",
    "SparseLinear",
    "Uniform",
    "from_function",
]
