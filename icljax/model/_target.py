"""What a construction tells `predict` about the estimator that it should equal."""

from jaxtyping import Array, Bool, Float

from icljax._core.pytree import Pytree
from icljax.distributions import Diagnostics
from icljax.model._run._block import Rows
from icljax.model._run._dataflow import Live
from icljax.prompt import Prompt


class Target(Pytree):
    """Judges a model's output against the problem that it was built to solve.

    A target never sees the model's weights, so editing or training them cannot leave it stale.
    """

    def registers(self) -> Live:
        """The registers of the last layer that the methods below read."""
        raise NotImplementedError

    def diagnose(self, prompt: Prompt, stream: Rows, output: Array) -> Diagnostics:
        """Scalar diagnostics for a prompt with one query, given the last layer and read-out."""
        raise NotImplementedError

    def probe(self, prompt: Prompt) -> Float[Array, " n"] | None:
        """Labels on which a step that is too large shows at once, or None to skip that test."""
        return None

    def amplified(self, probe: Prompt, stream: Rows) -> Bool[Array, ""]:
        """Whether the model, run on the probe's labels, made its error grow."""
        raise NotImplementedError
