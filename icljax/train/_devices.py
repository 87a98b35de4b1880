"""Where arrays live during training."""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from icljax._core import checks
from icljax._core.limits import check_count
from icljax._core.types import PyTree

AXIS = "data"
_LEAST_TO_SHARD = 1024  # numbers in an array
_MOST_CORES = 4096


def use_all_cores(cores: int | None = None) -> None:
    """Makes each CPU core a JAX device, so that training gives each its own tasks.

    Call it before anything creates an array. It has no effect on GPUs and TPUs.

    Args:
        cores: How many to use. The default is all that this process may run on.
    """
    if cores is None:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    cores = checks.integer("cores", cores)
    check_count(f"cores={cores}", cores, "devices", _MOST_CORES, "Lower it.")
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        if len(jax.local_devices(backend="cpu")) != cores:
            raise RuntimeError(
                "JAX has already chosen its devices. Call icljax.use_all_cores() straight after "
                "the imports, before anything creates an array or a key."
            ) from None


def as_devices(devices: Sequence[jax.Device] | None) -> tuple[jax.Device, ...]:
    if devices is None:
        return tuple(jax.devices())
    listed = tuple(devices) if isinstance(devices, list | tuple) else ()
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise ValueError(f"devices must be a list such as jax.devices()[:2]; got {devices!r}.")
    return listed


def mesh(devices: Sequence[jax.Device]) -> Mesh:
    # Mesh has automatic axes. make_mesh's explicit ones would reject ordinary samplers.
    return Mesh(np.array(devices), (AXIS,))


def layout(tree: PyTree, devices: Sequence[jax.Device], shard: bool) -> PyTree:
    """A copy of each array on every device, or with `shard` a slice of each large one."""

    def one(array: jax.Array | jax.ShapeDtypeStruct) -> NamedSharding:
        spec: list[str | None] = [None] * array.ndim
        axes = [axis for axis, size in enumerate(array.shape) if size % len(devices) == 0]
        if shard and axes and array.size >= _LEAST_TO_SHARD:
            spec[max(axes, key=array.shape.__getitem__)] = AXIS
        return NamedSharding(mesh(devices), PartitionSpec(*spec))

    return jax.tree.map(one, tree)


def place(tree: PyTree, layout: PyTree) -> PyTree:
    """Fresh copies on the devices, which can be donated without harm to the caller's arrays."""
    copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree), out_shardings=layout)
    return copy(tree if jax.process_count() > 1 else jax.device_put(tree, layout))


def to_host(tree: PyTree) -> PyTree:
    """Whole copies of the arrays, tied to no device. Every process must call it."""
    return jax.tree.map(lambda array: jnp.asarray(whole(array)), tree)


def whole(array: jax.Array | np.ndarray) -> np.ndarray:
    """A NumPy copy of an array that may be spread over processes. Every process must call it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        array = jax.jit(jnp.asarray, out_shardings=everywhere)(array)
    return np.array(array)
