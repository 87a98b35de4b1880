"""Checks that a model's parts fit together, before any forward pass runs."""

import difflib
import warnings

from icljax.model import _loops, _trials
from icljax.model._layers import Layer
from icljax.model._maps import Map, touched, width
from icljax.model._optimise.liveness import written
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.prompt import Prompt


def validate(model: Transformer, prompt: Prompt | None = None) -> None:
    """Raises `ValueError` if a bound model is malformed, or has a layer that fails its trial."""
    registers, embedding = model.registers, model.embedding
    if embedding.projection is None and "y" not in registers.names:
        raise ValueError(
            f"The labels go to the register named y, but there is none in {registers}."
        )
    if embedding.position and "position" not in registers.names:
        raise ValueError(f"The embedding fills position, but that is not in {registers}.")
    for index, part in enumerate(model.blocks):
        for block in _loops.blocks([part]):
            for layer in block._layers():
                _layer(f"blocks[{index}]", layer, model, prompt)
    _slots_exist("The readout", [model.readout], model)
    if width(model.readout) != model.head.width * model.outputs:
        each = f" for each of {model.outputs} outputs" if model.outputs > 1 else ""
        raise ValueError(
            f"The readout has {width(model.readout)} column(s), but the head "
            f"{type(model.head).__name__} reads {model.head.width}{each}."
        )
    _warn_of_zeros(model)


def _layer(where: str, layer: Layer, model: Transformer, prompt: Prompt | None) -> None:
    _slots_exist(where, list(layer._maps().values()), model)
    try:
        layer._validate()
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    if model.shared and layer.keys in ("query", "all"):
        raise ValueError(
            f"{where} has keys={layer.keys!r}, so queries that share a sequence would change "
            "each other's predictions. Use shared=False."
        )
    if prompt is not None and layer._has_users_code:
        _trials.check_layer(layer, prompt)


def _slots_exist(where: str, maps: list[Map], model: Transformer) -> None:
    known = model.registers._all()._slots()
    for name, size in sorted(slot for m in maps for slot in m._slots() - known):
        hint = " A constant is a multiple of that register." if name == "one" else ""
        raise ValueError(f"{where} uses {name}={size}, which is not in {model.registers}.{hint}")


def _warn_of_zeros(model: Transformer) -> None:
    blocks, filled = distinct_blocks(model), model.embedding._filled(model.registers)
    maps = (m for block in blocks for layer in block._layers() for m in layer._maps().values())
    read = touched([model.readout, *maps])
    for name in sorted(read - written(blocks) - filled):
        hints = [f" Did you mean {close}?" for close in difflib.get_close_matches(name, filled, 1)]
        hints += [" Pass position= to the embedding."] * (name == "position")
        text = f"The register {name!r} is read, but nothing writes it, so it is always 0."
        warnings.warn(text + "".join(hints), RuntimeWarning, stacklevel=2)
