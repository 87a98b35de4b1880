"""Answering more from one pass over a context: later queries, and every prefix."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from icljax._core import checks
from icljax._core.pytree import Pytree
from icljax._core.scores import Columns
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Prediction
from icljax.model._layers import Attention
from icljax.model._maps import State
from icljax.model._predict import (
    check_arguments,
    conclude,
    diagnose_each,
    embed,
    finish,
    looks_inside,
    prepare,
    read_out,
)
from icljax.model._run import Memory, ScoreCache, Settings, keys_and_values, normed, run_block
from icljax.model._transformer import Transformer, distinct_blocks, layers
from icljax.prompt import Prompt, keep, sanitize


class Encoded(Pytree):
    """A context that a model has read: the keys and values of every layer. See `encode`."""

    model: Transformer
    prompt: Prompt
    memory: tuple[tuple[tuple[Array, Columns], ...], ...]
    context: State | None = None

    def predict(self, query: Numbers) -> Any:  # noqa: ANN401
        """What `icljax.predict` gives for these queries, without reading the context again."""
        query = checks.real("query", query).astype(self.prompt.dtype)
        return _answer(self, self.prompt.replace(query=query))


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
    return Encoded(model, *_encode(model, prompt))


def predict_prefixes(model: Transformer, prompt: Prompt) -> Any:  # noqa: ANN401
    """Predicts each context label from the points before it, all in one pass.

    The model must be causal. The result has one entry per context point, and the prompt's
    queries are ignored. `ok` is false for the first point, which has no context, and padding. A
    target is not consulted.

    >>> model = icl.init(jax.random.key(0), dim=1, width=16, depth=2, causal=True)
    >>> print(icl.predict_prefixes(model, icl.Prompt([0, 1, 2], [1, 0, 1], query=[])).ok)
    [False  True  True]
    """
    check_arguments(model, prompt)
    return _predict_prefixes(model, prompt)


def is_causal(model: Transformer) -> bool:
    """Whether no token of a bound model depends on a later one."""
    heads = [head for block in distinct_blocks(model) for head in block.attention]
    return model.shared and not model.embedding.center and all(h.keys == "causal" for h in heads)


@jax.jit
def _encode(model: Transformer, prompt: Prompt) -> tuple[Prompt, tuple, State]:
    prompt, _ = sanitize(prompt.replace(query=prompt.query[:0]))
    memory, context = _remember(prepare(model, prompt), prompt)
    return prompt, memory, context if looks_inside(model) else {}


@jax.jit
def _answer(encoded: Encoded, prompt: Prompt) -> Prediction:
    prompt, finite = sanitize(prompt)
    model = prepare(encoded.model, prompt)
    n = len(prompt.x)
    memory = [[Memory(k, v, prompt.mask, position=n) for k, v in heads] for heads in encoded.memory]
    readouts = _recall(model, prompt, memory)
    found = diagnose_each(model, prompt, encoded.context or {}, readouts)
    return conclude(model, prompt, readouts, finite, found)


@jax.jit
def _predict_prefixes(model: Transformer, prompt: Prompt) -> Prediction:
    n = len(prompt.x)
    prompt, _ = sanitize(prompt)
    prompt, model = prompt.replace(query=prompt.x), prepare(model, prompt)
    if not is_causal(model):
        raise ValueError("Predicting at every prefix needs a model from init(..., causal=True).")

    def delayed(array: Array) -> Array:  # row i then sees, causally, the keys before i
        return jnp.concatenate([jnp.zeros_like(array[:1]), array[:-1]])

    visible = delayed(keep(prompt))

    def earlier(head: Attention, k: Array, values: Columns) -> Memory:
        if callable(head.kind):  # it may read positions, so the keys stay where they are
            return Memory(k, values, keep(prompt), causal="strict")
        return Memory(delayed(k), tuple(map(delayed, values)), visible, causal=True)

    memory = [
        [earlier(head, *found) for head, found in zip(block.attention, heads, strict=True)]
        for block, heads in zip(layers(model), _remember(model, prompt)[0], strict=True)
    ]
    empty = ((jnp.cumsum(visible) == 0) | ~keep(prompt))[:n]
    outputs = _recall(model, prompt, memory, prefixes=True)[:n]
    far = model.embedding._out_of_range(model.registers, prompt, prefixes=True)
    diagnostics = Diagnostics(empty=empty, out_of_range=None if far is None else far[:n])
    return finish(model, outputs, jnp.ones_like(empty), diagnostics)


def _remember(model: Transformer, prompt: Prompt) -> tuple[tuple, State]:
    context, memory = embed(model, prompt)[0], []
    settings = Settings(model.registers, model.remat)
    for block in layers(model):
        seen = normed(block.attention_norm, model.registers, context)
        memory.append(tuple(keys_and_values(head, seen) for head in block.attention))
        context = run_block(block, settings, {"context": context}, ScoreCache(prompt.mask))[
            "context"
        ]
    return tuple(memory), context


def _recall(
    model: Transformer, prompt: Prompt, memory: list[list[Memory]], prefixes: bool = False
) -> Array:
    query, settings = embed(model, prompt, prefixes)[1], Settings(model.registers, model.remat)
    for block, heads in zip(layers(model), memory, strict=True):
        query = run_block(block, settings, {"query": query}, ScoreCache(None), memory=heads)[
            "query"
        ]
    return read_out(model, query, prompt)
