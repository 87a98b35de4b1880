"""Heads turn the numbers read from each query's row into a prediction."""

import functools
from collections.abc import Callable
from typing import ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from icljax import distributions
from icljax._core import checks, limits
from icljax._core.numerics import cast, divide, epsilon, matmul, with_derivative_of
from icljax._core.pytree import Pytree, field, static
from icljax._core.types import Scalar
from icljax.distributions import checked_edges
from icljax.prompt import Task, along

__all__ = ["Bins", "Categorical", "Gaussian", "Head", "Moments", "Point"]


@runtime_checkable
class _Sampler(Protocol):
    def sample(self, key: PRNGKeyArray, n: int, m: int) -> Task: ...


class Head(Pytree):
    """The base of all heads. A subclass declares its fields, a `width`, and `predict`.

    Attributes:
        constants: The names of its fields that training leaves alone.

    >>> class Counts(icl.heads.Head):
    ...     width = 1
    ...     def predict(self, outputs, shift, scale):
    ...         return icl.Point(jnp.exp(outputs[:, 0]))
    >>> model = icl.init(jax.random.key(0), dim=1, width=8, depth=1, head=Counts())
    >>> print(icl.predict(model, icl.Prompt([0, 1], [3, 5], [2])).mean > 0)
    [ True]
    """

    constants: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, tag: str | None = None) -> None:
        super().__init_subclass__(tag)
        fields = vars(cls)["__dataclass_fields__"]
        if isinstance(cls.constants, str) or not set(cls.constants) <= fields.keys():
            raise ValueError(
                f"{cls.__name__}.constants must be a tuple of its fields; got {cls.constants!r}."
            )

    @property
    def width(self) -> int:
        """How many numbers the head reads."""
        raise ValueError(f"{type(self).__name__} must set width, the count of numbers it reads.")

    def predict(
        self, outputs: Float[Array, "m width"], shift: Scalar, scale: Scalar
    ) -> distributions.Prediction:
        """The prediction in the labels' units, given the embedding's shift and scale for them."""
        raise ValueError(f"{type(self).__name__} must define predict(self, outputs, shift, scale).")

    def encode(self, y: Float[Array, " n"], shift: Scalar, scale: Scalar) -> Float[Array, "n k"]:
        """Each label's features in its token. The default is the one column (y − shift)/scale."""
        return (y[:, None] - shift) / scale

    @property
    def default_loss(self) -> str:
        """The name of the loss that `pretrain` uses: the log loss, if there is a `log_prob`."""
        outputs = jax.ShapeDtypeStruct((1, self.width), jnp.result_type(float))
        out = jax.eval_shape(
            lambda head, z: cast(head, z.dtype).predict(z, 0.0, 1.0), self, outputs
        )
        return "log_loss" if hasattr(out, "log_prob") else "squared_error"


class Point(Head, tag="head.point"):
    """Reads a mean."""

    width, default_loss = 1, "squared_error"

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Point:
        return distributions.Point(shift + scale * outputs[:, 0])


class Gaussian(Head, tag="head.gaussian"):
    """Reads a mean and a number whose softplus is the standard deviation."""

    width, default_loss = 2, "log_loss"

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Gaussian:
        deviation = scale * (jax.nn.softplus(outputs[:, 1]) + 1e-6)
        return distributions.Gaussian(shift + scale * outputs[:, 0], deviation**2)


class Moments(Head, tag="head.moments"):
    """Reads a mean and a variance as they stand, as constructions write them.

    Attributes:
        floor: The least variance to report, since rounding can push it below zero. A variance
            that is raised to it keeps some of its derivative, so training can bring it back.
    """

    floor: Scalar = 0.0

    width, default_loss = 2, "log_loss"

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Gaussian:
        variance = _at_least(scale**2 * outputs[:, 1], self.floor)
        return distributions.Gaussian(shift + scale * outputs[:, 0], variance)


class Categorical(Head, tag="head.categorical"):
    """Reads one logit per class. A label is one of 0, 1, ..., and its token holds it one-hot.

    Any other label is refused. Under `jit`, the prediction is NaN and `out_of_range`.
    """

    classes: int = field(converter=functools.partial(checks.integer, minimum=2), static=True)

    default_loss = "log_loss"

    @property
    def width(self) -> int:
        return self.classes

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Categorical:
        return distributions.Categorical(outputs)

    def encode(self, y: Array, shift: Scalar, scale: Scalar) -> Array:
        return distributions.one_hot(y, self.classes)


