"""Measurements of predictions. Each gives one number per query, and works under jit and vmap."""

from icljax.analysis._intervals import coverage, interval_width
from icljax.analysis._terms import Terms, total_variation_terms
from icljax.analysis._total_variation import bin_total_variation, total_variation

__all__ = [
    "Terms",
    "bin_total_variation",
    "coverage",
    "interval_width",
    "total_variation",
    "total_variation_terms",
]
