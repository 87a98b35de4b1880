"""Algorithms as transformer weights. Each constructor is differentiable in its numbers."""

from icljax.construct import relu
from icljax.construct._depth import gp_depth, least_squares_depth
from icljax.construct._gp._binned import binned
from icljax.construct._gp._build import gp
from icljax.construct._gp._target import GPTarget
from icljax.construct._learnable import learnable
from icljax.construct._linear._build import least_squares
from icljax.construct._linear._target import LeastSquaresTarget
from icljax.construct._local._attention import Rectified
from icljax.construct._local._build import SOLVERS, local_polynomial
from icljax.construct._local._target import LocalPolynomialTarget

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
