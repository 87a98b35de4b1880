"""Reading a context once, adding to it, and answering queries from what the layers remember."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from icljax._core import checks, limits
from icljax._core.pytree import Pytree
from icljax._core.types import Numbers, PyTree
from icljax.distributions import Prediction
from icljax.model import _arithmetic, _optimise, _past, _prefixes
from icljax.model._conclude import (
    checked_prediction,
    diagnose_each,
    read_out,
    target_reads_stream,
)
from icljax.model._maps import State
from icljax.model._past import Past
from icljax.model._predict import rerunning
from icljax.model._prepare import check_arguments, check_length, embed, prepare
from icljax.model._run import Pass
from icljax.model._transformer import Transformer
from icljax.model._view import followed, packed, resized, unpacked
from icljax.prompt import Prompt, keep, sanitize


class Encoded(Pytree):
    """A context that a model has read, as every layer's memory of it. `encode` makes one."""

    model: Transformer
    prompt: Prompt  # it has no points unless the target needs them, or the model is not causal
    memory: Past | tuple  # a causal model's is a Past
    context: State

    def predict(self, query: Numbers | None = None) -> Any:  # noqa: ANN401
        """What `icljax.predict` gives for these queries, without reading the context again.

        A sequence with no inputs needs no query.
        """
        if query is None and self.prompt.dim:
            raise ValueError("This context has inputs, so give those to predict at as query.")
        query = jnp.zeros((1, 0)) if query is None else checks.real("query", query)
        prompt = self.prompt.replace(query=query.astype(self.prompt.dtype))
        return self._call(_answer, prompt)

    def extend(self, prompt: Prompt) -> "Encoded":
        """Returns the context with a prompt's points added at its end. Their queries are ignored.

        A causal model reads only the new points. If its layers are all recurrent, the result is no
        larger than before, so it can be the carry of a `jax.lax.scan`. Any other model must read
        all the points again, since the new ones change the old ones' tokens.

        >>> model = icl.init(jax.random.key(0), dim=0, width=16, depth=2, attention="delta")
        >>> encoded = icl.encode(model, icl.Prompt.sequence([1.0, 2.0]))
        >>> later = encoded.extend(icl.Prompt.sequence([0.5])).predict()
        >>> whole = icl.predict(model, icl.Prompt.sequence([1.0, 2.0, 0.5]))
        >>> print(jnp.allclose(later.mean, whole.mean, atol=1e-5))
        True
        """
        prompt, past = self._checked(prompt), self.memory
        each = self.model.embedding._tokens_per_point
        room = past.rows // each if isinstance(past, Past) else 0
        if room := max(room, len(self.prompt.x)):
            # Known sizes double, so that adding a point at a time seldom compiles again.
            size, more = checks.known(self._size), max(len(prompt.x), 1)
            needed = room + more if size is None else int(size) + more
            room = needed if size is None else max(room, 1 << (needed - 1).bit_length())
        return self._call(_extend, prompt, room)

    def predict_prefixes(self, prompt: Prompt) -> Any:  # noqa: ANN401
        """Predicts each of a prompt's points, from this context and the prompt's earlier points.

        It is the end of what `icljax.predict_prefixes` gives for the two together. The context is
        unchanged, so call `extend` next.
        """
        if len(self.prompt.x):
            why = (
                "its target needs"
                if isinstance(self.memory, Past)
                else "it is not causal, and needs"
            )
            raise ValueError(
                f"This model cannot go on from a context: {why} all the points at once. Give them "
                "all to icljax.predict_prefixes."
            )
        return self._call(_each_point, self._checked(prompt))

    @property
    def _size(self) -> jax.Array:
        return self.memory.size if isinstance(self.memory, Past) else self.prompt.size

    def _checked(self, prompt: Prompt) -> Prompt:
        check_arguments(self.model, prompt)
        if (size := checks.known(self._size)) is not None:
            check_length(self.model, prompt, more=int(size.max()))
        x, y = prompt.x.astype(self.prompt.dtype), prompt.y.astype(self.prompt.dtype)
        return self.prompt.replace(x=x, y=y, query=x[:0], mask=prompt.mask)

    def _call(self, function: jax.stages.Wrapped, prompt: Prompt, *options: int) -> PyTree:
        job = functools.partial(_arithmetic.job, self.model, prompt)
        return limits.call_often(job, function, (self, prompt), *options)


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
    target, *rest = _arithmetic.call(_encode, model, prompt)
    return Encoded(model.replace(target=target), *rest)


