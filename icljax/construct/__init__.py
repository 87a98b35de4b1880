"""Algorithms as transformer weights. Each constructor is differentiable in its numbers."""

from icljax.construct import relu, solvers
from icljax.construct._autoregression import autoregression
from icljax.construct._gp._binned import binned
from icljax.construct._gp._build import gp, gp_depth
from icljax.construct._gp._inducing import inducing_gp
from icljax.construct._gp._latent import latent_gp
from icljax.construct._gp._mixture import from_prior, gp_log_marginal_likelihood, gp_mixture
from icljax.construct._index._build import single_index
from icljax.construct._linear._build import least_squares, least_squares_depth
from icljax.construct._local._build import local_polynomial
from icljax.construct._local._target import LocalPolynomialTarget
from icljax.construct._logistic._build import logistic, logistic_depth
from icljax.construct._markov import markov
from icljax.construct._online import online_ridge, online_sgd
from icljax.construct._temporal_difference import temporal_difference
from icljax.model import learnable

__all__ = [
    "autoregression",
    "binned",
    "from_prior",
    "gp",
    "gp_depth",
    "gp_log_marginal_likelihood",
    "gp_mixture",
    "inducing_gp",
    "latent_gp",
    "learnable",
    "least_squares",
    "least_squares_depth",
    "local_polynomial",
    "logistic",
    "logistic_depth",
    "markov",
    "online_ridge",
    "online_sgd",
    "relu",
    "single_index",
    "solvers",
    "temporal_difference",
]
