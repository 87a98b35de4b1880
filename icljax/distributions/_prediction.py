"""What every prediction has."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.pytree import Pytree
from icljax.distributions._diagnostics import Diagnostics, unflagged


class Prediction(Pytree):
    """The base of all predictions, for a head of your own to return.

    A subclass has a `mean`, as a field or a property, and the field
    `diagnostics: Diagnostics = Diagnostics()`. Its arrays have the queries on their first axis.
    With a method `log_prob(y)` or `crps(y)`, it can be trained and scored by that.
    """

    if TYPE_CHECKING:

        @property
        def mean(self) -> Float[Array, "*m"]: ...
        @property
        def diagnostics(self) -> Diagnostics: ...

    @property
    def ok(self) -> Bool[Array, "*m"]:
        """False where a prediction is not finite or its diagnostics raise a flag."""
        return unflagged(jnp.isfinite(self.mean), self.diagnostics)
