"""Whether intervals and class probabilities are right as often as they claim to be."""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.types import Numbers
from icljax.distributions import Categorical, Counts

BINS = 10


@runtime_checkable
class Predictive(Protocol):
    """A prediction with a distribution, built in or a user's own."""

    def cdf(self, y: Numbers, /) -> Array: ...
    def quantile(self, level: Numbers, /) -> Array: ...


def coverage(out: Predictive, y: Numbers, level: float = 0.9) -> Array:
    """1 where `y` lies in the central interval of probability `level`, and 0 where it does not.

    It is NaN where the prediction or the label is NaN.

    >>> print(icl.analysis.coverage(icl.Gaussian([0, 0], 1), [1.6, 1.7]))
    [1. 0.]
    """
    rank = out.cdf(y)
    below = out.cdf(checks.real("y", y) - 1) if isinstance(out, Counts) else rank
    inside = (0.5 - rank <= _level(level) / 2) & (below - 0.5 <= level / 2)
    return jnp.where(jnp.isnan(rank), rank, inside.astype(rank.dtype))


def interval_width(out: Predictive, level: float = 0.9) -> Array:
    """The width of the central interval of probability `level`."""
    return out.quantile((1 + _level(level)) / 2) - out.quantile((1 - level) / 2)


def _level(level: float) -> float:
    if (value := checks.known(level)) is not None and not (value.ndim == 0 and 0 < value < 1):
        raise ValueError(f"level must be a number between 0 and 1, such as 0.9; got {level}.")
    return level


class Reliability(NamedTuple):
    confidence: Float[Array, " bins"]
    accuracy: Float[Array, " bins"]
    counts: Float[Array, " bins"]
    error: Float[Array, ""]


def reliability(out: Categorical, y: Numbers, bins: int = BINS) -> Reliability:
    """Compares a classifier's confidence with its accuracy.

    A prediction's confidence is the probability of its likeliest class. All the predictions in
    `out`, which may have batch axes, are sorted by it into `bins` bins of equal width.

    Returns:
        A named tuple. For each bin, `confidence` is the mean confidence, `accuracy` the share that
        were right, and `counts` their number. The first two are NaN in an empty bin. `error` is the
        expected calibration error: the mean over the predictions of their bin's
        |accuracy − confidence|. Sampling noise alone makes it about √(bins/predictions)/3.

    >>> out = icl.Categorical(jnp.log(jnp.array([[0.25, 0.75]] * 4)))
    >>> print(f"{icl.analysis.reliability(out, [1, 1, 0, 0]).error:.2f}")
    0.25
    """
    said, right, counts = _totals(out, y, checks.integer("bins", bins))
    error = jnp.abs(right - said).sum() / counts.sum()
    return Reliability(said / counts, right / counts, counts, error)


def calibration_gaps(out: Categorical, y: Numbers) -> Float[Array, " bins"]:
    """Each bin's signed share of the error. Unlike the error, these can be averaged over tasks."""
    said, right, counts = _totals(out, y, BINS)
    return (right - said) / counts.sum()


def _totals(out: Categorical, y: Numbers, bins: int) -> list[Array]:
    checks.instance("out", out, Categorical, "an icljax.Categorical")
    right = out.correct(y)
    said = jnp.broadcast_to(out.probabilities.max(axis=-1), right.shape).ravel()
    places = jnp.clip((said * bins).astype(int), 0, bins - 1)
    columns = said, right.ravel(), jnp.ones_like(said)
    return [jnp.bincount(places, column, length=bins) for column in columns]