class Bins(Head, tag="head.bins"):
    """Reads one logit per bin, for an `icljax.Binned` with these edges, in the labels' units.

    The outputs of a vector label share the edges. If their units differ, use `from_prior`.
    """

    edges: Array
    tails: bool = static(default=True)
    constants, default_loss = ("edges",), "log_loss"

    def __post_init__(self) -> None:
        self._set(edges=checked_edges(self.edges, self.tails))

    @classmethod
    def from_prior(
        cls,
        key: PRNGKeyArray,
        prior: _Sampler | Callable,
        bins: int,
        *,
        tails: bool = True,
        tasks: int = 4096,
        context: int = 64,
    ) -> "Bins":
        """Bins that are equally likely under a prior's labels. Call it outside jit.

        The outermost edges are the 0.1% and 99.9% quantiles, or with tails the medians of the
        outer bins, where a half-normal tail has its own. Bins that would be empty, because
        many labels are equal, are merged. Of a sequence, it takes every step up to `context`.

        The outputs of a vector label may have different units. Their edges are therefore measured
        in each output's standard deviations from its mean, which `pretrain` stores in the model.

        >>> prior = icl.priors.Linear(dim=2, noise=0.1)
        >>> icl.heads.Bins.from_prior(jax.random.key(0), prior, bins=64).edges.shape
        (65,)
        """
        checks.key(key)
        bins, tasks = checks.integer("bins", bins, 2), checks.integer("tasks", tasks)
        limits.check_count("from_prior", max(bins, tasks), "bins or tasks", 10**7, "Use fewer.")
        sample = prior if callable(prior) else prior.sample
        ordered = jax.eval_shape(lambda: sample(key, 1, 16)).prompt.ordered

        def drawn(key: PRNGKeyArray) -> Array:
            return along(sample(key, context, 1)).target if ordered else sample(key, 1, 16).target

        labels = jax.lax.map(drawn, jax.random.split(key, tasks), batch_size=256)
        if (values := checks.known(labels)) is None:
            raise ValueError("The number of distinct edges is a shape. Call this outside jit.")
        if not np.isfinite(values).all():
            raise ValueError("The prior drew labels that are not finite.")
        if vectors := values.ndim > 2:
            centered = values - values.mean(axis=(0, 1), dtype=float)
            spread = centered.std(axis=(0, 1))
            values = (centered / np.where(spread > 0, spread, 1)).astype(values.dtype)
        levels = np.linspace(0, 1, bins + 1)
        levels[0] = 0.5 / bins if tails else min(0.001, 0.5 / bins)
        levels[-1] = 1 - levels[0]
        edges = np.unique(np.quantile(values, levels).astype(values.dtype))
        if len(edges) < 3:
            raise ValueError(f"The prior's labels hardly vary ({edges}). Pass edges of your own.")
        return (ScaledBins if vectors else cls)(jnp.asarray(edges), tails)

    @property
    def width(self) -> int:
        return self.edges.shape[-1] - 1

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Binned:
        return distributions.Binned(jax.lax.stop_gradient(self.edges), outputs, self.tails)


class ScaledBins(Bins, tag="head.scaled_bins"):
    """Bins whose edges are in the model's units for the labels, so that each output has its own."""

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Binned:
        units = jax.lax.stop_gradient((shift, scale))
        return super().predict(outputs, shift, scale)._in_units(*units)


class ReLUNetwork(Pytree, tag="head.relu_network"):
    """One hidden layer, from a mean μ and a variance τ to about (μ/τ, −1/(2τ)).

    Attributes:
        hidden, bias, output, offset: The result is relu((μ, τ)·hidden + bias)·output + offset.
        limits: The largest |μ| and τ at which that is accurate.
    """

    hidden: Float[Array, "2 width"]
    bias: Float[Array, " width"]
    output: Float[Array, "width 2"]
    offset: Float[Array, " 2"]
    limits: Float[Array, " 2"]


