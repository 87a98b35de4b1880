"""Least squares and ridge regression as transformer weights: arguments and defaults."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from icljax._core import checks, schedules
from icljax._core.numerics import float_type
from icljax.construct._linear import _descent, _newton_schulz, _whitening
from icljax.construct._linear._target import LeastSquaresTarget
from icljax.model import Transformer

OPTIONS = {
    "gd": ("step_size", "preconditioner"),
    "momentum": ("step_size", "momentum", "preconditioner"),
    "chebyshev": ("preconditioner",),
    "whitening": (),
    "newton_schulz": (),
}


def least_squares(
    dim: int,
    depth: int,
    *,
    solver: str = "gd",
    step_size: Any = None,
    ridge: Any = 0.0,
    momentum: Any = None,
    preconditioner: Any = None,
    spectrum: Any = None,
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
            need its logarithm.
        step_size: One number, or one per layer. The default is the best for `spectrum`, or 0.5.
        ridge: The penalty, relative to the mean of the squared errors.
        momentum: As `step_size`, for the "momentum" solver.
        preconditioner: The positive definite matrix P, or its diagonal.
        spectrum: Bounds (lo, hi) on the eigenvalues of P·H, which "chebyshev" needs. For
            "whitening" and "newton_schulz", hi is a hard limit that defaults to 16·dim + ridge, and
            lo defaults to the least that the depth can resolve, down to 1e-7·hi for "whitening" and
            1e-5·hi for "newton_schulz".
        dtype: Of the weights.

    >>> model = icl.construct.least_squares(dim=2, depth=16, solver="whitening")
    >>> prompt = icl.Prompt([[1, 0], [1, 1], [1, 2]], [1, 3, 5], query=[1, 10])
    >>> print(f"{icl.predict(model, prompt).mean[0]:.2f}")
    21.00
    """
    checks.one_of("solver", solver, OPTIONS)
    given = {"step_size": step_size, "momentum": momentum, "preconditioner": preconditioner}
    for name, value in given.items():
        if value is not None and name not in OPTIONS[solver]:
            users = " or ".join(repr(s) for s, names in OPTIONS.items() if name in names)
            raise ValueError(f"The {solver!r} solver takes no {name}. Use solver={users}.")
    dtype, dim = float_type(dtype), checks.integer("dim", dim)
    schedules.check_steps(checks.integer("depth", depth))
    penalty = checks.nonnegative("ridge", ridge).astype(dtype)
    penalized = not (isinstance(ridge, int | float) and ridge == 0)
    stated = None if spectrum is None else schedules.interval(spectrum, dtype)

    if solver in ("whitening", "newton_schulz"):
        steps = checks.integer(f"The depth of a {solver} model", depth, 2) - 1
        if solver == "whitening" and penalized and checks.known(ridge) != 0:
            raise ValueError(
                "Whitening makes the inputs' covariance the identity, which leaves no way to "
                "add a ridge. Use solver='newton_schulz', whose depth is also logarithmic."
            )
        layers = _whitening if solver == "whitening" else _newton_schulz
        hi = 16 * dim + penalty
        lo, hi = stated or (hi * layers.default_ratio(steps), hi)
        model = layers.build(dim, steps, lo, hi, penalty)
        return model.replace(target=LeastSquaresTarget(penalty, limit=hi))

    steps = checks.integer("depth", depth)
    weights = _first_order(solver, stated, steps, dtype)
    for name in weights:
        if given[name] is not None:
            weights[name] = given[name]
        weights[name] = schedules.per_step(name, weights[name], steps, dtype)
    matrix = None if preconditioner is None else _matrix(preconditioner, dim).astype(dtype)
    if matrix is not None:
        weights["preconditioner"] = matrix
    if penalized or matrix is None:
        weights["ridge"] = penalty
    return _descent.build(dim, steps, weights).replace(target=LeastSquaresTarget(penalty, matrix))


def _first_order(solver: str, spectrum: Any, steps: int, dtype: np.dtype) -> dict[str, Any]:
    if solver == "gd":
        return {"step_size": 2 / (spectrum[0] + spectrum[1]) if spectrum else 0.5}
    if solver == "momentum":
        step_size, momentum = schedules.heavy_ball(*spectrum) if spectrum else (0.5, 0.5)
    elif spectrum:
        step_size, momentum = schedules.chebyshev(spectrum[0], spectrum[1], steps)
    else:
        raise ValueError(
            "Chebyshev steps need spectrum=(lo, hi), bounds on the eigenvalues of XᵀX/n + ridge·I."
        )
    return {"step_size": step_size, "momentum": momentum}


def _matrix(preconditioner: Any, dim: int) -> Array:
    matrix = checks.finite("preconditioner", preconditioner, ndim=2)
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
