"""A layer that scores each token against points that are its own weights."""

from jax import Array

from icljax._core import checks
from icljax._core.pytree import Converted, field
from icljax._core.types import Numbers
from icljax.kernels import Kernel, inducing_factor, inducing_features
from icljax.model._equations import expression, name_of
from icljax.model._layers.base import (
    Layer,
    MapLike,
    input_map,
    kernel_or_name,
    numbers_or_name,
    output_map,
)
from icljax.model._maps import Map, Reference, width
from icljax.model._tokens import Tokens
from icljax.model._view import View


class InducingFeatures(Layer, tag="inducing_features"):
    """Adds `output`ᵀ·L⁻¹·κ(points, source(z)) to each token, where L·Lᵀ = κ(points, points).

    The dot product of two tokens' features approximates their kernel, so later layers can use
    linear attention in the place of kernel attention. L depends on the weights alone. It is found
    from them at each call, so the features stay right while the points and the kernel train.

    Attributes:
        source: What is compared with the points.
        points: One row for each feature.
        kernel: The score.
        output: Where the features are written.
    """

    source: Converted[MapLike, Map] = field(converter=input_map)
    points: Converted[Numbers | Reference, Array] = field(converter=numbers_or_name)
    kernel: Converted[Kernel | Reference, Kernel] = field(converter=kernel_or_name)
    output: Converted[Map | Reference, Map] = field(converter=output_map)
    keys = "self"

    def update(self, tokens: Tokens, memory: None, view: View) -> Array:
        """The features."""
        factor = inducing_factor(self.kernel, self.points)
        return inducing_features(self.kernel, self.points, factor, tokens.read(self.source))

    def _validate(self) -> None:
        checks.instance("kernel", self.kernel, Kernel, "a kernel from icljax.kernels")
        if self.points.shape != (shape := (width(self.output), width(self.source))):
            raise ValueError(
                "points needs a row for each column of the output and a column for each of the "
                f"source's, which is {shape}; got {self.points.shape}."
            )

    def _label(self) -> tuple[int, str]:
        return width(self.output), "inducing"

    def _formula(self) -> str:
        return f"L⁻¹·{name_of(self.kernel)}(points, {expression(self.source)})"
