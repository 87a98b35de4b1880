"""What a prediction is: the same types come from models and from exact estimators."""

from icljax.distributions._binned import Binned
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._gaussian import Gaussian
from icljax.distributions._mixture import GaussianMixture
from icljax.distributions._point import Point

__all__ = ["Binned", "Diagnostics", "Gaussian", "GaussianMixture", "Point"]
