"""What a feed-forward step does to its hidden units."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def _reciprocal(hidden: Array) -> Array:
    """0 near 0, so that it and its derivative are always finite."""
    vanishing = jnp.abs(hidden) <= float(jnp.finfo(hidden.dtype).tiny) ** 0.5
    return jnp.where(vanishing, 0, 1 / jnp.where(vanishing, 1, hidden))


ELEMENTWISE: dict[str, Callable[[Array], Array]] = {
    # Unlike jax.nn.relu, maximum has slope ½ at 0, so relu(a) − relu(−a) keeps slope 1.
    "relu": lambda hidden: jnp.maximum(hidden, 0),
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "reciprocal": _reciprocal,
    "stop_gradient": jax.lax.stop_gradient,
}
NAMES = (*ELEMENTWISE, "softmax")


def activate(activation: str | Callable[[Array], Array], hidden: Array, axis: int) -> Array:
    """`axis` is the one along which the units lie."""
    if activation == "softmax":
        return jax.nn.softmax(hidden, axis)
    if isinstance(activation, str):
        return ELEMENTWISE[activation](hidden)
    units = jax.vmap(activation, 1 - axis, 0)(hidden)  # so that it cannot cross tokens
    if units.shape[1:] != (count := hidden.shape[axis],):
        raise ValueError(f"The activation took {count} units, and gave shape {units.shape[1:]}.")
    return jnp.moveaxis(units, 0, 1 - axis).astype(hidden.dtype)
