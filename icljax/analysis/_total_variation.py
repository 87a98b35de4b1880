"""Total variation: the most by which two distributions differ on the probability of any set."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import divide
from icljax.distributions import (
    Binned,
    Gaussian,
    GaussianMixture,
    by_blocks,
    check_comparable,
    normal_cdf,
)

Distribution: TypeAlias = Gaussian | GaussianMixture | Binned

_GRID = 512  # quantiles of each distribution, where there is no closed form
_CUTS = 16  # and pieces of each bin


def total_variation(exact: Distribution, out: Distribution, *, truncate: bool = False) -> Array:
    """Half the integral of the distance between two densities.

    It is in closed form from a Gaussian to a Gaussian, or to bins without tails. Any other pair
    is compared on a fine grid, which underestimates it by less than 1e-3. It is NaN if both
    distributions are too narrow for any grid of their dtype.

    Args:
        exact, out: Predictive distributions for the same queries.
        truncate: First condition `exact` on the range of `out`, which must be bins without
            tails. Kang, Lee and Cheng report it so.

    >>> print(icl.analysis.total_variation(icl.Gaussian([0], 1), icl.Gaussian([1], 1)).round(4))
    [0.3829]
    """
    _check(exact, out, truncate)
    return _total_variation(exact, out, truncate)


@functools.partial(jax.jit, static_argnums=2)
def _total_variation(exact: Distribution, out: Distribution, truncate: bool) -> Array:
    if isinstance(exact, Gaussian) and isinstance(out, Gaussian):
        return _between_gaussians(exact, out)
    if isinstance(exact, Gaussian) and isinstance(out, Binned) and not out.tails:
        return _gaussian_to_bins(exact, out, truncate)
    origin = jax.lax.stop_gradient(_origin(exact, out))
    exact, out = exact._less(origin), out._less(origin)
    grid = jax.lax.stop_gradient(jnp.sort(jnp.concatenate([_grid(exact), _grid(out)]), axis=0))
    first, second = _cdf(exact, grid, out, truncate), _by_rows(out.cdf, out, grid)
    # The grid cannot see how the two differ within a cell that holds much of both.
    hidden = jnp.minimum(jnp.diff(first, axis=0), jnp.diff(second, axis=0)).max(axis=0)
    return jnp.where(hidden > 0.05, jnp.nan, _on_cells(first, second))


def bin_total_variation(exact: Distribution, out: Binned, *, truncate: bool = False) -> Array:
    """Half the summed distance between the masses that the two give to `out`'s bins.

    Unlike `total_variation`, it ignores how `exact` spreads its mass within each bin.
    """
    checks.instance("out", out, Binned, "a Binned prediction")
    _check(exact, out, truncate)
    return _bin_total_variation(exact, out, truncate)


@functools.partial(jax.jit, static_argnums=2)
def _bin_total_variation(exact: Distribution, out: Binned, truncate: bool) -> Array:
    edges = _edges(out)[1:-1] if out.tails else _edges(out)
    below = jnp.moveaxis(jnp.cumsum(out.masses, axis=-1), -1, 0)
    below = below[:-1] if out.tails else jnp.concatenate([jnp.zeros_like(below[:1]), below])
    return _on_cells(_cdf(exact, edges, out, truncate), below)


def _check(exact: Distribution, out: Distribution, truncate: bool) -> None:
    checks.instance("exact", exact, Distribution, "a predictive distribution")
    check_comparable(exact, out, Distribution)
    if truncate and (not isinstance(out, Binned) or out.tails):
        raise ValueError("truncate needs bins without tails, since nothing else has a range.")


def _between_gaussians(a: Gaussian, b: Gaussian) -> Array:
    """The narrower density is the higher on one interval, whose ends solve a quadratic."""
    narrow, wide = jnp.minimum(a.variance, b.variance), jnp.maximum(a.variance, b.variance)
    shift, ratio = jnp.abs(a.mean - b.mean) / jnp.sqrt(narrow), wide / narrow
    # The ends maximise the difference, so they need no derivative.
    d, r = jax.lax.stop_gradient((shift, ratio))
    q = d + jnp.sqrt(r * (d**2 + (r - 1) * jnp.log(r)))
    low, high = -q / jnp.maximum(r - 1, 1e-20), divide(d**2 + r * jnp.log(r), q)
    ends = jnp.clip(jnp.stack([low, high]), -40, 40)
    gaps = [normal_cdf(end) - normal_cdf((end - shift) / jnp.sqrt(ratio)) for end in ends]
    return jnp.abs(gaps[1] - gaps[0])


def _gaussian_to_bins(exact: Gaussian, out: Binned, truncate: bool) -> Array:
    """In each bin, the Gaussian's density is the higher on one interval about its mean."""
    edges, masses = _edges(out), jnp.moveaxis(out.masses, -1, 0)
    z = (edges - exact.mean[None]) / jnp.sqrt(exact.variance)[None]
    total = _mass(z[:1], z[-1:])
    scale = total if truncate else jnp.ones_like(total)
    height = masses / jnp.diff(z, axis=0)
    level = jax.lax.stop_gradient(height * scale) * math.sqrt(2 * math.pi)
    radius = jnp.sqrt(-2 * jnp.log(jnp.clip(level, jnp.finfo(z.dtype).tiny, 1)))
    low, high = jnp.clip(-radius, z[:-1], z[1:]), jnp.clip(radius, z[:-1], z[1:])
    return (
        jnp.sum(_mass(low, high) / scale - height * (high - low), axis=0) + 1 - (total / scale)[0]
    )


