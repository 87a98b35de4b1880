"""Answering more from one pass over a context: later queries, and every prefix."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from icljax._core import checks, limits
from icljax._core.pytree import Pytree
from icljax._core.scores import Columns
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Gaussian, JointGaussian, Prediction, gathered
from icljax.model import _arithmetic, _loops
from icljax.model._layers import Attention, Block
from icljax.model._maps import State
from icljax.model._padding import check_padding
from icljax.model._predict import (
    check_arguments,
    conclude,
    diagnose_each,
    embed,
    finish,
    looks_inside,
    predict,
    prepare,
    read_out,
    unguided,
)
from icljax.model._run import (
    Memory,
    ScoreCache,
    Settings,
    fitted,
    keys_and_values,
    normed,
    run_block,
)
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.prompt import Prompt, keep, sanitize


class Encoded(Pytree):
    """A context that a model has read: the keys and values of every layer. See `encode`."""

    model: Transformer
    prompt: Prompt
    memory: tuple
    context: State | None = None

    def predict(self, query: Numbers) -> Any:  # noqa: ANN401
        """What `icljax.predict` gives for these queries, without reading the context again."""
        query = checks.real("query", query).astype(self.prompt.dtype)
        prompt = self.prompt.replace(query=query)
        return limits.call_often(
            lambda: _arithmetic.job(self.model, prompt), _answer, (self, prompt)
        )


def encode(model: Transformer, prompt: Prompt) -> Encoded:
    """Reads a prompt's context once, for many later queries. The prompt's own are ignored.

    >>> model = icl.init(jax.random.key(0), dim=1, width=16, depth=2)
    >>> encoded = icl.encode(model, icl.Prompt([0, 1, 2], [1, 0, 1], query=[]))
    >>> encoded.predict(jnp.linspace(0, 2, 50)).mean.shape
    (50,)
    """
    check_arguments(model, prompt)
    if not model.shared:
        raise ValueError(
            "This model gives each query a sequence of its own, so there is no context to keep. "
            "Pass all the queries to predict, which shares what work it can."
        )
    return Encoded(model, *_arithmetic.call(_encode, model, prompt))


def predict_prefixes(model: Transformer | Callable, prompt: Prompt) -> Any:  # noqa: ANN401
    """Predicts each context label from the points before it, in one compiled program.

    A causal model takes one pass. Any other model, or a function of a prompt, runs once for each
    point with the later ones masked, and so does a target that judges a causal one. A function
    whose answer that padding changes is refused. The result has one entry per context point, and
    the prompt's queries are ignored. `ok` is false on padding, and at the first point unless the
    model has a prior to give.

    >>> model = icl.init(jax.random.key(0), dim=1, width=16, depth=2, causal=True)
    >>> print(icl.predict_prefixes(model, icl.Prompt([0, 1, 2], [1, 0, 1], query=[])).ok)
    [False  True  True]
    """
    if callable(model):
        checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
        job = f"Predicting each of {len(prompt.x):,} points from those before it"
        each = jax.jit(functools.partial(_point_by_point, model))
        out = limits.call(job, "Use fewer points.", each, prompt)
        _check_function(model, prompt)  # only now, when it is known not to be too large
        return out
    check_arguments(model, prompt)
    return _arithmetic.call(_predict_prefixes, model, prompt)


def is_causal(model: Transformer) -> bool:
    """Whether no token of a bound model depends on a later one."""
    heads = [head for block in distinct_blocks(model) for head in block.attention]
    return (
        model.shared
        and not model.embedding.center
        and all(h.keys in ("causal", "self") for h in heads)
    )


@jax.jit
def _encode(model: Transformer, prompt: Prompt) -> tuple[Prompt, tuple, State]:
    prompt, _ = sanitize(prompt.replace(query=prompt.query[:0]))
    model = fitted(prepare(model, prompt, roll=True), prompt)
    memory, context = _remember(model, prompt)
    return prompt, memory, context if looks_inside(model) else {}


@jax.jit
def _answer(encoded: Encoded, prompt: Prompt) -> Prediction:
    prompt, finite = sanitize(prompt)
    model = fitted(prepare(encoded.model, prompt, roll=True), prompt)

    def visible(_: Attention, k: Array, values: Columns) -> Memory:
        return Memory(k, values, prompt.mask, position=len(prompt.x))

    queries = _recall(model, embed(model, prompt)[1], encoded.memory, visible)
    readouts = read_out(model, queries, prompt)
    found = diagnose_each(model, prompt, encoded.context or {}, queries, readouts)
    return conclude(model, prompt, readouts, finite, found)


@jax.jit
def _predict_prefixes(model: Transformer, prompt: Prompt) -> Prediction:
    if not is_causal(prepare(model, prompt, roll=True)):
        return _point_by_point(model, prompt)
    n, judged = len(prompt.x), model.target and _point_by_point(model, prompt).diagnostics
    prompt, _ = sanitize(prompt)
    prompt, model = prompt.replace(query=prompt.x), prepare(model, prompt, roll=True)

    def delayed(array: Array) -> Array:  # row i then sees, causally, the keys before i
        return jnp.concatenate([jnp.zeros_like(array[:1]), array[:-1]])

    visible = delayed(keep(prompt))

    def earlier(head: Attention, k: Array, values: Columns) -> Memory:
        if callable(head.kind):  # it may read positions, so the keys stay where they are
            return Memory(k, values, keep(prompt), causal="strict")
        return Memory(delayed(k), tuple(map(delayed, values)), visible, causal=True)

    queries = embed(model, prompt, prefixes=True)[1]
    queries = _recall(model, queries, _remember(model, prompt)[0], earlier)
    empty = ((jnp.cumsum(visible) == 0) | ~keep(prompt))[:n]
    outputs = read_out(model, queries, prompt)[:n]
    far = model.embedding._out_of_range(model.registers, model.head, prompt, prefixes=True)
    diagnostics = Diagnostics(empty=empty, out_of_range=None if far is None else far[:n])
    out = finish(model, outputs, jnp.ones_like(empty), diagnostics)
    judged = judged or unguided(model, prompt, out, prefixes=True)
    out._set(diagnostics=gathered(out.diagnostics, judged, shape=empty.shape))
    return out


def _check_function(function: Callable, prompt: Prompt) -> None:
    """Tries it on the first half of the context, padded as `_point_by_point` pads it."""

    def answer(_: None, half: Prompt) -> Prediction:
        return predict(function, _cleared(half))

    n = len(prompt.x)
    if n > 1:
        half = sanitize(prompt)[0]
        half._set(query=half.x[-1:], mask=np.arange(n) < n // 2)
        check_padding("The function's prediction", answer, None, half)


def _cleared(prompt: Prompt) -> Prompt:
    """With zeros for padding, so that no function can see the hidden labels."""
    mask = keep(prompt)
    return prompt.replace(x=jnp.where(mask[:, None], prompt.x, 0), y=jnp.where(mask, prompt.y, 0))


def _point_by_point(model: Transformer | Callable, prompt: Prompt) -> Prediction:
    rows, (prompt, _) = jnp.arange(len(prompt.x)), sanitize(prompt)
    kept = keep(prompt)

    def one(row: Array) -> Prediction:
        mask = kept & (jnp.arange(len(kept)) < row)
        out = predict(model, _cleared(Prompt(prompt.x, prompt.y, prompt.x[row, None], mask)))
        if isinstance(out, JointGaussian):
            out = Gaussian(out.mean, out.variance, out.diagnostics)
        out._set(diagnostics=gathered(out.diagnostics, Diagnostics(empty=~kept[row]), shape=(1,)))
        return out

    def joined(stacked: Array) -> Array:
        """What has no axis of queries, such as edges, is the same for every point."""
        return stacked[:, 0] if stacked.shape[1:2] == (1,) else stacked[0]

    return jax.tree.map(joined, jax.lax.map(one, rows))


def _remember(model: Transformer, prompt: Prompt) -> tuple[tuple, State]:
    """Every layer's keys and values, laid out by `_loops.fold`, and the context's last layer."""
    settings = Settings(model.registers, model.remat)

    def step(block: Block, context: State, _: None) -> tuple[State, list]:
        seen = normed(block.attention_norm, model.registers, context)
        rows = run_block(block, settings, {"context": context}, ScoreCache(prompt.mask))
        return rows["context"], [keys_and_values(head, seen) for head in block.attention]

    context = embed(model, prompt)[0]
    with _arithmetic.of(model):
        context, memory = _loops.fold(step, model.blocks, context)
    return memory, context


def _recall(
    model: Transformer,
    queries: State,
    memory: tuple,
    visible: Callable[[Attention, Array, Columns], Memory],
) -> State:
    """The queries' last layer. `visible` says what they see of a head's keys and values."""
    settings = Settings(model.registers, model.remat)

    def step(block: Block, queries: State, kept: list) -> tuple[State, None]:
        heads = [visible(head, *found) for head, found in zip(block.attention, kept, strict=True)]
        rows = run_block(block, settings, {"query": queries}, ScoreCache(None), memory=heads)
        return rows["query"], None

    with _arithmetic.of(model):
        return _loops.fold(step, model.blocks, queries, memory)[0]
