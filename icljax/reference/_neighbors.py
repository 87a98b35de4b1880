"""Averages of nearby labels."""

import functools

import jax
import jax.numpy as jnp

from icljax._core import checks
from icljax._core.numerics import divide, power_of_two
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._limited import limited
from icljax.reference._local_polynomial import local_polynomial
from icljax.reference._shapes import check_pairs, each_output


def nearest_neighbors(k: int, prompt: Prompt) -> Point:
    """The mean label of the k nearest points, or of all if there are fewer. Earlier ones win ties.

    >>> print(icl.reference.nearest_neighbors(2, icl.Prompt([0, 1, 5], [2, 4, 9], [0])).mean)
    [3.]
    """
    check_pairs("A search for neighbours", prompt)
    return limited("A search for neighbours", _predict, prompt, static=(checks.integer("k", k),))


def nadaraya_watson(bandwidth: Numbers, prompt: Prompt, *, kernel: str = "gaussian") -> Point:
    """The kernel-weighted mean of the labels: `local_polynomial` of degree 0, with this kernel."""
    return local_polynomial(0, bandwidth, prompt, kernel=kernel)


@functools.partial(jax.jit, static_argnums=1)
def _predict(prompt: Prompt, k: int) -> Point:
    return each_output(functools.partial(_one_output, k), prompt)


def _one_output(k: int, prompt: Prompt) -> Point:
    prompt, finite = sanitize(prompt)
    kept, unit = keep(prompt), power_of_two(jnp.ptp(prompt.x, axis=0).max())

    def one(query: jax.Array) -> jax.Array:
        squares = jnp.sum(((prompt.x - query[None]) / unit) ** 2, axis=1)
        closeness = jnp.where(kept, -squares, -jnp.inf)
        nearest = jax.lax.top_k(closeness, min(k, len(kept)))[1]
        total = jnp.where(kept[nearest], prompt.y[nearest], 0).sum()
        return divide(total, kept[nearest].sum().astype(total.dtype))

    mean = jax.lax.map(one, prompt.query, batch_size=256)
    empty = jnp.broadcast_to(prompt.size == 0, finite.shape)
    finite &= jnp.isfinite(prompt.x).all()
    return Point(jnp.where(finite, mean, jnp.nan), Diagnostics(empty=empty))
