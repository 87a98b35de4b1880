"""Running a model on a prompt."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax import heads
from icljax._core import checks
from icljax._core.numerics import cast
from icljax._core.scores import map_blocks
from icljax.distributions import Categorical, Diagnostics, Prediction, check_classes, gathered
from icljax.model import _arithmetic, _edit, _functions, _rolled, _run
from icljax.model._edit import Edit, Stream
from icljax.model._maps import State, read, width
from icljax.model._target import Target, ran_away
from icljax.model._transformer import Transformer, bind
from icljax.model._validate import validate
from icljax.prompt import Prompt, keep, sanitize

_CHUNK_NUMBERS = 2**25  # queries run together while their streams hold at most this many numbers


def predict(
    model: Transformer | Callable, prompt: Prompt, *, fast: bool = True, edit: Edit | None = None
) -> Any:  # noqa: ANN401
    """Runs the model on one prompt, in the prompt's dtype.

    Args:
        model: Constructed, random or trained weights. A function from a prompt to a prediction
            or to means is called, so that one piece of code serves models and baselines.
        prompt: One prompt. Use `jax.vmap` for a batch.
        fast: False multiplies by the dense matrices and forms the scores in every layer. The
            results agree up to rounding.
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
    if callable(model):
        if edit is not None:
            raise ValueError("A function has no stream to edit. Pass an icljax.Transformer.")
        checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
        return _functions.prediction(model, prompt)
    check_arguments(model, prompt)
    if edit is not None:
        (last,) = collections.deque(edited_streams(model, prompt, edit, fast), maxlen=1)
        return _from_stream(model, prompt, last, fast)
    return _arithmetic.call(_predict, model, prompt, fast)


def check_arguments(model: Transformer, prompt: Prompt) -> None:
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if prompt.dim != model.dim:
        raise ValueError(
            f"The model was built with dim={model.dim}, but x has shape {prompt.x.shape}."
        )
    if isinstance(model.head, heads.Categorical):
        check_classes(prompt.y, model.head.classes, prompt.mask)
    if model.embedding.position == "one_hot" and "position" in model.registers.names:
        most = width(model.registers.position)
        mask = checks.known(np.ones(prompt.y.shape) if prompt.mask is None else prompt.mask)
        if mask is not None and (n := int(mask.sum(axis=-1).max())) > most:  # else it is flagged
            raise ValueError(
                f"The context has {n:,} points, and the model has a column for each of {most:,}. "
                "Build it with a larger max_context."
            )


def prepare(model: Transformer, prompt: Prompt, roll: bool = False) -> Transformer:
    """Casts, binds and checks a model. With `roll`, its runs of like blocks become loops."""
    model = cast(model, prompt.dtype)
    model = bind(_rolled.roll(model, _rolled.runs(model)) if roll else model)
    _arithmetic.check(model)
    if model.bfloat16:
        blocks, tied = cast((model.blocks, model.tied), jnp.bfloat16)
        model = model.replace(blocks=blocks, tied=tied)
    validate(model)
    return model


