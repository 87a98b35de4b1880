"""Compiling our own programs quickly, and keeping room in the process to compile more."""

import functools
import gc
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax

from icljax._core import hardware

_Function = TypeVar("_Function", bound=Callable)

_Options = dict[str, int | bool | str]
_ALWAYS: _Options = {
    "xla_cpu_parallel_codegen_split_count": 1,  # each part has a cost of its own
    # XLA would abort the process when one core has waited 40 seconds for another.
    "xla_cpu_collective_call_terminate_timeout_seconds": 10**7,
}
# Each core has its own tasks, so to split each loop between threads would only slow it down.
_ONE_THREAD: _Options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
# The older code generator, which JAX 0.11 dropped, is much quicker on a program of few operations.
_SMALL: _Options = {"xla_backend_optimization_level": 1}
_SMALL |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")


def options(devices: Sequence[jax.Device] = (), small: bool = False) -> dict | None:
    """The `compiler_options` for a `jit` that is about to be called on these devices.

    There are none for an accelerator, or inside another transformation, where JAX allows none.
    Those that the user has set in `XLA_FLAGS` are left as they are.
    """
    device = devices[0] if devices else hardware.default_device()
    if device.platform != "cpu" or not hardware.is_outermost():
        return None
    chosen = _ALWAYS | (_SMALL if small else _ONE_THREAD if len(devices) > 1 else {})
    return {k: v for k, v in chosen.items() if k not in os.environ.get("XLA_FLAGS", "")}


def small(function: _Function, **settings: Any) -> _Function:  # noqa: ANN401
    """`jax.jit` for a small program, which would otherwise take far longer to compile than run."""

    @functools.wraps(function)
    def call(*arguments: object) -> object:
        return jax.jit(function, compiler_options=options(small=True), **settings)(*arguments)

    return call  # type: ignore[return-value]


def meanwhile(function: jax.stages.Wrapped, *arguments: object) -> Callable[[], Any]:
    """Compiles on another thread, while this one goes on. The result makes the call."""
    if jax.config.values["jax_disable_jit"]:
        return lambda: function(*arguments)
    pool = ThreadPoolExecutor(1)
    compiled = pool.submit(function.lower(*arguments).compile)
    pool.shutdown(wait=False)
    return lambda: compiled.result()(*arguments)


class Room:
    """Drops JAX's compiled programs shortly before they would end the process.

    Each kernel of a CPU program holds three memory maps. Linux allows a process about 65,000, and
    JAX keeps thousands of programs, so the next to compile would fail to "materialize symbols".
    A program that is dropped is compiled again if it is needed.
    """

    def __init__(self, most: int):
        self._most, self._held, self._counted = most, 0, time.monotonic()

    def __call__(self, event: str, *_: object, **__: object) -> None:
        """JAX calls this after it compiles. Counting is slow, so it is done once a second."""
        if not event.endswith("backend_compile_duration") or time.monotonic() < self._counted + 1:
            return
        if _count_maps() > (self._held + 2 * self._most) / 3:
            jax.clear_caches()
            gc.collect()
            self._held = _count_maps()  # by something else, so clearing again would not help
        self._counted = time.monotonic()


def _count_maps() -> int:
    return _MAPS.read_bytes().count(b"\n")


if os.access(_MAPS, os.R_OK) and os.access(_MOST_MAPS, os.R_OK):
    jax.monitoring.register_event_duration_secs_listener(Room(int(_MOST_MAPS.read_text())))
