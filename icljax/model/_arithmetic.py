"""How a model's blocks compute: their precision, and whether attention is fused."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import jax

from icljax._core import hardware
from icljax._core.types import PyTree
from icljax.model._transformer import Transformer

T = TypeVar("T")


def of(model: Transformer, fast: bool = True) -> AbstractContextManager:
    """Wraps the blocks alone, so the embedding, the head and the diagnostics keep their digits."""
    if model._is_construction:
        return hardware.using(precision="highest", kernel=None)
    chosen = model.precision or jax.default_matmul_precision.value or "highest"
    kernel = hardware.kernel_for(hardware.device()) if fast and model.fused else None
    return hardware.using(precision="default" if model.bfloat16 else chosen, kernel=kernel)


def check(model: Transformer) -> None:
    if model._is_construction and (model.bfloat16 or model.precision not in (None, "highest")):
        how = "in bfloat16" if model.bfloat16 else f"at precision={model.precision!r}"
        raise ValueError(f"A construction cannot run {how}: its solver needs the digits.")
    if model.bfloat16 and model.embedding.position == "index":
        raise ValueError("bfloat16 cannot count positions beyond 256. Use position='one_hot'.")


def fusing(model: T) -> T:
    """For a caller that knows the devices, and takes no forward-mode derivative."""
    undecided = isinstance(model, Transformer) and model.fused is None
    if undecided and hardware.setting().devices and hardware.kernel_for(hardware.device()):
        return model.replace(fused=True)  # type: ignore[attr-defined]
    return model


def call(function: Callable[..., T], model: Transformer, *arguments: PyTree) -> T:
    """Tells a jitted function its device, if it is about to run on one."""
    if model._is_construction or len(devices := hardware.devices_of(model, arguments)) != 1:
        return function(model, *arguments)
    with hardware.using(devices=devices):
        return function(fusing(model), *arguments)
