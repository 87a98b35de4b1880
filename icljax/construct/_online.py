"""Regression that learns as it reads, in one recurrent layer whose keys are x and values are y."""

from jax.typing import DTypeLike

from icljax._core import checks
from icljax._core.numerics import float_type
from icljax._core.types import Numbers
from icljax.model import (
    Block,
    DeltaAttention,
    Embedding,
    Registers,
    RidgeAttention,
    Tied,
    Transformer,
)


def online_sgd(
    dim: int,
    step_size: Numbers,
    decay: Numbers = 1.0,
    *,
    outputs: int = 1,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """One layer of the delta rule, which takes a step of gradient descent for each point."""
    dtype, embedding = float_type(dtype), Embedding(checks.integer("dim", dim), outputs=outputs)
    tied = {
        "step_size": checks.positive("step_size", step_size).astype(dtype),
        "decay": checks.share("decay", decay).astype(dtype),
    }
    r = Registers(x=dim, y=outputs, one=1, fit=outputs)
    gates = Tied("step_size") * r.one, Tied("decay") * r.one
    layer = DeltaAttention(r.x, r.x, r.y, r.fit, *gates, keys="earlier")
    return Transformer(r, embedding, Block(layer), r.fit, tied=tied, shared=True, constructed=True)


def online_ridge(
    dim: int,
    penalty: Numbers,
    decay: Numbers = 1.0,
    *,
    outputs: int = 1,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """One layer of ridge attention, which gives the exact fit to every prefix."""
    dtype, embedding = float_type(dtype), Embedding(checks.integer("dim", dim), outputs=outputs)
    tied = {
        "penalty": checks.positive("penalty", penalty).astype(dtype),
        "decay": checks.share("decay", decay).astype(dtype),
    }
    r = Registers(x=dim, y=outputs, one=1, fit=outputs)
    options: dict = {"decay": Tied("decay") * r.one, "penalty": Tied("penalty")}
    layer = RidgeAttention(r.x, r.x, r.y, r.fit, keys="earlier", **options)
    return Transformer(r, embedding, Block(layer), r.fit, tied=tied, shared=True, constructed=True)
