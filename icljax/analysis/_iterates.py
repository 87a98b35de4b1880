"""The predictions that classical solvers make on the way to their answer.

These are the yardstick that models are compared with, constructions included, so they work on the
linear system itself. A construction's weights cannot look at the prompt, whereas these take their
steps and their units from it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks, schedules
from icljax._core.limits import check_count, check_memory
from icljax._core.linalg import one_at_a_time, svd
from icljax._core.numerics import divide, epsilon, matmul, where_rows
from icljax._core.types import Count, Numbers, Scalar
from icljax.kernels import Kernel
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference import check_pairs, design, each_output

SOLVERS = ("gd", "richardson", "chebyshev", "newton_schulz", "cg")
_MOST_STEPS, _MOST_PRODUCTS = 10**8, 10**15
_MOST_MISSED = 1e-3  # of the length of y


class _System(NamedTuple):
    """The system A·w = b, kept as the factors A = left·right and b = left·y.

    Forming A for least squares would square its condition number, and lose half of the digits.
    """

    left: Array
    right: Array
    y: Array


def iterates(
    solver: str,
    steps: int,
    prompt: Prompt,
    *,
    ridge: Scalar | None = None,
    kernel: Kernel | None = None,
    noise: Scalar | None = None,
    step_size: Numbers | None = None,
    spectrum: Numbers | None = None,
) -> Float[Array, "{steps}+1 m *k"]:
    """The mean at each query after 0, 1, ... `steps` steps on A·w = b, from w = 0.

    By default that is the system of `reference.ridge`. With a kernel, it is that of `reference.gp`.
    These are the textbook iterations. docs/reference/solvers.md lists constructions equal to them.
    Without a kernel, "newton_schulz" and "cg" give NaN if rounding stops them short of the answer.
    Vector labels add a last axis, with each output's own iteration.

    Args:
        solver: "gd" steps along the residual, and "richardson" first divides each entry by its
            row's absolute sum. "chebyshev" adds the best momenta to "gd".
            "newton_schulz" refines an inverse. "cg" is conjugate gradients.
        steps: The number of steps.
        prompt: The context and the queries.
        ridge: The penalty of ridge regression. The default is 0.
        kernel, noise: In its place, a GP's kernel and the standard deviation of its noise.
        step_size: For "gd" and "richardson". For "gd" the default is 1/hi, or given a `spectrum`,
            2/(lo + hi). For "richardson" it is 1.
        spectrum: Bounds (lo, hi) on A's eigenvalues. The default is to compute them.

    >>> prompt = icl.Prompt([1, -1], [2, -2], query=[1])
    >>> print(*(f"{v:.2f}" for v in icl.analysis.iterates("gd", 3, prompt, step_size=0.5)[:, 0]))
    0.00 1.00 1.50 1.75
    """
    checks.one_of("solver", solver, SOLVERS)
    check_pairs("A solver", prompt)
    steps, (prompt, finite) = checks.integer("steps", steps), sanitize(prompt)
    if step_size is not None and solver not in SOLVERS[:2]:
        raise ValueError(f"{solver!r} chooses its own steps, so it takes no step_size.")
    if spectrum is not None and solver in ("richardson", "cg"):
        raise ValueError(f"{solver!r} makes no use of a spectrum.")
    _check_size(solver, steps, prompt, kernel)
    options = ridge, kernel, noise, step_size, spectrum
    means = each_output(lambda one: _means(solver, steps, one, *options), prompt)
    return jnp.moveaxis(where_rows(finite, means, jnp.nan), -1, 0)


def _means(
    solver: str,
    steps: int,
    prompt: Prompt,
    ridge: Scalar | None,
    kernel: Kernel | None,
    noise: Scalar | None,
    step_size: Numbers | None,
    spectrum: Numbers | None,
) -> Float[Array, "m {steps}+1"]:
    system, readout = _system(prompt, ridge, kernel, noise)
    b = matmul(system.left, system.y)
    a = system.right if kernel else matmul(system.left, system.right)
    if spectrum is None:
        lo, hi, rank = _gram_ends(a, noise, prompt.dim) if kernel else _design_ends(system)
    else:
        lo, hi = schedules.interval(spectrum, b.dtype)

    if solver == "newton_schulz":
        found = _newton_schulz(system, lo, hi, steps)
    elif solver == "cg":
        found = _conjugate_gradients(system, rank, steps)
    elif solver == "chebyshev":
        found = _descent(a, b, *schedules.chebyshev(lo, hi, steps))
    else:
        best = 1 if solver == "richardson" else 1 / hi if spectrum is None else 2 / (lo + hi)
        given = best if step_size is None else step_size
        sizes = schedules.per_step("step_size", given, steps, b.dtype)
        unit = jnp.ones_like(b) if solver == "gd" else jnp.abs(a).sum(axis=1)
        found = _descent(divide(a, unit[:, None]), divide(b, unit), sizes, 0 * sizes)
    if solver in ("newton_schulz", "cg") and not kernel and spectrum is None:
        # A solver that has stopped moving, but has not reached the best fit, ran out of digits.
        stopped = (found == jnp.vstack([jnp.nan * b, found[:-1]])).all(axis=1)
        stopped |= (solver == "cg") & (jnp.arange(1, steps + 1) >= rank)
        found = jnp.where((stopped & _misses(system, found, rank))[:, None], jnp.nan, found)
    return matmul(jnp.vstack([0 * b, found]), readout.T).T


def _check_size(solver: str, steps: int, prompt: Prompt, kernel: Kernel | None) -> None:
    (n, dim), m = prompt.x.shape, len(prompt.query)
    size, inner = (n, n) if kernel else (dim, n + dim)
    job, advice = f"Iterating {steps:,} times on {size:,} unknowns", "Lower steps, or the size."
    numbers = 7 * size * inner + m * size + 2 * steps * (size + m) * prompt.outputs
    check_memory(job, numbers * prompt.x.dtype.itemsize, advice)
    check_count(job, steps, "steps", _MOST_STEPS, advice)
    each = size * inner * (size if solver == "newton_schulz" else 1)
    check_count(job, steps * each + inner * size**2, "products", _MOST_PRODUCTS, advice)


def _system(
    prompt: Prompt, ridge: Scalar | None, kernel: Kernel | None, noise: Scalar | None
) -> tuple[_System, Array]:
    if (kernel is None) != (noise is None) or (kernel is not None and ridge is not None):
        raise ValueError("Give a kernel and its noise, or else a ridge, or neither.")
    if kernel is None:
        x, y = design(prompt)
        ridge = checks.nonnegative("ridge", 0 if ridge is None else ridge).astype(x.dtype)
        eye, unit = jnp.eye(prompt.dim, dtype=x.dtype), jnp.abs(x).max(initial=0)
        unit = jax.lax.stop_gradient(jnp.where(unit > 0, unit, 1))
        left, right = jnp.vstack([x, ridge / unit * eye]).T, jnp.vstack([x, unit * eye])
        return _System(left, right, jnp.pad(y, (0, prompt.dim))), prompt.query
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    kept, noise = keep(prompt), checks.nonnegative("noise", noise).astype(prompt.dtype)
    a = kernel(prompt.x) + noise**2 * jnp.eye(len(kept), dtype=prompt.dtype)
    a, b = jnp.where(kept[:, None] & kept[None], a, 0), jnp.where(kept, prompt.y, 0)
    return _System(jnp.eye(len(b), dtype=b.dtype), a, b), kernel(prompt.query, prompt.x)


def _gram_ends(a: Array, noise: Scalar | None, dim: int) -> tuple[Array, Array, Count]:
    """A's least eigenvalue that is not 0, its greatest, and a bound on its rank."""
    values, added = one_at_a_time(jnp.linalg.eigvalsh, a), jnp.asarray(noise, a.dtype) ** 2
    hi = jnp.where(values[-1] > 0, values[-1], 1)
    lo = jnp.min(values, where=values > 2 * (dim + 4) * epsilon(a) * hi, initial=hi)
    return jnp.where(added > 0, jnp.clip(values[0], added, hi), lo), hi, len(a)