@functools.partial(jax.jit, static_argnames="fast")
def _predict(model: Transformer, prompt: Prompt, fast: bool) -> Prediction:
    prompt, finite = sanitize(prompt)
    model = prepare(model, prompt, roll=fast)
    model = _run.fitted(model, prompt) if fast else model
    if model.shared:
        context, queries, readouts = _sequence(model, prompt, fast)
        found = diagnose_each(model, prompt, context, queries, readouts)
    else:

        def alone(query: Array) -> tuple[Array, Diagnostics]:
            one = prompt.replace(query=query[None])
            context, _, (readout,) = _sequence(model, one, fast)
            return readout, _diagnose(model, one, context, {}, readout)

        most = max(1, _CHUNK_NUMBERS // _run.numbers_per_query(model, len(prompt.x), fast))
        readouts, found = map_blocks(jax.vmap(alone), (prompt.query,), most)
    return conclude(model, prompt, readouts, finite, found, fast)


def edited_streams(model: Transformer, prompt: Prompt, edit: Edit, fast: bool) -> Iterator[Stream]:
    prompt, _ = sanitize(prompt)
    model = prepare(model, prompt)
    stream = _edit.sequences(model, *embed(model, prompt))
    return _edit.walk(model, stream, keep(prompt), edit, fast)


@functools.partial(jax.jit, static_argnames="fast")
def _from_stream(model: Transformer, prompt: Prompt, stream: Stream, fast: bool) -> Prediction:
    """The prediction, given the last layer. `Target.unstable` still judges the unedited weights."""
    prompt, finite = sanitize(prompt)
    model, n = prepare(model, prompt, roll=fast), len(prompt.x)
    context = {name: a[:, :n] for name, a in stream.items()}
    queries = {name: jax.lax.collapse(a[:, n:], 0, 2) for name, a in stream.items()}
    readouts = read_out(model, queries, prompt)

    def alone(query: Array, context: State, readout: Array) -> Diagnostics:
        return _diagnose(model, prompt.replace(query=query[None]), context, {}, readout)

    if model.shared:
        context = {name: a[0] for name, a in context.items()}
        found = diagnose_each(model, prompt, context, queries, readouts)
    else:
        found = jax.vmap(alone)(prompt.query, context, readouts)
    return conclude(model, prompt, readouts, finite, found, fast)


def diagnose_each(
    model: Transformer, prompt: Prompt, context: State, queries: State, readouts: Array
) -> Diagnostics:
    """For queries that share a sequence."""

    def one(query: Array, row: State, readout: Array) -> Diagnostics:
        return _diagnose(model, prompt.replace(query=query[None]), context, row, readout)

    most = max(1, _CHUNK_NUMBERS // len(prompt.x))
    return map_blocks(
        jax.vmap(one), (prompt.query, queries if looks_inside(model) else {}, readouts), most
    )


def conclude(
    model: Transformer,
    prompt: Prompt,
    readouts: Array,
    finite: Array,
    found: Diagnostics,
    fast: bool = True,
) -> Prediction:
    """The head's prediction, with what the embedding and the target say of it."""
    far = model.embedding._out_of_range(model.registers, model.head, prompt)
    found = gathered(found, Diagnostics(out_of_range=far), shape=finite.shape)
    out = finish(model, readouts, finite, found)
    model, prompt, judged = jax.lax.stop_gradient((model, prompt, out))
    target = model.target or Target()

    def run(labels: Array) -> State:
        return _sequence(model, prompt.replace(y=labels, query=prompt.x[:1]), fast, True)[0]

    more = target.compare(prompt, judged), Diagnostics(diverged=target.unstable(prompt, run))
    found = gathered(out.diagnostics, *more, unguided(model, prompt, judged), shape=finite.shape)
    out._set(diagnostics=found)
    return out


def unguided(
    model: Transformer, prompt: Prompt, out: Prediction, prefixes: bool = False
) -> Diagnostics:
    """What can be said of a model that has no target."""
    units = None if model.embedding.y_scale is None else model.embedding._label_units()
    return ran_away(prompt, out, units, prefixes) if model.target is None else Diagnostics()


def finish(model: Transformer, readouts: Array, finite: Array, found: Diagnostics) -> Prediction:
    """Turns read-outs into the head's prediction."""
    out = model.head.predict(readouts, *model.embedding._label_units())
    name = f"What {type(model.head).__name__}.predict returns"
    checks.instance(name, out, Prediction, "an icljax.Point, or another icljax.Prediction")
    if not hasattr(out, "diagnostics") or jnp.shape(vars(out).get("mean", finite)) != finite.shape:
        raise ValueError(f"{name} must have diagnostics, and a mean of shape {finite.shape}.")

    def masked(values: Array) -> Array:
        if not jnp.issubdtype(values.dtype, jnp.floating) or values.shape[:1] != finite.shape:
            return values
        return jnp.where(jnp.broadcast_to(finite, values.T.shape).T, values, jnp.nan)

    # After the head, so that a NaN cannot reach the gradient of a weight that queries share.
    arrays = {name: a for name, a in vars(out).items() if isinstance(a, Array) and name != "edges"}
    out._set(**{name: masked(values) for name, values in arrays.items()})
    found = _through_head(
        found, *jax.lax.stop_gradient((out, readouts, model.embedding._label_units()))
    )
    out._set(diagnostics=gathered(found, out.diagnostics, shape=finite.shape))
    return out


def _through_head(
    found: Diagnostics, out: Prediction, readouts: Array, units: tuple
) -> Diagnostics:
    """Bounds on the read-outs, as bounds on the prediction that the head made of them."""
    if isinstance(out, Categorical):
        return found
    (shift, scale), error, variance = units, found.error_bound, None
    if error is not None:
        error += jnp.abs(out.mean - shift - scale * readouts[:, 0])
    if found.variance_bound is not None and hasattr(out, "variance") and readouts.shape[1] > 1:
        variance = found.variance_bound + jnp.abs(out.variance - scale**2 * readouts[:, 1])
    return found.replace(error_bound=error, variance_bound=variance)


def embed(model: Transformer, prompt: Prompt, prefixes: bool = False) -> tuple[State, State]:
    """The first stream of the context and of the queries."""
    streams = model.embedding._tokens(model.registers, model.head, prompt, prefixes)
    return cast(streams, jnp.bfloat16) if model.bfloat16 else streams


def read_out(model: Transformer, query: State, prompt: Prompt) -> Array:
    return read(model.readout, _run.normed(model.norm, model.registers, cast(query, prompt.dtype)))


def looks_inside(model: Transformer) -> bool:
    """Whether the target reads the context's last layer, which otherwise may never be computed."""
    return model.target is not None and type(model.target).diagnose is not Target.diagnose


def _sequence(
    model: Transformer, prompt: Prompt, fast: bool, inside: bool = False
) -> tuple[State, State, Array]:
    """Runs one sequence. Returns the rows as `_run.run` does, and the read-outs."""
    streams = embed(model, prompt)
    with _arithmetic.of(model, fast):
        context, query = _run.run(model, *streams, prompt, fast, inside or looks_inside(model))
    return context, query, read_out(model, query, prompt)


def _diagnose(
    model: Transformer, prompt: Prompt, context: State, query: State, readout: Array
) -> Diagnostics:
    target, arguments = jax.lax.stop_gradient(
        (model.target or Target(), (prompt, context, query, readout))
    )
    return gathered(target.diagnose(*arguments), shape=())
