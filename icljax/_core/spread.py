"""Spreading arrays over devices, and bringing them back."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from icljax._core import hardware
from icljax._core.types import PyTree

AXIS = "data"
LEAST_TO_SHARD = 1024  # numbers in an array
_P = ParamSpec("_P")
_T = TypeVar("_T")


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


def in_a_mesh() -> bool:
    """Whether the caller is inside `jax.set_mesh`, where JAX allows no mesh but that one."""
    return not jax.sharding.get_abstract_mesh().empty


def outside_any_mesh(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Lets a function that makes its own mesh be called inside `jax.set_mesh`.

    It steps out of the caller's mesh, and takes the arrays among its arguments along. Under `jit`
    or `vmap` it cannot, and the function is called as it is.
    """

    def freed(leaf: PyTree) -> PyTree:
        if not isinstance(leaf, jax.Array) or not isinstance(leaf.sharding, NamedSharding):
            return leaf
        return to_host(leaf)

    def argument(tree: PyTree) -> PyTree:
        has_arrays = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
        return jax.tree.map(freed, tree) if has_arrays else tree

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not in_a_mesh() or hardware.any_traced(args, kwargs):
            return function(*args, **kwargs)
        with jax.set_mesh(None):
            return function(*map(argument, args), **{k: argument(v) for k, v in kwargs.items()})

    return call


def split_axis(array: jax.Array | jax.ShapeDtypeStruct, devices: int) -> int | None:
    """The axis to split over the devices, as a negative index, or None to keep the array whole.

    It prefers the last two, so that a stack of layers splits each matrix and not the stack.
    """
    axes = [axis for axis in range(-array.ndim, 0) if array.shape[axis] % devices == 0]
    if devices == 1 or array.size < LEAST_TO_SHARD:
        return None
    return max(axes, key=lambda axis: (axis >= -2, array.shape[axis]), default=None)


def specs(tree: PyTree, devices: Sequence[jax.Device], shard: bool) -> PyTree:
    """Partition specs that copy each array to every device, or with `shard` split large ones."""

    def one(array: jax.Array | jax.ShapeDtypeStruct) -> PartitionSpec:
        axis = split_axis(array, len(devices)) if shard and hasattr(array, "shape") else None
        if axis is None:
            return PartitionSpec()
        return PartitionSpec(*(AXIS if i == axis else None for i in range(-array.ndim, 0)))

    return jax.tree.map(one, tree)


def layout(tree: PyTree, devices: Sequence[jax.Device], shard: bool) -> PyTree:
    sharding = functools.partial(NamedSharding, mesh(devices))
    return jax.tree.map(sharding, specs(tree, devices, shard))


def is_split(tree: PyTree) -> bool:
    return not all(getattr(a, "is_fully_replicated", True) for a in jax.tree.leaves(tree))


def sharing(tree: PyTree) -> tuple[jax.Device, ...]:
    """The devices over which a tree is split, if it is."""
    array = next(filter(is_split, jax.tree.leaves(tree)), None)
    return () if array is None else tuple(array.sharding.mesh.devices.flat)


def send(tree: PyTree, layout: PyTree) -> PyTree:
    """Sends arrays to the devices in this layout. Each gets only its slice of a split array."""

    def one(array: jax.Array | np.ndarray, where: NamedSharding) -> jax.Array | np.ndarray:
        if where.is_fully_replicated or not getattr(array, "is_fully_addressable", True):
            return array
        return jax.make_array_from_callback(array.shape, where, np.asarray(array).__getitem__)

    if jax.process_count() == 1:
        return jax.device_put(tree, layout)
    return jax.tree.map(one, tree, layout)


def place(tree: PyTree, layout: PyTree) -> PyTree:
    """Fresh copies on the devices, which can be donated without harm to the caller's arrays."""
    if isinstance(layout, NamedSharding):
        layout = jax.tree.map(lambda _: layout, tree)
    if jax.process_count() == 1:
        return jax.device_put(tree, layout, may_alias=False)
    return jax.jit(_copy, out_shardings=layout)(send(tree, layout))


def to_host(tree: PyTree, change: Callable[[PyTree], PyTree] = lambda tree: tree) -> PyTree:
    """Whole copies, tied to no device. Every process must call it.

    If any array was split, they are in the host's memory until they are used. `change` rearranges
    them on the way, as NumPy arrays, for which nothing has to be compiled.
    """

    def copy(array: jax.Array) -> jax.Array | np.ndarray:
        if not isinstance(array, jax.Array) or not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return whole(array)
        data = whole(jax.random.key_data(array))
        return jax.random.wrap_key_data(jnp.asarray(data), impl=jax.random.key_impl(array))

    arrays = change(jax.tree.map(copy, tree))
    if is_split(tree) and "cpu" not in (jax.config.values["jax_platforms"] or "cpu"):
        return arrays  # JAX could put them only on one accelerator, where they may not fit
    with jax.default_device("cpu") if is_split(tree) else contextlib.nullcontext():
        return jax.device_put(arrays)


def snapshot(tree: PyTree) -> PyTree:
    """Copies that survive the arrays' donation. They stay on the devices if one host has all."""
    if not is_split(tree):
        return _copy(jax.tree.map(lambda array: array.addressable_data(0), tree))
    return _copy(tree) if jax.process_count() == 1 else to_host(tree)


def whole(array: jax.Array | np.ndarray) -> np.ndarray:
    """A NumPy copy of an array that may be spread over processes. Every process must call it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        array = jax.jit(jnp.asarray, out_shardings=everywhere)(array)
    return np.array(array)


def flat_index(shape: tuple[int, ...]) -> jax.Array:
    """Each entry's index in the flattened array. Flattening would move a split array's slices."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


@jax.jit
def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, tree)
