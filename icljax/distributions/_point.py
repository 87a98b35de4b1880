"""Predictions without uncertainty."""

from typing import TYPE_CHECKING, NoReturn

from jaxtyping import Array, Float

from icljax._core import checks
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._prediction import Prediction


class Point(Prediction):
    """One number per query.

    Attributes:
        mean: The predictions.
        diagnostics: Why a prediction is or is not to be trusted.
    """

    mean: Float[Array, " m"]
    diagnostics: Diagnostics = Diagnostics()

    def __post_init__(self) -> None:
        self._set(mean=checks.floats("mean", self.mean))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = ""
            if name in ("variance", "log_prob", "cdf", "quantile", "crps", "sample"):
                hint = ": it is only a mean. Use a model that predicts a distribution"
            raise AttributeError(f"A Point prediction has no {name!r}{hint}.")
