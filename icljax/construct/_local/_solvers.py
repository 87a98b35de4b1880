"""The last blocks of a local polynomial: least squares of `r` on `f`, and clipping.

Each builder leaves the constant coefficient, clipped to [−1, 1], in the query's `out`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import schedules
from icljax.construct import relu
from icljax.construct._local._attention import LinearHeads
from icljax.model import Block, FeedForward, Loop, PerLayer, Registers, Tied, concat, width


def whitening_gains(floor: float, tolerance: float) -> list[float]:
    """Of the Newton–Schulz steps that take every singular value above `floor` to about 1."""
    gains = []
    while 1 - floor > max(tolerance / 100, 1e-15):
        gain, floor = schedules.whitening_step(floor, np)
        gains.append(float(gain))
    return gains


def whitening(r: Registers, heads: LinearHeads, n: int, gains: Array) -> tuple[list, dict]:
    """f ← 1.5a·(f − a²/(3n)·Σᵢ (f·fᵢ)·fᵢ) whitens the features, whose singular values are ≤ √n.

    The query's marker goes through the same linear maps, so that one more head reads off the fit.
    """
    step = Block(
        heads(r.f, r.f, -r.f, PerLayer("cubic_gain") * r.f),
        feed_forward=_symbolic(relu.linear(r.f, PerLayer("linear_gain") * r.f)),
    )
    last = Block(
        heads(r.f, r.f, r.r, r.fit.times(1 / (n * heads.marker))),
        feed_forward=relu.clip(r.fit, r.out, r.one).layer(),
    )
    tied = {"cubic_gain": gains**2 / (3 * n), "linear_gain": 1.5 * gains - 1}
    return [Loop(step, len(gains)), last], tied


def descent(
    r: Registers, heads: LinearHeads, steps: int, step_size: Array, momentum: Array | None
) -> tuple[list, dict]:
    """Every token carries the coefficients w. The head adds η·Σᵢ (rᵢ − w·fᵢ)·fᵢ to the velocity.

    The feed-forward step moves that into w, and keeps the share that the next step wants.
    """
    tied, output = {"step_size": step_size}, r.w - r.velocity
    if momentum is not None:
        tied["momentum"] = jnp.append(momentum[1:], 0 * momentum[0])
        output += PerLayer("momentum") * r.velocity
    eta = Tied("step_size") if momentum is None else PerLayer("step_size")
    step = Block(
        heads(concat(r.one, r.w), concat(r.r, -r.f), r.f, eta * r.velocity),
        feed_forward=_symbolic(relu.linear(r.velocity, output)),
    )
    constant = r.w @ jnp.eye(width(r.w), 1, dtype=step_size.dtype)
    return [Loop(step, steps), Block(feed_forward=relu.clip(constant, r.out, r.one).layer())], tied


def _symbolic(units: relu.Units) -> FeedForward:
    """A layer that keeps its references to tied weights."""
    return FeedForward(units.hidden, units.output)
