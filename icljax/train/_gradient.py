"""The gradient of a mean over a batch, spread over devices and micro-batches."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from icljax._core import checks, hardware, spread
from icljax._core.types import PyTree


def value_and_grad(
    loss: Callable[..., Array],
    params: PyTree,
    batch: PyTree,
    *fixed: PyTree,
    micro_batch: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> tuple[Array, PyTree]:
    """The mean of `loss(params, item, *fixed)` over a batch, and its gradient. Use it under jit.

    It equals `jax.value_and_grad` of a `vmap`, for any batch size and number of devices. On a
    CPU it is several times faster, because each core keeps one task's arrays in its cache.

    Args:
        loss: Returns one number for one item.
        params: What to differentiate.
        batch: A pytree with the items along the first axis of every leaf.
        *fixed: Pytrees that every item shares. Pass arrays that are already spread over the
            devices here, because JAX cannot differentiate a closure over them.
        micro_batch: How many items a device takes at once. The default is one on a CPU, and its
            whole share on an accelerator.
        devices: The default is all of them.

    >>> loss, slope = icl.train.value_and_grad(lambda w, x: (w - x) ** 2, 0.0, jnp.arange(3.0))
    >>> print(f"{loss:.3f} {slope:.3f}")
    1.667 -2.000
    """
    devices, whole = spread.as_devices(devices), PartitionSpec()
    specs = jax.tree.map(lambda _: whole, params), whole
    return of_slices(loss, params, batch, fixed, micro_batch, devices, specs)


def of_slices(
    loss: Callable[..., Array],
    params: PyTree,
    batch: PyTree,
    fixed: tuple,
    micro_batch: int | None,
    devices: Sequence[jax.Device],
    specs: tuple[PyTree, PyTree],
) -> tuple[Array, PyTree]:
    """`value_and_grad` for weights that may be split: `specs` say how `params` and `fixed` are.

    The loss must gather each split array. The derivative of a gather sums over the devices, so
    only the gradients of whole arrays are summed here.
    """
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError(f"The batch's arrays must share a non-empty first axis; got {sizes}.")
    ((size,),) = sizes
    share = -(-size // len(devices))
    if micro_batch is None:
        micro_batch = 1 if devices[0].platform == "cpu" else share
    rounds = -(-share // checks.integer("micro_batch", micro_batch))
    micro = -(-share // rounds)
    slots = jnp.arange(len(devices) * rounds * micro)
    if len(slots) > size:  # the extra slots repeat the last item, and count for nothing
        batch = jax.tree.map(lambda a: jnp.asarray(a)[jnp.minimum(slots, size - 1)], batch)
    groups = len(devices) * rounds, micro
    batch = jax.tree.map(lambda a: a.reshape(*groups, *a.shape[1:]), (batch, slots < size))

    def one(params: PyTree, item: PyTree, fixed: tuple) -> Array:
        value = loss(params, item, *fixed)
        if not isinstance(value, jax.Array | float) or jnp.shape(value) != ():
            got = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise ValueError(f"The loss must return one number for one task; got {got}.")
        return value

    @jax.value_and_grad
    def part(params: PyTree, fixed: tuple, items: PyTree, real: Array) -> Array:
        if micro == 1:
            values = one(params, jax.tree.map(lambda a: a[0], items), fixed)
        else:
            values = jax.vmap(one, in_axes=(None, 0, None))(params, items, fixed)
        return jnp.where(real, values, 0).sum() / size

    def local(params: PyTree, fixed: tuple, batch: tuple) -> tuple[Array, PyTree]:
        if rounds == 1:
            return part(params, fixed, *jax.tree.map(lambda a: a[0], batch))

        def accumulate(total: PyTree, items: tuple) -> tuple[PyTree, Array]:
            value, gradient = part(params, fixed, *items)
            return jax.tree.map(jnp.add, total, gradient), value

        gradient, values = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), batch)
        return values.sum(), gradient

    def summed(*arguments: PyTree) -> tuple[Array, PyTree]:
        value, gradient = local(*arguments)
        gradient = jax.tree.map(
            lambda g, spec: g if any(spec) else jax.lax.psum(g, spread.AXIS), gradient, specs[0]
        )
        return jax.lax.psum(value, spread.AXIS), gradient

    with hardware.using(devices=tuple(devices), tasks=micro):
        if len(devices) == 1:
            return local(params, fixed, batch)
        # With check_vma on, JAX would sum each micro-batch's gradient across devices by itself.
        return jax.shard_map(
            summed,
            mesh=spread.mesh(devices),
            in_specs=(*specs, PartitionSpec(spread.AXIS)),
            out_specs=(PartitionSpec(), specs[0]),
            check_vma=False,
        )(params, fixed, batch)
