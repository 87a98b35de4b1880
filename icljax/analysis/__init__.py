"""Measurements of predictions, one number per query and fit for jit and vmap; and of rates."""

from icljax.analysis._decomposition import Decomposition, risk_decomposition
from icljax.analysis._estimate import Estimate
from icljax.analysis._intervals import coverage, interval_width
from icljax.analysis._rates import Orders, Rate, fit_rate, local_polynomial_orders
from icljax.analysis._terms import Terms, total_variation_terms
from icljax.analysis._total_variation import bin_total_variation, total_variation

__all__ = [
    "Decomposition",
    "Estimate",
    "Orders",
    "Rate",
    "Terms",
    "bin_total_variation",
    "coverage",
    "fit_rate",
    "interval_width",
    "local_polynomial_orders",
    "risk_decomposition",
    "total_variation",
    "total_variation_terms",
]
