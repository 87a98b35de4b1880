"""Refusing a prompt that is too large for a reference."""

import jax

from icljax._core import limits
from icljax._core.types import PyTree
from icljax.prompt import Prompt


def limited(
    job: str, function: jax.stages.Wrapped, prompt: Prompt, *arrays: PyTree, static: tuple = ()
) -> PyTree:
    """Calls a jitted `function(prompt, *arrays, *static)`, unless it is too much work or memory."""

    def describe() -> tuple[str, str]:
        return f"{job} on {len(prompt.x):,} points and {len(prompt.query):,} queries", "Use fewer."

    return limits.call_often(describe, function, (prompt, *arrays), *static)
