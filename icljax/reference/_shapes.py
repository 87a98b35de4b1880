"""The shapes of prompt that an estimator takes: vector labels, and no inputs."""

from collections.abc import Callable
from typing import TypeVar

import jax

from icljax._core import checks
from icljax._core.types import PyTree
from icljax.prompt import Prompt

_Result = TypeVar("_Result")


def each_output(function: Callable[[Prompt], _Result], prompt: Prompt, axis: PyTree = 1) -> _Result:
    """Applies a function of scalar labels to each output, and stacks its results along `axis`.

    Whatever does not depend on the labels, such as a factorisation, is computed only once.
    """
    if prompt.outputs == 1:
        return function(prompt)
    return jax.vmap(lambda y: function(prompt.replace(y=y)), -1, axis)(prompt.y)


def check_pairs(name: str, prompt: Prompt, vectors: bool = True) -> None:
    """Refuses a prompt with no inputs, and one with vector labels unless they are allowed."""
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if prompt.dim == 0:
        raise ValueError(
            f"{name} predicts from inputs, but the prompt has none (dim=0). Give the sequence some "
            "as x, such as the time of each step or the labels before it."
        )
    if prompt.outputs > 1 and not vectors:
        raise ValueError(
            f"{name} takes one number for each label, but y has shape {prompt.y.shape}. Call it on "
            "each output j, with prompt.replace(y=prompt.y[:, j])."
        )
