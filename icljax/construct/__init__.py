"""Algorithms as transformer weights. Each constructor is differentiable in its numbers."""

from icljax.construct._depth import gp_depth, least_squares_depth
from icljax.construct._gp import gp
from icljax.construct._least_squares import least_squares

__all__ = ["gp", "gp_depth", "least_squares", "least_squares_depth"]
