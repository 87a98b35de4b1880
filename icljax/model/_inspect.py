"""Looking inside a model: its activations, and its weights as dense matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax import _checks
from icljax._numerics import cast, common_float
from icljax._pytree import Pytree, static
from icljax.model import _plain
from icljax.model._layers import Block
from icljax.model._maps import Map
from icljax.model._predict import check_arguments, embed, prepare, read_out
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

    stream: Float[Array, "depth+1 sequences tokens width"]
    attention: tuple[Float[Array, "sequences heads tokens tokens"], ...]
    registers: Registers = static()

    def __getitem__(self, name: str) -> Array:
        return self.stream[..., self.registers.slice(name)]


def trace(model: Transformer, prompt: Prompt) -> Trace:
    """Runs the plain forward pass and keeps every layer's residual stream and attention.

    The attention takes depth × tokens² numbers per sequence and head.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> activations = icl.trace(model, icl.Prompt([1, -1], [2, -2], query=[1]))
    >>> print(activations["fit"][:, 0, -1, 0])  # the query's prediction, layer by layer
    [0.   1.   1.5  1.75]
    """
    check_arguments(model, prompt)
    return _trace(model, prompt)


@jax.jit
def _trace(model: Transformer, prompt: Prompt) -> Trace:
    prompt, finite = sanitize(prompt)
    model = prepare(model, prompt)
    registers, mask = model.registers, keep(prompt)
    context, queries = map(registers._join, embed(model, prompt))
    queries = jnp.where(finite[:, None], queries, jnp.nan)

    def record(block: Block, before: Array, after: Array) -> tuple[Array, Array]:
        return after, _plain.attention_weights(block, registers, before, mask)

    def sequence(queries: Array) -> tuple[Array, tuple]:
        z = jnp.concatenate([context, queries])
        _, records = _plain.run(model, z, mask, record)
        return jnp.stack([z, *(r[0] for r in records)]), tuple(r[1] for r in records)

    sequences = queries[None] if model.shared else queries[:, None]
    stream, attention = jax.vmap(sequence, out_axes=(1, 0))(sequences)
    return Trace(stream, attention, registers)


def query_streams(model: Transformer, prompt: Prompt) -> Float[Array, "depth+1 m width"]:
    stream, m = trace(model, prompt).stream, len(prompt.query)
    return stream[:, 0, stream.shape[2] - m :] if model.shared else stream[:, :, -1]


def read_layers(model: Transformer, prompt: Prompt) -> Float[Array, "depth+1 m"]:
    """The means that the model would predict if it ended at each layer."""
    streams, model = query_streams(model, prompt), prepare(model, prompt)

    def mean(z: Array) -> Array:
        outputs = read_out(model, model.registers._split(z), prompt)
        return model.head._predict(outputs, *model.embedding._label_units()).mean

    return jax.vmap(mean)(streams)


def untie(model: Transformer) -> Transformer:
    """The same function, with one `Block` per layer and a dense matrix in each map.

    No weight is shared, and every zero becomes a weight that can train.

    >>> dense = icl.untie(icl.construct.least_squares(dim=2, depth=3))
    >>> dense.blocks[2].attention[0].query.matrix.shape
    (4, 2)
    """
    _checks.instance("model", model, Transformer, "an icljax.Transformer")
    dtype = common_float(*map(jnp.asarray, jax.tree.leaves(model)))
    model = bind(cast(model, dtype))
    validate(model)
    registers = model.registers

    def dense(node: Any) -> Any:
        return registers._all() @ registers.matrix(node, dtype) if isinstance(node, Map) else node

    blocks, readout = jax.tree.map(
        dense, (tuple(layers(model)), model.readout), is_leaf=lambda node: isinstance(node, Map)
    )
    return model.replace(blocks=blocks, readout=readout, tied={})
