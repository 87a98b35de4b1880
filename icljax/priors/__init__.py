"""Distributions over tasks. `prior.sample(key, n, m)` draws one, and works under jit and vmap."""

from icljax.priors._base import (
    Drawn,
    Posterior,
    Prior,
    PriorLike,
    as_prior,
    from_function,
    is_built_in,
)
from icljax.priors._besov import Besov
from icljax.priors._classes import ClassPrior, Cut, Linked, Logistic
from icljax.priors._combine import FixedPrompts, Mixture, Pool, alike, population
from icljax.priors._counts import Poisson
from icljax.priors._draw import context_range, draw, examples, padded_example
from icljax.priors._dynamics import Drift, LinearSystem, RandomSystems
from icljax.priors._functions import (
    GP,
    DecisionTree,
    FunctionPrior,
    Linear,
    ReLUNetwork,
    SparseLinear,
)
from icljax.priors._inputs import Ball, Normal, Uniform
from icljax.priors._markov import Markov
from icljax.priors._multi_index import MultiIndex
from icljax.priors._order import check_order
from icljax.priors._processes import Processes
from icljax.priors._recall import Recall
from icljax.priors._rewards import RewardProcess
from icljax.priors._shift import chi_square, shifted
from icljax.priors._smooth import Fourier, Holder
from icljax.priors._stress import stress_tests
from icljax.priors._tabular import Tabular, squashed

__all__ = [
    "GP",
    "Ball",
    "Besov",
    "Cut",
    "DecisionTree",
    "Drift",
    "FixedPrompts",
    "Fourier",
    "Holder",
    "Linear",
    "LinearSystem",
    "Linked",
    "Logistic",
    "Markov",
    "Mixture",
    "MultiIndex",
    "Normal",
    "Poisson",
    "Pool",
    "Prior",
    "RandomSystems",
    "ReLUNetwork",
    "Recall",
    "RewardProcess",
    "SparseLinear",
    "Tabular",
    "Uniform",
    "chi_square",
    "from_function",
    "shifted",
    "stress_tests",
]