class MomentBins(Head, tag="head.moment_bins"):
    """Reads a mean μ and a variance τ, and gives each bin the logit θ₁·ξ + θ₂·ξ² + log width.

    Here ξ is the bin's midpoint, and both ξ and μ are measured from the middle of the edges. A
    mean far outside them, moments beyond the network's limits, and a mean that the network's
    rounding could move are flagged `out_of_range`.

    Attributes:
        edges: The edges of the bins, which have no tails.
        floor: The least variance to use.
        network: Gives θ. Without one, θ = (μ/τ, −1/(2τ)) exactly.
    """

    edges: Array = field(converter=lambda _, edges: checked_edges(edges, tails=False))
    floor: Scalar
    network: ReLUNetwork | None = None

    width, default_loss, constants = 2, "log_loss", ("edges", "network")

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Binned:
        moments = Moments(self.floor).predict(outputs, shift, scale)
        middle = self.edges[jnp.array([0, -1])].mean()
        mean, variance = moments.mean - middle, moments.variance
        beyond = jnp.abs(mean) > self.edges[-1] - middle + 4 * jnp.sqrt(variance)
        if (net := self.network) is None:
            natural = jnp.column_stack([mean, jnp.full_like(mean, -0.5)]) / variance[:, None]
        else:
            units = matmul(jnp.column_stack([mean, variance]), net.hidden) + net.bias[None]
            natural = matmul(jnp.maximum(units, 0), net.output) + net.offset[None]
            beyond |= (jnp.abs(mean) > net.limits[0]) | (variance > net.limits[1])
            rounding = epsilon(units) * matmul(jnp.maximum(units, 0), jnp.abs(net.output[:, 0]))
            beyond |= rounding * jnp.sqrt(variance) > 0.02  # in standard deviations of the label
        xi = (self.edges[1:] + self.edges[:-1]) / 2 - middle
        logits = matmul(natural, jnp.stack([xi, xi**2])) + jnp.log(jnp.diff(self.edges))[None]
        flags = distributions.Diagnostics(out_of_range=beyond)
        return distributions.Binned(self.edges, logits, tails=False, diagnostics=flags)


class MomentMixture(Head, tag="head.moment_mixture"):
    """Reads the components' means, then their variances, then their logits.

    Attributes:
        floor: The least variance to report, for each component.
    """

    floor: Float[Array, " components"]

    default_loss = "log_loss"

    @property
    def width(self) -> int:
        return 3 * self.floor.shape[-1]

    def predict(
        self, outputs: Array, shift: Scalar, scale: Scalar
    ) -> distributions.GaussianMixture:
        means, variances, logits = jnp.split(outputs, 3, axis=1)
        variances = _at_least(scale**2 * variances, self.floor[None])
        return distributions.GaussianMixture(logits, shift + scale * means, variances)


class LatentClasses(Categorical, tag="head.latent_classes"):
    """Reads what `MomentMixture` does, as the distribution of the logit of class 1."""

    classes: int = static(default=2)
    components: int = static(default=1)

    @property
    def width(self) -> int:
        return 3 * self.components

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Categorical:
        return distributions.LatentCategorical.of(_latent(outputs))


class LatentCounts(Head, tag="head.latent_counts"):
    """Reads what `MomentMixture` does, as the distribution of the log of a count's rate.

    A count's token holds y and ln y!. Any other label is refused, or is NaN under `jit`.
    """

    components: int = static(default=1)

    default_loss = "log_loss"

    @property
    def width(self) -> int:
        return 3 * self.components

    def predict(self, outputs: Array, shift: Scalar, scale: Scalar) -> distributions.Counts:
        return distributions.Counts(_latent(outputs))

    def encode(self, y: Array, shift: Scalar, scale: Scalar) -> Array:
        y = jnp.where(distributions.is_count(y), y, jnp.nan)
        return jnp.column_stack([y, jax.lax.lgamma(y + 1)])


def _latent(outputs: Array) -> distributions.GaussianMixture:
    return MomentMixture(jnp.zeros(1)).predict(outputs, 0.0, 1.0)


def _at_least(variance: Array, floor: Scalar) -> Array:
    """max(variance, floor), with a derivative that lets training lift a variance off the floor.

    Just below the floor, as after rounding, the variance keeps its whole derivative. Further below
    it keeps less and less, since a shallow solver trains better if it can rely on the floor there.
    """
    floor = jnp.asarray(floor, variance.dtype)
    shortfall = jnp.where(floor > 0, divide(jnp.maximum(floor - variance, 0), floor), 0)
    share = jax.lax.stop_gradient((1 + shortfall) ** -2)
    return with_derivative_of(jnp.maximum(variance, floor), share * variance + (1 - share) * floor)
