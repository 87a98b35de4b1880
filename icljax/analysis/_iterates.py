"""The predictions that classical solvers make on the way to their answer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax import _checks
from icljax._numerics import divide, epsilon, matmul
from icljax.construct import _schedules
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._ridge import design

SOLVERS = ("gd", "richardson", "chebyshev", "newton_schulz", "cg")


def iterates(
    solver: str,
    steps: int,
    prompt: Prompt,
    *,
    ridge: Any = None,
    kernel: Kernel | None = None,
    noise: Any = None,
    step_size: Any = None,
    spectrum: Any = None,
) -> Float[Array, "steps+1 m"]:
    """The mean at each query after 0, 1, ... `steps` steps on A·w = b, from w = 0.

    By default that is the system of `reference.ridge`. With a kernel, it is that of `reference.gp`.
    These are the textbook iterations. The page on probing says which constructions equal them.

    Args:
        solver: "gd" steps along the residual, and "richardson" first divides each entry by its
            row's absolute sum. "chebyshev" adds the best momenta to "gd".
            "newton_schulz" refines an inverse. "cg" is conjugate gradients.
        steps: How many.
        prompt: The data.
        ridge: The default is 0.
        kernel, noise: Of a GP.
        step_size: For "gd" and "richardson". For "gd" the default is 1/hi, or given a `spectrum`,
            2/(lo + hi). For "richardson" it is 1.
        spectrum: Bounds (lo, hi) on A's eigenvalues. The default is to compute them.

    >>> prompt = icl.Prompt([1, -1], [2, -2], query=[1])
    >>> print(*(f"{v:.2f}" for v in icl.analysis.iterates("gd", 3, prompt, step_size=0.5)[:, 0]))
    0.00 1.00 1.50 1.75
    """
    _checks.one_of("solver", solver, SOLVERS)
    steps, (prompt, finite) = _checks.integer("steps", steps), sanitize(prompt)
    if step_size is not None and solver not in SOLVERS[:2]:
        raise ValueError(f"{solver!r} chooses its own steps, so it takes no step_size.")
    if spectrum is not None and solver in ("richardson", "cg"):
        raise ValueError(f"{solver!r} makes no use of a spectrum.")
    a, b, readout = _system(prompt, ridge, kernel, noise)
    if spectrum is None:
        values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(a))
        hi = jnp.where(values[-1] > 0, values[-1], 1)
        lo = jnp.min(values, where=values > 2 * (prompt.dim + 4) * epsilon(b) * hi, initial=hi)
        added = jnp.asarray(noise**2 if kernel else 0 if ridge is None else ridge, b.dtype)
        lo = jnp.where(added > 0, jnp.clip(values[0], added, hi), lo)  # then A has no null space
    else:
        lo, hi = _schedules.interval(spectrum, b.dtype)

    if solver == "newton_schulz":
        found = _newton_schulz(a, b, lo, hi, steps)
    elif solver == "cg":
        found = _conjugate_gradients(a, b, steps)
    elif solver == "chebyshev":
        found = _descent(a, b, *_schedules.chebyshev(lo, hi, steps))
    else:
        best = 1 if solver == "richardson" else 1 / hi if spectrum is None else 2 / (lo + hi)
        given = best if step_size is None else step_size
        sizes = _schedules.per_step("step_size", given, steps, b.dtype)
        unit = jnp.ones_like(b) if solver == "gd" else jnp.abs(a).sum(axis=1)
        found = _descent(divide(a, unit[:, None]), divide(b, unit), sizes, 0 * sizes)
    return jnp.where(finite[None], matmul(jnp.vstack([0 * b, found]), readout.T), jnp.nan)


def _system(prompt: Prompt, ridge: Any, kernel: Any, noise: Any) -> tuple[Array, Array, Array]:
    if (kernel is None) != (noise is None) or (kernel is not None and ridge is not None):
        raise ValueError("Give a kernel and its noise, or else a ridge, or neither.")
    if kernel is None:
        x, y = design(prompt)
        ridge = _checks.nonnegative("ridge", 0 if ridge is None else ridge).astype(x.dtype)
        return (
            matmul(x.T, x) + ridge * jnp.eye(prompt.dim, dtype=x.dtype),
            matmul(y, x),
            prompt.query,
        )
    _checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    kept, noise = keep(prompt), _checks.nonnegative("noise", noise).astype(prompt.dtype)
    a = kernel(prompt.x) + noise**2 * jnp.eye(len(kept), dtype=prompt.dtype)
    a, b = jnp.where(kept[:, None] & kept[None], a, 0), jnp.where(kept, prompt.y, 0)
    return a, b, kernel(prompt.query, prompt.x)


def _path(advance: Callable, state: tuple, inputs: Any = None, steps: int | None = None) -> Array:
    """The first part of the state, after each step."""

    def step(state: tuple, given: Any) -> tuple[tuple, Array]:
        state = advance(*state, *(given or ()))
        return state, state[0]

    return jax.lax.scan(step, state, inputs, length=steps)[1]


def _descent(a: Array, b: Array, sizes: Array, momenta: Array) -> Array:
    def advance(w: Array, velocity: Array, size: Array, momentum: Array) -> tuple:
        velocity = momentum * velocity + size * (b - matmul(a, w))
        return w + velocity, velocity

    return _path(advance, (0 * b, 0 * b), (sizes, momenta))


def _newton_schulz(a: Array, b: Array, lo: Array, hi: Array, steps: int) -> Array:
    def advance(_: Array, inverse: Array, miss: Array) -> tuple:
        # Once it has converged, more steps would only double the rounding in A's null space.
        refined = jnp.where(
            miss > epsilon(b), 2 * inverse - matmul(inverse, matmul(a, inverse)), inverse
        )
        return matmul(refined, b), refined, miss**2

    return _path(advance, (b, jnp.eye(len(b), dtype=b.dtype) / hi, 1 - lo / hi), steps=steps)


def _conjugate_gradients(a: Array, b: Array, steps: int) -> Array:
    floor = (8 * epsilon(b)) ** 2 * len(b) * jnp.sum(b**2)

    def advance(w: Array, residual: Array, direction: Array) -> tuple:
        image, size = matmul(a, direction), jnp.sum(residual**2)
        step = jnp.where(size > floor, divide(size, jnp.sum(direction * image)), 0)
        residual -= step * image
        return (
            w + step * direction,
            residual,
            residual + divide(jnp.sum(residual**2), size) * direction,
        )

    return _path(advance, (0 * b, b, b), steps=steps)
