"""Random wavelet series, as in Ma, Wang and Samworth (arXiv 2510.23254)."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from icljax import kernels
from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.numerics import einsum, matmul
from icljax._core.pytree import Converted, Pytree, field, static
from icljax._core.types import Numbers, Scalar
from icljax.priors import _wavelets
from icljax.priors._functions import Parametric
from icljax.priors._inputs import Inputs, Uniform
from icljax.priors._processes import Mean
from icljax.prompt import Prompt
from icljax.reference import Components

_MOST_COEFFICIENTS, _MOST_LEVELS = 2**24, 13


class Besov(Parametric):
    """f = Σ sₑ·ξₑ·ψₑ on [0, 1]^dim, where sₑ is in proportion to 2^(−level·(smoothness + dim/2)).

    The ψ are products of one wavelet in each dimension, and a product's level is the largest of
    its factors'. By default x is uniform.

    Attributes:
        smoothness: α. The minimax risk falls like n^(−2α/(2α + dim)).
        levels: J. Keep 2^J well above (n/noise²)^(1/(2α + dim)), or the rate turns parametric.
        wavelet: "meyer" is periodic, with standard normal ξ and Σ sₑ² = 1, and has an exact
            `posterior`. "db6" is the paper's: Daubechies-6, with ξ uniform on [−1, 1] and a factor
            of 2 in s. Its level 0 holds the scaling functions, with s = 2^(1 − dim/2).
        shift, spread: The first few ξ, in order of level, become shift + spread·ξ.

    >>> prior = icl.priors.Besov(dim=1, noise=1.0, smoothness=2, levels=5)
    >>> prior.posterior(prior.sample(jax.random.key(0), n=64, m=3).prompt).mean.shape
    (3,)
    """

    smoothness: Scalar = field(converter=checks.positive, default=2.0)
    levels: int = field(converter=checks.integer, default=6, static=True)
    wavelet: str = static(default="meyer")
    shift: Converted[Numbers | None, Array | None] = field(
        converter=functools.partial(checks.finite, ndim=1), default=None, kw_only=True
    )
    spread: Converted[Numbers | None, Array | None] = field(
        converter=functools.partial(checks.nonnegative, ndim=1), default=None, kw_only=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("wavelet", self.wavelet, _wavelets.BASES)
        if self.levels > _MOST_LEVELS or self._size(min(self.dim, 25)) > _MOST_COEFFICIENTS:
            raise ValueError(
                f"levels={self.levels} is too many in {self.dim} dimension(s): the limits are "
                f"{_MOST_LEVELS} levels and {_MOST_COEFFICIENTS:,} coefficients."
            )
        for name, values in (("shift", self.shift), ("spread", self.spread)):
            if values is not None and (values.ndim != 1 or len(values) > self._size()):
                raise ValueError(
                    f"{name} must list one number for each of the first coefficients, of "
                    f"which there are {self._size()}; got shape {values.shape}."
                )

    def _default_inputs(self) -> Inputs:
        return Uniform(0.0, 1.0)

    def _size(self, dim: int | None = None) -> int:
        """The number of coefficients, in all the dimensions or in `dim` of them."""
        return sum(_wavelets.BASES[self.wavelet].sizes(self.levels)) ** (dim or self.dim)

    def _numbers(self, points: int) -> int:
        side = self._size(1)
        return self._size() + points * (2 * side * self.dim + self._size() // side)

    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        return _layout(self.wavelet, self.levels, self.dim)

    def _level_scales(self, dtype: DTypeLike) -> Float[Array, " levels"]:
        levels = jnp.arange(self.levels, dtype=dtype)
        scales = 2 ** (-levels * (jnp.asarray(self.smoothness, dtype) + self.dim / 2))
        if self.wavelet == "db6":
            return 2 * scales.at[0].set(2 ** (-self.dim / 2))
        counts = jnp.asarray(np.bincount(self._layout()[1]), dtype)
        return scales / jnp.sqrt(jnp.sum(counts * scales**2))

    def _moved(self, count: int, dtype: DTypeLike) -> tuple[Array, Array]:
        """The shift and the spread of the first `count` coefficients."""

        def padded(values: Array | None, rest: float) -> Array:
            full = jnp.full(count, rest, dtype)
            return full if values is None else full.at[: values.size].set(values.astype(dtype))

        return padded(self.shift, 0), padded(self.spread, 1)

    def _moved_count(self) -> int:
        """How many coefficients `shift` or `spread` applies to."""
        return max(0 if values is None else values.size for values in (self.shift, self.spread))

    def _blocks(self, x: Array) -> list[list[Array]]:
        """The wavelets' values at `x`, for each dimension and each level."""
        return [_wavelets.BASES[self.wavelet].blocks(t, self.levels) for t in x.T]

    def _function(self, key: PRNGKeyArray, x: Array) -> Array:
        size, (order, levels) = self._size(), self._layout()
        uniform = functools.partial(jax.random.uniform, minval=-1)
        draws = (jax.random.normal if self.wavelet == "meyer" else uniform)(key, (size,), x.dtype)
        shift, spread = self._moved(size, x.dtype)
        ranked = self._level_scales(x.dtype)[levels] * (shift + spread * draws)
        first, *rest = (jnp.hstack(blocks) for blocks in self._blocks(x))
        side = first.shape[1]
        values = matmul(first, ranked[np.argsort(order)].reshape(side, -1))
        for factor in rest:
            values = values.reshape(len(x), side, values.shape[1] // side)
            values = einsum("ne,nef->nf", factor, values)
        return values[:, 0]

    def _moved_terms(self, x: Array) -> Float[Array, "n moved"]:
        """sₑ·ψₑ(x) for the coefficients that `shift` or `spread` applies to."""
        order, levels = (a[: self._moved_count()] for a in self._layout())
        factors = [jnp.hstack(blocks) for blocks in self._blocks(x)]
        indices = np.unravel_index(order, [factor.shape[1] for factor in factors])
        terms = math.prod(factor[:, i] for factor, i in zip(factors, indices, strict=True))
        return terms * self._level_scales(x.dtype)[levels][None]

    def _of_output(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> Components:
        if self.wavelet == "meyer":
            n, points = len(prompt.x), len(prompt.x) + len(prompt.query)
            numbers = points * (3 * n + 2 * self._size(1) * self.dim + self._moved_count())
            job = f"A Besov posterior at {points:,} points"
            check_memory(job, numbers * prompt.y.dtype.itemsize, "Use fewer points.")
        return super()._of_output(prompt, key, samples)

    def _moments(self) -> tuple[kernels.Kernel, Mean | None] | None:
        return self._meyer_moments(None) if self.wavelet == "meyer" else None

    def _meyer_moments(self, frame: Array | None) -> tuple[kernels.Kernel, Mean | None]:
        """The covariance and the mean, as functions of x or of its projection on a frame."""
        series = _Series(self.smoothness, self.levels, self.shift, self.spread, frame)
        return _Covariance(series), None if self.shift is None else _Shift(series)


def project(x: Float[Array, "n d"], frame: Float[Array, "d r"]) -> Float[Array, "n r"]:
    return (matmul(x, frame) + 1) / 2


class _Series(Pytree, tag="wavelet.series"):
    """The fields of a Meyer prior that its covariance and mean need. A model's file holds them."""

    smoothness: Scalar
    levels: int = static()
    shift: Numbers | None
    spread: Numbers | None
    frame: Array | None

    def prior(self, dim: int) -> Besov:
        dim = dim if self.frame is None else self.frame.shape[1]
        return Besov(dim, 0, self.smoothness, self.levels, shift=self.shift, spread=self.spread)

    def inputs(self, x: Array) -> Array:
        return x if self.frame is None else project(x, self.frame)


class _Shift(Mean, tag="wavelet.mean"):
    """The mean of a prior whose coefficients are shifted."""

    series: _Series

    def at(self, x: Array) -> Array:
        prior = self.series.prior(x.shape[1])
        shift = prior._moved(prior._moved_count(), x.dtype)[0]
        return matmul(prior._moved_terms(self.series.inputs(x)), shift)


class _Covariance(kernels.Kernel, tag="wavelet.covariance"):
    """Σ sₑ²·ψₑ(a)·ψₑ(b), a level at a time. The products of wavelets are never formed."""

    series: _Series
    bounded = True

    def matrix(self, a: Array, b: Array) -> Array:
        return self._sum(a, b, lambda left, right: matmul(left, right.T))

    def variances(self, a: Array) -> Array:
        return self._sum(a, a, lambda left, right: jnp.sum(left * right, axis=1))

    def peak(self, dim: int) -> Scalar:
        """In each dimension, a level's Σ ψ(x)² is at most twice its average over x."""
        prior = self.series.prior(dim)
        spread = 1 if prior.spread is None else jnp.max(prior.spread**2, initial=1)
        return 2**prior.dim * spread

    def _sum(self, a: Array, b: Array, inner: Callable[[Array, Array], Array]) -> Array:
        prior = self.series.prior(a.shape[1])
        a, b = map(self.series.inputs, (a, b))
        variances = prior._level_scales(a.dtype) ** 2
        sides = list(zip(prior._blocks(a), prior._blocks(b), strict=True))
        total: Scalar = 0
        so_far: list[Scalar] = [0] * prior.dim
        # The product of the sums up to a level holds every term of that level or a lower one.
        for level, drop in enumerate(variances - jnp.append(variances[1:], 0 * variances[0])):
            so_far = [
                s + inner(p[level], q[level]) for s, (p, q) in zip(so_far, sides, strict=True)
            ]
            total += drop * math.prod(so_far)
        if prior.spread is not None:
            change = prior._moved(prior._moved_count(), a.dtype)[1] ** 2 - 1
            total += inner(prior._moved_terms(a) * change[None], prior._moved_terms(b))
        return jnp.asarray(total)


@functools.cache
def _layout(wavelet: str, levels: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorts the products of wavelets by level. Returns the index and the level of each."""
    line = np.repeat(np.arange(levels), _wavelets.BASES[wavelet].sizes(levels))
    grid = functools.reduce(np.maximum.outer, [line] * dim).ravel()
    order = np.argsort(grid, kind="stable")
    # JAX caches its conversion of an array, so this one must suit both 32-bit and 64-bit mode.
    return order.astype(np.int32), grid[order].astype(np.int32)
