"""Tools that measure how good predictions are, and what algorithm a model has learned."""

from icljax.analysis._calibration import (
    Predictive,
    calibration_gaps,
    coverage,
    interval_width,
    reliability,
)
from icljax.analysis._decomposition import function_variance, risk_decomposition
from icljax.analysis._estimate import Estimate
from icljax.analysis._iterates import iterates
from icljax.analysis._probes import probe, similarity
from icljax.analysis._rates import fit_rate, local_polynomial_orders
from icljax.analysis._sensitivity import equivalent_kernel, gradient_agreement, query_gradient
from icljax.analysis._tasks import Estimator
from icljax.analysis._terms import total_variation_terms
from icljax.analysis._total_variation import Distribution, bin_total_variation, total_variation

__all__ = [
    "Estimate",
    "bin_total_variation",
    "coverage",
    "equivalent_kernel",
    "fit_rate",
    "gradient_agreement",
    "interval_width",
    "iterates",
    "local_polynomial_orders",
    "probe",
    "query_gradient",
    "reliability",
    "risk_decomposition",
    "similarity",
    "total_variation",
    "total_variation_terms",
]
