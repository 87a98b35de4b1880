"""The fast path "gram": puts a few rows in the place of a long context.

Suppose that a model's first blocks treat each token alone, and leave the context as a matrix S.
If all that follows is linear attention and skips, the context stays S times some matrix, and each
head's sum of key ⊗ value depends on it only through SᵀS. That is summed a block of rows at a time.

The later layers then run on a square matrix B, and multiply their keys by B⁻ᵀ·SᵀS·B⁻¹, which gives
the same sums. Any invertible B would do, so it needs no derivative. One with BᵀB near SᵀS keeps the
rounding errors as small as the plain pass's.

That holds only while the keys come from inducing features, which are whitened. A head that centres
timestamps, say, subtracts before it multiplies, and so keeps digits that SᵀS has lost.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core.gram import in_blocks, is_coarse, rough_factor
from icljax._core.linalg import solve_lower
from icljax.model import _loops
from icljax.model._layers import (
    Attention,
    Block,
    ImplicitLoop,
    InducingFeatures,
    Layer,
    Part,
    Sides,
    Skip,
)
from icljax.model._maps import State, touched, width
from icljax.model._optimise import liveness
from icljax.model._transformer import Transformer

if TYPE_CHECKING:
    from icljax.model._run import Pass

_L = TypeVar("_L", bound=Layer)
_SHORTEST = 256  # a shorter context is not worth the time to compile this


class Plan(NamedTuple):
    """How many of the model's parts treat each token alone, and the width of each register in S."""

    first: int
    columns: dict[str, int]


def plan(run: "Pass", model: Transformer) -> Plan | None:
    """For a bound model of which only the queries' rows are wanted. None if the path is no use."""
    parts, everything = model.blocks, frozenset(model.registers.names)
    mixing = [i for i, part in enumerate(parts) if _mixes(part)]
    if "gram" not in run.fast or run.points < _SHORTEST or model.bfloat16 or not mixing:
        return None
    first, last = mixing[0], mixing[-1]
    stages = [
        stage for block in _loops.blocks(parts[first : last + 1]) for stage in block._stages()
    ]
    if isinstance(parts[last], Block) and all(layer.keys == "self" for layer in stages[-1][1]):
        stages.pop()  # no token will read what this writes on the context
    if (
        any(norm or not all(map(_is_linear, layers)) for norm, layers in stages)
        or any(isinstance(part, ImplicitLoop) for part in parts)
        or any(layer._has_users_code for layer in _layers(parts, Layer))
    ):
        return None
    filled = model.embedding._filled(model.registers) | liveness.written(
        _loops.blocks(parts[:first])
    )

    def needed(context: frozenset[str], query: frozenset[str]) -> frozenset[str]:
        """The columns of S on which these registers depend."""
        wanted = {"context": context, "query": query}
        return liveness.plan(parts, wanted, everything)[first]["context"] & filled

    keys = touched(head.key for head in _layers(parts[first : last + 1], Attention))
    features = touched(layer.output for layer in _layers(parts[:first], InducingFeatures))
    if not needed(keys, frozenset()) <= features:
        return None
    live = needed(frozenset(), everything)
    columns = {name: width(model.registers[name]) for name in model.registers.names if name in live}
    return Plan(first, columns) if 0 < 2 * sum(columns.values()) <= run.points else None


def shortened(
    run: "Pass",
    model: Transformer,
    plan: Plan,
    stream: Sides,
    stops: Mapping[Part, _loops.Stop] | None = None,
) -> tuple["Pass", Sides]:
    """Runs the first parts. Returns the pass and the stream for the rest."""
    parts, size = model.blocks[: plan.first], sum(plan.columns.values())
    alone = run.replace(mask=None, size=None, points=size)
    fold = functools.partial(alone.fold, parts, stops=stops)
    after = fold({"query": stream["query"]})[0] if "query" in stream else {}
    if (context := stream.get("context")) is None:
        return alone, after

    def filled(state: State) -> State:
        like = next(iter(state.values()))
        zeros = jnp.zeros_like(like, shape=(len(like), model.registers.width))
        return model.registers._split(zeros) | state

    def rows(embedded: State) -> Array:
        state = fold({"context": filled(embedded)})[0]["context"]
        return jnp.hstack([state[name] for name in plan.columns])

    kept = jnp.arange(run.points) < (run.points if run.size is None else run.size)
    given = {
        name: context[name] for name in model.embedding._filled(model.registers) & context.keys()
    }
    factor = rough_factor(gram := in_blocks(rows, given, kept, size))  # it is Bᵀ
    if is_coarse(gram):
        metric = in_blocks(lambda block: solve_lower(factor, rows(block).T).T, given, kept, size)
    else:
        metric = solve_lower(factor, solve_lower(factor, gram).T)
    groups = jnp.split(factor.T, np.cumsum(list(plan.columns.values()))[:-1], axis=1)
    after["context"] = filled(dict(zip(plan.columns, groups, strict=True)))
    return alone.replace(metric=metric), after


def _layers(parts: Sequence[Part], kind: type[_L]) -> list[_L]:
    every = (layer for block in _loops.blocks(parts) for layer in block._layers())
    return [layer for layer in every if isinstance(layer, kind)]


def _mixes(part: Part) -> bool:
    return any(layer.keys != "self" for layer in _layers([part], Layer))


def _is_linear(layer: Layer) -> bool:
    if type(layer) is Attention:
        return layer.kind == "linear" and layer.keys == "context" and not layer.mean
    return type(layer) is Skip
