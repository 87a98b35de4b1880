"""Piecewise-constant predictive distributions, with optional tails."""

import copy
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from icljax._core import checks
from icljax._core.numerics import divide
from icljax._core.pytree import static
from icljax._core.types import Numbers, Scalar
from icljax.distributions._arguments import compiled, labels, probabilities
from icljax.distributions._diagnostics import Diagnostics
from icljax.distributions._normal import log_normal_excess, normal_cdf, normal_excess, normal_pdf
from icljax.distributions._prediction import Prediction

_MEDIAN = 0.6744897501960817  # of a unit half-normal
_MEAN = math.sqrt(2 / math.pi)


class Binned(Prediction):
    """One distribution per query, uniform within each bin.

    Methods take one value, one per query, or a grid with the queries on its last axis.

    Attributes:
        edges: Increasing, and one more than there are bins. Bins may differ in width.
        logits: The bins' log masses, up to a constant.
        tails: Replace each outer bin by a half-normal that starts at its inner edge and has
            half of its mass beyond its outer edge. Every label then has a positive density.
        diagnostics: Why a prediction is or is not to be trusted.

    >>> out = icl.Binned([-2, -1, 1, 2], jnp.log(jnp.array([0.25, 0.5, 0.25])))
    >>> print(f"{out.cdf(-2):.3f} {out.quantile(0.99):.3f} {out.crps(0):.3f}")
    0.125 4.045 0.378
    """

    edges: Float[Array, " edges"]
    logits: Float[Array, "m bins"]
    tails: bool = static(default=True)
    diagnostics: Diagnostics = Diagnostics()

    def __post_init__(self) -> None:
        self._set(edges=checked_edges(self.edges, self.tails))
        self._convert("edges", "logits")
        if self.logits.shape[-1:] != (bins := len(self.edges) - 1,):
            raise ValueError(
                f"{bins + 1} edges make {bins} bins, but logits has shape {self.logits.shape}. "
                "The bins go on its last axis."
            )

    @property
    def masses(self) -> Float[Array, "m bins"]:
        """The probability of each bin."""
        return jax.nn.softmax(self.logits)

    @property
    @compiled
    def mean(self) -> Float[Array, " m"]:
        origin = self._origin()
        return origin[..., 0] + self._average(self._centers(origin))

    @property
    @compiled
    def variance(self) -> Float[Array, " m"]:
        within = self._by_bin(self._widths() ** 2 / 12, self._scales() ** 2 * (1 - _MEAN**2))
        return self._average(within + self._deviations() ** 2)

    @compiled
    def log_prob(self, y: Numbers, *, clamp: bool = False) -> Array:
        """The log density at `y`.

        Without tails it is −inf outside the edges, unless `clamp` moves `y` to the nearest edge.
        """
        y, (low, high) = self._labels(y), self._ends()
        if clamp and not self.tails:
            y = jnp.clip(y, low[..., :1], high[..., -1:])
        index = jnp.sum(y >= low[..., 1:], axis=-1, keepdims=True)
        log_density = _take(jax.nn.log_softmax(self.logits) + self._log_peaks(), index)
        if self.tails:
            return log_density - jnp.sum(jnp.maximum(self._depths(y), 0) ** 2, axis=-1) / 2
        outside = ((y < low[..., :1]) | (y > high[..., -1:]))[..., 0]
        return jnp.where(jnp.isnan(y[..., 0]), jnp.nan, jnp.where(outside, -jnp.inf, log_density))

    @compiled
    def cdf(self, y: Numbers) -> Array:
        """The probability of a label of at most `y`."""
        y = self._labels(y)
        inside = jnp.clip((y - self._ends()[0]) / self._widths(), 0, 1)
        beyond = 2 * normal_cdf(-jnp.maximum(self._depths(y), 0))
        return jnp.minimum(self._average(self._with_tails(inside, beyond, 1 - beyond)), 1)

    @compiled
    def quantile(self, p: Numbers) -> Array:
        """The least label at which `cdf` reaches `p`."""
        p, masses = probabilities(p, self.mean)[..., None], self.masses
        above = jnp.cumsum(masses, axis=-1)
        above /= above[..., -1:]
        index = jnp.sum(((above < p) | (above == 0))[..., :-1], axis=-1, keepdims=True)
        mass, p = _take(masses, index), p[..., 0]
        part = jnp.clip(divide(p - _take(above - masses, index), mass), 0, 1)
        y = _take(self._ends()[0], index) + part * _take(self._widths(), index)
        if self.tails:
            first, last = index[..., 0] == 0, index[..., 0] == masses.shape[-1] - 1
            outer = jnp.where(first | last, divide(jnp.where(first, p, 1 - p), mass), 1)
            offset = _take(self._scales(), index) * ndtri(jnp.minimum(outer, 1) / 2)
            y = jnp.where(first, self.edges[..., 1:2].reshape(self._batch()) + offset, y)
            y = jnp.where(last, self.edges[..., -2:-1].reshape(self._batch()) - offset, y)
        return jnp.where((p >= 0) & (p <= 1), y, jnp.nan)

    def sample(self, key: PRNGKeyArray, shape: tuple[int, ...] = ()) -> Array:
        """Draws of shape `(*shape, m)`, independent across queries."""
        dtype = self.logits.dtype
        least = jnp.finfo(dtype).eps / 2  # the quantile at 0 is −inf
        uniform = jax.random.uniform(key, (*shape, *self.logits.shape[:-1]), dtype)
        return self.quantile(jnp.maximum(uniform, least))

    @compiled
    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        log_masses = jnp.where(self.masses > 0, jax.nn.log_softmax(self.logits), 0)
        tail_term = self._by_bin(jnp.zeros_like(self._widths()), 0.5)
        return self._average(tail_term - log_masses - self._log_peaks())

    @compiled
    def expected_improvement(self, best: Numbers) -> Array:
        """The mean of max(y − best, 0)."""
        return self._average(self._excess(self._labels(best, "best")))

    @compiled
    def log_expected_improvement(self, best: Numbers) -> Array:
        """The log of `expected_improvement`. It keeps its digits and its slope far in the tail."""
        y = self._labels(best, "best")
        excess, depth = self._excess(y), self._depths(y)[..., 1:]
        none = (y >= self._ends()[1]) | (excess <= 0)
        logs = jnp.where(none, -jnp.inf, jnp.log(jnp.where(none, 1, excess)))
        inside = jnp.log(2 * self._scales()[..., -1:]) + log_normal_excess(depth)
        logs = self._with_tails(logs, logs, jnp.where(depth > 0, inside, logs[..., -1:]))
        return jax.nn.logsumexp(logs + jax.nn.log_softmax(self.logits), axis=-1)

    @compiled
    def crps(self, y: Numbers) -> Array:
        """The continuous ranked probability score, ∫(cdf(t) − 1{y ≤ t})² dt. Lower is better."""
        y, masses = self._labels(y), self.masses
        distance = self._average(2 * self._excess(y) - self._centers(y))
        # Half the mean distance between two draws: across bins, then within one.
        lead = 2 * jnp.cumsum(masses, axis=-1) - masses - 1
        gap = self._by_bin(self._widths() / 6, self._scales() * (2 - 2**0.5) / math.sqrt(math.pi))
        return distance - self._average(lead * self._deviations() + masses * gap)

    @compiled
    def _cross_entropy(self, mean: Array, sd: Array) -> Array:
        """−E log_prob(y) for y ~ N(mean, sd²)."""
        if not self.tails:
            return jnp.full_like(mean, jnp.inf)
        mean, sd = mean[..., None], sd[..., None]
        below = normal_cdf((self._ends()[0][..., 1:] - mean) / sd)
        masses = jnp.diff(below, prepend=0.0, append=1.0)
        log_density = jax.nn.log_softmax(self.logits) + self._log_peaks()
        spread = sd / self._scales()[..., (0, -1)]
        z = self._depths(mean) / spread
        squares = spread**2 * ((1 + z**2) * normal_cdf(z) + z * normal_pdf(z))
        return squares.sum(-1) / 2 - jnp.sum(masses * jnp.where(masses > 0, log_density, 0), -1)

    def _excess(self, y: Array) -> Array:
        """The mean of max(Y − y, 0) within each bin."""
        (low, high), depths = self._ends(), self._depths(y)
        inside = (high - jnp.clip(y, low, high)) ** 2 / (2 * self._widths())
        inside += jnp.maximum(low - y, 0)
        into, scales = jnp.maximum(depths, 0), self._scales()[..., (0, -1)]
        beyond = 2 * normal_excess(into)
        left, right = beyond + into - _MEAN, beyond + jnp.maximum(-depths, 0)
        return self._with_tails(inside, scales * jnp.maximum(left, 0), scales * right)

    def _average(self, values: Array) -> Array:
        return jnp.sum(self.masses * values, axis=-1)

    def _labels(self, y: Numbers, name: str = "y") -> Array:
        return labels(y, self.logits[..., 0], name)[..., None]

    def _batch(self) -> tuple[int, ...]:
        """The edges' batch shape, padded to the logits' rank. Only `vmap` gives them a batch."""
        return self.edges.shape[:-1] + (1,) * (self.logits.ndim - self.edges.ndim)

    def _batched_edges(self) -> Array:
        return self.edges.reshape(*self._batch(), self.edges.shape[-1])

    def _ends(self) -> tuple[Array, Array]:
        edges = self._batched_edges()
        return edges[..., :-1], edges[..., 1:]

    def _widths(self) -> Array:
        low, high = self._ends()
        return high - low

    def _scales(self) -> Array:
        """The scale of each bin's half-normal, were that bin a tail."""
        return self._widths() / _MEDIAN

    def _centers(self, origin: Scalar) -> Array:
        """The mean of each bin, less `origin`. Subtracting first keeps the digits far from 0."""
        (low, high), shift = (end - origin for end in self._ends()), _MEAN * self._scales()
        return self._with_tails((low + high) / 2, high - shift, low + shift)

    def _origin(self) -> Array:
        """A point near the mean."""
        return jax.lax.stop_gradient(self._average(self._centers(0)))[..., None]

    def _deviations(self) -> Array:
        centers = self._centers(self._origin())
        return centers - self._average(centers)[..., None]

    def _less(self, origin: Array) -> "Binned":
        """The distribution of y − origin, with a set of edges for each query."""
        moved = copy.copy(self)
        moved._set(edges=self._batched_edges() - origin[..., None])
        return moved

    def _in_units(self, shift: Scalar, scale: Scalar) -> "Binned":
        """The distribution of shift + scale·y, with a set of edges for each query."""
        moved, shape = copy.copy(self), (*self.logits.shape[:-1], self.edges.shape[-1])
        moved._set(edges=jnp.broadcast_to(shift + scale * self.edges, shape))
        return moved

    def _log_peaks(self) -> Array:
        """The log of the highest density in each bin, per unit of mass."""
        return -jnp.log(self._by_bin(self._widths(), self._scales() / _MEAN))

    def _depths(self, y: Array) -> Array:
        """How many scales `y` lies inside the left tail and inside the right one."""
        low, high = self._ends()
        offsets = jnp.concatenate([high[..., :1] - y, y - low[..., -1:]], axis=-1)
        return offsets / self._scales()[..., (0, -1)]

    def _by_bin(self, uniform: Array, tail: Scalar) -> Array:
        tail = jnp.broadcast_to(tail, uniform.shape)
        return self._with_tails(uniform, tail, tail)

    def _with_tails(self, uniform: Array, left: Array, right: Array) -> Array:
        """Takes the first bin from `left` and the last from `right`, if there are tails."""
        if not self.tails:
            return uniform
        return jnp.concatenate([left[..., :1], uniform[..., 1:-1], right[..., -1:]], axis=-1)


def checked_edges(edges: Numbers, tails: bool) -> Array:
    array, least = checks.finite("edges", edges, ndim=1), 3 if tails else 2
    if array.size < least:
        raise ValueError(
            f"edges must hold at least {least} numbers when tails={tails}; got {array.size}."
        )
    if (concrete := checks.known(edges)) is not None:
        flat = np.flatnonzero(np.diff(concrete.astype(array.dtype)) <= 0)
        if len(flat):
            raise ValueError(
                f"edges must increase strictly in {array.dtype}, but edge {flat[0] + 1} is "
                f"{concrete[flat[0] + 1]} after {concrete[flat[0]]}."
            )
    return array


def _take(per_bin: Array, index: Array) -> Array:
    """The entry of each label's bin. `index` has a last axis of length 1."""
    per_bin = per_bin.reshape((1,) * (index.ndim - per_bin.ndim) + per_bin.shape)
    return jnp.take_along_axis(per_bin, index, axis=-1)[..., 0]
