"""The GP posterior as transformer weights: the arguments, and their checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from icljax._core import checks, depths, registry, schedules
from icljax._core.numerics import cast, float_type
from icljax._core.types import Numbers
from icljax.construct._gp._noises import checked_noise, with_noises
from icljax.construct._gp._problem import GPProblem, choose_attention
from icljax.construct._gp._solver import GPSolver
from icljax.construct._gp._target import GPTarget
from icljax.kernels import Kernel
from icljax.model import Transformer


def gp(
    kernel: Kernel,
    noise: Numbers,
    dim: int,
    depth: int,
    max_context: int | None = None,
    *,
    attention: str | None = None,
    solver: str | GPSolver = "chebyshev",
    spectrum: Numbers | None = None,
    step_size: Numbers | None = None,
    momentum: Numbers | None = None,
    self_weight: bool = True,
    outputs: int = 1,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer whose output tends to a GP's posterior predictive distribution with depth.

    With A = K + noise²·I and k = κ(X, x₀), the layers solve A·a = y and A·a = k, for

        mean = kᵀA⁻¹y,    variance = κ(x₀, x₀) + noise² − kᵀA⁻¹k.

    Richardson iteration is the construction of Kang, Lee and Cheng (arXiv 2605.26713). The
    other solvers, the self weight and the softmax form are this library's.

    Args:
        kernel: The prior's covariance.
        noise: The standard deviation of the label noise: one number, or one for each row of the
            context. In the second case the model takes only contexts of that many rows, and as in
            `reference.gp` it predicts the function itself. The least noise decides the depth.
        dim: The dimension of x.
        depth: The number of layers: at least 4 for Chebyshev, 6 for "cg" and
            "gram_schmidt", 3 for "newton_schulz" and 2 for the others.
        max_context: The context size that the step sizes are tuned for. Longer contexts
            converge more slowly under normalised attention, and can diverge without it.
            For "newton_schulz" and "gram_schmidt" it sets the width, and a longer context is
            refused.
        attention: "normalized" or "softmax" (RBF only), which divide by the sum of the scores;
            or "kernel" or "linear" (linear kernel only), which do not. By default it is
            "normalized" for a bounded, non-negative kernel, "linear" for a linear one, and
            otherwise "kernel".
        solver: "chebyshev", "richardson", "momentum", which is Richardson's layers with
            Chebyshev's steps; "cg", which needs neither `max_context` nor `spectrum`;
            "newton_schulz", which trades a width of n for a depth of log n; "gram_schmidt", which
            is as wide and is causal, so that one pass predicts from every prefix; or a
            `solvers.GPSolver`.
        spectrum: Bounds (lo, hi) on the eigenvalues of A, or of D⁻¹A if the attention divides
            by D. The first three solvers need it for a kernel that is not bounded; otherwise
            `max_context` gives bounds.
        step_size: One number or one per solver layer, in place of the schedule's.
        momentum: The same, for the solvers that have one.
        self_weight: False leaves noise² out of D, which is the paper's normalised form. It
            diverges at queries far from the context.
        outputs: How many numbers each label has. They share the kernel and the noise, and so share
            one solve.
        dtype: Of the weights.

    >>> kernel = icl.kernels.Matern(nu=1.5, lengthscale=[0.5, 2.0])
    >>> model = icl.construct.gp(kernel, noise=0.2, dim=2, depth=32, max_context=128)
    >>> model.depth, sorted(model.tied)
    (32, ['kernel', 'momentum', 'noise_variance', 'step_size'])
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    dtype, dim = float_type(dtype), checks.integer("dim", dim)
    kernel, noise = cast((kernel, checked_noise(noise)), dtype)
    jax.eval_shape(lambda: kernel(jnp.zeros((1, dim), dtype)))  # checks the number of lengthscales
    if noise.ndim and attention in ("softmax", "linear"):
        raise ValueError("With a noise for each point, leave attention at its default.")
    if max_context is not None:
        max_context = checks.integer("max_context", max_context)
    elif noise.ndim:
        max_context = len(noise)
    options = {"spectrum": spectrum, "step_size": step_size, "momentum": momentum}
    chosen = GPSolver._find(solver, **options, self_weight=None if self_weight else False)

    def build(kernel: Kernel, least: Array) -> Transformer:
        problem = GPProblem(
            kernel,
            least,
            dim + noise.ndim,  # a noise for each point adds a column to x
            attention=choose_attention(kernel, attention),
            max_context=max_context,
            spectrum=None if spectrum is None else schedules.interval(spectrum, dtype),
            step_size=step_size,
            momentum=momentum,
            self_weight=self_weight,
            outputs=checks.integer("outputs", outputs),
        )
        if not self_weight and not problem.normalized:
            raise ValueError("self_weight=False needs attention 'normalized' or 'softmax'.")
        own = None if registry.is_ours(type(chosen)) else cast(chosen, dtype)
        target = GPTarget(kernel, least, problem.attention, chosen._label(), self_weight, own)
        model = chosen._built(problem, depth)
        return model if model.target is not None else model.replace(target=target)

    return with_noises(build, kernel, noise)


def gp_depth(
    kernel: Kernel,
    noise: Numbers,
    max_context: int,
    tolerance: float,
    *,
    attention: str | None = None,
    solver: str | GPSolver = "chebyshev",
    spectrum: Numbers | None = None,
    dim: int = 1,
    derivatives: bool = True,
) -> int:
    """A depth at which `gp`, given the same arguments, errs by at most `tolerance`.

    It takes the worst spectrum that `max_context` points allow, and labels of the size that the
    prior draws (yᵀA⁻¹y ≈ n), so most prompts need less. Rounding is left out. For a kernel that is
    not bounded, `tolerance` is in units of the prior's standard deviation at the query. `dim`
    matters only to a kernel of your own whose peak depends on it.

    For "gram_schmidt" it is a rule fitted to trials, since we have no proof of that solver's rate.

    Derivatives converge later than values. The depth covers those in the data and in the logs of
    the hyperparameters too, unless you pass `derivatives=False`.

    >>> icl.construct.gp_depth(icl.kernels.RBF(0.8), noise=0.2, max_context=128, tolerance=1e-3)
    313
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    problem = GPProblem(
        kernel,
        checked_noise(noise).min(),
        checks.integer("dim", dim),
        attention=choose_attention(kernel, attention),
        max_context=checks.integer("max_context", max_context),
        spectrum=None if spectrum is None else schedules.interval(spectrum, np.dtype(np.float32)),
    )
    depth = functools.partial(GPSolver._find(solver).depth, problem)
    return depths.for_tolerance(depth, tolerance, derivatives)
