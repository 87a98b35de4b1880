"""What a prediction is: the same types come from models and from exact estimators."""

from icljax.distributions._binned import Binned, checked_edges
from icljax.distributions._blocks import by_blocks
from icljax.distributions._categorical import Categorical, check_classes, is_class, one_hot
from icljax.distributions._diagnostics import Diagnostics, gathered, only_flags
from icljax.distributions._gaussian import Gaussian, check_comparable
from icljax.distributions._index import IndexMixture
from icljax.distributions._joint import JointGaussian
from icljax.distributions._latent import (
    Counts,
    LatentCategorical,
    check_counts,
    is_count,
    log_bernoulli,
    log_poisson,
    poisson,
)
from icljax.distributions._mixture import GaussianMixture
from icljax.distributions._normal import normal_cdf
from icljax.distributions._prediction import Point, Prediction, blanked, joined

__all__ = [
    "Binned",
    "Categorical",
    "Counts",
    "Diagnostics",
    "Gaussian",
    "GaussianMixture",
    "JointGaussian",
    "Point",
    "Prediction",
]
