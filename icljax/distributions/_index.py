"""Mixtures whose components each see the inputs along a few directions."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.numerics import divide
from icljax._core.pytree import field
from icljax.distributions._mixture import GaussianMixture


class IndexMixture(GaussianMixture):
    """A `GaussianMixture` in which each component depends on x through a few linear indices.

    Attributes:
        coefficients: A component's indices are these rows times x, up to a constant. They are the
            same at every query.
    """

    coefficients: Float[Array, "m components directions dim"] = field(kw_only=True)

    @property
    def directions(self) -> Float[Array, "m directions dim"]:
        """The likeliest component's coefficients, with each row scaled to length 1.

        The data do not determine a row's sign. Of several rows, they determine only the span.
        """
        best = jnp.argmax(self.logits, axis=-1)[..., None, None, None]
        rows = jnp.take_along_axis(self.coefficients, best, axis=-3).squeeze(-3)
        rows = divide(rows, jnp.abs(rows).max(axis=-1, keepdims=True))
        return divide(rows, jnp.linalg.norm(rows, axis=-1, keepdims=True))