def _mass(low: Array, high: Array) -> Array:
    """A standard normal's mass on an interval, from the nearer tail so that it stays accurate."""
    sign = jnp.where(low > 0, -jnp.ones_like(low), 1)
    return sign * (normal_cdf(sign * high) - normal_cdf(sign * low))


def _edges(out: Binned) -> Array:
    """The edges of each query, along the first axis."""
    edges = out._batched_edges()
    return jnp.moveaxis(jnp.broadcast_to(edges, (*out.mean.shape, edges.shape[-1])), -1, 0)


def _origin(exact: Distribution, out: Distribution) -> Array:
    """The point that is subtracted from both distributions, so that a grid can resolve them.

    With bins it is the nearest point to 0 of their range, since rounding could merge two edges
    that were moved further from 0.
    """
    edges = [_edges(a).astype(out.mean.dtype) for a in (exact, out) if isinstance(a, Binned)]
    if not edges:
        return out.mean
    both = jnp.concatenate(edges)
    return jnp.clip(jnp.zeros_like(out.mean), both.min(axis=0), both.max(axis=0))


def _by_rows(method: Callable, out: Distribution, grid: Array) -> Array:
    return by_blocks("This total variation", method, grid, getattr(out, "logits", out.mean).size)


def _grid(out: Distribution) -> Array:
    levels = normal_cdf(jnp.linspace(-4.5, 4.5, _GRID, dtype=out.mean.dtype))
    points = _by_rows(out.quantile, out, levels)
    if not isinstance(out, Binned):
        return points
    edges, part = _edges(out), jnp.arange(_CUTS + 1, dtype=points.dtype) / _CUTS
    part = part.reshape(-1, *[1] * out.mean.ndim)
    cuts = edges[:-1, None] + part[None] * jnp.diff(edges, axis=0)[:, None]
    return jnp.concatenate([points, cuts.reshape(-1, *out.mean.shape)])


def _cdf(exact: Distribution, points: Array, out: Distribution, truncate: bool) -> Array:
    if not (truncate and isinstance(out, Binned)):
        return _by_rows(exact.cdf, exact, points)
    if isinstance(exact, Gaussian):
        z, ends = (
            (a - exact.mean[None]) / jnp.sqrt(exact.variance)[None] for a in (points, _edges(out))
        )
        low, high = jnp.broadcast_to(ends[:1], z.shape), ends[-1:]
        return jnp.clip(_mass(low, z) / _mass(low, high), 0, 1)
    low, high = (exact.cdf(_edges(out)[end])[None] for end in (0, -1))
    return jnp.clip((_by_rows(exact.cdf, exact, points) - low) / (high - low), 0, 1)


def _on_cells(first: Array, second: Array) -> Array:
    """The total variation between two CDFs, counting only the cells of their shared grid."""
    return jnp.abs(jnp.diff(first - second, axis=0, prepend=0.0, append=0.0)).sum(axis=0) / 2
