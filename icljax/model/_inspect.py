"""Looking inside a model: its activations, and its weights as dense matrices."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, hardware, limits
from icljax._core.numerics import cast, common_float
from icljax._core.pytree import Pytree, static
from icljax._core.types import Count, PyTree
from icljax.model import _arithmetic, _run
from icljax.model._edit import Edit
from icljax.model._layers import Block
from icljax.model._maps import Map
from icljax.model._predict import check_arguments, edited_streams, embed, prepare, read_out
from icljax.model._registers import Registers
from icljax.model._transformer import Transformer, bind, layers
from icljax.model._validate import validate
from icljax.prompt import Prompt, keep, sanitize


class Trace(Pytree):
    """A model's activations. `trace["name"]` is one register of the stream.

    There is one sequence per query, or a single one if the model's queries share it. Its tokens
    are the context, then the query or queries.

    Attributes:
        stream: The embedding, then the result of each layer.
        attention: For each layer, the weight κᵢⱼ/Dⱼ that token j gives to key i, with shape
            (sequences, heads, j, i). A self weight makes up the rest of a normalised row.
        registers: The layout of the stream's last axis.
    """

    stream: Float[Array, "layers sequences tokens width"]
    attention: tuple[Float[Array, "sequences _heads tokens tokens"], ...]
    registers: Registers = static()

    def __getitem__(self, name: str) -> Array:
        return self.stream[..., self.registers.slice(name)]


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
    sequences, tokens = 1, len(prompt.x) + len(prompt.query)
    if not model.shared:
        sequences, tokens = len(prompt.query), len(prompt.x) + 1
    validate(bound := bind(cast(model, prompt.dtype)))
    blocks = list(layers(bound))
    if not hardware.any_traced(model, prompt):  # or the attention may never be computed
        _check_size(model, blocks, prompt, sequences, tokens)
    stream, mask = _plain(model, prompt) if edit is None else _edited(model, prompt, edit)
    attention = (_attention(b, model.registers, stream, i, mask) for i, b in enumerate(blocks))
    return Trace(stream, tuple(attention), model.registers)


def _check_size(
    model: Transformer, blocks: list[Block], prompt: Prompt, sequences: int, tokens: int
) -> None:
    heads, width = sum(h.heads for block in blocks for h in block.attention), model.registers.width
    numbers = sequences * tokens * (heads * tokens + 2 * model.depth * width)
    job = f"A trace of {model.depth:,} layers and {sequences:,} × {tokens:,} tokens"
    advice = "Use fewer queries, or take only the stream from it under jax.jit."
    limits.check_memory(job, numbers * prompt.dtype.itemsize, advice)
    stream = jax.ShapeDtypeStruct((model.depth + 1, sequences, tokens, width), prompt.dtype)
    programs = [_attention.trace(b, model.registers, stream, 0, keep(prompt)) for b in blocks]
    limits.check_work(job, programs, advice)


def _plain(model: Transformer, prompt: Prompt) -> tuple[Array, Array]:
    return limits.call_often(lambda: _arithmetic.job(model, prompt), _streams, (model, prompt))


@jax.jit
def _streams(model: Transformer, prompt: Prompt) -> tuple[Array, Array]:
    prompt, finite = sanitize(prompt)
    model = prepare(model, prompt)
    context, queries = map(model.registers._join, embed(model, prompt))
    queries = jnp.where(finite[:, None], queries, jnp.nan)

    def sequence(queries: Array) -> Array:
        z = jnp.concatenate([context, queries])
        return jnp.concatenate([z[None], _run.streams(model, z, keep(prompt))[1]])

    sequences = queries[None] if model.shared else queries[:, None]
    return jax.vmap(sequence, out_axes=1)(sequences), keep(prompt)


def _edited(model: Transformer, prompt: Prompt, edit: Edit) -> tuple[Array, Array]:
    stream = jnp.stack([*map(model.registers._join, edited_streams(model, prompt, edit, False))])
    prompt, finite = sanitize(prompt)
    finite = finite[None] if model.shared else finite[:, None]
    finite = jnp.pad(finite, ((0, 0), (len(prompt.x), 0)), constant_values=True)
    return jnp.where(finite[None, ..., None], stream, jnp.nan), keep(prompt)


@functools.partial(jax.jit, static_argnums=1)
def _attention(
    block: Block, registers: Registers, stream: Array, index: Count, mask: Array
) -> Array:
    """One layer at a time, so that no second copy of them all is held."""
    block = cast(block, stream.dtype)
    return jax.vmap(lambda z: _run.attention_weights(block, registers, z, mask))(stream[index])


def query_streams(model: Transformer, prompt: Prompt) -> Float[Array, "layers m width"]:
    check_arguments(model, prompt)
    stream, m = _plain(model, prompt)[0], len(prompt.query)
    return stream[:, 0, stream.shape[2] - m :] if model.shared else stream[:, :, -1]


def read_layers(model: Transformer, prompt: Prompt) -> Float[Array, "layers m"]:
    """The means that the model would predict if it ended at each layer."""
    streams, model = query_streams(model, prompt), prepare(model, prompt)

    def mean(z: Array) -> Array:
        outputs = read_out(model, model.registers._split(z), prompt)
        return model.head.predict(outputs, *model.embedding._label_units()).mean

    return jax.vmap(mean)(streams)


def untie(model: Transformer) -> Transformer:
    """The same function, with one `Block` per layer and a dense matrix in each map.

    No weight is shared, and every zero becomes a weight that can train.

    >>> dense = icl.untie(icl.construct.least_squares(dim=2, depth=3))
    >>> dense.blocks[2].attention[0].query.matrix.shape
    (4, 2)
    """
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    dtype = common_float(*map(jnp.asarray, jax.tree.leaves(model)))
    model = bind(cast(model, dtype))
    validate(model)
    registers = model.registers

    def dense(node: PyTree) -> PyTree:
        return registers._all() @ registers.matrix(node, dtype) if isinstance(node, Map) else node

    blocks, readout = jax.tree.map(
        dense, (tuple(layers(model)), model.readout), is_leaf=lambda node: isinstance(node, Map)
    )
    return model.replace(blocks=blocks, readout=readout, tied={})
