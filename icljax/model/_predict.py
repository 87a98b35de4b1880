"""Running a model on a prompt."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import cast
from icljax._core.scores import map_blocks
from icljax.distributions import Diagnostics, combined
from icljax.model import _functions
from icljax.model._maps import State, read, touched
from icljax.model._run import _cpu_columns, _plain, _structured
from icljax.model._run._block import Rows, normed
from icljax.model._run._dataflow import Live, key_rows, written
from icljax.model._transformer import Transformer, bind, layer
from icljax.model._validate import validate
from icljax.prompt import Prompt, keep, sanitize

_CHUNK_NUMBERS = 2**25  # queries run together while their streams hold at most this many numbers


def predict(model: Transformer | Callable, prompt: Prompt, *, fast: bool = True) -> Any:
    """Runs the model on one prompt, in the prompt's dtype.

    Args:
        model: Constructed, random or trained weights. A function from a prompt to a prediction
            or to means is called, so that one piece of code serves models and baselines.
        prompt: One prompt. Use `jax.vmap` for a batch.
        fast: False multiplies by the dense matrices and forms the scores in every layer. The
            results agree up to rounding.

    Returns:
        The prediction of the model's head. Check its `ok`: numerical trouble never raises.

    >>> model = icl.construct.gp(icl.kernels.RBF(), noise=0.2, dim=1, depth=32, max_context=3)
    >>> out = icl.predict(model, icl.Prompt([0, 0.5, 1.5], [1, 2, -1], query=[1]))
    >>> print(f"{out.mean[0]:.4f} {out.variance[0]:.4f} {out.ok[0]}")
    0.7560 0.0871 True
    """
    if callable(model):
        checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
        return _functions.prediction(model, prompt)
    check_arguments(model, prompt)
    return _predict(model, prompt, fast)


def check_arguments(model: Transformer, prompt: Prompt) -> None:
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if prompt.dim != model.dim:
        raise ValueError(
            f"The model was built with dim={model.dim}, but x has shape {prompt.x.shape}."
        )


def prepare(model: Transformer, prompt: Prompt) -> Transformer:
    """Casts, binds and checks a model."""
    model = bind(cast(model, prompt.dtype))
    if model.bfloat16:
        if model.target is not None:
            raise ValueError("A construction cannot run in bfloat16: its solver needs the digits.")
        blocks, tied = cast((model.blocks, model.tied), jnp.bfloat16)
        model = model.replace(blocks=blocks, tied=tied)
    validate(model)
    return model


@functools.partial(jax.jit, static_argnames="fast")
def _predict(model: Transformer, prompt: Prompt, fast: bool) -> Any:
    prompt, finite = sanitize(prompt)
    model = prepare(model, prompt)
    if model.target is None:
        outputs = _outputs(model, prompt, fast)
        diagnostics = Diagnostics(empty=jnp.broadcast_to(prompt.size == 0, finite.shape))
    else:
        outputs, diagnostics = _diagnosed_outputs(model, prompt, fast)
    far = Diagnostics(out_of_range=model.embedding._out_of_range(prompt))
    return finish(model, outputs, finite, combined(diagnostics, far))


def finish(model: Transformer, outputs: Array, finite: Array, diagnostics: Diagnostics) -> Any:
    """Turns read-outs into the head's prediction."""
    out = model.head._predict(outputs, *model.embedding._label_units())
    # After the head, so that a NaN cannot reach the gradient of a weight that queries share.
    for name in vars(out).keys() & {"mean", "variance", "logits"}:
        values = getattr(out, name)
        out._set(**{name: jnp.where(jnp.broadcast_to(finite, values.T.shape).T, values, jnp.nan)})
    out._set(diagnostics=combined(diagnostics, out.diagnostics))
    return out


def _outputs(model: Transformer, prompt: Prompt, fast: bool) -> Array:
    if model.shared:
        return _sequence(model, prompt, fast)[0]
    return _each_query(lambda one: _sequence(model, one, fast)[0][0], model, prompt, fast)


