"""Least squares and ridge regression as weights. Importing a solver registers its name."""

from icljax.construct._linear import _descent, _newton
