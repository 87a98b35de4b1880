"""Running a model on many tasks, over several devices and a few tasks at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from icljax._core import hardware, spread
from icljax._core.scores import map_blocks
from icljax._core.types import PyTree
from icljax.model import fusing, gather

_TOKENS, _MOST_TASKS = 2**13, 64  # the most that an accelerator takes at once


class Plan(NamedTuple):
    """Where tasks are scored.

    Attributes:
        devices: Those that share the tasks. It is empty under the caller's `jit` or `vmap`.
        shard: Whether they split the weights too.
        together: The most tasks that a device takes at once.
        direct: Whether only icljax's code sees the model, which may then be rewritten for speed.
    """

    devices: tuple[jax.Device, ...]
    shard: bool
    together: int
    direct: bool


def together(tokens: int, micro_batch: int | None = None) -> int:
    return max(1, min(_TOKENS // tokens, micro_batch or _MOST_TASKS))


def map_tasks(
    function: Callable, model: PyTree, items: PyTree, fixed: PyTree, plan: Plan
) -> PyTree:
    """`function(model, item, fixed)` for each item, stacked, and whole on every device."""
    count, devices = len(jax.tree.leaves(items)[0]), plan.devices

    def local(model: PyTree, items: PyTree, fixed: PyTree) -> PyTree:
        def batches(size: int) -> PyTree:
            with hardware.using(tasks=size):
                one = lambda item: function(model, item, fixed)  # noqa: E731
                return (
                    jax.lax.map(one, items)
                    if size == 1
                    else map_blocks(jax.vmap(one), (items,), size)
                )

        model = fusing(model) if plan.direct else model
        size = min(plan.together, len(jax.tree.leaves(items)[0]))
        return hardware.by_platform(lambda: batches(1), lambda: batches(size))

    def share(part: PyTree, items: PyTree, fixed: PyTree) -> PyTree:
        found = local(gather(part, specs, plan.direct), items, fixed)
        return jax.lax.all_gather(found, spread.AXIS, tiled=True)

    with hardware.using(devices=devices or hardware.setting().devices):
        if len(devices) < 2:
            return local(model, items, fixed)
        specs = spread.specs(model, devices, plan.shard)
        slots = jnp.minimum(jnp.arange(count + -count % len(devices)), count - 1)
        found = jax.shard_map(
            share,
            mesh=spread.mesh(devices),
            in_specs=(specs, PartitionSpec(spread.AXIS), PartitionSpec()),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(model, jax.tree.map(lambda a: a[slots], items), fixed)
    return jax.tree.map(lambda a: a[:count], found)
