"""The one model type: constructed, random and trained weights all take this form."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from icljax import heads
from icljax._core import checks, limits
from icljax._core.pytree import Pytree, static
from icljax.model._embedding import Embedding
from icljax.model._layers import Block, Loop, Norm
from icljax.model._maps import Map, PerLayer, Reference, Tied
from icljax.model._registers import Registers


class Transformer(Pytree):
    """An embedding, a stack of blocks, and a read-out from each query's row.

    Attributes:
        registers: The layout of the residual stream.
        embedding: Makes the tokens.
        blocks: Each is a `Block` or a `Loop` of them.
        readout: The map from a query's last stream to what the head reads.
        head: Makes the prediction.
        tied: The weights that `Tied` and `PerLayer` name.
        norm: Applied before the read-out.
        shared: True if all queries join the context in one sequence, where they are never
            keys. False if each query has a sequence of its own.
        target: The estimator that a construction should equal. Only the diagnostics read it,
            and training leaves it alone.
        remat: Recompute each block in the backward pass, to save memory.
        bfloat16: Run the blocks in bfloat16. The embedding and the head keep the prompt's dtype.
    """

    registers: Registers = static()
    embedding: Embedding
    blocks: tuple[Block | Loop, ...]
    readout: Map
    head: heads.Head = heads.Point()
    tied: Any = None
    norm: Norm | None = None
    shared: bool = static(default=False)
    target: Any = None
    remat: bool = static(default=False)
    bfloat16: bool = static(default=False)

    def __post_init__(self) -> None:
        checks.instance("registers", self.registers, Registers, "an icljax.Registers")
        checks.instance("head", self.head, heads.Head, "a head, such as icljax.heads.Point()")
        self._set(blocks=tuple(self.blocks), tied=dict(self.tied or {}))

    @property
    def dim(self) -> int:
        return self.embedding.dim

    @property
    def depth(self) -> int:
        """The number of layers."""
        return sum(part.length if isinstance(part, Loop) else 1 for part in self.blocks)

    def with_tied(self, **weights: Any) -> "Transformer":
        """Returns a copy in which some entries of `tied` are replaced."""
        for name in weights:
            checks.one_of("The name of a tied weight", name, self.tied)
        return self.replace(tied=self.tied | weights)


def substitute(tree: Any, kind: type[Reference], weights: Mapping[str, Any]) -> Any:
    """Puts weights in the place of every reference of one kind."""

    def look_up(node: Any) -> Any:
        if not isinstance(node, kind):
            return node
        checks.one_of("The name of a tied weight", node.name, weights)
        return substitute(weights[node.name], kind, weights)

    return jax.tree.map(look_up, tree, is_leaf=lambda node: isinstance(node, kind))


def per_layer_names(tree: Any) -> list[str]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, PerLayer))
    return sorted({node.name for node in nodes if isinstance(node, PerLayer)})


def bind(model: Transformer) -> Transformer:
    """Resolves `Tied`. Each use of a weight then holds the very same array."""
    return substitute(model, Tied, model.tied)


def stacks(loop: Loop, tied: Mapping[str, Any]) -> dict[str, Any]:
    """The weights that differ between a loop's layers, each with the layers on its first axis."""
    for name in per_layer_names(loop):
        checks.one_of("The name of a tied weight", name, tied)
        for leaf in jax.tree.leaves(tied[name]):
            if leaf.shape[:1] != (loop.length,):
                raise ValueError(
                    f"{name!r} has shape {leaf.shape}, but its loop has {loop.length} layers "
                    "and needs an entry for each."
                )
    return {name: tied[name] for name in per_layer_names(loop)}


def layer(part: Block | Loop, tied: Mapping[str, Any], index: int = 0) -> Block:
    """One layer of a bound loop, as an ordinary block."""
    if isinstance(part, Block):
        return part
    weights = jax.tree.map(lambda stack: stack[index], stacks(part, tied))
    return substitute(part.block, PerLayer, weights)


def check_unrolled(job: str, depth: int) -> None:
    limits.check_count(job, depth, "separate layers", 10_000, "Lower the depth.")


def layers(model: Transformer) -> Iterator[Block]:
    """Every layer of a bound model, in order."""
    check_unrolled("Writing out every layer", model.depth)
    for part in model.blocks:
        for index in range(part.length if isinstance(part, Loop) else 1):
            yield layer(part, model.tied, index)
