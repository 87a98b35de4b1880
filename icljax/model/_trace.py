"""A model's activations: the stream after every layer, and the attention in each."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from icljax._core import hardware, limits
from icljax._core.numerics import cast
from icljax._core.pytree import Pytree, static
from icljax._core.types import Count, PyTree
from icljax.model import _arithmetic, _edit
from icljax.model._conclude import head_of, read_out
from icljax.model._edit import Edit
from icljax.model._layers import Block, Layer, Recurrent, Sides
from icljax.model._maps import State
from icljax.model._prepare import check_arguments, embed, prepare
from icljax.model._registers import Registers
from icljax.model._run import Pass
from icljax.model._tokens import Tokens
from icljax.model._transformer import Transformer, bind, layers
from icljax.model._validate import validate
from icljax.model._view import View, followed
from icljax.prompt import Prompt, sanitize

_PLAIN = frozenset[str]()


class Trace(Pytree):
    """A model's activations. `trace["name"]` is one register of the stream.

    There is one sequence per query, or a single one if the model's queries share it. Its tokens
    are the context, then the query or queries. With `tokens="alternate"`, each point of the context
    is two tokens.

    Attributes:
        stream: The embedding, then the result of each layer.
        attention: For each layer, the weight κᵢⱼ/Dⱼ that token j gives to key i, with shape
            (sequences, heads, j, i). A self weight makes up the rest of a normalised row. In our
            recurrent layers, it is the weight of value i in what token j reads.
        registers: The layout of the stream's last axis.
    """

    stream: Float[Array, "layers sequences tokens width"]
    attention: tuple[Float[Array, "sequences _heads tokens tokens"], ...]
    registers: Registers = static()

    def __getitem__(self, name: str) -> Array:
        return self.stream[..., self.registers.slice(name)]


class _Showing(Pass):
    """Never folds a recurrent layer's tokens into its state, so that each can be given a weight."""

    def _keeps_tokens(self, layer: Layer) -> bool:
        return isinstance(layer, Recurrent) or super()._keeps_tokens(layer)


def trace(model: Transformer, prompt: Prompt, *, edit: Edit | None = None) -> Trace:
    """Runs the plain forward pass and keeps every layer's residual stream and attention.

    The attention takes depth × tokens² numbers per sequence and head. A trace that is too large
    is refused. With an `edit`, as in `predict`, it holds each stream as edited.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> activations = icl.trace(model, icl.Prompt([1, -1], [2, -2], query=[1]))
    >>> print(activations["fit"][:, 0, -1, 0])  # the query's prediction, layer by layer
    [0.   1.   1.5  1.75]
    """
    check_arguments(model, prompt)
    n, m = model.embedding._tokens_per_point * len(prompt.x), len(prompt.query)
    sequences, tokens = (1, n + m) if model.shared else (m, n + 1)
    validate(bound := bind(cast(model, prompt.dtype)))
    blocks, clean = list(layers(bound)), sanitize(prompt)[0]
    run = _Showing.of(bound, clean, _PLAIN)
    if not hardware.any_traced(model, prompt):  # or the attention may never be computed
        _check_size(model, run, blocks, sequences, tokens, prompt.dtype)
    stream = _plain(model, prompt) if edit is None else _edited(model, prompt, edit)
    attention = (_attention(run, block, stream, i) for i, block in enumerate(blocks))
    return Trace(stream, tuple(attention), model.registers)


def _check_size(
    model: Transformer, run: Pass, blocks: list[Block], sequences: int, tokens: int, dtype: np.dtype
) -> None:
    heads = sum(layer._heads for block in blocks for layer in block.attention)
    width = model.registers.width
    numbers = sequences * tokens * (heads * tokens + 2 * model.depth * width)
    job = f"A trace of {model.depth:,} layers and {sequences:,} × {tokens:,} tokens"
    advice = "Use fewer queries, or take only the stream from it under jax.jit."
    limits.check_memory(job, numbers * dtype.itemsize, advice)
    stream = jax.ShapeDtypeStruct((model.depth + 1, sequences, tokens, width), dtype)
    limits.check_work(job, [_attention.trace(run, b, stream, 0) for b in blocks], advice)


def _plain(model: Transformer, prompt: Prompt) -> Array:
    return limits.call_often(lambda: _arithmetic.job(model, prompt), _streams, (model, prompt))


