"""A user's attention function, called so that every forward pass gives it the same view.

The function can tell a token's position only from its row. The context's points are the first rows,
ahead of any padding, and every query is the row after them, so that no query depends on the others.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from icljax._core import limits
from icljax._core.scores import MAX_SCORES, map_blocks
from icljax.model._padding import check_attention

Causal: TypeAlias = bool | str  # "strict" hides a row's own key too
_CALLS = ("jit", "custom_jvp_call")
# These treat all the rows of an axis that they keep alike.
_ROW_WISE = """
abs add and atan2 broadcast_in_dim clamp convert_element_type copy cos div dot_general eq erf erfc
exp exp2 expm1 ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow
reduce_and reduce_max reduce_min reduce_or reduce_sum rsqrt select_n sign sin sqrt square squeeze
stop_gradient sub tanh transpose
""".split()  # noqa: SIM905


def attend(
    function: Callable,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    causal: Causal,
    context: int | None,
) -> Array:
    """One head. q holds the context's rows, or queries that follow a `context` of that many."""
    m, n = len(q), len(k)
    job = f"An attention function of {m:,} tokens and {n:,} keys"
    limits.check_memory(job, m * n * q.dtype.itemsize, "The built-in kinds need less.")
    if mask is not None or causal == "strict":
        check_attention(function, k.shape[1], v.shape[1], q.dtype, bool(causal))
    kept, positional = (
        jnp.ones(n, bool) if mask is None else mask,
        _may_read_positions(function, q, k, v),
    )
    if positional:
        order = jnp.argsort(~kept, stable=True)
        k, v, kept = k[order], v[order], kept[order]

    def call(q: Array) -> Array:
        visible = jnp.broadcast_to(kept[None], (len(q), n))
        out = function(
            q, k, v, mask=jnp.tril(visible, -(causal == "strict")) if causal else visible
        )
        if jnp.shape(out) != (len(q), v.shape[1]):
            raise ValueError(
                f"The attention function returned shape {jnp.shape(out)} for q, k and v of shapes "
                f"{q.shape}, {k.shape} and {v.shape}; expected {len(q), v.shape[1]}."
            )
        return out.astype(q.dtype)

    if positional and context is not None:
        row = context - (~kept).sum()

        def alone(query: Array) -> Array:
            return call(jnp.tile(query[None], (context + 1, 1)))[row]

        most = max(1, MAX_SCORES // ((context + 1) * n))
        return map_blocks(jax.checkpoint(jax.vmap(alone)), (q,), most)
    if not positional or mask is None or m > n:
        return call(q)
    rows = jnp.argsort(~mask[:m], stable=True)
    return call(q[rows])[jnp.argsort(rows)]


def _may_read_positions(function: Callable, q: Array, k: Array, v: Array) -> bool:
    """False only if the function's operations are sure to treat any number of rows alike."""

    def literals(rows: int) -> list[str] | None:
        shapes = (((rows, q.shape[1]), q.dtype), ((rows, len(k)), bool))
        queries, mask = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
        program = jax.make_jaxpr(lambda q, k, v, m: function(q, k, v, mask=m))(queries, k, v, mask)
        programs = list(_programs(program.jaxpr))
        steps = [
            step for each in programs for step in each.eqns if step.primitive.name not in _CALLS
        ]
        constants = [variable for each in programs for variable in each.constvars]
        if _has(rows, constants) or any(_is_positional(step, rows) for step in steps):
            return None
        return [
            str(v.val) for p in programs for s in p.eqns for v in s.invars if isinstance(v, Literal)
        ]

    sizes = [rows for rows in (37, 41, 43, 47, 53) if rows not in (*k.shape, v.shape[1])]
    first = literals(sizes[0])
    return first is None or first != literals(sizes[1])


def _programs(program: Jaxpr) -> Iterator[Jaxpr]:
    yield program
    for step in program.eqns:
        for inner in jaxprs_in_params(step.params) if step.primitive.name in _CALLS else ():
            yield from _programs(inner)


def _is_positional(step: JaxprEqn, rows: int) -> bool:
    """Whether it makes the rows' axis from nothing, or does anything else to it that could tell."""
    if not _has(rows, [*step.invars, *step.outvars]):
        return False
    return step.primitive.name not in _ROW_WISE or not _has(rows, step.outvars)


def _has(rows: int, variables: Iterable[Var | Literal]) -> bool:
    return any(rows in getattr(variable.aval, "shape", ()) for variable in variables)
