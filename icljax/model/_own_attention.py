"""A user's attention function, called so that every forward pass gives it the same view.

The function can tell a token's position only from its row. Context point j is row j, and every
query is row n, straight after the context, so that no query depends on the others.
"""

from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params

from icljax._core import limits
from icljax._core.scores import MAX_SCORES, map_blocks

_ROWS = 99_991  # a size that no other axis has
# These treat all the rows of an axis that they keep alike.
_ROW_WISE = """
abs add and atan2 broadcast_in_dim clamp convert_element_type copy cos div dot_general eq erf erfc
exp exp2 expm1 ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow
reduce_and reduce_max reduce_min reduce_or reduce_sum rsqrt select_n sign sin sqrt square squeeze
stop_gradient sub tanh transpose
""".split()  # noqa: SIM905


def attend(
    function: Callable, q: Array, k: Array, v: Array, visible: Array, position: int | None
) -> Array:
    """One head. Each row of q is at `position`, or if that is None, at its own index."""
    m, n = visible.shape
    job = f"An attention function of {m:,} tokens and {n:,} keys"
    limits.check_memory(job, m * n * q.dtype.itemsize, "The built-in kinds need less.")

    def call(q: Array, visible: Array) -> Array:
        out = function(q, k, v, mask=visible)
        if jnp.shape(out) != (len(q), v.shape[1]):
            raise ValueError(
                f"The attention function returned shape {jnp.shape(out)} for q, k and v of shapes "
                f"{q.shape}, {k.shape} and {v.shape}; expected {len(q), v.shape[1]}."
            )
        return out.astype(q.dtype)

    if position is None or not _may_read_positions(function, q, k, v):
        return call(q, visible)

    def last_row(q: Array, visible: Array) -> Array:
        return call(*(jnp.tile(a, (position + 1, 1)) for a in (q, visible)))[-1]

    most = max(1, MAX_SCORES // ((position + 1) * n))
    return map_blocks(jax.checkpoint(jax.vmap(last_row)), (q, visible), most)


def _may_read_positions(function: Callable, q: Array, k: Array, v: Array) -> bool:
    """False only if the function's operations are sure to treat every row of q alike."""
    rows = jax.ShapeDtypeStruct((_ROWS, q.shape[1]), q.dtype)
    mask = jax.ShapeDtypeStruct((_ROWS, len(k)), bool)
    program = jax.make_jaxpr(lambda q, k, v, mask: function(q, k, v, mask=mask))(rows, k, v, mask)
    return any(_positional(program.jaxpr))


def _positional(program: Jaxpr) -> Iterator[bool]:
    def has_rows(variables: Iterable[Var | Literal]) -> bool:
        return any(_ROWS in getattr(variable.aval, "shape", ()) for variable in variables)

    yield has_rows(program.constvars)
    for step in program.eqns:
        if step.primitive.name in ("jit", "custom_jvp_call"):
            for inner in jaxprs_in_params(step.params):
                yield from _positional(inner)
        elif has_rows([*step.invars, *step.outvars]):
            yield step.primitive.name not in _ROW_WISE or not has_rows(step.outvars)
