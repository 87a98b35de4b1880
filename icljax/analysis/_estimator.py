"""Anything that predicts, as one kind of object."""

from collections.abc import Callable
from typing import Any

import jax

from icljax import _checks
from icljax._pytree import Pytree, static
from icljax.distributions import Point
from icljax.model import Transformer, predict
from icljax.prompt import Prompt


class Estimator(Pytree):
    """A pytree that maps a prompt to a prediction, so that `jit` can take it as an argument."""

    function: Callable = static()
    arguments: tuple

    def __call__(self, prompt: Prompt) -> Any:
        out = self.function(*self.arguments, prompt)
        if hasattr(out, "ok"):
            return out
        shape = prompt.query.shape
        return Point(_checks.column("The model's result", out, shape[:-1], f"query is {shape}"))


def as_estimator(model: Any) -> Estimator:
    """Accepts a `Transformer`, or a function of a prompt that returns a prediction or means."""
    if isinstance(model, Estimator):
        return model
    if isinstance(model, Transformer):
        return Estimator(predict, (model,))
    if not callable(model):
        raise ValueError(
            f"model must be a Transformer or a function of a prompt; got {type(model).__name__}."
        )
    # A new wrapper each time: the function may read variables that have changed since a trace.
    if jax.tree_util.all_leaves([model]):
        return Estimator(lambda prompt: model(prompt), ())
    return Estimator(lambda function, prompt: function(prompt), (model,))
