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
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Gaussian, JointGaussian, Prediction, gathered
from icljax.model import _arithmetic, _optimise
from icljax.model._conclude import (
    apply_head,
    checked_prediction,
    diagnose_each,
    read_by_read_out,
    read_out,
    runaway_flags,
    target_reads_stream,
)
from icljax.model._maps import State
from icljax.model._optimise import Fast
from icljax.model._predict import predict, rerunning
from icljax.model._prepare import check_arguments, embed, prepare
from icljax.model._run import Pass
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.model._trials import check_padding
from icljax.model._view import unpacked
from icljax.prompt import Prompt, keep, sanitize


class Encoded(Pytree):
    """A context that a model has read, as every layer's memory of it. `encode` makes one."""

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
    keys = {layer.keys for block in distinct_blocks(model) for layer in block._layers()}
    return model.shared and not model.embedding.center and keys <= {"causal", "self"}


def _paths_for_one_side() -> Fast:
    """The fast paths that work on the context and the queries in separate passes."""
    return _optimise.chosen({"scores": False, "liveness": False})


@jax.jit
def _encode(model: Transformer, prompt: Prompt) -> tuple[Prompt, tuple, State]:
    prompt, _ = sanitize(prompt.replace(query=prompt.query[:0]))
    model = prepare(model, prompt, fast := _paths_for_one_side())
    stream = {"context": embed(model, prompt)["context"]}
    with _arithmetic.scope(model, fast):
        run = Pass.of(model, prompt, fast)
        stream, memory = run.fold(model.blocks, stream, record=lambda _, __, memories: memories)
    return (
        prompt,
        memory,
        unpacked(stream["context"], prompt.mask) if target_reads_stream(model) else {},
    )


@jax.jit
def _answer(encoded: Encoded, prompt: Prompt) -> Prediction:
    prompt, finite = sanitize(prompt)
    model = prepare(encoded.model, prompt, fast := _paths_for_one_side())
    stream = {"query": embed(model, prompt)["query"]}
    with _arithmetic.scope(model, fast):
        stream, _ = Pass.of(model, prompt, fast).fold(model.blocks, stream, memories=encoded.memory)
    readouts = read_out(model, stream["query"], prompt)
    found = diagnose_each(model, prompt, encoded.context or {}, stream["query"], readouts)
    return checked_prediction(model, prompt, readouts, finite, found, rerunning(_optimise.chosen()))


@jax.jit
def _predict_prefixes(given: Transformer, prompt: Prompt) -> Prediction:
    """Each point is also a query, which stands at its place and sees the points before it."""
    fast = _optimise.chosen({"positions": False})
    if not is_causal(model := prepare(given, prompt, fast)):
        return _point_by_point(given, prompt)
    original, n = prompt, len(prompt.x)
    prompt, _ = sanitize(prompt)
    prompt = prompt.replace(query=prompt.x)
    wanted = {"context": frozenset[str](), "query": read_by_read_out(model)}
    run, stream = Pass.of(model, prompt, fast, prefixes=True), embed(model, prompt, prefixes=True)
    with _arithmetic.scope(model, fast):
        stream, _ = run.fold(model.blocks, stream, wanted)
    outputs = unpacked(read_out(model, stream["query"], prompt), prompt.mask)[:n]
    empty = ((jnp.cumsum(keep(prompt)) == 1) | ~keep(prompt))[:n]
    far = model.embedding._out_of_range(model.registers, model.head, prompt, prefixes=True)
    diagnostics = Diagnostics(empty=empty, out_of_range=None if far is None else far[:n])
    out = apply_head(model, outputs, jnp.ones_like(empty), diagnostics)
    if given.target is None:
        judged = runaway_flags(model, prompt, out, prefixes=True)
    else:  # a target judges one context at a time, so it needs a pass for each prefix
        judged = _point_by_point(given, original).diagnostics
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
