"""Mixtures of normal predictive distributions."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from icljax._core.types import Numbers
from icljax.distributions._arguments import compiled, labels, probabilities
from icljax.distributions._binned import Binned
from icljax.distributions._blocks import by_blocks
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._gaussian import Gaussian, check_comparable
from icljax.distributions._normal import normal_excess
from icljax.distributions._prediction import Prediction

_KNOTS = np.linspace(-8, 8, 33)  # of the quadrature, in each component's standard units


class GaussianMixture(Prediction):
    """One mixture of normal distributions per query, with the methods of `Gaussian`.

    Attributes:
        logits: The components' log weights, up to a constant.
        means, variances: The components' moments.
        diagnostics: Why a prediction is or is not to be trusted.

    >>> out = icl.GaussianMixture([[0, 0]], means=[[-1, 1]], variances=[[1, 1]])
    >>> print(out.mean, out.variance)
    [0.] [2.]
    """

    logits: Float[Array, "m components"]
    means: Float[Array, "m components"]
    variances: Float[Array, "m components"]
    diagnostics: Diagnostics = Diagnostics()

    def __post_init__(self) -> None:
        self._convert("logits", "means", "variances")
        shapes = [self.logits.shape, self.means.shape, self.variances.shape]
        if len(set(shapes)) > 1 or not shapes[0]:
            raise ValueError(
                f"logits, means and variances must have one shape, with the components on its "
                f"last axis; got {shapes}."
            )

    @property
    def weights(self) -> Float[Array, "m components"]:
        """The probability of each component."""
        return jax.nn.softmax(self.logits)

    @property
    @compiled
    def mean(self) -> Float[Array, " m"]:
        origin = self._origin()
        return origin + self._average(self.means - origin[..., None])

    @property
    @compiled
    def variance(self) -> Float[Array, " m"]:
        means = self.means - self._origin()[..., None]
        return self._average(self.variances + (means - self._average(means)[..., None]) ** 2)

    @compiled
    def log_prob(self, y: Numbers) -> Array:
        """The log density at `y`."""
        logs = self._parts().log_prob(self._labels(y))
        return jax.nn.logsumexp(logs + jax.nn.log_softmax(self.logits), axis=-1)

    @compiled
    def cdf(self, y: Numbers) -> Array:
        """The probability of a label of at most `y`."""
        return jnp.minimum(self._average(self._parts().cdf(self._labels(y))), 1)

    @compiled
    def quantile(self, p: Numbers) -> Array:
        """The label at which `cdf` reaches `p`, by bisection."""
        p = probabilities(p, self.mean)
        fixed, level = jax.lax.stop_gradient((self, p))
        ends = fixed._parts().quantile(fixed._labels(level))

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            below = fixed.cdf(middle) < level
            return jnp.where(below, middle, bracket[0]), jnp.where(below, bracket[1], middle)

        halvings = jnp.finfo(p.dtype).nmant + 8
        _, y = jax.lax.fori_loop(0, halvings, halve, (ends.min(-1), ends.max(-1)))
        # The last term is 0, but its derivative is that of the implicit function theorem.
        miss, density = self.cdf(y) - p, jnp.exp(fixed.log_prob(y))
        return y - (miss - jax.lax.stop_gradient(miss)) / jnp.where(density > 0, density, 1)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Array:
        """Draws of shape `(*shape, m)`, independent across queries."""
        choice_key, key = jax.random.split(key)
        draws = self._parts().sample(key, shape)
        choice = jax.random.categorical(choice_key, jnp.broadcast_to(self.logits, draws.shape))
        return jnp.take_along_axis(draws, choice[..., None], axis=-1)[..., 0]

    @compiled
    def expected_improvement(self, best: Numbers) -> Array:
        """The mean of max(y − best, 0)."""
        return self._average(self._parts().expected_improvement(self._labels(best)))

    @compiled
    def log_expected_improvement(self, best: Numbers) -> Array:
        """The log of `expected_improvement`. It keeps its digits and its slope far in the tail."""
        logs = self._parts().log_expected_improvement(self._labels(best))
        return jax.nn.logsumexp(logs + jax.nn.log_softmax(self.logits), axis=-1)

    @compiled
    def crps(self, y: Numbers) -> Array:
        """The continuous ranked probability score, ∫(cdf(t) − 1{y ≤ t})² dt. Lower is better."""

        def excess(part: tuple[Array, Array]) -> Array:
            """The mean of max(Y − Y′, 0), for Y from the mixture and Y′ from one component."""
            sd = jnp.sqrt(part[1][..., None] + self.variances)
            return self._average(sd * normal_excess((part[0][..., None] - self.means) / sd))

        parts = tuple(jnp.moveaxis(a, -1, 0) for a in (self.means, self.variances))
        each = by_blocks("A mixture's CRPS", excess, parts, self.means.size)
        z, sd = self._parts()._standardize(self._labels(y))
        distance = self._average(sd * (normal_excess(z) + normal_excess(-z)))
        return distance - self._average(jnp.moveaxis(each, 0, -1))

    def entropy(self) -> Array:
        """The differential entropy, in nats, by quadrature. NaN if rounding blurs a component."""
        return self._cross_entropy(self)

    def kl(self, other: "Gaussian | Binned | GaussianMixture") -> Array:
        """The Kullback–Leibler divergence KL(self ‖ other), in nats."""
        check_comparable(self, other, Gaussian | Binned | GaussianMixture)
        return self._cross_entropy(other) - self.entropy()

    @compiled
    def _cross_entropy(self, other: "Gaussian | Binned | GaussianMixture") -> Array:
        if isinstance(other, Binned):
            each = jax.vmap(other._cross_entropy, -1, -1)(self.means, jnp.sqrt(self.variances))
            return self._average(jnp.where(self.weights > 0, each, 0))
        origin = self._origin()
        own, other = self._less(origin), other._less(origin)
        means, sds = (jnp.moveaxis(a, -1, 0) for a in (own.means, jnp.sqrt(own.variances)))

        def column(values: np.ndarray) -> Array:
            return jnp.asarray(values, means.dtype).reshape(-1, *[1] * means.ndim)

        # Gauss–Legendre between the knots of all the components, so that none is too narrow.
        knots = jax.lax.stop_gradient(means[None] + sds[None] * column(_KNOTS))
        knots = jnp.sort(knots.reshape(-1, *self.mean.shape), axis=0)
        nodes, weights = map(column, np.polynomial.legendre.leggauss(3))
        half = jnp.diff(knots, axis=0)[None] / 2
        y = (knots[None, :-1] + half * (1 + nodes)).reshape(-1, *self.mean.shape)
        size = max(means.size, getattr(other, "means", other.mean).size)
        own_logs, logs = by_blocks(
            "A mixture's entropy", lambda y: (own.log_prob(y), other.log_prob(y)), y, size
        )
        masses = (half * weights).reshape(y.shape) * jnp.exp(own_logs)
        resolved = jnp.abs(masses.sum(axis=0) - 1) < 1e-3
        return jnp.where(resolved, -jnp.sum(masses * logs, axis=0), jnp.nan)

    def _is_finite(self) -> Array:
        return jnp.isfinite(self.mean) & self._parts()._is_finite().all(axis=-1)

    def _origin(self) -> Array:
        """A point near the mean. Subtracting it first keeps the digits far from 0."""
        return jax.lax.stop_gradient(self._average(self.means))

    def _less(self, origin: Array) -> "GaussianMixture":
        """The distribution of y − origin."""
        return GaussianMixture(self.logits, self.means - origin[..., None], self.variances)

    def _parts(self) -> Gaussian:
        return Gaussian(self.means, self.variances)

    def _labels(self, y: Numbers) -> Array:
        y = labels(y, self.means[..., 0])
        return jnp.broadcast_to(y[..., None], (*y.shape, self.means.shape[-1]))

    def _average(self, values: Array) -> Array:
        return jnp.sum(self.weights * values, axis=-1)
