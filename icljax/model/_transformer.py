"""The one model type: constructed, random and trained weights all take this form."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import jax

from icljax import heads
from icljax._core import checks, limits
from icljax._core.pytree import Converted, Pytree, field, static
from icljax._core.types import PyTree
from icljax.model import _loops
from icljax.model._embedding import Embedding
from icljax.model._layers import Block, Norm, Part
from icljax.model._layers.base import output_map
from icljax.model._maps import Map, PerLayer, Reference, Tied
from icljax.model._registers import Registers
from icljax.model._target import Equals, Target

PRECISIONS = ("highest", "high", "default")


def _parts(name: str, parts: PyTree) -> tuple[Part, ...]:
    return (parts,) if isinstance(parts, Part) else tuple(parts)


def _target(name: str, target: Target | Callable) -> Target:
    return target if isinstance(target, Target) else Equals.of(target)


class Transformer(Pytree, tag="transformer"):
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
        target: What a construction should equal: a function from a prompt to a prediction or to
            means, or a `model.Target`. Only the diagnostics read it, and training leaves it alone.
            Its numbers are leaves of the model, which `train.partition` splits from the weights.
            Without one there is no error bound, and a mean counts as `diverged` once it is a
            hundred times what a straight line through the context could reach.
        remat: Recompute each block in the backward pass, to save memory.
        bfloat16: Run the blocks in bfloat16. The embedding and the head keep the prompt's dtype.
        constructed: Whether the weights state an algorithm. Such a model trains by
            `train.relative_adam`, and refuses bfloat16. None means that it does if it has a target.
        precision: Of the blocks' float32 products on an accelerator: "highest", "high" or
            "default", as in `jax.lax.Precision`. None is `jax.default_matmul_precision` if that is
            set, and otherwise "highest". A construction always runs at "highest".
        fused: Whether softmax attention runs in an accelerator's fused kernel, which is faster and
            never holds the scores. Those kernels have no forward-mode derivative. So the default,
            None, uses one only where no such derivative can be asked for: in `pretrain` and
            `evaluate` with a built-in loss, and in `predict` outside `jit`, `vmap` and `grad`. If
            JAX sees several TPU chips, a `jit` of your own gets the kernel only inside `shard_map`.
    """

    registers: Registers = static()
    embedding: Embedding
    blocks: Converted[Iterable[Part | Reference], tuple[Part, ...]] = field(converter=_parts)
    readout: Converted[Map | Reference, Map] = field(converter=output_map)
    head: heads.Head = heads.Point()
    tied: dict[str, PyTree] = None  # type: ignore[assignment]
    norm: Norm | None = None
    shared: bool = static(default=False)
    target: Converted[Target | Callable | None, Target | None] = field(
        converter=_target, default=None
    )
    remat: bool = static(default=False)
    bfloat16: bool = static(default=False)
    constructed: bool | None = static(default=None)
    precision: str | None = static(default=None)
    fused: bool | None = static(default=None)

    def __post_init__(self) -> None:
        checks.instance("registers", self.registers, Registers, "an icljax.Registers")
        checks.instance("head", self.head, heads.Head, "a head, such as icljax.heads.Point()")
        checks.instance("embedding", self.embedding, Embedding, "an icljax.model.Embedding")
        checks.one_of("precision", self.precision, (None, *PRECISIONS))
        checks.one_of("fused", self.fused, (None, True, False))
        self._set(tied=dict(self.tied or {}))

    @property
    def dim(self) -> int:
        return self.embedding.dim

    @property
    def outputs(self) -> int:
        """How many numbers each label has."""
        return self.embedding.outputs

    @property
    def depth(self) -> int:
        """The number of layers."""
        return _loops.depth(self.blocks, self.tied)

    @property
    def _is_construction(self) -> bool:
        """What `constructed` says, or implies."""
        return self.target is not None if self.constructed is None else self.constructed

    def with_tied(self, **weights: PyTree) -> "Transformer":
        """Returns a copy in which some entries of `tied` are replaced."""
        for name in weights:
            checks.one_of("The name of a tied weight", name, self.tied)
        return self.replace(tied=self.tied | weights)

    def __repr__(self) -> str:
        sizes = f"dim={self.dim}, depth={self.depth}, width={self.registers.width}"
        head = type(self.head).__name__
        return f"Transformer({sizes}, head={head}, parameters={self._parameters():,})"

    def _parameters(self) -> int:
        """How many numbers the forward pass reads. The target and the ranges only set flags."""
        return parameters(self) - parameters((self.target, self.embedding.ranges))

    def _constants(self) -> list[tuple[str, ...]]:
        """The paths of the fields that never train, as the parts that own them declare."""
        owners = {"embedding": self.embedding._constants, "head": self.head.constants}
        return [("target",), *((owner, name) for owner in owners for name in owners[owner])]


def parameters(tree: PyTree) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree))


def substitute(tree: PyTree, kind: type[Reference], weights: Mapping[str, PyTree]) -> PyTree:
    """Puts weights in the place of every reference of one kind."""

    def look_up(node: PyTree) -> PyTree:
        if not isinstance(node, kind):
            return node
        checks.one_of("The name of a tied weight", node.name, weights)
        return substitute(weights[node.name], kind, weights)

    return jax.tree.map(look_up, tree, is_leaf=lambda node: isinstance(node, kind))


def bind(model: Transformer) -> Transformer:
    """Puts weights in the place of `Tied` and `PerLayer`. The result is called a bound model.

    Every use of a tied weight then holds the very same array.
    """
    target, model = model.target, substitute(model.replace(target=None), Tied, model.tied)
    outside = (model.embedding, model.readout, model.head, model.norm)
    for node in jax.tree.leaves(outside, is_leaf=lambda node: isinstance(node, PerLayer)):
        if isinstance(node, PerLayer):
            raise ValueError(f"PerLayer({node.name!r}) is used outside a Loop. Use Tied.")
    return model.replace(blocks=_loops.with_stacks(model.blocks, model.tied), target=target)


def check_unrolled(job: str, depth: int) -> None:
    limits.check_count(job, depth, "separate layers", 10_000, "Lower the depth.")


def distinct_blocks(model: Transformer) -> list[Block]:
    """The blocks of a bound model, with one turn of each loop."""
    return list(_loops.blocks(model.blocks))


def layers(model: Transformer) -> Iterator[Block]:
    """Every layer of a bound model, in order."""
    check_unrolled("Writing out every layer", model.depth)
    return _loops.layers(model.blocks)
