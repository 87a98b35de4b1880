"""A user's function of a prompt, in the place of a model."""

import copy
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from icljax._core import checks
from icljax._core.types import PyTree
from icljax.distributions import (
    Diagnostics,
    Gaussian,
    JointGaussian,
    Point,
    Prediction,
    gathered,
    joined,
)
from icljax.model._networks import as_network
from icljax.prompt import Prompt, cleared, keep, label_shape, sanitize


def call(function: Callable, prompt: Prompt) -> PyTree:
    try:
        return _by_position(function)(prompt)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            "A function of a prompt runs under jax.jit here, so it cannot use NumPy or branch on "
            "the data. Write it in jax.numpy, or wrap it in jax.pure_callback."
        ) from error


def prediction(function: Callable, prompt: Prompt) -> Prediction:
    """What the function returns, or a `Point` if that is an array of means."""
    out, shape = call(function, prompt), prompt.query.shape
    if hasattr(out, "ok"):
        return out
    return _point(out, shape[:-1] + label_shape(prompt), f"query is {shape}")


def at_prefixes(function: Callable, prompt: Prompt) -> Prediction:
    """The function's prediction of each point from those before it."""
    if not takes_prefixes(function):
        return point_by_point(functools.partial(prediction, function), prompt)
    out = call(functools.partial(function, prefixes=True), prompt)
    out = copy.copy(out) if hasattr(out, "ok") else _point(out, prompt.y.shape, "prefixes=True")
    if out.mean.shape != prompt.y.shape:
        raise ValueError(
            "With prefixes=True, a function must predict every point of the context, in shape "
            f"{prompt.y.shape}; got {out.mean.shape}."
        )
    padding = Diagnostics(empty=~keep(prompt))
    out._set(diagnostics=gathered(out.diagnostics, padding, shape=prompt.y.shape))
    return out


def takes_prefixes(function: Callable) -> bool:
    """Whether it has a parameter `prefixes`, and so can predict every point in one call.

    A wrapper such as `jax.jit` shows the parameters of what it wraps, but may not pass them on.
    """
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    wraps = hasattr(inner, "__wrapped__")
    return not wraps and "prefixes" in inspect.signature(function).parameters


def point_by_point(
    predict: Callable[[Prompt], Prediction], prompt: Prompt, start: int = 0
) -> Prediction:
    """Calls `predict` for each point from `start`, with it as the query and later ones masked."""
    rows, (prompt, _) = jnp.arange(start, len(prompt.x)), sanitize(prompt)
    kept, shape = keep(prompt), (1, *label_shape(prompt))

    def one(row: Array) -> Prediction:
        mask = kept & (jnp.arange(len(kept)) < row)
        out = predict(cleared(prompt.replace(query=prompt.x[row, None], mask=mask)))
        if isinstance(out, JointGaussian):
            out = Gaussian(out.mean, out.variance, out.diagnostics)
        out._set(diagnostics=gathered(out.diagnostics, Diagnostics(empty=~kept[row]), shape=shape))
        return out

    return joined(jax.lax.map(one, rows))


def _point(means: PyTree, shape: tuple[int, ...], reason: str) -> Point:
    return Point(checks.column("The model's result", means, shape, reason))


def as_pytree(model: PyTree) -> PyTree:
    """Lets `jit` take a function or a module as an argument. Anything else is left as it is."""
    if not callable(model := as_network(model)) or not jax.tree_util.all_leaves([model]):
        return model
    # A new wrapper each time: the function may read variables that have changed since a trace.
    function = _by_position(model)
    if takes_prefixes(function):
        return Partial(lambda prompt, prefixes=False: function(prompt, prefixes=prefixes))
    return Partial(lambda *arguments, **keywords: function(*arguments, **keywords))


def _by_position(function: Callable) -> Callable:
    """In `partial(reference.gp, kernel, noise=0.2)`, the prompt has become keyword-only."""
    if isinstance(function, functools.partial) and function.keywords:
        parameter = inspect.signature(function).parameters.get("prompt")
        if parameter is not None and parameter.kind is parameter.KEYWORD_ONLY:
            if takes_prefixes(function):
                usual = function.keywords.get("prefixes", False)
                return lambda prompt, prefixes=usual: function(prompt=prompt, prefixes=prefixes)
            return lambda prompt: function(prompt=prompt)
    return function