def _root(system: _System) -> tuple[Array, Array]:
    """[x; √ridge·I], whose square is A, and the lengths of its columns."""
    (left, right, _), dim = jax.lax.stop_gradient(system), len(system.left)
    root = jnp.vstack([right[:-dim], jnp.sqrt(left[:, -dim:] * right[-dim:])])
    return root, jnp.linalg.norm(root, axis=0)


def _misses(system: _System, found: Array, rank: Count) -> Array:
    """Whether each w's fitted values are further from the best fit's than rounding explains."""
    root, lengths = _root(system)
    basis = svd(divide(root, lengths[None]))[0]
    basis = jnp.where(jnp.arange(len(lengths))[None] < rank, basis, 0)
    gaps = matmul(system.y, basis)[None] - matmul(found, matmul(root.T, basis))
    return jnp.linalg.norm(gaps, axis=1) > _MOST_MISSED * jnp.linalg.norm(system.y)


def _design_ends(system: _System) -> tuple[Array, Array, Count]:
    """As `_gram_ends`, for least squares. The rank is judged on columns scaled to length 1."""
    root, lengths = _root(system)
    cutoff = 4 * (len(lengths) + 4) * epsilon(root)
    values, scaled = (
        one_at_a_time(jnp.linalg.svdvals, x) for x in (root, divide(root, lengths[None]))
    )
    last = jnp.sum(scaled[1:] > cutoff * scaled[0])
    # Where rounding hides that singular value, this bounds it from below.
    bound = scaled[last] * jnp.min(lengths, where=lengths > 0, initial=values[0])
    ends = jnp.where(values[last] > cutoff * values[0], values[last], bound), values[0]
    lo, hi = (jnp.where(values[0] > 0, end**2, 1) for end in ends)
    return lo, hi, last + 1


