"""What a construction tells `predict` about the estimator that it should equal."""

from jaxtyping import Array, Float

from icljax._pytree import Pytree
from icljax.distributions import Diagnostics
from icljax.model._maps import State
from icljax.prompt import Prompt


class Target(Pytree):
    """Judges a model's output against the problem that it was built to solve.

    A target never sees the model's weights, so editing or training them cannot leave it stale.
    """

    def registers(self) -> frozenset[str]:
        """The registers of the context that `diagnose` reads."""
        raise NotImplementedError

    def diagnose(self, prompt: Prompt, context: State, output: Array) -> Diagnostics:
        """Scalar diagnostics for a prompt with one query, given the last layer and read-out."""
        raise NotImplementedError

    def probe(self, prompt: Prompt) -> Float[Array, " n"] | None:
        """Labels on which a step that is too large shows at once, or None to skip that test."""
        return None
