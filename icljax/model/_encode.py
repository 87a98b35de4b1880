"""Reading a context once, adding to it, and answering queries from what the layers remember."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from icljax._core import checks, limits
from icljax._core.pytree import Pytree, leaf_name
from icljax._core.types import Numbers, PyTree
from icljax.distributions import Prediction
from icljax.model import _arithmetic, _functions, _optimise, _past, _prefixes
from icljax.model._conclude import (
    checked_prediction,
    diagnose_each,
    read_by_read_out,
    read_out,
    target_reads_stream,
)
from icljax.model._layers import Sides
from icljax.model._maps import State
from icljax.model._optimise import gram, liveness
from icljax.model._past import Past
from icljax.model._predict import predict, rerunning
from icljax.model._prepare import check_arguments, check_length, check_rows, embed, prepare
from icljax.model._run import Pass
from icljax.model._target import Target
from icljax.model._transformer import Transformer
from icljax.model._view import followed, packed_prompt, resized, unpacked
from icljax.prompt import Prompt, check_single, keep, sanitize

# The fields of an `Encoded` after its model, so that no call has to copy the weights.
Fields: TypeAlias = tuple[Target | None, Prompt, Past | tuple, State]


class Encoded(Pytree):
    """A context that a model has read, as every layer's memory of it. `encode` makes one."""

    model: Transformer
    target: Target | None  # the model's, which may have been shown the points
    prompt: Prompt  # it has no points unless the target needs them, or the model is not causal
    memory: Past | tuple  # a causal model's is a Past
    context: State  # the points' last registers, if the target reads them

    def predict(self, query: Numbers | None = None) -> Any:  # noqa: ANN401
        """What `icljax.predict` gives for these queries, without reading the context again.

        A sequence with no inputs needs no query.
        """
        check_single(self.prompt)
        if query is None and self.prompt.dim:
            raise ValueError("This context has inputs, so give those to predict at as query.")
        query = jnp.zeros((1, 0)) if query is None else checks.real("query", query)
        prompt = self.prompt.replace(query=query.astype(self.prompt.dtype))
        return self._call(_answer, prompt)

    def extend(self, prompt: Prompt) -> "Encoded":
        """Returns the context with a prompt's points added at its end. Its queries are ignored.

        A causal model reads only the new points. Any other model must read all the points again,
        since the new ones change the old ones' tokens.

        If the layers are all recurrent, the result is no larger than before, so it can be the carry
        of a `jax.lax.scan`. Attention keeps a row for each token. Its room doubles when it is full,
        so adding a point at a time seldom compiles again. Under `jit` or `vmap` the number of
        points is not known, and the room grows by the prompt's length at each call. The new points
        take the dtype of the old.

        >>> model = icl.init(jax.random.key(0), dim=0, width=16, depth=2, attention="delta")
        >>> encoded = icl.encode(model, icl.Prompt.sequence([1.0, 2.0]))
        >>> later = encoded.extend(icl.Prompt.sequence([0.5])).predict()
        >>> whole = icl.predict(model, icl.Prompt.sequence([1.0, 2.0, 0.5]))
        >>> print(jnp.allclose(later.mean, whole.mean, atol=1e-5))
        True
        """
        prompt = self._checked(prompt)
        room = self._room_for(max(len(prompt.x), 1))
        return Encoded(self.model, *self._call(_extend, prompt, room))

    def predict_prefixes(self, prompt: Prompt) -> Any:  # noqa: ANN401
        """Predicts each of a prompt's points, from this context and the prompt's earlier points.

        It is the end of what `icljax.predict_prefixes` gives for the two together. The context is
        unchanged, so call `extend` next. A causal model reads only the new points, unless it has a
        target that judges a prediction by the whole context.
        """
        judge = self.model.target if len(self.prompt.x) else self.target  # not one fitted to those
        return self.replace(target=judge)._call(_each_point, self._checked(prompt))

    @property
    def _size(self) -> jax.Array:
        return self.memory.size if isinstance(self.memory, Past) else self.prompt.size

    def _room_for(self, more: int) -> int:
        """How many points to have room for after `more`. It stays 0 if nothing holds the points."""
        room = max(len(self.prompt.x), self.memory.room if isinstance(self.memory, Past) else 0)
        if not room or (size := checks.known(self._size)) is None:
            return room and room + more
        return room if (needed := int(size) + more) <= room else 1 << (needed - 1).bit_length()

    def _checked(self, prompt: Prompt) -> Prompt:
        check_rows(self.model, 0, grows=True)
        check_arguments(self.model, prompt)
        check_single(self.prompt)
        check_single(prompt)
        if (size := checks.known(self._size)) is not None:
            check_length(self.model, prompt, more=int(size))
        x, y = prompt.x.astype(self.prompt.dtype), prompt.y.astype(self.prompt.dtype)
        return self.prompt.replace(x=x, y=y, query=x[:0], mask=prompt.mask)

    def _call(self, function: jax.stages.Wrapped, prompt: Prompt, *options: int) -> PyTree:
        job = functools.partial(_arithmetic.job, self.model, prompt)
        judged = self.replace(model=self.model.replace(target=self.target), target=None)
        return limits.call_often(job, function, (judged, prompt), *options)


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


