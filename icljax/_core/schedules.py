"""Step sizes for an iteration whose matrix has its eigenvalues in [lo, hi]."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import checks
from icljax._core.types import Numbers

Floor = TypeVar("Floor", Array, np.ndarray, float)
MARGIN = 1.01  # on hi, since rounding builds up in an eigenvalue that is exactly at the end
_BOLDEST = 0.1  # Newton steps aimed lower would send the top of the spectrum too near zero


def interval(spectrum: Numbers, dtype: np.dtype) -> tuple[Array, Array]:
    """Reads a `spectrum=(lo, hi)` argument."""
    ends, concrete = checks.positive("spectrum", spectrum, ndim=1), checks.known(spectrum)
    if ends.shape != (2,) or (concrete is not None and concrete[0] > concrete[1]):
        raise ValueError(f"spectrum must be (lo, hi) with 0 < lo ≤ hi; got {spectrum}.")
    return ends[0].astype(dtype), ends[1].astype(dtype)


def per_step(name: str, value: Numbers, steps: int, dtype: np.dtype) -> Array:
    """Reads an argument that is one number, or one for each step."""
    array = checks.finite(name, value, ndim=1)
    if array.shape not in ((), (steps,)):
        raise ValueError(
            f"{name} must be one number or one for each of the {steps} solver layers; "
            f"got shape {array.shape}."
        )
    return jnp.broadcast_to(array.astype(dtype), steps)


def given(steps: int, dtype: np.dtype, **values: Numbers | None) -> dict[str, Array]:
    """`per_step` for each argument that is not None."""
    return {n: per_step(n, value, steps, dtype) for n, value in values.items() if value is not None}


@functools.partial(jax.jit, static_argnums=2)
def chebyshev(lo: Array, hi: Array, steps: int) -> tuple[Array, Array]:
    """Step sizes η and momenta β whose error polynomial is the smallest on [lo, hi].

    This is the closed form of the three-term recurrence, in the rate q = (√hi − √lo)/(√hi + √lo).
    """
    limit, q2 = heavy_ball(lo, hi)
    c = 1 + jnp.cumprod(jnp.full(steps, q2))  # 1 + q²ⁱ for i = 1..steps
    before = jnp.append(jnp.full(1, 2, c.dtype), c)[: steps - 1]
    step_size = jnp.append(2 / (lo + hi), limit * c[:-1] / c[1:])
    return step_size, jnp.append(jnp.zeros_like(q2), q2 * before / c[1:])


def heavy_ball(lo: Array, hi: Array) -> tuple[Array, Array]:
    """Polyak's constant step size and momentum, to which Chebyshev's converge."""
    low, high = jnp.sqrt(lo), jnp.sqrt(hi)
    return 4 / (high + low) ** 2, ((high - low) / (high + low)) ** 2


def resolvable(steps: int) -> float:
    """The least lo/hi to tune this many Chebyshev steps for. They could not cover more."""
    return min(0.5, (0.6 * math.log(steps + 1) / steps) ** 2)


def within_reach(lo: Array, hi: Array, steps: int) -> tuple[Array, Array]:
    """The interval to tune Chebyshev's steps for. Lower eigenvalues still converge, slowly."""
    return jnp.maximum(lo, resolvable(steps) * hi), MARGIN * hi


def whitening_step(floor: Floor, xp: ModuleType = jnp) -> tuple[Floor, Floor]:
    """The gain a of s ← 1.5·as − 0.5·(as)³ for singular values in [floor, 1], and the new floor."""
    c = xp.maximum(floor, _BOLDEST)
    gain = xp.sqrt(3 / (1 + c + c**2))
    return gain, 1.5 * gain * floor - 0.5 * (gain * floor) ** 3


def newton_step(floor: Floor, xp: ModuleType = jnp) -> tuple[Floor, Floor]:
    """The gain a of m ← am·(2 − am) for eigenvalues in [floor, 1], and the new floor."""
    gain = 2 / (1 + xp.maximum(floor, _BOLDEST))
    return gain, gain * floor * (2 - gain * floor)


def gains(step: Callable, floor: Array, steps: int) -> tuple[Array, Array]:
    """The gain of each step, and whether it is still needed.

    Further steps would only amplify rounding in the directions that the context leaves out.
    """
    close = 4 * jnp.finfo(floor.dtype).eps

    def advance(floor: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        gain, raised = step(floor)
        return raised, (gain, 1 - floor > close)

    return jax.lax.scan(advance, floor, length=steps)[1]


def reachable(step: Callable, steps: int, least: float) -> float:
    """The lowest floor, down to `least`, that `steps` steps raise to within 1e-6 of 1.

    Aiming lower amplifies rounding in the directions that a short context leaves out, so each
    solver's `least` is what float32 can bear.
    """
    floors = start = np.geomspace(least, 0.1, 200)
    for _ in range(steps):
        floors = step(floors, np)[1]
    return float(start[1 - floors < 1e-6].min(initial=0.1))