@jax.jit
def _encode(given: Transformer, prompt: Prompt) -> tuple:
    """The target, and then the fields of `Encoded` after the model."""
    prompt, _ = sanitize(prompt.replace(query=prompt.query[:0]))
    if not _past.is_causal(model := prepare(given, prompt, _past.paths())):
        model = prepare(given, prompt, fast := _past.paths(causal=False))
        run, stream = Pass.of(model, prompt, fast), {"context": embed(model, prompt)["context"]}
        with _arithmetic.scope(model, fast):
            stream, memory = run.fold(model.blocks, stream, record=lambda _, __, each: each)
        context = unpacked(stream["context"], run.mask) if target_reads_stream(model) else {}
        return given.target, prompt, memory, context
    rows = model.embedding._tokens_per_point * len(prompt.x) * _past.grows(model)
    past, context = _past.read(model, prompt, None, rows)
    target = model.target and model.target._after(prompt)
    if model.target is None or target is not None:
        return target, prompt.replace(x=prompt.x[:0], y=prompt.y[:0], mask=None), past, {}
    return given.target, _packed(prompt), past, context if target_reads_stream(model) else {}


@functools.partial(jax.jit, static_argnums=2)
def _extend(encoded: Encoded, more: Prompt, room: int) -> Encoded:
    given, kept, past, more = encoded.model, encoded.prompt, encoded.memory, sanitize(more)[0]
    if len(kept.x):
        old, new = ((p.x, p.y) for p in map(_packed, (kept, more)))
        x, y = resized(followed(old, new, kept.size), room)
        kept = kept.replace(x=x, y=y, mask=jnp.arange(room) < kept.size + more.size)
    if not isinstance(past, Past):
        return Encoded(given, *_encode(given, kept)[1:])
    model = prepare(given, more, _past.paths())
    each = model.embedding._tokens_per_point
    later, context = _past.read(model, more, past, each * room * _past.grows(model))
    if not len(kept.x):
        target = model.target and model.target._after(more)
        return encoded.replace(model=given.replace(target=target), memory=later)
    context = {name: context[name] for name in encoded.context}
    context = resized(followed(encoded.context, context, each * past.size), each * room)
    return Encoded(given, kept, later, context)


@jax.jit
def _answer(encoded: Encoded, prompt: Prompt) -> Prediction:
    (prompt, finite), past = sanitize(prompt), encoded.memory
    model = prepare(encoded.model, prompt, fast := _past.paths(isinstance(past, Past)))
    if isinstance(past, Past):
        queries, totals = _past.answer(model, past, prompt), past.totals
    else:
        run, stream = Pass.of(model, prompt, fast), {"query": embed(model, prompt)["query"]}
        with _arithmetic.scope(model, fast):
            queries, totals = run.fold(model.blocks, stream, memories=past)[0]["query"], None
    readouts, rerun = read_out(model, queries, prompt), rerunning(_optimise.chosen())
    found = diagnose_each(model, prompt, encoded.context, queries, readouts)
    return checked_prediction(model, prompt, readouts, finite, found, rerun, totals)


@jax.jit
def _each_point(encoded: Encoded, prompt: Prompt) -> Prediction:
    return _prefixes.at_each_point(encoded.model, prompt, encoded.memory)


def _packed(prompt: Prompt) -> Prompt:
    x, y, mask = packed((prompt.x, prompt.y, keep(prompt)), prompt.mask)
    return prompt.replace(x=x, y=y, mask=mask)
