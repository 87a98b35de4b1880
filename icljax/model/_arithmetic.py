"""How a model's blocks compute: their precision, fused attention, and the limits on size."""

import functools
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import TypeVar

import jax

from icljax._core import hardware, limits
from icljax._core.types import PyTree
from icljax.model._optimise import Fast
from icljax.model._transformer import Transformer
from icljax.prompt import Prompt

T = TypeVar("T")


def scope(model: Transformer, fast: Fast) -> AbstractContextManager:
    """The setting in which to run the blocks. The embedding and the head stay at full precision."""
    using = functools.partial(hardware.using, chunks="chunks" in fast)
    if model._is_construction:
        return using(precision="highest", kernel=None)
    chosen = model.precision or jax.default_matmul_precision.value or "highest"
    kernel = hardware.kernel() if "fused" in fast and model.fused else None
    return using(precision="default" if model.bfloat16 else chosen, kernel=kernel)


def check(model: Transformer) -> None:
    if model._is_construction and (model.bfloat16 or model.precision not in (None, "highest")):
        how = "in bfloat16" if model.bfloat16 else f"at precision={model.precision!r}"
        raise ValueError(f"A construction cannot run {how}: its solver needs the digits.")
    if model.bfloat16 and model.embedding.position == "index":
        raise ValueError("bfloat16 cannot count positions beyond 256. Use position='one_hot'.")


def fusing(model: T) -> T:
    """Turns fused attention on, unless the model has made a choice or the device has no kernel.

    Call it only where no forward-mode derivative can be asked for, since the kernels have none.
    """
    undecided = isinstance(model, Transformer) and model.fused is None
    if undecided and hardware.setting().devices and hardware.kernel_for(hardware.device()):
        return model.replace(fused=True)  # type: ignore[attr-defined]
    return model


def call(
    function: jax.stages.Wrapped, model: Transformer, prompt: Prompt, *options: Hashable
) -> PyTree:
    """Calls a jitted function, within the limits, and tells it its device if that is known."""
    devices = () if model._is_construction else hardware.devices_of(model, prompt)
    with hardware.using(devices=devices if len(devices) == 1 else hardware.setting().devices):
        arrays = fusing(model) if len(devices) == 1 else model, prompt
        return limits.call_often(lambda: job(model, prompt), function, arrays, *options)


def job(model: Transformer, prompt: Prompt) -> tuple[str, str]:
    """What a refusal calls a pass over this prompt, and its advice."""
    sizes = f"{model.depth:,} layers on {len(prompt.x):,} points and {len(prompt.query):,} queries"
    wide = model._is_construction and model.embedding.position == "one_hot"
    other = ", or a solver of constant width such as 'cg'" if wide else ""
    return f"Running {sizes}", f"Use fewer layers, points or queries{other}."
