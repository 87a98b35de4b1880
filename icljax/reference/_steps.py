"""What the estimators that run along a sequence share."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax.distributions import Diagnostics, Prediction, blanked, gathered
from icljax.prompt import Prompt, keep, sanitize, sanitize_prefixes

P = TypeVar("P", bound=Prediction)


def sanitized(prompt: Prompt, prefixes: bool) -> tuple[Prompt, Bool[Array, " m"]]:
    """A prompt that is safe to compute with, and which predictions rest only on finite numbers."""
    if prefixes:
        return sanitize_prefixes(prompt)
    prompt, finite = sanitize(prompt)
    return prompt, finite & jnp.isfinite(prompt.x).all() & jnp.isfinite(prompt.y).all()


def finished(out: P, given: Prompt, finite: Bool[Array, " m"], prefixes: bool) -> P:
    """The prediction for the prompt as it was given: NaN where not `finite`, and not on padding."""
    out = blanked(out, finite)
    if prefixes:
        out = jax.tree.map(lambda rows: rows[: len(given.x)], out)
    padding = Diagnostics(empty=~keep(given) if prefixes else None)
    out._set(diagnostics=gathered(out.diagnostics, padding, shape=out.mean.shape))
    return out


def seen(prompt: Prompt) -> Array:
    """How many steps come before each step, and then before the query. Padding does not count."""
    return jnp.cumsum(jnp.append(False, keep(prompt)))


def lags(
    prompt: Prompt, values: Float[Array, "n k"], order: int, recent: Array | None = None
) -> Float[Array, "steps width"]:
    """For each step and then the query, the last `order` rows before it, the latest first.

    Padding is passed over. The rows from before the first step are `recent`, or else zeros.
    """
    recent = jnp.zeros_like(values, shape=(order, values.shape[1])) if recent is None else recent
    real = values[jnp.argsort(~keep(prompt), stable=True)]
    back = seen(prompt)[:, None] + jnp.arange(order)[None, ::-1]
    return jax.lax.collapse(jnp.vstack([recent[::-1], real])[back], 1)


def totals(terms: Array) -> Array:
    """The sum of the rows before each row, and then the sum of them all."""
    return jnp.cumsum(jnp.concatenate([jnp.zeros_like(terms[:1]), terms]), axis=0)
