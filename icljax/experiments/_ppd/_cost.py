"""What a prediction costs, counted from the program that makes it."""

import math

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from icljax.experiments._report import Row
from icljax.model import Transformer, predict
from icljax.prompt import Prompt

_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "max", "min", "square", "integer_pow", "exp"}


def cost(model: Transformer, n: int) -> Row:
    """The stream's width, and the FLOPs for one query's moments from `n` points. Nothing runs."""
    prompt = Prompt(jnp.zeros((n, model.dim)), jnp.zeros(n), jnp.zeros((1, model.dim)))
    program = jax.make_jaxpr(moments)(model, prompt).jaxpr
    program, _ = dce_jaxpr(program, [True] * len(program.outvars))  # drops the diagnostics
    return {"width": model.registers.width, "flops": _flops(program)}


def moments(model: Transformer, prompt: Prompt) -> tuple[jax.Array, jax.Array]:
    out = predict(model, prompt)
    return out.mean, out.variance


def _flops(program: Jaxpr) -> int:
    """Two for each multiply-add of a product, and one for any other arithmetic on a number.

    XLA's own analysis counts a loop's body only once.
    """
    total = 0
    for step in program.eqns:
        name = step.primitive.name
        if name in ("while", "cond"):
            raise ValueError(f"The cost of a program with a {name} depends on its inputs.")
        shapes = [getattr(array.aval, "shape", ()) for array in (*step.invars, *step.outvars)]
        if name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            total += 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in summed)
        elif name == "reduce_sum":
            total += math.prod(shapes[0])
        elif name in _ELEMENTWISE:
            total += math.prod(shapes[-1])
        total += step.params.get("length", 1) * sum(map(_flops, jaxprs_in_params(step.params)))
    return total
