"""A GP's prediction of each point from those before it, by one Cholesky factorisation.

Let A = L·Lᵀ. The leading block of L is the factor for a prefix. So row j of L, left of its
diagonal, is the whitened column of the kernel for point j, and each prefix whitens y alike.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import limits
from icljax._core.linalg import cholesky, solve_lower
from icljax._core.numerics import cast, matmul
from icljax._core.scores import map_blocks
from icljax._core.types import PyTree
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._gp_fit import (
    Sizes,
    by_weights,
    fit,
    irregular,
    padded_noise,
    rounding_floor,
    separated,
    spoilt,
)
from icljax.reference._gp_terms import Terms
from icljax.reference._steps import totals

_AT_ONCE = 2**22  # numbers, in the fits by weights that are made together

Moments = tuple[Float[Array, " n"], Float[Array, " n"], Bool[Array, " n"]]


def fit_prefixes(kernel: Kernel, noise: Array, prompt: Prompt, added: Array) -> Moments:
    """The mean and variance of f at each point, and whether rounding has spoilt them.

    The prompt is from `sanitize_prefixes`. As in `fit`, linear and constant terms are fitted by
    their weights. That small problem is solved again for each prefix.
    """
    added, terms = jnp.broadcast_to(added, len(prompt.x)), separated(kernel, prompt)
    if terms is None or terms.rest is not None:
        rest = kernel if terms is None or terms.rest is None else terms.rest
        return _by_points(cast(rest, prompt.dtype), noise, prompt, added, terms)

    def one(prefix: Prompt, row: Array) -> Moments:
        noises, prefix = padded_noise(noise, prefix), sanitize(prefix)[0]
        found = fit(kernel, noises, prefix, None, added[row], False)
        return found.mean[0], found.variance[0], found.singular[0]

    return _each_prefix(one, prompt)


def _each_prefix(function: Callable[[Prompt, Array], PyTree], prompt: Prompt) -> PyTree:
    """`function(prefix, j)` for each j, where the prefix has query j and the points before j."""
    rows, numbers = jnp.arange(len(prompt.x)), (len(prompt.x) + prompt.dim) * (prompt.dim + 2)

    def one(row: Array) -> PyTree:
        mask = keep(prompt) & (rows < row)
        return function(prompt.replace(query=prompt.query[row, None], mask=mask), row)

    return map_blocks(jax.vmap(one), (rows,), max(1, _AT_ONCE // numbers))


def _by_points(
    kernel: Kernel, noise: Array, prompt: Prompt, added: Array, terms: Terms | None
) -> Moments:
    n, dtype = len(prompt.x), prompt.dtype
    needed = 8 * n**2 * dtype.itemsize
    limits.check_memory(f"An exact GP at each of {n:,} points", needed, "Use fewer.")
    gram, earlier = kernel(prompt.x), jnp.tri(n, k=-1, dtype=bool)
    # One point at which the kernel overflows would turn the whole factor into NaN.
    sound = jnp.isfinite(jnp.tril(jnp.where(keep(prompt)[None], gram, 0))).all(axis=1)
    kept = keep(prompt) & sound
    gram, seen = jnp.where(kept[:, None] & kept[None], gram, 0), earlier & kept[None]
    # Each point's floor is that of the prefix which it ends, so that no later point can move it.
    floors = rounding_floor(gram, prefixes=True)
    noise = jnp.where(kept, noise, 1)
    factor = cholesky(gram + jnp.diag(jnp.maximum(noise**2, jnp.where(kept, floors, 0))))
    v = jnp.where(earlier, factor, 0)

    def whitened(columns: Array) -> Array:
        return solve_lower(factor, jnp.where(kept[:, None], columns, 0))

    y, prior = whitened(prompt.y[:, None])[:, 0], kernel.diagonal(prompt.x)
    mean, variance = matmul(v, y), jnp.maximum(prior - jnp.sum(v**2, axis=1), 0)
    inverse = solve_lower(jax.lax.stop_gradient(factor), jnp.eye(n, dtype=dtype))

    def solved(white: Array) -> Array:
        """Row j is A⁻¹·t for the points before j, given L⁻¹·t."""
        return totals(white[:, None] * inverse)[:-1]

    for_labels, flags = solved(y), jnp.zeros(n, bool)
    if terms is not None:
        features = terms.features(prompt).x
        x = whitened(features)

        def more(prefix: Prompt, _: Array) -> tuple[Array, ...]:
            found, w = by_weights(terms.variances(), jnp.ones((), dtype), prefix, False)
            return found.mean[0], found.variance[0], found.singular[0], w

        *parts, flags, w = _each_prefix(more, Prompt(x, y, features - matmul(v, x), kept))
        mean, variance = mean + parts[0], variance + parts[1]
        for_labels -= matmul(jnp.where(earlier, matmul(w, x.T), 0), inverse)

    def size(rows: Array) -> Array:
        return jnp.linalg.norm(jnp.where(seen, jnp.sqrt(jnp.diag(gram))[None] * rows, 0), axis=1)

    def largest(values: Array) -> Array:
        return _before(jax.lax.cummax(jnp.where(kept, values, -jnp.inf)), -jnp.inf)

    count = jnp.cumsum(kept) - kept.astype(int)
    sizes = Sizes(
        labels=size(for_labels),
        column=size(jnp.diag(factor)[:, None] * inverse),
        irregular=jnp.linalg.norm(solved(matmul(inverse, irregular(kept, gram))), axis=1),
        points=count,
        floor=_before(floors, 0),
        noise=-largest(-noise),
        top=jnp.where(count > 0, largest(prompt.y), 0),
        bottom=jnp.where(count > 0, -largest(-prompt.y), 0),
    )
    flags |= (count > 0) & spoilt(kernel, sizes, prior, variance + added)[0]
    lost = jnp.cumsum(keep(prompt) & ~sound) > 0
    return jnp.where(lost, jnp.nan, mean), variance, flags


def _before(rows: Array, first: float) -> Array:
    return jnp.concatenate([jnp.full_like(rows[:1], first), rows[:-1]])
