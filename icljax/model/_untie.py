"""Ways to give each layer weights of its own, so that a construction can train freely."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import checks
from icljax._core.numerics import cast, common_float, matmul
from icljax._core.types import PyTree
from icljax.model._layers import Attention, Block, FeedForward, Layer, Loop, Part, Skip
from icljax.model._layers.base import is_map
from icljax.model._maps import Fixed, Map, PerLayer, Reference, Slot, Tied, concat, width
from icljax.model._optimise.loops import is_matrix
from icljax.model._transformer import Transformer, bind, layers, substitute
from icljax.model._validate import validate

_SCORE_FIELDS = ("query", "key", "kernel", "self_weight")


def untie(model: Transformer) -> Transformer:
    """The same function, with one `Block` per layer and a dense matrix in each map.

    No weight is shared, and every zero becomes a weight that can train.

    >>> dense = icl.untie(icl.construct.least_squares(dim=2, depth=3))
    >>> dense.blocks[2].attention[0].query.matrix.shape
    (4, 2)
    """
    model = bound(model)
    registers, dtype = model.registers, dtype_of(model)
    return with_maps(model, lambda map_: registers._all() @ registers.matrix(map_, dtype))


def dense_form(model: Transformer) -> Transformer:
    """As `untie` for a bound model, but with one weight for each number that `export.dense` gives.

    So a block's skips become one, whose output is the stream itself. A constant factor of a matrix
    stays outside it, as the 1/√k of `init` does, because it changes how fast the matrix trains.
    """
    registers, dtype = model.registers, dtype_of(model)
    stream = registers._all() if registers.names[1:] else registers[registers.names[0]]

    def dense(map_: Map) -> Map:
        if isinstance(map_, Fixed) and map_.constant and is_matrix(map_):
            return dense(map_.inner).times(map_.constant)
        return stream @ registers.matrix(map_, dtype)

    def merged(block: Block) -> Block:
        skips = [layer for layer in block.skips if type(layer) is not Skip]
        if ours := [(each.source, each.output) for each in block.skips if type(each) is Skip]:
            a, b = (registers.matrix(concat(*maps), dtype) for maps in zip(*ours, strict=True))
            skips.insert(0, Skip(stream @ matmul(a, b.T), stream))
        if type(last := block.feed_forward) is FeedForward and last.bias is not None:
            last = last.replace(bias=jnp.broadcast_to(last.bias, width(last.hidden)))
        return block.replace(skips=skips, feed_forward=last)

    model = with_maps(model, dense)
    return model.replace(blocks=map(merged, layers(model)))


def bound(model: Transformer) -> Transformer:
    """Checked, bound, and in one dtype."""
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    model = bind(cast(model, dtype_of(model)))
    validate(model)
    return model


def dtype_of(model: Transformer) -> np.dtype:
    return common_float(*map(jnp.asarray, jax.tree.leaves(model)))


def with_maps(model: Transformer, change: Callable[[Map], Map]) -> Transformer:
    """Writes out the layers of a bound model, and changes each of their maps and the read-out."""
    blocks, readout = jax.tree.map(
        lambda node: change(node) if is_map(node) else node,
        (tuple(layers(model)), model.readout),
        is_leaf=is_map,
    )
    return model.replace(blocks=blocks, readout=readout, tied={})


def embedding_matrix(model: Transformer) -> Array:
    """The projection, or else the matrix that takes each feature to the register of its name."""
    embedding, registers, dtype = model.embedding, model.registers, dtype_of(model)
    if embedding.projection is not None:
        return embedding.projection
    sizes = {"x": model.dim, "y": 1, "one": 1, "is_query": 1, "square": 1}
    rows = [
        registers.matrix(registers[name], dtype).T
        if name in registers.names
        else jnp.zeros((sizes[name], registers.width), dtype)
        for name in [*sizes, *["position"] * bool(embedding.position)]
    ]
    return jnp.vstack(rows)


def learnable(model: Transformer, *, scores: bool = True) -> Transformer:
    """The same function, in which each layer has its own copy of every non-zero weight.

    This is the "learnable" mode of Kang, Lee and Cheng (arXiv 2605.26713). Wherever a value, a
    self value or a skip reads a register, and wherever an output writes one, there is a new gain
    of 1. Unlike `icljax.untie`, it keeps the zeros and the loops, so it stays quick to train.

    Args:
        model: A construction. A lengthscale becomes one per dimension only if it was built so.
        scores: Also give each layer its own kernel or query weights. The scores must then be
            formed in every layer, which is many times slower.

    >>> model = icl.construct.learnable(icl.construct.least_squares(dim=2, depth=4))
    >>> icl.train.weight_names(model)[:3]
    ['readout.weight', 'tied.block0_head0_key.weight', 'tied.block0_head0_output.weight']
    """
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    dtype = dtype_of(model)
    model = cast(model, dtype)
    tied = dict(model.tied)
    fields = ("value", "self_value", "output") + (_SCORE_FIELDS if scores else ())

    def free(node: PyTree, gains: bool = True) -> PyTree:
        def gain(slot: PyTree) -> PyTree:
            return jnp.ones(slot.width, dtype) * slot if gains and isinstance(slot, Slot) else slot

        node = substitute(node, Tied, model.tied)
        return jax.tree.map(gain, node, is_leaf=lambda child: isinstance(child, Slot))

    def per_turn(node: PyTree, gains: bool, lengths: tuple[int, ...]) -> PyTree:
        """A copy of the node for each turn of the loops around it, with their axes in front."""

        def one(*turns: jax.Array) -> PyTree:
            def take(leaf: PyTree) -> PyTree:
                if not isinstance(leaf, PerLayer):
                    return leaf
                return jax.tree.map(lambda a: a[turns[-leaf.loops :]], model.tied[leaf.name])

            bound = substitute(node, Tied, model.tied)
            return free(jax.tree.map(take, bound, is_leaf=lambda n: isinstance(n, PerLayer)), gains)

        for _ in lengths:
            one = jax.vmap(one)
        return one(*jnp.indices(lengths))

    def convert(label: str, part: PyTree, lengths: tuple[int, ...] = ()) -> "Part | list":
        if isinstance(part, Tied):
            return convert(label, model.tied[part.name], lengths)
        if isinstance(part, tuple | list):
            return [convert(f"{label}_{i}", each, lengths) for i, each in enumerate(part)]
        if isinstance(part, Loop):
            return Loop(convert(label, part.block, (*lengths, part.length)), part.length)
        if not isinstance(part, Block) or any(name.startswith("block") for name in model.tied):
            raise ValueError("This model's layers have weights of their own already.")

        def own(name: str, node: PyTree, gains: bool = True) -> PyTree:
            if node is None or not lengths:
                return free(node, gains)
            tied[f"{label}_{name}"] = per_turn(node, gains, lengths)
            return PerLayer(f"{label}_{name}", len(lengths))

        def head(j: int, old: Layer) -> Layer:
            if type(old) is not Attention:
                return own(f"head{j}", old)
            # A kernel's lengthscales already scale what it compares.
            gains = {name: old.kernel is None or name not in _SCORE_FIELDS for name in fields}
            return old.replace(
                **{n: own(f"head{j}_{n}", getattr(old, n), gains[n]) for n in fields}
            )

        return part.replace(
            attention=[head(j, old) for j, old in enumerate(part.attention)],
            skips=[own(f"skip{j}", skip) for j, skip in enumerate(part.skips)],
            feed_forward=own("feed_forward", part.feed_forward),
        )

    blocks = [convert(f"block{index}", part) for index, part in enumerate(model.blocks)]
    freed = model.replace(blocks=blocks, readout=free(model.readout), tied={})
    nodes = jax.tree.leaves(freed, is_leaf=lambda node: isinstance(node, Reference))
    return freed.replace(tied={n.name: tied[n.name] for n in nodes if isinstance(n, Reference)})