def _diagnosed_outputs(model: Transformer, prompt: Prompt, fast: bool) -> tuple[Array, Diagnostics]:
    target = jax.lax.stop_gradient(model.target)

    def run(one: Prompt) -> tuple[Array, Diagnostics]:
        outputs, stream = _sequence(model, one, fast, target.registers())
        return outputs[0], target.diagnose(*jax.lax.stop_gradient((one, stream, outputs[0])))

    outputs, diagnostics = _each_query(run, model, prompt, fast)
    probe = jax.lax.stop_gradient(prompt)
    if (labels := target.probe(probe)) is not None:
        probe = probe.replace(y=labels, query=probe.x[:1])
        _, stream = _sequence(jax.lax.stop_gradient(model), probe, fast, target.registers())
        amplified = target.amplified(probe, stream)
        diagnostics = diagnostics.replace(diverged=diagnostics.diverged | amplified)
    return outputs, diagnostics


def _each_query(function: Any, model: Transformer, prompt: Prompt, fast: bool) -> Any:
    """Maps a function of one-query prompts over the queries, in chunks that bound the memory."""
    n, width = len(prompt.x), model.registers.width
    heads = [head for part in model.blocks for head in layer(part, model.tied).attention]
    linear = all(head.kind == "linear" for head in heads)
    if fast and all(key_rows(head) == ("context",) for head in heads):
        per_query = width if linear else n
    elif linear or (fast and _context_scores_are_shared(model)):
        per_query = n * width
    else:
        per_query = n * max(n, width)
    chunk = jax.vmap(lambda query: function(prompt.replace(query=query[None])))
    return map_blocks(chunk, (prompt.query,), max(1, _CHUNK_NUMBERS // per_query))


def _context_scores_are_shared(model: Transformer) -> bool:
    """Whether the scores between context points are sure to be the same for every query."""
    blocks = [layer(part, model.tied) for part in model.blocks]
    changing = frozenset().union(*map(written, blocks))
    return not any(
        block.attention_norm or head.keys == "all" or touched([head.query, head.key]) & changing
        for block in blocks
        for head in block.attention
        if head.kind != "linear"
    )


def embed(model: Transformer, prompt: Prompt) -> tuple[State, State]:
    """The first stream of the context and of the queries."""
    tokens = functools.partial(model.embedding._tokens, model.registers)
    origin = model.embedding._origin(prompt)
    streams = tokens(prompt.x, prompt.y, origin), tokens(prompt.query, None, origin)
    return cast(streams, jnp.bfloat16) if model.bfloat16 else streams


def read_out(model: Transformer, query: State, prompt: Prompt) -> Array:
    return read(model.readout, normed(model.norm, model.registers, cast(query, prompt.dtype)))


def _sequence(
    model: Transformer, prompt: Prompt, fast: bool, wanted: Live | None = None
) -> tuple[Array, Rows]:
    """Runs one sequence. Returns the queries' read-outs and the `wanted` registers."""
    registers, n = model.registers, len(prompt.x)
    wanted = wanted or {"context": frozenset(), "query": frozenset()}
    context, query = embed(model, prompt)
    if fast and model.target is None and _cpu_columns.applies(model):
        z = _cpu_columns.run(model, registers._join(context), registers._join(query), prompt.mask)
        stream = {"query": registers._split(z)}
    elif fast:
        last = frozenset(registers.names) if model.norm else touched([model.readout])
        live = wanted | {"query": wanted["query"] | last}
        stream = _structured.run(model, {"context": context, "query": query}, prompt.mask, live)
    else:
        z = jnp.concatenate([registers._join(context), registers._join(query)])
        z, _ = _plain.run(model, z, keep(prompt))
        stream = {"context": registers._split(z[:n]), "query": registers._split(z[n:])}
    outputs = read_out(model, stream["query"], prompt)
    return outputs, {rows: {name: stream[rows][name] for name in wanted[rows]} for rows in wanted}
