"""Transformers behind scikit-learn's interface. Needs `pip install '.[sklearn]'` in a clone.

They take arrays, and pandas or Polars tables with gaps, text and dates, in raw units. They compute
in float64 whatever JAX's mode.
"""

try:
    import pandas
    import sklearn
except ModuleNotFoundError as error:
    advice = f"This needs {error.name}: pip install '.[sklearn]' in icljax's clone."
    raise ModuleNotFoundError(advice, name=error.name) from None

from icljax.sklearn._classifier import PretrainedClassifier
from icljax.sklearn._gp import GPRegressor
from icljax.sklearn._local import LocalPolynomialRegressor
from icljax.sklearn._pretrained import PretrainedRegressor
from icljax.sklearn._warnings import RangeWarning

__all__ = [
    "GPRegressor",
    "LocalPolynomialRegressor",
    "PretrainedClassifier",
    "PretrainedRegressor",
    "RangeWarning",
]
