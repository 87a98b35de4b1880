"""The exact estimators that the constructions should equal, with the same result types.

With vector labels, each output is fitted alone, and a prediction has shape (m, k). `gp_joint`,
`latent_gp`, `logistic` and `single_index` take only one number for each label.
"""

from icljax.reference import _hypotheses as hypotheses
from icljax.reference import _logistic as classification
from icljax.reference import _single_index as index
from icljax.reference._bandwidth import (
    cross_validated_bandwidth,
    cross_validation_error,
    rate_bandwidth,
)
from icljax.reference._gp import EncodedGP, gp, gp_encode, gp_joint, gp_log_marginal_likelihood
from icljax.reference._gp_fit import evidence_blur, irregular, rounding_floor
from icljax.reference._gp_mixture import checked_components, gp_mixture
from icljax.reference._hypotheses import Components, gaussian_process
from icljax.reference._inducing import InducingFit, checked_points, inducing_gp
from icljax.reference._inducing_points import inducing_points
from icljax.reference._kalman import System, kalman
from icljax.reference._lasso import lasso
from icljax.reference._latent_gp import checked_latent, latent_gp, log_shares, spoilt
from icljax.reference._local_polynomial import Smoother, local_polynomial
from icljax.reference._logistic import logistic
from icljax.reference._markov import checked_chains, markov
from icljax.reference._neighbors import nadaraya_watson, nearest_neighbors
from icljax.reference._online import Exact, Learner, Seen
from icljax.reference._online_ridge import OnlineRidge, autoregression, online_ridge
from icljax.reference._online_sgd import OnlineSGD, online_sgd
from icljax.reference._ridge import design, least_squares, ridge, rounding, solve
from icljax.reference._shapes import check_pairs, each_output
from icljax.reference._single_index import single_index
from icljax.reference._temporal_difference import (
    Transitions,
    step_sizes,
    temporal_difference,
)

__all__ = [
    "autoregression",
    "cross_validated_bandwidth",
    "cross_validation_error",
    "gp",
    "gp_encode",
    "gp_joint",
    "gp_log_marginal_likelihood",
    "gp_mixture",
    "inducing_gp",
    "inducing_points",
    "kalman",
    "lasso",
    "latent_gp",
    "least_squares",
    "local_polynomial",
    "logistic",
    "markov",
    "nadaraya_watson",
    "nearest_neighbors",
    "online_ridge",
    "online_sgd",
    "rate_bandwidth",
    "ridge",
    "single_index",
    "temporal_difference",
]
