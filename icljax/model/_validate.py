"""Checks that a model's parts fit together, before either forward pass runs."""

from typing import Any

import jax

from icljax._core import checks
from icljax.kernels import Kernel
from icljax.model._layers import Attention, Block, Loop
from icljax.model._maps import Map, width
from icljax.model._transformer import Transformer, layer, per_layer_names


def validate(model: Transformer) -> None:
    """Raises `ValueError` if a bound model is malformed."""
    if model.embedding.projection is None and "y" not in model.registers.names:
        raise ValueError(
            f"The labels go to the register named y, but there is none in {model.registers}."
        )
    for index, part in enumerate(model.blocks):
        where = f"blocks[{index}]"
        if not isinstance(part, Loop):
            checks.instance(where, part, Block, "a Block or a Loop")
            if names := per_layer_names(part):
                raise ValueError(f"{where} uses PerLayer({names[0]!r}) outside a Loop. Use Tied.")
        block = layer(part, model.tied)
        _slots_exist(where, block, model)
        for head in block.attention:
            _attention(where, head, model.shared)
        for skip in block.skips:
            _same_width(where, source=skip.source, output=skip.output)
        if (ff := block.feed_forward) is not None:
            _same_width(where, hidden=ff.hidden, gate=ff.gate, output=ff.output)
    _slots_exist("The readout", model.readout, model)
    if width(model.readout) != model.head.width:
        raise ValueError(
            f"The readout has {width(model.readout)} column(s), but the head "
            f"{type(model.head).__name__} reads {model.head.width}."
        )


def _attention(where: str, head: Attention, shared: bool) -> None:
    _same_width(where, query=head.query, key=head.key)
    _same_width(where, value=head.value, self_value=head.self_value, output=head.output)
    if width(head.key) % head.heads or width(head.value) % head.heads:
        raise ValueError(
            f"{where}: {head.heads} heads cannot share {width(head.key)} key and "
            f"{width(head.value)} value columns equally."
        )
    if shared and head.keys in ("query", "all"):
        raise ValueError(
            f"{where} has keys={head.keys!r}, so queries that share a sequence would change "
            "each other's predictions. Use shared=False."
        )
    signed = isinstance(head.kernel, Kernel) and head.kernel._peak() is None
    if head.kind == "normalized" and signed:
        raise ValueError(f"{where} normalises signed scores, which can sum to 0. Use 'kernel'.")


def _same_width(where: str, **maps: Map | None) -> None:
    widths = {name: width(map_) for name, map_ in maps.items() if map_ is not None}
    if len(set(widths.values())) > 1:
        raise ValueError(f"{where}: these maps must be equally wide, but they are {widths}.")


def _slots_exist(where: str, tree: Any, model: Transformer) -> None:
    known = model.registers._all()._slots()
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Map)):
        if isinstance(node, Map) and (unknown := node._slots() - known):
            name, size = min(unknown)
            raise ValueError(f"{where} uses {name}={size}, which is not in {model.registers}.")
