"""Compiling a reference, and refusing a prompt that is too large for it."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax

from icljax._core import limits
from icljax._core.types import PyTree
from icljax.prompt import Prompt

Function = TypeVar("Function", bound=Callable)


def limited(job: str, options: int = 0) -> Callable[[Function], Function]:
    """`jax.jit` for a function that takes a prompt. Its last `options` arguments are static."""

    def decorate(function: Function) -> Function:
        jitted = jax.jit(function, static_argnums=range(-options, 0))

        @functools.wraps(function)
        def call(*arguments: PyTree) -> PyTree:
            def describe() -> tuple[str, str]:
                prompt = next(each for each in arguments if isinstance(each, Prompt))
                sizes = f"{len(prompt.x):,} points and {len(prompt.query):,} queries"
                return f"{job} on {sizes}", "Use fewer."

            arrays = len(arguments) - options
            return limits.call_often(describe, jitted, arguments[:arrays], *arguments[arrays:])

        return cast(Function, call)

    return decorate
