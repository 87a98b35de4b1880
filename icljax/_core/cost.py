"""Estimates what a traced program will cost, from the shapes in it.

XLA's own estimate would not do, because it counts the body of a loop only once.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# Costs are in operations of a large matrix product. On a CPU, an elementwise step on one number
# takes as long as about 8 of those, and fetching one number for a product as long as about 64.
_ELEMENT, _FETCH = 8, 64
# Operations for each entry of the matrix and each of its columns.
_FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 4, "eigh": 9, "svd": 20}
_READS_A_PART = ("slice", "dynamic_slice", "gather")
_WRITES_A_PART = ("dynamic_update_slice", "scatter", "move_row")


class Cost(NamedTuple):
    """An estimate of the work, and a lower bound on the memory.

    Attributes:
        operations: Summed over every turn of a scan. The body of a while loop counts once.
        bytes: The largest result of a product, a factorisation or a loop. The compiler must hold
            those whole, and may fuse the others away.
        products: The multiplications and additions of its linear algebra alone, counted as
            `operations` are.
    """

    operations: float = 0
    bytes: int = 0
    products: float = 0


def of(program: Jaxpr) -> Cost:
    operations, sizes, products = zip(Cost(), *map(_step, program.eqns), strict=True)
    return Cost(sum(operations), max(sizes), sum(products))


@functools.lru_cache(32)
def live(program: Jaxpr) -> Cost:
    """The cost without the steps that no result depends on, which the compiler drops too."""
    return of(dce_jaxpr(program, [True] * len(program.outvars))[0])


def _step(step: JaxprEqn) -> Cost:
    name, operands, results = step.primitive.name, _sizes(step.invars), _sizes(step.outvars)
    if inner := [of(program) for program in jaxprs_in_params(step.params)]:
        cost = max(inner)  # the dearest branch, or a loop's body
        held = _bytes(step.outvars) if name == "scan" else 0
        turns = _turns(step)
        return Cost(turns * cost.operations, max(cost.bytes, held), turns * cost.products)
    if products := _products(step):
        return Cost(products + _FETCH * sum(operands + results), _bytes(step.outvars), products)
    if name.startswith(_WRITES_A_PART):
        return Cost(_ELEMENT * sum(operands[1:]))
    return Cost(_ELEMENT * max(results if name in _READS_A_PART else operands + results, default=0))


def _turns(step: JaxprEqn) -> int:
    """How often a step runs the program inside it, as far as its shapes say."""
    if step.primitive.name == "pallas_call":
        return math.prod(size for size in step.params["grid_mapping"].grid if isinstance(size, int))
    return step.params["length"] if step.primitive.name == "scan" else 1


def _products(step: JaxprEqn) -> float:
    """The multiplications and additions of a step of linear algebra, and 0 for any other."""
    name, shapes = step.primitive.name, [_shape(operand) for operand in step.invars]
    if name == "dot_general":
        (summed, _), _ = step.params["dimension_numbers"]
        return 2 * sum(_sizes(step.outvars)) * math.prod(shapes[0][axis] for axis in summed)
    if name.startswith("dot_product_attention"):  # cuDNN's, on (..., tokens, heads, columns)
        return 4 * math.prod(shapes[0]) * shapes[1][-3]
    if name == "triangular_solve":
        return math.prod(shapes[1]) * shapes[0][-1]
    if name in _FACTORISATIONS:
        return _FACTORISATIONS[name] * math.prod(shapes[0]) * min(shapes[0][-2:])
    return 0


def _shape(variable: Var | Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _sizes(variables: Iterable[Var | Literal]) -> list[int]:
    return [math.prod(_shape(variable)) for variable in variables]


def _bytes(variables: Iterable[Var]) -> int:
    return sum(v.aval.size * v.aval.dtype.itemsize for v in variables)  # type: ignore[attr-defined]
