"""Predictions of counts and classes that depend on an uncertain latent value f.

Their probabilities are integrals over f, by Gauss–Legendre quadrature. Either the likelihood or the
normal density of f may be far the narrower, so each of the two places its own knots.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from icljax._core import checks
from icljax._core.numerics import epsilon, with_derivative_of
from icljax._core.types import Numbers
from icljax.distributions._arguments import broadcasting, compiled, probabilities
from icljax.distributions._categorical import Categorical
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._mixture import GaussianMixture
from icljax.distributions._normal import normal_cdf
from icljax.distributions._prediction import Prediction

_HALF = np.array([0.4, 1, 2, 3.5, 5.5, 8.5, 14, 24, 40])
_KNOTS = np.concatenate([-_HALF, [0], _HALF])  # in units of the likelihood's width
_UNIT = 0.225  # the same knots are also laid out in this share of f's standard deviation
_NEARLY_NORMAL = 1e4  # a rate above which JAX's Poisson sampler loses accuracy


class _OfLatent:
    """What a prediction says of the GPs behind it."""

    latent: GaussianMixture

    @property
    def weights(self) -> Float[Array, "*m components"]:
        """The probability of each kernel."""
        return self.latent.weights

    @property
    def log_evidence(self) -> Float[Array, "*m"]:
        """The approximate log p(y | x) of the context. It is the same at every query."""
        return jax.nn.logsumexp(self.latent.logits, axis=-1)


class LatentCategorical(_OfLatent, Categorical):
    """Two classes, of which class 1 has probability sigmoid(f). `latent` is f's distribution."""

    latent: GaussianMixture = dataclasses.field(kw_only=True)

    @classmethod
    @broadcasting
    def of(cls, latent: GaussianMixture) -> "LatentCategorical":
        y = jnp.arange(2, dtype=latent.means.dtype).reshape(2, *[1] * latent.means.ndim)
        logs = _log_expected(lambda f: log_bernoulli(y, f), 0 * y, 1 + 0 * y, latent)
        return cls(jnp.moveaxis(logs, 0, -1), latent=latent)


class Counts(_OfLatent, Prediction):
    """For each query, a Poisson count whose rate is exp(f), for an uncertain f.

    Methods take one count, one per query, or a grid with the queries on its last axis.

    Attributes:
        latent: The distribution of f.
        diagnostics: Why a prediction is or is not to be trusted.

    >>> out = icl.Counts(icl.GaussianMixture([[0]], means=[[2]], variances=[[0.1]]))
    >>> print(f"{out.mean[0]:.2f} {out.variance[0]:.2f}", out.quantile([[0.05], [0.95]]).ravel())
    7.77 14.11 [ 3. 15.]
    """

    latent: GaussianMixture
    diagnostics: Diagnostics = Diagnostics()

    def __post_init__(self) -> None:
        checks.instance("latent", self.latent, GaussianMixture, "an icljax.GaussianMixture")

    @property
    @compiled
    def mean(self) -> Float[Array, "*m"]:
        return jnp.exp(self._log_mean())

    @property
    @compiled
    def variance(self) -> Float[Array, "*m"]:
        """The mean, plus the variance of the rate within and between the components."""
        f, log_mean = self.latent, self._log_mean()
        shares = f.means + f.variances / 2 - log_mean[..., None]
        half = jax.nn.log_softmax(f.logits) / 2  # taken inside, as 0 times an overflow is NaN
        within = jnp.exp(2 * (half + shares) + f.variances) * -jnp.expm1(-f.variances)
        between = (jnp.exp(half + shares) - jnp.exp(half)) ** 2
        return jnp.exp(log_mean) * (1 + jnp.exp(log_mean) * jnp.sum(within + between, axis=-1))

    @compiled
    def log_prob(self, y: Numbers) -> Array:
        """The log probability of the count `y`, which is −inf for any other number."""
        y = self.latent._labels(y)
        count = jnp.where(is_count(y), y, 0)
        logs = _log_expected(lambda f: log_poisson(count, f), *_peak(count), self.latent)
        return jnp.where(is_count(y[..., 0]), logs, jnp.minimum(y[..., 0], -jnp.inf))

    @compiled
    def cdf(self, y: Numbers) -> Array:
        """The probability of a count of at most `y`.

        That is the probability that exp(f) is below a gamma variable of shape y + 1.
        """
        f, y = self.latent, self.latent._labels(y)
        count = jnp.where(jnp.isinf(y), 0, jnp.floor(jnp.maximum(y, 0)))
        (center, width), sd = _peak(count), _deviation(f)
        u, weights = _nodes((f.means - center) / width, _UNIT * sd / width)
        weights *= jnp.exp((count + 1) * (width * u - jnp.expm1(width * u)))
        below = jnp.sum(weights * normal_cdf((center - f.means + width * u) / sd), axis=0)
        each = jnp.where(y < 0, 0, jnp.where(y == jnp.inf, 1, below / weights.sum(axis=0)))
        return jnp.minimum(f._average(each), 1)

    @compiled
    def quantile(self, p: Numbers) -> Array:
        """The least count at which `cdf` reaches `p`, as a float."""
        fixed, p = jax.lax.stop_gradient((self, probabilities(p, self.mean)))
        top = jnp.max(fixed.latent.means + 9 * _deviation(fixed.latent), axis=-1)

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            """It halves the ratio of the ends while that is large, and then their difference."""
            low, high = bracket
            far = jnp.sqrt(low + 2) * jnp.sqrt(high)
            middle = jnp.ceil(jnp.where(high > 4 * (low + 2), far, low / 2 + high / 2))
            below = fixed.cdf(middle) < p
            return jnp.where(below, middle, low), jnp.where(below, high, middle)

        ends = jnp.full_like(p, -1), jnp.ceil(2 * jnp.exp(_capped(top)) + 100) + 0 * p
        _, y = jax.lax.fori_loop(0, jnp.finfo(p.dtype).nmant + 14, halve, ends)
        return jnp.where(p == 1, y + jnp.inf, jnp.abs(y))  # the search can end at −0

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Array:
        """Counts of shape `(*shape, m)`, as floats. They are independent across queries."""
        latent_key, key = jax.random.split(key)
        return poisson(key, jnp.exp(self.latent.sample(latent_key, shape)))

    def _log_mean(self) -> Array:
        f = self.latent
        return jax.nn.logsumexp(jax.nn.log_softmax(f.logits) + f.means + f.variances / 2, axis=-1)

    def _is_finite(self) -> Array:
        return jnp.isfinite(self.mean) & self.latent._is_finite()


