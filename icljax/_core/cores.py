"""Giving each core of a CPU its own tasks.

JAX sees a CPU as one device, and its threads gain little by sharing the small arrays of one task.
Its number of devices is fixed once any array exists. So we open a second client of the same CPU,
which has a device for each core, and which the rest of the program never sees.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxlib import xla_client

from icljax._core import checks, linalg, memory
from icljax._core.limits import check_count

_T = TypeVar("_T")
Devices = tuple[jax.Device, ...]
_MOST_CORES = 4096
_CGROUP = Path("/sys/fs/cgroup")


class MayDeadlock(ValueError):
    """Several devices of one CPU would each factorise a batch of matrices: see `linalg.py`."""


def use_all_cores(cores: int | None = None) -> None:
    """Makes each CPU core one of JAX's own devices.

    `pretrain` and `evaluate` use every core without it. Call it to spread a loop of your own over
    the cores, or to hold `pretrain` to fewer, and do so before anything creates an array. After it,
    `evaluate` uses one device unless you pass `devices`. It has no effect on GPUs and TPUs.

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
    """How many cores this process may run on, and its container's quota can keep busy."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, _quota())


def _quota() -> int:
    """The cores' worth of time that a cgroup (v2 or v1) allows. No limit reads "max" or −1."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with contextlib.suppress(OSError, ValueError):
            time, period = (int(n) for name in names for n in (_CGROUP / name).read_text().split())
            if time > 0:
                return -(-time // period)
    return _MOST_CORES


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


def or_else(prepare: Callable[[Devices], _T], cores: Devices, usual: Devices, shard: bool) -> _T:
    """Compiles a job for the cores, or else for the usual devices, or else for the first of them.

    The cores refuse a job that is not safe on them, would not fit, or closes over arrays that are
    tied to another device. A fault in the job itself is met again, and is raised from there.
    """
    if cores:
        with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):
            return prepare(cores)
    try:
        return prepare(usual)
    except MayDeadlock:
        if shard or jax.process_count() > 1:
            raise
    return prepare(usual[:1])


def are_hidden(devices: Sequence[jax.Device]) -> bool:
    """Whether these are our own devices. No array on them may reach the user."""
    return jax.default_backend() == "cpu" and len(devices) > jax.device_count()


def on_this_cpu(devices: Sequence[jax.Device]) -> int:
    """How many of the devices are this host's CPU, whose memory and threads they share."""
    return sum(d.platform == "cpu" and d.process_index == jax.process_index() for d in devices)


def check_shareable(program: Jaxpr, devices: Sequence[jax.Device]) -> None:
    """Refuses a program that is not safe to run on all of these devices at once.

    A user's Python may share something between its calls, such as an estimator that it fits, so it
    runs on several cores only if the user has asked for them.
    """
    if may_deadlock(program, devices):
        raise MayDeadlock(
            "Your code factorises or solves a batch of matrices, and JAX can hang if several "
            "devices of one CPU do so at once. Take the matrices one at a time, with jax.lax.map."
        )
    names = (step.primitive.name for step in _steps(program))
    if are_hidden(devices) and any("callback" in name or name == "debug_print" for name in names):
        raise ValueError("The program calls back to Python.")


def may_deadlock(program: Jaxpr, devices: Sequence[jax.Device], mapped: bool = False) -> bool:
    """Whether it factorises a batch. If it is `mapped` by `vmap`, one matrix may be a batch too."""
    return on_this_cpu(devices) > 1 and any(
        linalg.is_jaxs(step.primitive) and (mapped or any(a.aval.ndim > 2 for a in step.invars))  # type: ignore[attr-defined]
        for step in _steps(program)
    )


def _steps(program: Jaxpr) -> Iterator[JaxprEqn]:
    """Its operations at any depth, except those that `linalg.py` has given a rule for `vmap`."""
    for step in program.eqns:
        yield step
        if step.primitive.name != "custom_vmap_call":
            for inner in jaxprs_in_params(step.params):
                yield from _steps(inner)


@functools.cache
def _devices(cores: int) -> Devices:
    return tuple(xla_client.make_cpu_client(num_devices=cores).devices())  # type: ignore[attr-defined]
