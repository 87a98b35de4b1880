"""Running a model on a prompt."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from icljax._core import checks
from icljax._core.scores import map_blocks
from icljax.distributions import Diagnostics, Prediction
from icljax.model import _arithmetic, _edit, _functions, _optimise
from icljax.model._conclude import (
    checked_prediction,
    diagnose,
    diagnose_each,
    read_by_read_out,
    read_out,
    target_reads_stream,
)
from icljax.model._edit import Edit, Stream
from icljax.model._layers import ImplicitLoop, Part, Sides
from icljax.model._loops import Stop
from icljax.model._maps import State, touched
from icljax.model._optimise import Fast, columns, gram, liveness
from icljax.model._prepare import check_arguments, embed, prepare
from icljax.model._run import Pass
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.model._view import packed, unpacked
from icljax.prompt import Prompt, keep, sanitize

Stops = Mapping[int, Stop]  # for loops that end early, by their places among the model's blocks
_CHUNK_NUMBERS = 2**25  # queries run together while their streams hold at most this many numbers


def predict(
    model: Transformer | Callable,
    prompt: Prompt,
    *,
    fast: bool | Mapping[str, bool] = True,
    edit: Edit | None = None,
) -> Any:  # noqa: ANN401
    """Runs the model on one prompt, in the prompt's dtype.

    Args:
        model: Constructed, random or trained weights. A function from a prompt to a prediction
            or to means is called, so that one piece of code serves models and baselines.
        prompt: One prompt. Use `jax.vmap` for a batch.
        fast: False runs the plain pass, which multiplies by dense matrices and forms the scores in
            every layer. The results agree up to rounding. A dict such as `{"scores": False}`
            switches single fast paths: "registers", "liveness", "scores", "positions", "loops",
            "gram", "chunks", "fused", and "columns", which is off outside training.
        edit: `edit(layer, stream)` runs on the embedding, which is layer 0, and after each layer.
            `layer` is a Python integer, and `stream` is a dict of each register's array, of shape
            (sequences, tokens, width) as in `Trace`. It returns a dict of the registers to replace.
            The diagnostics judge the edited result. Under `jit`, compile time grows with depth.

    Returns:
        The prediction of the model's head. Check its `ok`: numerical trouble never raises.

    >>> model = icl.construct.gp(icl.kernels.RBF(), noise=0.2, dim=1, depth=32, max_context=3)
    >>> out = icl.predict(model, icl.Prompt([0, 0.5, 1.5], [1, 2, -1], query=[1]))
    >>> print(f"{out.mean[0]:.4f} {out.variance[0]:.4f} {out.ok[0]}")
    0.7560 0.0871 True
    """
    check_query(prompt)
    if callable(model):
        if edit is not None:
            raise ValueError("A function has no stream to edit. Pass an icljax.Transformer.")
        return _functions.prediction(model, prompt)
    check_arguments(model, prompt)
    paths = _optimise.chosen(fast)
    if edit is not None:
        (last,) = collections.deque(_edit.streams(model, prompt, edit, paths), maxlen=1)
        return _from_stream(model, prompt, last, paths)
    return _arithmetic.call(_predict, model, prompt, paths)


def check_query(prompt: Prompt) -> None:
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if prompt.ordered and not prompt.query.shape[-2]:
        raise ValueError(
            "The sequence has no input for its next step. Give x one more row than y, or pass "
            "query=. To predict the steps that it has, use predict_prefixes."
        )


@functools.partial(jax.jit, static_argnames="fast")
def _predict(model: Transformer, prompt: Prompt, fast: Fast) -> Prediction:
    return predicted(model, prompt, fast, {})


def predicted(model: Transformer, prompt: Prompt, fast: Fast, stops: Stops) -> Prediction:
    """The whole pass, from the model and the prompt as the user gave them."""
    prompt, finite = sanitize(prompt)
    model = prepare(model, prompt, fast)
    if model.shared:
        context, queries = last_layer(model, prompt, fast, stops)
        readouts = read_out(model, queries, prompt)
        found = diagnose_each(model, prompt, context, queries, readouts)
    else:

        def alone(query: Array) -> tuple[Array, Diagnostics]:
            one = prompt.replace(query=query[None])
            context, queries = last_layer(model, one, fast, stops)
            (readout,) = read_out(model, queries, one)
            return readout, diagnose(model, one, context, {}, readout)

        copies = max((len(stop.turns) for stop in stops.values()), default=1)
        most = max(1, _CHUNK_NUMBERS // (copies * _numbers_per_query(model, len(prompt.x), fast)))
        readouts, found = map_blocks(jax.vmap(alone), (prompt.query,), most)
    return checked_prediction(model, prompt, readouts, finite, found, rerunning(fast, stops))


@functools.partial(jax.jit, static_argnames="fast")
def _from_stream(model: Transformer, prompt: Prompt, stream: Stream, fast: Fast) -> Prediction:
    """The prediction, given the last layer. `Target.unstable` still judges the unedited weights."""
    prompt, finite = sanitize(prompt)
    model, n = prepare(model, prompt, fast - {"positions"}), Pass.of(model, prompt, fast).points
    context = {name: a[:, :n] for name, a in stream.items()}
    queries = {name: jax.lax.collapse(a[:, n:], 0, 2) for name, a in stream.items()}
    readouts = read_out(model, queries, prompt)

    def alone(query: Array, context: State, readout: Array) -> Diagnostics:
        return diagnose(model, prompt.replace(query=query[None]), context, {}, readout)

    if model.shared:
        context = {name: a[0] for name, a in context.items()}
        found = diagnose_each(model, prompt, context, queries, readouts)
    else:
        found = jax.vmap(alone)(prompt.query, context, readouts)
    return checked_prediction(model, prompt, readouts, finite, found, rerunning(fast))


def last_layer(
    model: Transformer, prompt: Prompt, fast: Fast, stops: Stops, keep_context: bool = False
) -> tuple[State, State]:
    """Runs one sequence, and returns the last registers of the context and of the queries.

    Only what the read-out needs is computed, and the context's are left empty, unless
    `keep_context` is set or the model's target reads them.
    """
    keep_context |= target_reads_stream(model)
    everything = frozenset(model.registers.names)
    run, stream = Pass.of(model, prompt, fast), embed(model, prompt)
    ends = {model.blocks[i]: stop for i, stop in stops.items()}

    def through(parts: Sequence[Part], stream: Sides) -> Sides:
        return run.fold(parts, stream, dict.fromkeys(stream, everything), stops=ends)[0]

    with _arithmetic.scope(model, fast):
        if "columns" in fast and not keep_context and columns.applies(model):
            return {}, model.registers._split(columns.run(run, model, stream))
        done = 0
        if not keep_context and (plan := gram.plan(run, model)):
            (run, stream), done = gram.shortened(run, model, plan, stream, ends), plan.first
        for index, part in enumerate(model.blocks):
            if isinstance(part, ImplicitLoop):
                stream = through(model.blocks[done:index], stream)
                stream = part._differentiable(through, stream, packed(keep(prompt), prompt.mask))
                done = index + 1
        last = everything if keep_context and model.shared else read_by_read_out(model)
        wanted = {"context": everything if keep_context else frozenset(), "query": last}
        stream = run.fold(model.blocks[done:], stream, wanted, stops=ends)[0]
    return unpacked(stream["context"], run.mask) if keep_context else {}, stream["query"]


def rerunning(fast: Fast, stops: Stops | None = None) -> Callable[[Transformer, Prompt], State]:
    """A function that gives the context's last registers, for a target to try other labels."""
    return lambda model, prompt: last_layer(model, prompt, fast, stops or {}, keep_context=True)[0]


def _numbers_per_query(model: Transformer, n: int, fast: Fast) -> int:
    """About how many numbers each further query holds, if it has a sequence of its own."""
    blocks, width = distinct_blocks(model), model.registers.width
    layers = [(norm, layer) for b in blocks for norm, each in b._stages() for layer in each]
    scoring = [(norm, layer) for norm, layer in layers if layer._scored_by() is not None]
    apart = {"registers", "liveness"} <= fast  # so that what no query changes is held only once
    if apart and all(layer.keys not in ("query", "all") for _, layer in layers):
        return n if scoring else width
    changing = liveness.written(blocks)
    own_scores = any(
        not apart or norm or layer.keys == "all" or touched(layer._scored_by() or ()) & changing
        for norm, layer in scoring
    )
    return n * (max(n, width) if own_scores else width)