def log_bernoulli(y: Array, f: Array) -> Array:
    return jax.nn.log_sigmoid((2 * y - 1) * f)


def log_poisson(y: Array, f: Array) -> Array:
    """y·f − exp(f) − ln y!. For a large y those terms cancel, so Stirling's series removes them."""
    large = jnp.maximum(y, 30)
    d, inverse = f - jnp.log(large), 1 / large
    rest = jnp.log(2 * math.pi * large) / 2 + inverse / 12 - inverse**3 / 360 + inverse**5 / 1260
    return jnp.where(y < 30, y * f - jnp.exp(f) - gammaln(y + 1), y * (d - jnp.expm1(d)) - rest)


def poisson(key: PRNGKeyArray, rate: Array) -> Array:
    """Counts, as floats. At a large rate they are normal, with a term for the skew."""
    small_key, large_key = jax.random.split(key)
    small = jax.random.poisson(small_key, jnp.where(rate < _NEARLY_NORMAL, rate, 0))
    z = jax.random.normal(large_key, rate.shape, rate.dtype)
    large = jnp.round(jnp.sqrt(rate) * (jnp.sqrt(rate) + z) + (z**2 - 1) / 6)
    return jax.lax.stop_gradient(jnp.where(rate < _NEARLY_NORMAL, small.astype(rate.dtype), large))


def is_count(y: Array) -> Bool[Array, "..."]:
    return (y == jnp.round(y)) & (y >= 0) & (y < jnp.inf)


def check_counts(y: Numbers, mask: Array | None = None) -> None:
    """Refuses labels that are not counts, unless they are traced."""
    values, kept = checks.known(y), checks.known(True if mask is None else mask)
    if values is not None and kept is not None:
        counts = np.isfinite(values) & (values >= 0) & (values == np.round(values))
        for wrong in values[kept & ~counts][:1]:
            raise ValueError(f"The label {wrong} is not a count. A count is one of 0, 1, 2, ...")


def _peak(count: Array) -> tuple[Array, Array]:
    """About where a count's likelihood peaks in f, and its width there."""
    return jnp.log1p(count), jax.lax.rsqrt(count + 1)


def _deviation(f: GaussianMixture) -> Array:
    return jnp.sqrt(f.variances + epsilon(f.variances) ** 2)


def _capped(f: Array) -> Array:
    """Too low for exp to overflow. Its slope stays 1, so that a search for a mode turns back."""
    return with_derivative_of(jnp.minimum(f, math.log(jnp.finfo(f.dtype).max) - 10), f)


def _nodes(center: Array, width: Array) -> tuple[Array, Array]:
    """Points and weights on a first axis, between the `_KNOTS` and a moved copy of them."""

    def column(values: np.ndarray, ndim: int) -> Array:
        return jnp.asarray(values, center.dtype).reshape(-1, *[1] * ndim)

    own = column(_KNOTS, center.ndim)
    moved = jax.lax.stop_gradient(jnp.clip(center + width * own, -own[-1], own[-1]))
    knots = jnp.sort(jnp.concatenate(jnp.broadcast_arrays(own, moved)), axis=0)
    nodes, weights = (column(a, knots.ndim) for a in np.polynomial.legendre.leggauss(8))
    half = jnp.diff(knots, axis=0) / 2
    points = knots[:-1] + half * (1 + nodes)
    return jax.lax.collapse(points, 0, 2), jax.lax.collapse(half * weights, 0, 2)


def _log_expected(
    log_likelihood: Callable[[Array], Array], center: Array, width: Array, f: GaussianMixture
) -> Array:
    """The log of the mean of a log-concave likelihood, which bends within `width` of `center`."""
    sd = _deviation(f)

    def logs(t: Array, means: Array, sd: Array) -> Array:
        """Of the integrand, at t standard deviations from the mean."""
        return log_likelihood(_capped(means + sd * t)) - t**2 / 2 - math.log(2 * math.pi) / 2

    def bisect(guess: Array, step: Array) -> tuple[Array, None]:
        slope = jax.grad(lambda t: logs(t, *jax.lax.stop_gradient((f.means, sd))).sum())
        return guess + step * jnp.sign(slope(jnp.sinh(guess))), None

    steps = jnp.asarray(8 * 0.5 ** np.arange(30), sd.dtype)
    mode = jnp.sinh(jax.lax.scan(bisect, jnp.zeros_like(center + sd), steps)[0])
    u, weights = _nodes(((center - f.means) / sd - mode) / _UNIT, width / sd / _UNIT)
    each = jax.nn.logsumexp(logs(mode + _UNIT * u, f.means, sd), axis=0, b=_UNIT * weights)
    return jax.nn.logsumexp(each + jax.nn.log_softmax(f.logits), axis=-1)
