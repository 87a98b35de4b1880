"""Heads that copy from the tokens just before."""

import jax.numpy as jnp
import numpy as np

from icljax.model import Map, Registers, RelativeAttention

_SURE = 1000.0  # exp(−1000) is exactly 0, in float64 too


def copy_lags(
    r: Registers, value: Map, output: Map, order: int, dtype: np.dtype
) -> RelativeAttention:
    """Writes the `value` of each of the last `order` tokens side by side, the latest first.

    Head h has a large bias for the key h + 1 tokens back, and a very negative one for the others.
    If there is no such key, its self weight takes all the attention, and it writes 0.
    """
    bias = _SURE * (2 * jnp.eye(order, order + 2, 1, dtype) - 1)
    nothing, one = r.one.times(0).tile(order), jnp.ones((), dtype)
    options: dict = {"keys": "earlier", "heads": order, "self_weight": one, "bias": bias}
    return RelativeAttention(nothing, r.one.tile(order), value.tile(order), output, **options)
