"""Normal predictive distributions."""

import math
from types import UnionType

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from icljax._core.types import Numbers
from icljax.distributions._arguments import broadcasting, compiled, labels, probabilities
from icljax.distributions._binned import Binned
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._normal import log_normal_excess, normal_cdf, normal_excess
from icljax.distributions._prediction import Prediction


class Gaussian(Prediction):
    """One normal distribution per query, for the label with its noise.

    Methods take one value, one per query, or a grid with the queries on its last axis.

    Attributes:
        mean: The predictive means.
        variance: The predictive variances.
        diagnostics: Why a prediction is or is not to be trusted.

    >>> out = icl.Gaussian(mean=[0.0, 1.0], variance=[1.0, 4.0])
    >>> print(*(f"{y:.2f}" for y in out.quantile(0.975)))
    1.96 4.92
    """

    mean: Float[Array, "*m"]
    variance: Float[Array, "*m"]
    diagnostics: Diagnostics = Diagnostics()

    def __post_init__(self) -> None:
        self._convert("mean", "variance")
        if (shape := self.variance.shape) not in ((), self.mean.shape):
            raise ValueError(f"mean has shape {self.mean.shape}, but variance has {shape}.")
        self._set(variance=jnp.broadcast_to(self.variance, self.mean.shape))

    @compiled
    def log_prob(self, y: Numbers) -> Array:
        """The log density at `y`."""
        z, sd = self._standardize(y)
        return -(z**2) / 2 - jnp.log(sd) - math.log(2 * math.pi) / 2

    @compiled
    def cdf(self, y: Numbers) -> Array:
        """The probability of a label of at most `y`."""
        return normal_cdf(self._standardize(y)[0])

    @compiled
    def quantile(self, p: Numbers) -> Array:
        """The label at which `cdf` reaches `p`."""
        return self.mean + jnp.sqrt(self.variance) * ndtri(probabilities(p, self.mean))

    @compiled
    def crps(self, y: Numbers) -> Array:
        """The continuous ranked probability score, ∫(cdf(t) − 1{y ≤ t})² dt. Lower is better."""
        z, sd = self._standardize(y)
        return sd * (normal_excess(z) + normal_excess(-z) - 1 / math.sqrt(math.pi))

    @broadcasting
    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Array:
        """Draws of shape `(*shape, m)`, independent across queries."""
        z = jax.random.normal(key, (*shape, *self.mean.shape), self.mean.dtype)
        return self.mean + jnp.sqrt(self.variance) * z

    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        return jnp.log(2 * math.pi * math.e * self.variance) / 2

    @compiled
    def expected_improvement(self, best: Numbers) -> Array:
        """The mean of max(y − best, 0)."""
        z, sd = self._standardize(best)
        return sd * normal_excess(z)

    @compiled
    def log_expected_improvement(self, best: Numbers) -> Array:
        """The log of `expected_improvement`. It keeps its digits and its slope far in the tail."""
        z, sd = self._standardize(best)
        return jnp.log(sd) + log_normal_excess(z)

    def kl(self, other: "Gaussian | Binned") -> Array:
        """The Kullback–Leibler divergence KL(self ‖ other), in nats."""
        check_comparable(self, other, Gaussian | Binned)
        if isinstance(other, Binned):
            return other._cross_entropy(self.mean, jnp.sqrt(self.variance)) - self.entropy()
        ratio = self.variance / other.variance
        return (ratio - 1 - jnp.log(ratio) + (self.mean - other.mean) ** 2 / other.variance) / 2

    def _is_finite(self) -> Array:
        return jnp.isfinite(self.mean) & jnp.isfinite(self.variance) & (self.variance >= 0)

    def _less(self, origin: Array) -> "Gaussian":
        """The distribution of y − origin."""
        return Gaussian(self.mean - origin, self.variance)

    def _standardize(self, y: Numbers) -> tuple[Array, Array]:
        sd = jnp.sqrt(self.variance)
        return (labels(y, self.mean) - self.mean) / sd, sd


def check_comparable(
    exact: Prediction, other: Prediction, kinds: type[Prediction] | UnionType
) -> None:
    if not isinstance(other, kinds):
        raise ValueError(
            f"A {type(exact).__name__} cannot be compared with a {type(other).__name__}."
        )
    if other.mean.shape != exact.mean.shape:
        raise ValueError(f"The shapes differ: {exact.mean.shape} and {other.mean.shape}.")
