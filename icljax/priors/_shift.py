"""Test distributions that differ from the pretraining one, and their χ² divergence from it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.limits import check_count
from icljax._core.types import Scalar
from icljax.priors._base import Prior
from icljax.priors._besov import Besov
from icljax.priors._combine import Mixture, alike, same_inputs
from icljax.priors._multi_index import MultiIndex

_Comparable = Besov | MultiIndex
_MOST_COMPARISONS = 10**12


def shifted(prior: Prior, chi_square: Scalar, coefficients: int = 4) -> Prior:
    """Changes a wavelet prior's first coefficients, so that its χ² from `prior` is `chi_square`.

    Each coefficient changes by the same amount. A normal one's mean rises, and a uniform one is
    confined to the top of its range. The shift of Ma et al. is `chi_square=2**11 - 1` on 11.

    >>> prior = icl.priors.Besov(dim=1, noise=1.0)
    >>> print(f"{icl.priors.chi_square(icl.priors.shifted(prior, 10), prior):.3f}")
    10.000
    """
    size, count = checks.nonnegative("chi_square", chi_square), coefficients
    if isinstance(prior, Mixture):
        return prior.replace(priors=[shifted(part, size, count) for part in prior.priors])
    if isinstance(prior, _Comparable) and prior.outputs > 1:  # each output takes an equal share
        one = shifted(prior.replace(outputs=1), jnp.expm1(jnp.log1p(size) / prior.outputs), count)
        return one.replace(outputs=prior.outputs)
    if isinstance(prior, MultiIndex):
        return prior.replace(link=shifted(prior.link, size, count))
    checks.instance("prior", prior, Besov, "a Besov or MultiIndex prior, or a Mixture of them")
    assert isinstance(prior, Besov)
    if checks.integer("coefficients", count) > prior._size():
        raise ValueError(f"coefficients={count}, but the prior has only {prior._size()}.")
    shift, spread = prior._moved(max(count, prior._moved_count()), prior.dtype)
    each = (jnp.log1p(size) / count).astype(prior.dtype)
    if prior.wavelet == "meyer":
        return prior.replace(shift=shift.at[:count].add(spread[:count] * jnp.sqrt(each)))
    narrow = spread.at[:count].multiply(jnp.exp(-each))
    return prior.replace(shift=shift + (spread - narrow), spread=narrow)


def chi_square(test: Prior, train: Prior) -> Float[Array, ""]:
    """χ²(test, train) in closed form, or `inf` if it is infinite or overflows.

    It is the divergence between the laws of the parameters: the level, the frame and the
    coefficients. That bounds the divergence between functions, and between prompts. Two mixtures
    are compared part by part, and a single prior with the part of a mixture that gives the least.

    >>> smooth, rough = (icl.priors.Besov(1, smoothness=alpha) for alpha in (2, 1))
    >>> print(icl.priors.chi_square(rough, smooth))
    inf
    """
    return jnp.expm1(_log_moment(test, train))


def _log_moment(test: Prior, train: Prior) -> Array:
    """log(1 + χ²), which adds over independent parameters."""
    if isinstance(train, Mixture):
        if not isinstance(test, Mixture):
            parts = jnp.stack([_log_moment(test, part) for part in train.priors])
            return jnp.min(parts - jnp.log(train.weights / train.weights.sum()))
        if len(test.priors) == len(train.priors):
            parts = jnp.stack(list(map(_log_moment, test.priors, train.priors)))
            return _choice(test.weights, train.weights, parts)
    if type(test) is not type(train) or not (
        isinstance(test, _Comparable) and isinstance(train, _Comparable)
    ):
        raise ValueError(
            "χ² has a closed form between two Besov priors, two MultiIndex priors, or mixtures of "
            f"equally many; got {type(test).__name__} and {type(train).__name__}."
        )
    same = alike([test.noise, train.noise]) & same_inputs((test, train))
    if test.outputs != train.outputs or (checks.known(same) is not None and not same):
        raise ValueError(
            "χ² measures a shift in f, so the priors need the same noise and inputs, and equally "
            "many outputs."
        )
    found = _coefficients(*(p if isinstance(p, Besov) else p.link for p in (test, train)))
    if isinstance(test, MultiIndex) and isinstance(train, MultiIndex):
        found += _frames(test, train)
    return jnp.where(same, test.outputs * found, jnp.nan)


def _choice(test: Array, train: Array, given: Scalar = 0.0) -> Array:
    """log(1 + χ²) for a choice among weighted options, where `given` is that of each option."""
    q, p = test / test.sum(), train / train.sum()
    terms = 2 * jnp.log(jnp.where(q > 0, q, 1)) - jnp.log(p) + given
    return jnp.maximum(jax.nn.logsumexp(jnp.where(q > 0, terms, -jnp.inf)), 0)


def _frames(test: MultiIndex, train: MultiIndex) -> Scalar:
    """log(1 + χ²) for the choice of a frame."""
    if test.frames is None and train.frames is None:
        return 0.0
    if test.frames is None or train.frames is None or test.link.dim != train.link.dim:
        return jnp.inf

    count = len(test.frames) * (test.frames.size + train.frames.size)
    check_count("Matching these frames", count, "comparisons", _MOST_COMPARISONS, "List fewer.")

    def mass(frames: Array, weights: Array) -> Array:
        """The probability of each test frame under a list, in which it may appear many times."""

        def on(frame: Array) -> Array:
            equal = (jnp.abs(frame[None] - frames) < 1e-6).all(axis=(1, 2))
            return jnp.where(equal, weights, 0).sum() / weights.sum()

        return jax.lax.map(on, test.frames)

    ours, theirs = (mass(jnp.asarray(p.frames), jnp.asarray(p.weights)) for p in (test, train))
    q = test._shares()
    return jnp.maximum(jnp.log(jnp.where(q > 0, q * ours / theirs, 0).sum()), 0)


def _coefficients(test: Besov, train: Besov) -> Scalar:
    """log(1 + χ²) for the wavelets' coefficients."""
    if (test.dim, test.levels, test.wavelet) != (train.dim, train.levels, train.wavelet):
        return jnp.inf
    dtype, levels = train.dtype, train._layout()[1]
    ratio = (test._level_scales(dtype) / train._level_scales(dtype))[levels]
    (shift, spread), (center, unit) = (p._moved(len(levels), dtype) for p in (test, train))
    # The test coefficient's centre and width, in units of the pretraining one's width. Where that
    # is 0, any change makes the divergence infinite.
    gap, width, fixed = ratio * shift - center, ratio * spread, unit == 0
    delta = jnp.where(fixed, jnp.where(gap == 0, 0, jnp.inf), gap / jnp.where(fixed, 1, unit))
    tau = jnp.where(fixed, jnp.where(width == 0, 1, jnp.inf), width / jnp.where(fixed, 1, unit))
    if train.wavelet == "db6":
        rounding = 8 * jnp.finfo(dtype).eps * (jnp.abs(center) + unit)
        inside = (jnp.abs(gap) + width <= unit + rounding) & jnp.isfinite(tau)
        return jnp.where(inside, -jnp.log(tau), jnp.inf).sum()
    room = jnp.where(tau**2 < 2, 2 - tau**2, 1)
    return jnp.where(tau**2 < 2, delta**2 / room - jnp.log(tau**2 * room) / 2, jnp.inf).sum()
