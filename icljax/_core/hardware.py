"""Tells code that is being traced which devices it will run on, and at what precision.

`with using(...)` changes the setting for a block. As with JAX's own settings, `jit` compiles a
function again for each new value.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from icljax._core.checks import is_traced
from icljax._core.types import PyTree

P = ParamSpec("P")
T = TypeVar("T")


class Setting(NamedTuple):
    """The present setting. The defaults hold outside any `using` block.

    Attributes:
        devices: Those that the program is compiled for, if they are known.
        shard: Whether the weights are split over those devices.
        tasks: How many tasks the library's own `vmap` runs side by side.
        precision: The precision of matrix products.
        kernel: The fused attention that may be used: "cudnn", "splash" or None.
        columns: Whether the trainer has asked for the layout with one token to a column.
        chunks: Whether recurrent layers take many tokens at a time.
    """

    devices: tuple[jax.Device, ...] = ()
    shard: bool = False
    tasks: int = 1
    precision: str = "highest"
    kernel: str | None = None
    columns: bool = False
    chunks: bool = True


_SETTING = jax.make_user_context(Setting())


def setting() -> Setting:
    return _SETTING.value


def using(**changes: object) -> AbstractContextManager:
    return _SETTING(setting()._replace(**changes))  # type: ignore[arg-type]


def pinned(function: Callable[P, T], **changes: object) -> Callable[P, T]:
    """A function that always runs with these changes to the setting."""

    @functools.wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        with using(**changes):
            return function(*arguments, **keywords)

    return run


def exact(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function multiply at full precision, whatever the model around it asks for."""
    return pinned(function, precision="highest")


def device() -> jax.Device:
    """The first device that the program is compiled for, or else the default device."""
    return setting().devices[0] if setting().devices else default_device()


def default_device() -> jax.Device:
    """JAX's first device, unless `jax.default_device` names a device or a platform."""
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def by_platform(cpu: Callable[[], T], accelerator: Callable[[], T]) -> T:
    """Calls the one that suits the devices. If those are not known, the compiler chooses."""
    if not setting().devices:
        return jax.lax.platform_dependent(cpu=cpu, default=accelerator)
    return cpu() if device().platform == "cpu" else accelerator()


def kernel_for(device: jax.Device) -> str | None:
    if device.platform == "tpu":
        return "splash"
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return "cudnn" if major.isdecimal() and int(major) >= 8 else None


def kernel() -> str | None:
    """The fused attention that the code being traced can use."""
    found = kernel_for(device())
    return None if found == "splash" and _may_be_split() else found


def _may_be_split() -> bool:
    """Whether `jit` may spread this code over devices. It cannot spread the splash kernel."""
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        return len(setting().devices or jax.devices()) > 1
    return mesh.size > 1 and not mesh.are_all_axes_manual


def is_outermost() -> bool:
    """Whether the caller is inside no `jit`, `vmap`, `grad` or other transformation."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here == get_opaque_trace_state()


def any_traced(*trees: PyTree) -> bool:
    """Whether a program is being traced, or a transformation is tracing any of these."""
    return is_traced(trees) or (not is_outermost() and is_traced(jnp.zeros(()) + 1))


def devices_of(*trees: PyTree) -> tuple[jax.Device, ...]:
    """Where a call with these arrays would run now. Under a transformation, that is not known."""
    if any_traced(trees):
        return ()
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    chosen = next((array for array in arrays if array.committed), jnp.zeros(()))
    return tuple(sorted(chosen.devices(), key=lambda device: device.id))