@jax.jit
def _encode(given: Transformer, prompt: Prompt) -> Fields:
    prompt = sanitize(prompt.replace(query=prompt.query[:0]))[0]
    moved = None if given.embedding.shares is None else prompt.mask  # such rows keep their places
    prompt = packed_prompt(prompt) if moved is None else prompt
    memory: Past | tuple
    if not _past.is_causal(model := prepare(given, prompt, _past.paths())):
        memory, context = _all_at_once(given, prompt)
    else:
        memory, context = _past.read(model, prompt, None, len(prompt.x))
        if (target := model.target and model.target._after(prompt)) or model.target is None:
            return target, prompt.replace(x=prompt.x[:0], y=prompt.y[:0], mask=None), memory, {}
    context = unpacked(context, moved) if target_reads_stream(model) else {}
    return given.target and given.target._fitted(prompt), prompt, memory, context


def _all_at_once(model: Transformer, prompt: Prompt) -> tuple[tuple, State]:
    """The memory of each part that a query needs, and the context, if the model is not causal."""
    model, run, stream, first = _started(model, prompt, "context")
    with _arithmetic.scope(model, run.fast):
        stream, memory = run.fold(model.blocks[first:], stream, record=lambda _, __, kept: kept)
    return tuple(memory[i - first] for i in _answering(model, first)), stream["context"]


def _started(model: Transformer, prompt: Prompt, side: str) -> tuple[Transformer, Pass, Sides, int]:
    """The bound model, the pass and one side's stream, and how many parts have been run already."""
    model = prepare(model, prompt, fast := _past.paths(causal=False))
    run, stream = Pass.of(model, prompt, fast), {side: embed(model, prompt)[side]}
    if target_reads_stream(model) or not (plan := gram.plan(run, model)):
        return model, run, stream, 0
    with _arithmetic.scope(model, fast):
        return model, *gram.shortened(run, model, plan, stream), plan.first


def _answering(model: Transformer, first: int) -> list[int]:
    """The places of the parts, from `first` on, that write something that a query needs."""
    everything = frozenset(model.registers.names)
    read = everything if target_reads_stream(model) else read_by_read_out(model)
    plan = liveness.plan(model.blocks, {"context": frozenset(), "query": read}, everything)
    changing = map(liveness.changing, model.blocks, plan)
    return [i for i, sides in enumerate(changing) if i >= first and "query" in sides]


@functools.partial(jax.jit, static_argnums=2)
def _extend(encoded: Encoded, more: Prompt, room: int) -> Fields:
    given, past, more = encoded.model, encoded.memory, sanitize(more)[0]
    if not isinstance(past, Past):
        return _encode(given, _joined(encoded.prompt, more, room))
    model = prepare(given, more, _past.paths())
    later, context = _past.read(model, more, past, room)
    if not len(encoded.prompt.x):
        return model.target and model.target._after(more), encoded.prompt, later, {}
    each, context = model.embedding._tokens_per_point, {n: context[n] for n in encoded.context}
    context = resized(followed(encoded.context, context, each * past.size), each * room)
    whole = _joined(encoded.prompt, more, room)
    return given.target and given.target._fitted(whole), whole, later, context


@jax.jit
def _answer(encoded: Encoded, prompt: Prompt) -> Prediction:
    (prompt, finite), past = sanitize(prompt), encoded.memory
    if isinstance(past, Past):
        model = prepare(encoded.model, prompt, _past.paths())
        queries, totals = _past.answer(model, past, prompt), past.totals
    else:
        model, run, stream, first = _started(encoded.model, prompt, "query")
        parts = [model.blocks[i] for i in _answering(model, first)]
        with _arithmetic.scope(model, run.fast):
            queries, totals = run.fold(parts, stream, memories=past)[0]["query"], None
    readouts, rerun = read_out(model, queries, prompt), rerunning(_optimise.chosen())
    found = diagnose_each(model, prompt, encoded.context, queries, readouts)
    return checked_prediction(model, prompt, readouts, finite, found, rerun, totals)


@jax.jit
def _each_point(encoded: Encoded, more: Prompt) -> Prediction:
    model, kept, n = encoded.model, encoded.prompt, len(encoded.prompt.x)
    if not n:
        return _prefixes.at_each_point(model, more, encoded.memory)
    x, y, mask = followed((kept.x, kept.y, keep(kept)), (more.x, more.y, keep(more)), None)
    whole = kept.replace(x=x, y=y, mask=mask)
    if not isinstance(encoded.memory, Past):
        return _functions.point_by_point(functools.partial(predict, model), whole, start=n)

    def new_rows(path: tuple, array: jax.Array) -> jax.Array:
        common = leaf_name(path) == "edges" and array.ndim == 1  # bins that all the rows share
        return array[n:] if array.shape[:1] == (len(x),) and not common else array

    return jax.tree.map_with_path(new_rows, _prefixes.at_each_point(model, whole))


def _joined(prompt: Prompt, more: Prompt, room: int) -> Prompt:
    """The real points of both, and then padding. The first has its padding last already."""
    more = packed_prompt(more)
    x, y = resized(followed((prompt.x, prompt.y), (more.x, more.y), prompt.size), room)
    return prompt.replace(x=x, y=y, mask=jnp.arange(room) < prompt.size + more.size)
