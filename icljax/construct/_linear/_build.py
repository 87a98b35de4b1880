"""Least squares and ridge regression as transformer weights: arguments and defaults."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from icljax._core import checks, depths, schedules
from icljax._core.numerics import float_type
from icljax._core.types import Numbers
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.construct._linear._target import LeastSquaresTarget
from icljax.model import Transformer


def least_squares(
    dim: int,
    depth: int,
    *,
    solver: str | LinearSolver = "gd",
    step_size: Numbers | None = None,
    ridge: Numbers = 0.0,
    momentum: Numbers | None = None,
    preconditioner: Numbers | None = None,
    spectrum: Numbers | None = None,
    outputs: int = 1,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A linear-attention transformer that minimises mean((y − x·w)²) + ridge·|w|².

    With H = XᵀX/n + ridge·I, a layer of the "gd" solver is the step

        w ← w − step_size·P·(H·w − Xᵀy/n)

    of von Oswald et al. (arXiv 2212.07677) and Ahn et al. (arXiv 2306.00297). There is no
    intercept: add a constant feature for one.

    Args:
        dim: The dimension of x.
        depth: The number of layers.
        solver: "gd" needs a depth proportional to H's condition number. "momentum" and "chebyshev"
            need its square root. "whitening" (without ridge) and "newton_schulz" (with or without)
            need its logarithm. "cg" needs at most the square root, in steps of three layers, and no
            spectrum. It may also be a `solvers.LinearSolver`.
        step_size: One number, or one per layer. The default is the best for `spectrum`, or 0.5.
        ridge: The penalty, relative to the mean of the squared errors.
        momentum: As `step_size`, for the "momentum" solver.
        preconditioner: The positive definite matrix P, or its diagonal.
        spectrum: Bounds (lo, hi) on the eigenvalues of P·H, which "chebyshev" needs. For
            "whitening" and "newton_schulz", hi is a hard limit that defaults to 16·dim + ridge, and
            lo defaults to the least that the depth can resolve, down to 1e-7·hi for "whitening" and
            1e-5·hi for "newton_schulz".
        outputs: How many numbers each label has. Each has a w of its own.
        dtype: Of the weights.

    >>> model = icl.construct.least_squares(dim=2, depth=16, solver="whitening")
    >>> prompt = icl.Prompt([[1, 0], [1, 1], [1, 2]], [1, 3, 5], query=[1, 10])
    >>> print(f"{icl.predict(model, prompt).mean[0]:.2f}")
    21.00
    """
    given = {"step_size": step_size, "momentum": momentum, "preconditioner": preconditioner}
    solver = LinearSolver._find(solver, **given, spectrum=spectrum)
    dtype, dim = float_type(dtype), checks.integer("dim", dim)
    with jax.ensure_compile_time_eval():  # so that a solver can tell a ridge of 0 under jit
        penalty = checks.nonnegative("ridge", ridge).astype(dtype)
    problem = LinearProblem(
        dim,
        penalty,
        penalized=not (isinstance(ridge, int | float) and ridge == 0),
        spectrum=None if spectrum is None else schedules.interval(spectrum, dtype),
        step_size=step_size,
        momentum=momentum,
        preconditioner=None if preconditioner is None else _matrix(preconditioner, dim, dtype),
        outputs=checks.integer("outputs", outputs),
    )
    model = solver._built(problem, depth)
    if "fit" not in model.registers.names:
        raise ValueError(f"{type(solver).__name__} must leave x·w in a register named fit.")
    target = LeastSquaresTarget(penalty, problem.preconditioner, solver.limit(problem))
    return model.replace(target=target)


def least_squares_depth(
    spectrum: Numbers,
    tolerance: float,
    *,
    solver: str | LinearSolver = "gd",
    derivatives: bool = True,
) -> int:
    """A depth at which `least_squares` shrinks the error in w by the factor `tolerance`.

    It holds for every context whose eigenvalues lie in `spectrum`. Rounding is left out. The depth
    covers the error's derivatives too, which converge later, unless you pass `derivatives=False`.

    >>> [icl.construct.least_squares_depth((1e-4, 1), 1e-6, solver=s) for s in ("gd", "whitening")]
    [183974, 10]
    """
    depth = functools.partial(LinearSolver._find(solver).depth, *depths.interval(spectrum))
    return depths.for_tolerance(depth, tolerance, derivatives)


def _matrix(preconditioner: Numbers, dim: int, dtype: np.dtype) -> Array:
    matrix = checks.finite("preconditioner", preconditioner, ndim=2).astype(dtype)
    if matrix.shape not in ((dim,), (dim, dim)):
        raise ValueError(
            f"preconditioner must have shape ({dim}, {dim}) or ({dim},); got {matrix.shape}."
        )
    if (values := checks.known(preconditioner)) is not None:
        lowest = values if values.ndim == 1 else np.linalg.eigvalsh((values + values.T) / 2)
        if lowest.min() <= 0:
            raise ValueError(
                f"preconditioner must be positive definite, but has eigenvalue {lowest.min():.3g}."
            )
    return jnp.diag(matrix) if matrix.ndim == 1 else matrix