def _path(advance: Callable, state: tuple, *inputs: Array, steps: int | None = None) -> Array:
    """Repeats `state = advance(*state, *inputs)`, and returns w, its first part, at each step."""

    def step(state: tuple, given: tuple[Array, ...]) -> tuple[tuple, Array]:
        state = advance(*state, *given)
        return state, state[0]

    return jax.lax.scan(step, state, inputs, length=steps)[1]


def _descent(a: Array, b: Array, sizes: Array, momenta: Array) -> Array:
    def advance(w: Array, velocity: Array, size: Array, momentum: Array) -> tuple:
        velocity = momentum * velocity + size * (b - matmul(a, w))
        return w + velocity, velocity

    return _path(advance, (0 * b, 0 * b), sizes, momenta)


def _newton_schulz(system: _System, lo: Array, hi: Array, steps: int) -> Array:
    """Refines `inverse` towards A⁻¹·left. `miss` is the log of the slowest direction's error."""
    left, right, y = system

    def advance(w: Array, inverse: Array, miss: Array) -> tuple:
        # Once it has converged, more steps would only double the rounding in A's null space.
        refined = 2 * inverse - matmul(matmul(inverse, right), inverse)
        going = miss > math.log(epsilon(y))
        # Just after it converges, one step of iterative refinement removes the rounding from w.
        last = miss / 2 > math.log(epsilon(y))
        polished = w + jnp.where(last, matmul(inverse, y - matmul(right, w)), 0)
        refined = jnp.where(going, refined, inverse)
        return jnp.where(going, matmul(refined, y), polished), refined, 2 * miss

    miss = jnp.log1p(-jax.lax.stop_gradient(lo / hi))
    return _path(advance, (matmul(left / hi, y), left / hi, miss), steps=steps)


def _conjugate_gradients(system: _System, rank: Count, steps: int) -> Array:
    """Each direction is made conjugate to all before it, which rounding would otherwise undo."""
    # Each factor is scaled to a largest entry of 1, so that the fourth powers cannot underflow.
    units = [jax.lax.stop_gradient(jnp.abs(a).max(initial=0)) for a in system]
    left, right, y = map(divide, system, units)
    count, eps, lengths = min(steps, len(left)), epsilon(y), jnp.linalg.norm(left, axis=1)

    def advance(w: Array, misfit: Array, past: Array, duals: Array, index: Array) -> tuple:
        direction = residual = matmul(left, misfit)
        # It stops once the misfit, or every entry of the residual, is as small as its rounding.
        size = jnp.linalg.norm(misfit)
        going = size > 8 * eps * jnp.linalg.norm(y)
        going &= (jnp.abs(residual) > eps * lengths * size).any()
        for _ in range(2):
            direction -= matmul(matmul(duals, matmul(right, direction)), past)
        image, dual = matmul(right, direction), matmul(direction, left)
        curvature = jnp.sum(dual * image)
        going &= (index < rank) & (curvature > 0)
        dual = jnp.where(going, dual / jnp.where(going, curvature, 1), 0)
        step = jnp.sum(dual * misfit)
        past, duals = past.at[index].set(direction), duals.at[index].set(dual)
        return w + step * direction, misfit - step * image, past, duals

    past, duals = (jnp.zeros((count, size), y.dtype) for size in left.shape)
    found = _path(advance, (past[0], y, past, duals), jnp.arange(count))
    return found[jnp.minimum(jnp.arange(steps), count - 1)] * divide(units[2], units[1])
