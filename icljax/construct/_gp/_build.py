"""The GP posterior as transformer weights: arguments, defaults and assembly."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from icljax import heads
from icljax._core import checks, schedules
from icljax._core.numerics import cast, float_type
from icljax._core.scores import KINDS
from icljax.construct._gp import _chebyshev, _momentum, _richardson
from icljax.construct._gp._problem import KernelAttention
from icljax.construct._gp._target import GPTarget
from icljax.kernels import RBF, Kernel, Linear
from icljax.model import Tied, Transformer

SOLVERS = {"chebyshev": _chebyshev, "momentum": _momentum, "richardson": _richardson}


def gp(
    kernel: Kernel,
    noise: Any,
    dim: int,
    depth: int,
    max_context: int | None = None,
    *,
    attention: str | None = None,
    solver: str = "chebyshev",
    spectrum: Any = None,
    step_size: Any = None,
    momentum: Any = None,
    self_weight: bool = True,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer whose output tends to a GP's posterior predictive distribution with depth.

    With A = K + noise²·I and k = κ(X, x₀), the layers solve A·a = y and A·a = k, for

        mean = kᵀA⁻¹y,    variance = κ(x₀, x₀) + noise² − kᵀA⁻¹k.

    Richardson iteration is the construction of Kang, Lee and Cheng (arXiv 2605.26713). The
    other solvers, the self weight and the softmax form are this library's.

    Args:
        kernel: The prior's covariance.
        noise: The standard deviation of the label noise.
        dim: The dimension of x.
        depth: The number of layers: at least 4 for Chebyshev and 2 for the others.
        max_context: The context size that the step sizes are tuned for. Longer contexts
            converge more slowly under normalised attention, and can diverge without it.
        attention: "normalized" or "softmax" (RBF only), which divide by the sum of the scores;
            or "kernel" or "linear" (linear kernel only), which do not. By default it is
            "normalized" for a stationary kernel, "linear" for a linear one, else "kernel".
        solver: "chebyshev", "richardson", or "momentum", which is Richardson's layers with
            Chebyshev's steps.
        spectrum: Bounds (lo, hi) on the eigenvalues of A, or of D⁻¹A if the attention divides
            by D. A kernel with a linear part needs it; otherwise `max_context` gives bounds.
        step_size: One number or one per solver layer, in place of the schedule's.
        momentum: The same, for the solvers that have one.
        self_weight: False leaves noise² out of D, which is the paper's normalised form. It
            diverges at queries far from the context.
        dtype: Of the weights.

    >>> kernel = icl.kernels.Matern(nu=1.5, lengthscale=[0.5, 2.0])
    >>> model = icl.construct.gp(kernel, noise=0.2, dim=2, depth=32, max_context=128)
    >>> model.depth, sorted(model.tied)
    (32, ['kernel', 'momentum', 'noise_variance', 'step_size'])
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    checks.one_of("solver", solver, SOLVERS)
    dtype, dim = float_type(dtype), checks.integer("dim", dim)
    kernel, noise = cast((kernel, checks.positive("noise", noise)), dtype)
    kernel(jnp.zeros((1, dim), dtype))  # checks the number of lengthscales
    layers = SOLVERS[solver]
    depth = checks.integer(f"The depth of a {solver} model", depth, layers.OVERHEAD + 1)
    steps = schedules.check_steps(depth - layers.OVERHEAD)
    kind = choose_attention(kernel, attention)
    normalized = kind in ("normalized", "softmax")
    if not self_weight and not (normalized and solver == "richardson"):
        raise ValueError(
            "self_weight=False is the paper's normalised Richardson form. It needs "
            "solver='richardson' and attention 'normalized' or 'softmax'."
        )
    if momentum is not None and solver == "richardson":
        raise ValueError("Richardson iteration has no momentum. Use solver='momentum'.")
    if max_context is not None:
        checks.integer("max_context", max_context)

    given = {"step_size": step_size} | ({"momentum": momentum} if solver != "richardson" else {})
    weights = {
        name: schedules.per_step(name, value, steps, dtype)
        for name, value in given.items()
        if value is not None
    }
    stated = None if spectrum is None else schedules.interval(spectrum, dtype)
    if len(weights) < len(given):
        if solver != "richardson":
            lo, hi = stated or chebyshev_interval(kernel, noise, max_context, normalized, steps)
            schedule = dict(zip(given, schedules.chebyshev(lo, hi, steps), strict=True))
        elif stated:
            schedule = {"step_size": jnp.full(steps, 2 / (stated[0] + stated[1]))}
        elif normalized:
            hi = jnp.ones_like(noise) if self_weight else 1 + noise**2 / kernel._peak()
            schedule = {"step_size": jnp.full(steps, 1 / hi)}
        else:
            hi = bounds(kernel, noise, max_context, normalized)[1]
            schedule = {"step_size": jnp.full(steps, 1 / hi)}
        weights = schedule | weights

    scores = KernelAttention(kind, kernel, dim, self_weight)
    registers, blocks, readout = layers.build(scores, steps)
    return Transformer(
        registers,
        scores.embedding(),
        blocks,
        readout,
        head=heads.Moments(floor=Tied("noise_variance")),
        tied=weights | scores.weights() | {"noise_variance": noise**2},
        target=GPTarget(kernel, noise, kind, solver, self_weight),
    )


def choose_attention(kernel: Kernel, attention: str | None) -> str:
    stationary = kernel._peak() is not None
    if attention is None:
        return "normalized" if stationary else "linear" if isinstance(kernel, Linear) else "kernel"
    checks.one_of("attention", attention, KINDS)
    name = type(kernel).__name__
    if attention == "softmax" and not isinstance(kernel, RBF):
        raise ValueError(
            f"Softmax attention needs a single RBF kernel, because only that is the exponential "
            f"of a dot product; got {name}. Leave attention at its default."
        )
    if attention == "linear" and not isinstance(kernel, Linear):
        raise ValueError(
            f"Linear attention needs a linear kernel, because its score is a dot product; got "
            f"{name}. Leave attention at its default."
        )
    if attention == "normalized" and not stationary:
        raise ValueError(
            "Normalized attention divides by the sum of its scores, but a linear kernel's scores "
            "are signed and can sum to 0. Use attention='kernel' with spectrum=(lo, hi)."
        )
    return attention


def bounds(kernel: Kernel, noise: Array, n: int | None, normalized: bool) -> tuple[Array, Array]:
    """An interval that holds the spectrum for every context of at most `n` points."""
    if (peak := kernel._peak()) is None:
        raise ValueError(
            "A linear kernel is unbounded, so safe step sizes depend on the inputs. Pass "
            "spectrum=(lo, hi), bounds on the eigenvalues of K + noise²·I. lo = noise² and "
            "hi = noise² + n·max κ(x, x) always hold."
        )
    if n is None:
        raise ValueError(
            "The step sizes depend on the context's size. Pass max_context or spectrum=(lo, hi)."
        )
    top = n * peak + noise**2
    return (noise**2 / top, jnp.ones_like(top)) if normalized else (noise**2, top)


def chebyshev_interval(
    kernel: Kernel, noise: Array, n: int | None, normalized: bool, steps: int
) -> tuple[Array, Array]:
    """Eigenvalues below this interval converge more slowly, but never grow."""
    lo, hi = bounds(kernel, noise, n, normalized)
    return jnp.maximum(lo, schedules.resolvable(steps) * hi), schedules.MARGIN * hi
