"""The Bayes predictor for Markov chains, from the counts of what followed each history."""

import functools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from icljax._core import checks, limits
from icljax._core.numerics import epsilon
from icljax._core.types import Scalar
from icljax.distributions import Categorical, Diagnostics, blanked, check_classes, is_class
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._limited import limited
from icljax.reference._steps import seen, totals

_HIGHEST_ORDER, _MOST_SYMBOLS = 64, 2**24  # float32 holds no larger label exactly


def markov(
    symbols: int,
    orders: int | Sequence[int],
    concentration: Scalar,
    prompt: Prompt,
    *,
    prefixes: bool = False,
) -> Categorical:
    """The exact posterior of the next symbol, for a chain that was drawn from `priors.Markov`.

    With S symbols and concentration α, order k gives symbol s the probability

        (times that s followed the last k symbols + α) / (times that any did + S·α).

    The orders are averaged, each in proportion to the probability that it gave the sequence so far.
    The work is a sort for each order, so long sequences and high orders are cheap.
    `diagnostics.error_bound` bounds the rounding in each probability.

    Args:
        symbols: The labels are 0 to `symbols` − 1. Any other is refused, or is flagged under `jit`.
        orders: How many symbols the next depends on, or several such numbers, equally likely.
        concentration: Of the Dirichlet prior on each row of probabilities. 1 is uniform.
        prompt: A `Prompt.sequence` of symbols, with no inputs.
        prefixes: Predict each symbol from those before it, in the place of the next one.

    >>> out = icl.reference.markov(2, (0, 1, 2), 1.0, icl.Prompt.sequence([0, 1, 1] * 4))
    >>> print(f"{out.probabilities[0, 0]:.4f}")
    0.7462
    """
    symbols, orders, concentration = checked_chains(symbols, orders, concentration)
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if prompt.dim or prompt.outputs > 1:
        raise ValueError(
            f"A Markov chain has one symbol at each step and no inputs, but x has shape "
            f"{prompt.x.shape} and y {prompt.y.shape}. Use Prompt.sequence(y)."
        )
    check_classes(prompt.y, symbols, prompt.mask)
    static = symbols, orders, bool(prefixes)
    return limited(f"Counting {symbols:,} symbols", _predict, prompt, concentration, static=static)


def checked_chains(
    symbols: int, orders: int | Sequence[int], concentration: Scalar
) -> tuple[int, tuple[int, ...], Array]:
    """The arguments that describe a prior of chains, with the orders as a tuple."""
    symbols = checks.integer("symbols", symbols, 2)
    limits.check_count("This alphabet", symbols, "symbols", _MOST_SYMBOLS, "Use fewer.")
    several = isinstance(orders, Iterable) and getattr(orders, "ndim", 1) > 0
    given = orders if several else [orders]
    found = tuple(checks.integer("An order", order, 0) for order in given)  # type: ignore[union-attr]
    if not found or len(set(found)) < len(found):
        raise ValueError(f"orders must be one order, or several different ones; got {orders}.")
    limits.check_count("A history", max(found), "symbols", _HIGHEST_ORDER, "Lower the order.")
    return symbols, found, checks.positive("concentration", concentration)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _predict(
    given: Prompt, concentration: Array, symbols: int, orders: tuple[int, ...], prefixes: bool
) -> Categorical:
    prompt = sanitize(given)[0]
    kept, known = keep(prompt), is_class(prompt.y, symbols)
    before = seen(prompt)[:-1]
    # The real steps, and then at least one that is no symbol, for the prediction of the next.
    steps = jnp.full(len(kept) + 1, -1).at[jnp.where(kept, before, len(kept))]
    y = steps.set(jnp.where(kept & known, prompt.y, -1).astype(int))

    counts = jnp.stack([_counts(y, symbols, order) for order in sorted(orders)], axis=1)
    counts = counts.astype(prompt.dtype) + concentration.astype(prompt.dtype)
    logs = jnp.log(counts / counts.sum(axis=2, keepdims=True))
    logits, rounding = _averaged(logs, y)

    rows = before[: len(given.x)] if prefixes else jnp.full(len(prompt.query), prompt.size)
    spoiled = totals((y < 0).astype(int))[rows] > 0
    found = Diagnostics(error_bound=rounding[rows], out_of_range=spoiled)
    return blanked(Categorical(logits[rows], found), ~spoiled)


def _counts(y: Int[Array, " n"], symbols: int, order: int) -> Int[Array, "n symbols"]:
    """For each step, how often each symbol came at the earlier steps that have the same history.

    A history that begins before the first step is filled with −1, and so equals no other.
    """
    place, hot = jnp.arange(len(y)), jax.nn.one_hot(y, symbols, dtype=int)
    if order == 0:
        return totals(hot)[:-1]
    history = jnp.pad(y, (order, 0), constant_values=-1)[jnp.arange(order)[:, None] + place[None]]
    by_history = jnp.lexsort(history)  # stable, so equal histories stay in the order of time
    history, sums = history[:, by_history], totals(hot[by_history])[:-1]
    is_new = (history != jnp.roll(history, 1, axis=1)).any(axis=0)
    first = jax.lax.cummax(jnp.where(is_new, place, 0))
    return jnp.zeros_like(sums).at[by_history].set(sums - sums[first])


def _averaged(logs: Float[Array, "n orders symbols"], y: Array) -> tuple[Array, Array]:
    """The log of the orders' mean by evidence, and a first-order bound on its rounding."""
    own = jnp.take_along_axis(logs, jnp.maximum(y, 0)[:, None, None], axis=2)[..., 0]
    # The highest order is never far behind the best, so the sums that matter stay small.
    weights = jax.nn.log_softmax(totals(own - own[:, -1:])[:-1])
    logits = jax.nn.logsumexp(weights[..., None] + logs, axis=1)
    drift = (4 + math.log2(len(y))) * totals(1 - own - own[:, -1:])[:-1]
    gaps = jnp.abs(jnp.exp(logs) - jnp.exp(logits)[:, None]).max(axis=2)
    rounding = epsilon(logs) * (4 + jnp.sum(jnp.exp(weights) * drift * gaps, axis=1))
    return logits, jax.lax.stop_gradient(rounding)
