"""How labels and probabilities line up with a batch of predictions."""

import functools
import inspect
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import checks
from icljax._core.types import Numbers

Method = TypeVar("Method", bound=Callable)


def broadcasting(method: Method) -> Method:
    """Lets a method broadcast labels against queries, even if the user has turned that off."""

    @functools.wraps(method)
    def wrapped(*args: object, **kwargs: object) -> object:
        with jax.numpy_rank_promotion("allow"):
            return method(*args, **kwargs)

    return cast(Method, wrapped)


def compiled(method: Method) -> Method:
    """As `broadcasting`, and jitted, so that a call compiles one program and not dozens.

    Lists are converted and probabilities are checked first, while their values are known.
    """
    signature = inspect.signature(method)
    jitted = jax.jit(broadcasting(method), static_argnames=signature.parameters.keys() & {"clamp"})

    @functools.wraps(method)
    def wrapped(*args: object, **kwargs: object) -> object:
        given = signature.bind(*args, **kwargs).arguments
        if (p := checks.known(given.get("p", 0))) is not None and not np.all((p >= 0) & (p <= 1)):
            raise ValueError(f"p must lie between 0 and 1; got {given['p']}.")
        for name in given.keys() & {"y", "p", "best"}:
            given[name] = checks.real(name, given[name])
        return jitted(given.pop("self"), **given)

    return cast(Method, wrapped)


def labels(y: Numbers, like: Array, name: str = "y") -> Array:
    """Broadcasts `y` against the predictions."""
    y = checks.real(name, y)
    if y.shape == (*like.shape, 1) and like.size > 1:
        raise ValueError(
            f"{name} has shape {y.shape}, and the predictions {like.shape}, so it could be one "
            f"value per query or a grid. Pass {name}[..., 0], or broadcast the grid in full."
        )
    return _broadcast(name, y, like)


def probabilities(p: Numbers, like: Array) -> Array:
    return _broadcast("p", checks.real("p", p), like)


def _broadcast(name: str, value: Array, like: Array) -> Array:
    try:
        shape = np.broadcast_shapes(value.shape, like.shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {value.shape}, but the predictions have shape {like.shape}. "
            "Give one value, one per query, or a grid with the queries on its last axis."
        ) from None
    return jnp.broadcast_to(value.astype(like.dtype), shape)
