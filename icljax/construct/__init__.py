"""Algorithms as transformer weights. Each constructor is differentiable in its numbers."""

from icljax.construct import relu
from icljax.construct._binned import binned
from icljax.construct._depth import gp_depth, least_squares_depth
from icljax.construct._gp import gp
from icljax.construct._learnable import learnable
from icljax.construct._least_squares import least_squares
from icljax.construct._local_polynomial import local_polynomial

__all__ = [
    "binned",
    "gp",
    "gp_depth",
    "learnable",
    "least_squares",
    "least_squares_depth",
    "local_polynomial",
    "relu",
]
