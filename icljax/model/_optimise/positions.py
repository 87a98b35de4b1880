"""The fast path "positions", for a model that gives each context point a column of its own.

Such a model is as wide as its longest context, and there are two savings. On a shorter context the
columns of the missing points stay 0, so the model is narrowed to leave them out. And a linear head
need not multiply by the one-hot position. It becomes a `LookUp` if that is its key, and a
`ListScores` if that is its value.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from icljax._core.numerics import einsum
from icljax._core.scores import Columns, combine, masked_product
from icljax._core.types import PyTree
from icljax.model._layers import ELEMENTWISE, Attention, Block, FeedForward, Layer, Memory, Skip
from icljax.model._maps import (
    Concat,
    Fixed,
    Map,
    Repeated,
    Scaled,
    Slot,
    Sum,
    Tiled,
    join,
    regroup,
    touched,
    width,
)
from icljax.model._optimise.liveness import written
from icljax.model._registers import Registers
from icljax.model._tokens import Tokens
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.model._view import View


class LookUp(Attention):
    """Linear attention whose key i is 1 in column i, so that column i of a query weighs value i."""

    def remember(self, tokens: Tokens) -> Memory:
        k, values = super().remember(tokens)
        return Memory(k[:, :0], values)

    def update(self, tokens: Tokens, memory: Memory, view: View) -> Columns:
        q, v = self._cut(self._queries(tokens)), join(memory.values)
        v = v if view._real is None else jnp.where(view._real[:, None], v, 0)
        n = min(len(v), q.shape[2])
        q, v = q[..., :n], self._cut(v[:n])
        if view.lag is None and self.heads == 1:  # with an axis of heads, XLA would transpose v
            sums = einsum("ji,iv->jv", q[:, 0], v[:, 0])[:, None]
        elif view.lag is None:
            sums = einsum("jhi,ihv->jhv", q, v)
        else:
            mask = view.mask[:, :n]
            sums = jax.vmap(masked_product, (None, 1, 1), 1)(
                mask, jnp.where(mask[:, None], q, 0), v
            )
        widths = tuple(columns.shape[1] for columns in memory.values)
        groups = regroup((jax.lax.collapse(sums, 1),), widths)
        return combine(groups, self._own(tokens, memory), None, None)


class ListScores(Attention):
    """Linear attention whose value i is 1 in column i, so that it writes its scores in a row."""

    def remember(self, tokens: Tokens) -> Memory:
        return Memory(super().remember(tokens).k, ())

    def update(self, tokens: Tokens, memory: Memory, view: View) -> Columns:
        size = width(self.output) // self.heads  # type: ignore[arg-type]
        q, k = self._cut(self._queries(tokens)), self._cut(memory.k[:size])
        scores = jnp.where(view.mask[:, None, :size], einsum("jhk,ihk->jhi", q, k), 0)
        return (jax.lax.collapse(jnp.pad(scores, ((0, 0), (0, 0), (0, size - len(k)))), 1),)


def fitted(model: Transformer, n: int) -> Transformer:
    """A bound model that gives the same results on a context of n points."""
    if model.embedding.position != "one_hot" or model.embedding.learned_positions is not None:
        return model
    blocks = distinct_blocks(model)
    normed = model.norm or any(norm for block in blocks for norm, _ in block._stages())
    if normed or "position" in written(blocks):
        return model
    n = model.embedding._tokens_per_point * n + (model.embedding.tokens != "pairs")  # positions
    if n < width(model.registers.position) and (wide := _per_position_registers(model, blocks)):
        model = _narrowed(model, wide, n)
    blocks = jax.tree.map(_looking_up, model.blocks, is_leaf=lambda node: isinstance(node, Layer))
    return model.replace(blocks=blocks)


def _looking_up(node: PyTree) -> PyTree:
    def one_hot(map_: Map) -> bool:
        count, each = (map_.count, map_.inner) if isinstance(map_, Tiled) else (1, map_)
        return count == node.heads and isinstance(each, Slot) and each.name == "position"

    linear = type(node) is Attention and node.kind == "linear" and not node.mean
    if not linear or node.keys not in ("context", "causal", "earlier"):
        return node
    if one_hot(node.key):
        return LookUp(**vars(node))
    return ListScores(**vars(node)) if one_hot(node.value) and node.self_value is None else node


def _narrowed(model: Transformer, wide: frozenset[str], n: int) -> Transformer:
    size = width(model.registers.position)
    widths = {k: w // size * n if k in wide else w for k, w in model.registers._widths.items()}

    def narrow(node: PyTree) -> PyTree:
        if isinstance(node, Repeated):
            return node.replace(count=n)
        return Slot(node.name, widths[node.name]) if isinstance(node, Slot) else node

    blocks = jax.tree.map(narrow, model.blocks, is_leaf=lambda node: _is_leaf_map(node, size))
    return model.replace(registers=Registers(**widths), blocks=blocks)


def _per_position_registers(model: Transformer, blocks: list[Block]) -> frozenset[str]:
    """The registers that can be narrowed, because they hold runs with a column for each position.

    There are none unless every layer treats the columns of a run alike, and leaves 0 in a column
    that no point uses. A run may be summed into an ordinary column only by an output.

    For example, `position` is one run. A head that copies `position.tile(2)` into `w` makes `w` two
    runs, and so both can be narrowed. A layer that reads `w[::-1]` would move a point's column to
    where no point is, and then nothing can be.
    """
    size = width(model.registers.position)
    pairs = [pair for block in blocks for pair in _paired_maps(block)]

    def leaf_maps(maps: PyTree, kind: type) -> list:
        found = jax.tree.leaves(maps, is_leaf=lambda node: _is_leaf_map(node, size))
        return [node for node in found if isinstance(node, kind)]

    def aligned(map_: Map, groups: int = 1) -> bool:
        """Whether each of the map's `groups` is whole runs, with their columns in order."""
        if width(map_) % (groups * size):
            return False
        if isinstance(map_, Scaled):
            shape = map_.weight.shape  # one number, or one for each group of runs
            return len(shape) != 1 and aligned(map_.inner, *shape[:1])
        if isinstance(map_, Fixed | Sum | Concat | Tiled):
            return all(map(aligned, map_._parts()))
        return _is_leaf_map(map_, size) and bool(touched([map_]) & wide) == isinstance(map_, Slot)

    # Whatever is written from such a register is one too.
    wide, before = frozenset(["position"]), frozenset[str]()
    while wide != before:
        before = wide
        wide |= touched(
            leaf_maps([output for reads, output, *_ in pairs if touched(reads) & wide], Slot)
        )

    for reads, output, groups, gated in pairs:
        maps = [*reads, *filter(None, [output])]
        if (touched(maps) & wide or leaf_maps(maps, Repeated)) and (
            groups is None
            or leaf_maps(reads[gated:], Repeated)
            or not all(aligned(m, groups) for m in maps)
        ):
            return frozenset()
    outside = touched([model.readout]) | model.embedding._filled(model.registers) - {"position"}
    return frozenset() if wide & outside else wide


def _is_leaf_map(node: PyTree, size: int) -> bool:
    """Whether a map is a register, or repeats each of its columns into a whole run."""
    return isinstance(node, Slot) or (isinstance(node, Repeated) and node.count == size)


def _paired_maps(block: Block) -> Iterator[tuple[list[Map], Map | None, int | None, bool]]:
    """The groups of maps whose columns are paired off, such as a head's values and its output.

    Each is the maps that are read, the map that is written if there is one, and the number of heads
    that share their columns. That number is None where a column of zeros could change the result.
    Last comes whether the first map is gated by the second, and so need not be 0 where that is.
    """
    for layer in block._layers():
        if type(layer) is Attention and not callable(layer.kind):
            products = layer.kind in ("linear", "softmax")
            yield [layer.query, layer.key], None, layer.heads if products else None, False
            yield [layer.value, *filter(None, [layer.self_value])], layer.output, layer.heads, False
            continue
        gated = type(layer) is FeedForward and layer.gate is not None and layer.bias is None
        keeps_zeros = type(layer) is Skip or (gated and layer.activation in ELEMENTWISE)  # type: ignore[attr-defined]
        yield layer._reads()[0], layer.output, 1 if keeps_zeros else None, gated
