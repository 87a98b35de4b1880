"""Giving each core of a CPU its own tasks.

JAX sees a CPU as one device, and its threads gain little by sharing the small arrays of one task.
Its number of devices is fixed once any array exists. So we open a second client of the same CPU,
which has a device for each core, and which the rest of the program never sees.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxlib import xla_client

from icljax._core import checks, linalg, memory
from icljax._core.limits import check_count

_T = TypeVar("_T")
Devices = tuple[jax.Device, ...]
_MOST_CORES = 4096


def use_all_cores(cores: int | None = None) -> None:
    """Makes each CPU core one of JAX's own devices.

    `pretrain` and `evaluate` use every core without it. Call it to hold them to fewer, or to spread
    a loop of your own over the cores, and do so before anything creates an array. It has no effect
    on GPUs and TPUs.

    Args:
        cores: How many to use. The default is all that this process may run on.
    """
    cores = checks.integer("cores", count() if cores is None else cores)
    check_count(f"cores={cores}", cores, "devices", _MOST_CORES, "Lower it.")
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        if len(jax.local_devices(backend="cpu")) != cores:
            raise RuntimeError(
                "JAX has already chosen its devices. Call icljax.use_all_cores() straight after "
                "the imports, before anything creates an array or a key."
            ) from None


def count() -> int:
    """How many cores this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def for_tasks(tasks: int, copied: int) -> Devices:
    """The cores that should share these tasks, if each needs its own copy of so many bytes.

    There are none if the work is for an accelerator, or if the user has chosen the CPU's devices.
    """
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or jax.device_count() > 1
    if chosen or jax.default_backend() != "cpu" or jax.config.values["jax_disable_jit"]:
        return ()
    most = min(count(), tasks, spare_bytes() // max(copied, 1))
    if most < 2:
        return ()
    share = -(-tasks // most)
    return _devices(count())[: -(-tasks // share)]  # no more than would make the shares smaller


def spare_bytes() -> int:
    """The memory that the cores may take together, so as not to crowd out a job that would fit."""
    return memory.available() // 2


def or_else(prepare: Callable[[Devices], _T], cores: Devices, usual: Devices) -> _T:
    """Compiles a job for the cores, or for the usual devices if the cores cannot take it.

    A fault in the job itself is met again in the second attempt, and is raised from there.
    """
    if cores:
        with contextlib.suppress(Exception):
            return prepare(cores)
    return prepare(usual)


def are_hidden(devices: Sequence[jax.Device]) -> bool:
    """Whether these are our own devices. No array on them may reach the user."""
    return jax.default_backend() == "cpu" and len(devices) > jax.device_count()


def check_shareable(program: Jaxpr) -> None:
    """Refuses a program that is not safe to run on every core at once.

    A user's Python may share something between its calls, such as an estimator that it fits. A
    batch of factorisations on every core would leave no thread to do them: see `linalg.py`.
    """
    for step in program.eqns:
        if "callback" in step.primitive.name or step.primitive.name == "debug_print":
            raise ValueError("The program calls back to Python.")
        if linalg.is_jaxs(step.primitive) and any(a.aval.ndim > 2 for a in step.invars):  # type: ignore[attr-defined]
            raise ValueError("The program factorises a batch of matrices.")
        for inner in jaxprs_in_params(step.params):
            check_shareable(inner)


@functools.cache
def _devices(cores: int) -> Devices:
    return tuple(xla_client.make_cpu_client(num_devices=cores).devices())  # type: ignore[attr-defined]
