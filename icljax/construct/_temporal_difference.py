"""TD(0) at every position, in one causal pass.

A first head copies the previous token's features and reward. Token t then holds the transition that
led to it, (φₜ₋₁, rₜ₋₁, φₜ), and so does a query. Each token also holds weights w of its own, which
it fits to the transitions up to itself. A transition's error is a dot product of a query and a key,

    rᵢ₋₁ + discount·w·φᵢ − w·φᵢ₋₁ = ⟨(w, 1), (discount·φᵢ − φᵢ₋₁, rᵢ₋₁)⟩,

so a step is linear attention with the value φᵢ₋₁. One head takes the tokens before, and another the
token itself. The first token has no transition, and its value is 0.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from icljax._core import checks
from icljax._core.numerics import float_type, matmul
from icljax._core.types import Numbers
from icljax.construct._lags import copy_lags
from icljax.distributions import Diagnostics, Prediction
from icljax.model import (
    Attention,
    Block,
    Embedding,
    FeedForward,
    Loop,
    PerLayer,
    Registers,
    State,
    Target,
    Tied,
    Transformer,
    concat,
)
from icljax.prompt import Prompt, keep
from icljax.reference import Transitions, step_sizes


def temporal_difference(
    dim: int,
    steps: int,
    discount: Numbers = 0.9,
    step_size: Numbers = 0.5,
    max_context: int | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A causal transformer that takes a step of TD(0) in each layer of linear attention.

    It follows Wang et al. (arXiv 2405.13861), and equals `reference.temporal_difference` with as
    many steps. That function describes the prompt. There are two more layers: the first makes
    transitions of neighbouring tokens, by a softmax head with relative positions and a division,
    and the last forms w·φ. The weights w are in the register `w`.

    The `error_bound` is on the distance from the steps' fixed point, and is infinite until the
    transitions determine that. Steps that have made the residual longer are flagged `diverged`.

    Args:
        dim: How many features a state has.
        steps: How many steps it takes.
        discount: From 0 to 1.
        step_size: One number, or one for each step. The default suits features of length 1 or so.
        max_context: The longest trajectory that it will take. The weights do not depend on it.
        dtype: Of the weights.

    >>> model = icl.construct.temporal_difference(dim=2, steps=2, discount=0.5)
    >>> prompt = icl.Prompt.sequence([1, 0, 2], x=[[1, 0], [0, 1], [1, 1], [1, 0]])
    >>> out = icl.predict(model, prompt)
    >>> print(f"{out.mean[0]:.4f} {out.diagnostics.error_bound[0]:.3f}")
    0.8472 0.708
    """
    dim, dtype = checks.integer("dim", dim), float_type(dtype)
    discount = checks.share("discount", discount).astype(dtype)
    tied = {"discount": discount, "step_size": step_sizes(step_size, steps, dtype)}
    r = Registers(x=dim, y=1, one=1, last_x=dim, last_y=1, count=1, share=dim, w=dim, value=1)

    pair = copy_lags(r, concat(r.x, r.y), concat(r.last_x, r.last_y), 1, dtype)
    count = Attention(r.one, r.one, r.one, r.count, keys="earlier")
    start = Block([pair, count], (), FeedForward(r.count, r.share, "reciprocal", gate=r.last_x))

    query, key = concat(r.w, r.one), concat(Tied("discount") * r.x - r.last_x, r.last_y)
    to_w = PerLayer("step_size") * r.w
    earlier = Attention(query, key, r.last_x, to_w, keys="earlier", mean=True)
    own = Attention(query, key, r.share, to_w, keys="self")
    value = Attention(r.w, r.x, r.one, r.value, keys="self")
    return Transformer(
        r,
        Embedding(dim, max_context=max_context),
        [start, Loop(Block([earlier, own]), steps), Block(value)],
        r.value,
        tied=tied,
        shared=True,
        target=FixedPoint(discount),
    )


class FixedPoint(Target, tag="target.temporal_difference"):
    """Measures the distance from TD(0)'s fixed point, and the residual of the register `w`."""

    discount: Array

    def diagnose(self, prompt: Prompt, context: State, query: State, readout: Array) -> Diagnostics:
        means = Transitions(*(a[0] for a in Transitions.of(self.discount, prompt, False)))
        return _judge(means, prompt.query[0], query["w"], readout[0])

    def compare_prefixes(
        self, prompt: Prompt, prediction: Prediction, context: State, queries: State
    ) -> Diagnostics:
        means = Transitions.of(self.discount, prompt, True)
        found = jax.vmap(_judge)(means, prompt.x, queries["w"], prediction.mean)
        return found.replace(empty=jnp.cumsum(keep(prompt)) <= 1)


def _judge(means: Transitions, state: Array, w: Array, value: Array) -> Diagnostics:
    exact, rounding = means.limit(state)
    assert rounding.error_bound is not None
    bound = jnp.abs(value - matmul(state, exact)) + rounding.error_bound
    return means.progress(w).replace(error_bound=bound)
