"""Freeing a construction's non-zero weights, and no others."""

from typing import Any

import jax
import jax.numpy as jnp

from icljax._core import checks
from icljax._core.numerics import cast, common_float
from icljax.model import (
    Attention,
    Block,
    Loop,
    PerLayer,
    Reference,
    Slot,
    Tied,
    Transformer,
    stacks,
    substitute,
)

_SCORE_FIELDS = ("query", "key", "kernel", "self_weight")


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
    dtype = common_float(*map(jnp.asarray, jax.tree.leaves(model)))
    model = cast(model, dtype)
    tied = dict(model.tied)
    fields = ("value", "self_value", "output") + (_SCORE_FIELDS if scores else ())

    def free(node: Any, gains: bool = True) -> Any:
        def gain(slot: Any) -> Any:
            return jnp.ones(slot.width, dtype) * slot if gains and isinstance(slot, Slot) else slot

        node = substitute(node, Tied, model.tied)
        return jax.tree.map(gain, node, is_leaf=lambda child: isinstance(child, Slot))

    def convert(index: int, part: Block | Loop) -> Block | Loop:
        block = part.block if isinstance(part, Loop) else part
        if not isinstance(block, Block) or any(name.startswith("block") for name in model.tied):
            raise ValueError("This model's layers have weights of their own already.")

        def own(name: str, node: Any, gains: bool = True) -> Any:
            if node is None or not isinstance(part, Loop):
                return free(node, gains)
            tied[f"block{index}_{name}"] = jax.vmap(
                lambda weights: free(substitute(node, PerLayer, weights), gains),
                axis_size=part.length,
            )(stacks(part, model.tied))
            return PerLayer(f"block{index}_{name}")

        def head(j: int, old: Attention) -> Attention:
            # A kernel's lengthscales already scale what it compares.
            gains = {name: old.kernel is None or name not in _SCORE_FIELDS for name in fields}
            return old.replace(
                **{n: own(f"head{j}_{n}", getattr(old, n), gains[n]) for n in fields}
            )

        block = block.replace(
            attention=[head(j, old) for j, old in enumerate(block.attention)],
            skips=[own(f"skip{j}", skip) for j, skip in enumerate(block.skips)],
            feed_forward=own("feed_forward", block.feed_forward),
        )
        return part.replace(block=block) if isinstance(part, Loop) else block

    blocks = [convert(index, part) for index, part in enumerate(model.blocks)]
    freed = model.replace(blocks=blocks, readout=free(model.readout), tied={})
    nodes = jax.tree.leaves(freed, is_leaf=lambda node: isinstance(node, Reference))
    return freed.replace(tied={n.name: tied[n.name] for n in nodes if isinstance(n, Reference)})