@jax.jit
def _streams(model: Transformer, prompt: Prompt) -> Float[Array, "layers sequences tokens width"]:
    prompt, finite = sanitize(prompt)
    model = prepare(model, prompt)
    run, start = Pass.of(model, prompt, _PLAIN), embed(model, prompt)

    def dense(_: Block | None, stream: Sides, *__: list) -> Array:
        return model.registers._join(run.as_sequence(stream))

    def sequence(queries: State) -> Array:
        stream = start | {"query": queries}
        _, records = run.fold(model.blocks, stream, record=dense)
        return _in_order((dense(None, stream), *records))

    def by_sequence(rows: Array) -> Array:
        rows = jnp.where(finite[:, None], rows, jnp.nan)
        return rows[None] if model.shared else rows[:, None]

    with hardware.using(chunks=False):
        return jax.vmap(sequence, out_axes=1)(jax.tree.map(by_sequence, start["query"]))


def _in_order(records: tuple, loops: int = 0) -> Array:
    """Stacks the fold's records of the stream by layer, behind the axes of the `loops` around."""
    stacks = [
        jax.lax.collapse(_in_order(each, loops + 1), loops, loops + 2)
        if isinstance(each, tuple)
        else jnp.expand_dims(each, loops)
        for each in records
    ]
    return jnp.concatenate(stacks, loops)


def _edited(model: Transformer, prompt: Prompt, edit: Edit) -> Array:
    stream = jnp.stack([*map(model.registers._join, _edit.streams(model, prompt, edit, _PLAIN))])
    prompt, finite = sanitize(prompt)
    finite = finite[None] if model.shared else finite[:, None]
    finite = jnp.pad(finite, ((0, 0), (stream.shape[2] - finite.shape[1], 0)), constant_values=True)
    return jnp.where(finite[None, ..., None], stream, jnp.nan)


@jax.jit
def _attention(
    run: Pass, block: Block, stream: Array, index: Count
) -> Float[Array, "sequences heads tokens tokens"]:
    """For one layer at a time, so that no second copy of them all is held."""
    block, tokens = cast(block, stream.dtype), stream.shape[2]
    numbered = run.as_sides({"token": jnp.arange(tokens)[:, None]})

    def shown(layer: Layer, seen: dict[str, Tokens], side: str) -> Array:
        """The weights that one side gives, as (token, heads, token) in the prompt's order."""
        memory, own = run.memory(layer, seen), numbered[side]["token"]
        weights = run.call(functools.partial(_weights, layer), layer, seen[side], memory, side)
        if layer.keys == "self":
            return jnp.where((jnp.arange(tokens)[None] == own)[:, None], weights, 0)
        keys = run.remembered(layer.keys, numbered)["token"][:, 0]

        def placed(weights: Array, own: Array) -> Array:
            index = followed(keys, own, run.size) if run.sees_itself(layer.keys, side) else keys
            return jnp.zeros_like(weights, shape=(layer._heads, tokens)).at[:, index].add(weights)

        return jax.vmap(placed)(weights, own)

    def sequence(z: Array) -> Array:
        rows = run.as_sides(run.registers._split(z))
        seen = {each: run.tokens(rows[each])._through(block.attention_norm) for each in rows}
        heads = [
            run.as_sequence({each: shown(layer, seen, each) for each in rows})
            for layer in block.attention
            if layer._heads
        ]
        return jnp.hstack([jnp.zeros((tokens, 0, tokens), z.dtype), *heads]).swapaxes(0, 1)

    with hardware.using(chunks=False):
        return jax.vmap(sequence)(stream[index])


def _weights(layer: Layer, tokens: Tokens, memory: PyTree, view: View) -> Float[Array, "m heads n"]:
    weights = layer.attention_weights(tokens, memory, view)
    if weights.shape != (layer._heads, *view.shape):
        raise ValueError(
            f"{type(layer).__name__}.attention_weights must have shape (heads, m, n) = "
            f"{layer._heads, *view.shape}; got {weights.shape}."
        )
    return weights.swapaxes(0, 1)


def query_streams(model: Transformer, prompt: Prompt) -> Float[Array, "layers m width"]:
    check_arguments(model, prompt)
    stream, m = _plain(model, prompt), len(prompt.query)
    return stream[:, 0, stream.shape[2] - m :] if model.shared else stream[:, :, -1]


def read_layers(model: Transformer, prompt: Prompt) -> Float[Array, "layers m"]:
    """The means that the model would predict if it ended at each layer."""
    streams, model = query_streams(model, prompt), prepare(model, prompt)

    def mean(z: Array) -> Array:
        return head_of(model, read_out(model, model.registers._split(z), prompt)).mean

    return jax.vmap(mean)(streams)
