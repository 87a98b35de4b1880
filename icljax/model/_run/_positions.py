"""Shortcuts for a model whose embedding gives each context point a column of its own.

Such a model is as wide as its longest context. On a shorter one, the columns of the missing points
stay 0, so they are dropped. And a linear head whose key is the one-hot position looks its values
up, which spares it one of its two products.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core.numerics import einsum
from icljax._core.scores import Columns
from icljax._core.types import PyTree
from icljax.model._activations import ELEMENTWISE
from icljax.model._layers import Attention, Block
from icljax.model._maps import (
    Concat,
    Fixed,
    Map,
    Repeated,
    Scaled,
    Slot,
    State,
    Sum,
    Tiled,
    touched,
    width,
)
from icljax.model._registers import Registers
from icljax.model._run._dataflow import written
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.prompt import Prompt


class Places(Map):
    """Marks a key that is the one-hot position in every head. There is no need to read it."""

    inner: Map

    def _read(self, state: State) -> Columns:
        return (state["position"][:, :0],)


def look_up(
    head: Attention, q: Float[Array, "m k"], v: Float[Array, "n v"], mask: Bool[Array, " n"] | None
) -> Float[Array, "m v"]:
    """Σᵢ (qⱼ·eᵢ)·vᵢ, where eᵢ is 1 in the column that counts the points before i."""
    q = head._cut(q)[..., : len(v)]
    if mask is None:
        v = v[: q.shape[2]]
    else:
        rows = jnp.argsort(~mask, stable=True)[: q.shape[2]]
        v = jnp.where(mask[rows, None], v[rows], 0)
    return jax.lax.collapse(einsum("jhi,ihv->jhv", q, head._cut(v)), 1)


def fitted(model: Transformer, prompt: Prompt) -> Transformer:
    """A bound model that gives the same results on this prompt, for the fast path to run."""
    if model.embedding.position != "one_hot":
        return model
    blocks, n = distinct_blocks(model), len(prompt.x)
    normed = model.norm or any(b.attention_norm or b.feed_forward_norm for b in blocks)
    if not normed and "position" not in written(blocks):
        if n < width(model.registers.position) and (wide := _by_position(model, blocks)):
            model = _narrowed(model, wide, n)
        model = model.replace(blocks=jax.tree.map(_marked, model.blocks, is_leaf=_is_head))
    return model


def _is_head(node: PyTree) -> bool:
    return isinstance(node, Attention)


def _marked(node: PyTree) -> PyTree:
    if not _is_head(node) or (node.kind, node.keys, node.mean) != ("linear", "context", False):
        return node
    count, key = (node.key.count, node.key.inner) if isinstance(node.key, Tiled) else (1, node.key)
    one_hot = count == node.heads and isinstance(key, Slot) and key.name == "position"
    return node.replace(key=Places(node.key)) if one_hot else node


def _narrowed(model: Transformer, wide: frozenset[str], n: int) -> Transformer:
    size = width(model.registers.position)
    widths = {k: w // size * n if k in wide else w for k, w in model.registers._widths.items()}

    def narrow(node: PyTree) -> PyTree:
        if isinstance(node, Repeated):
            return node.replace(count=n)
        return Slot(node.name, widths[node.name]) if isinstance(node, Slot) else node

    blocks = jax.tree.map(narrow, model.blocks, is_leaf=lambda node: _is_end(node, size))
    return model.replace(registers=Registers(**widths), blocks=blocks)


def _by_position(model: Transformer, blocks: list[Block]) -> frozenset[str]:
    """The registers made of runs with a column for each position.

    It is empty unless the layers treat those columns alike, and keep an unused one at 0. Only an
    output may sum a run into an ordinary column.
    """
    size, links = width(model.registers.position), [link for b in blocks for link in _links(b)]

    def ends(maps: PyTree, kind: type) -> list:
        found = jax.tree.leaves(maps, is_leaf=lambda node: _is_end(node, size))
        return [node for node in found if isinstance(node, kind)]

    def aligned(map_: Map, groups: int = 1) -> bool:
        if width(map_) % (groups * size):
            return False
        if isinstance(map_, Scaled):
            shape = map_.weight.shape  # one number, or one for each group of runs
            return len(shape) != 1 and aligned(map_.inner, *shape[:1])
        if isinstance(map_, Fixed | Sum | Concat | Tiled):
            return all(map(aligned, map_._parts()))
        return _is_end(map_, size) and bool(touched([map_]) & wide) == isinstance(map_, Slot)

    wide, before = frozenset(["position"]), frozenset[str]()
    while wide != before:
        before = wide
        wide |= touched(ends([output for reads, output, _ in links if touched(reads) & wide], Slot))

    for reads, output, groups in links:
        maps = [*reads, *filter(None, [output])]
        if (touched(maps) & wide or ends(maps, Repeated)) and (
            groups is None or ends(reads, Repeated) or not all(aligned(m, groups) for m in maps)
        ):
            return frozenset()
    outside = touched([model.readout]) | model.embedding._features() - {"position"}
    return frozenset() if wide & outside else wide


def _is_end(node: PyTree, size: int) -> bool:
    """Whether it is a register, or makes a whole run of each column."""
    return isinstance(node, Slot) or (isinstance(node, Repeated) and node.count == size)


def _links(block: Block) -> Iterator[tuple[list[Map], Map | None, int | None]]:
    """The maps whose columns meet one to one: some that are read, and perhaps one that is written.

    The number is of the groups that they are cut into. It is None if a 0 there may matter.
    """
    for head in block.attention:
        products = head.kind in ("linear", "softmax")
        yield [head.query, head.key], None, head.heads if products else None
        values = [head.value, *filter(None, [head.self_value])]
        yield values, head.output, None if callable(head.kind) else head.heads
    for skip in block.skips:
        yield [skip.source], skip.output, 1
    if (ff := block.feed_forward) is not None:
        gated = ff.gate is not None and ff.bias is None and ff.activation in ELEMENTWISE
        yield [ff.hidden, *filter(None, [ff.gate])], ff.output, 1 if gated else None
