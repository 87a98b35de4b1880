"""Local polynomial regression as transformer weights: the arguments, and their checks."""

import jax
import numpy as np
from jax.typing import DTypeLike

from icljax._core import checks, depths, monomials
from icljax._core.numerics import cast, float_type
from icljax._core.types import Numbers
from icljax.construct._local._attention import KINDS
from icljax.construct._local._features import Features
from icljax.construct._local._solver import LocalProblem, LocalSolver
from icljax.model import Transformer


def local_polynomial(
    dim: int,
    degree: int,
    bandwidth: Numbers,
    max_context: int,
    bound: Numbers,
    *,
    solver: str | LocalSolver = "whitening",
    tolerance: float = 1e-6,
    derivatives: bool = True,
    products: str = "relu",
    attention: str = "linear",
    density: Numbers | None = None,
    spectrum: Numbers | None = None,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer that equals `reference.local_polynomial`, clipped to ±bound.

    By default each block is one linear head and a ReLU layer, the class of Ching et al. (arXiv
    2601.15014). Gradient descent is their solver; the others, and gated products, are ours. Train
    it through its arguments, since changing its weights directly would break their cancellations.

    Args:
        dim: The dimension of x.
        degree: Of the polynomial.
        bandwidth: One number, or one per dimension.
        max_context: A hard limit on the number of points.
        bound: On the labels' size. A larger one in a window is flagged, as is a clipped prediction.
        solver: "whitening" takes Newton–Schulz steps on the features. Its depth is logarithmic in
            the window's condition number, and it is stable on any prompt. "chebyshev" needs that
            number's square root and "gd" all of it. It may also be a `solvers.LocalSolver`.
        tolerance: The error to aim for at a well-filled window, as a share of `bound`. It sets
            the depth.
        derivatives: Aim for the same error in the derivatives. A ReLU product then has more hidden
            units, and "gd" and "chebyshev" take over twice the steps.
        products: "relu" approximates each product by several layers. "gated" is exact in one.
        attention: "linear"; "relu", which is exact with two heads; or "softmax", which needs
            float64 and adds an error of under 1e-6 of `bound`.
        density: For "gd" and "chebyshev": the inputs' density near the queries. The default,
            2^−dim, is the uniform one on [−1, 1]^dim.
        spectrum: For those two: bounds (lo, hi) on the eigenvalues of the window's moment matrix
            over max_context·density·Π bandwidth. The default suits an interior query and about
            `max_context` points. It sets the depth, so it cannot be traced.
        dtype: Of the weights.

    >>> model = icl.construct.local_polynomial(1, degree=2, bandwidth=0.5, max_context=32, bound=1)
    >>> x = jnp.linspace(-1, 1, 32)
    >>> out = icl.predict(model, icl.Prompt(x, x**2, query=[0.3, 5]))
    >>> print(f"{out.mean[0]:.4f}", out.ok, model.depth)
    0.0900 [ True False] 32
    """
    solver = LocalSolver._find(solver, density=density, spectrum=spectrum)
    checks.one_of("products", products, ("relu", "gated"))
    checks.one_of("attention", attention, KINDS)
    dtype, dim = float_type(dtype), checks.integer("dim", dim)
    degree, n = checks.integer("degree", degree, 0), checks.integer("max_context", max_context)
    if not 1e-15 <= (tolerance := depths.number("tolerance", tolerance)) < 1:
        raise ValueError(f"tolerance must lie between 1e-15 and 1; got {tolerance}.")
    if attention == "softmax" and dtype != np.float64:
        raise ValueError("Softmax heads take a small difference of large sums. Use dtype=float64.")
    bandwidth = checks.positive("bandwidth", bandwidth, ndim=1)
    Features(dim, degree, None).check_fits(n, dtype)  # before anything of that size is computed
    problem = LocalProblem(
        dim=dim,
        degree=degree,
        max_context=n,
        tolerance=tolerance,
        derivatives=derivatives,
        products=products,
        attention=attention,
        spectrum=None if spectrum is None else depths.interval(spectrum),
        interior=monomials.interior_spectrum(dim, degree),
        bandwidth=checks.per_dimension("bandwidth", bandwidth, dim),
        bound=checks.positive("bound", bound),
        density=checks.positive("density", 2.0**-dim if density is None else density),
    )
    problem._features().check_fits(n, dtype)
    return _build(solver, cast(problem, dtype))


@jax.jit
def _build(solver: LocalSolver, problem: LocalProblem) -> Transformer:
    return cast(solver.build(problem), problem.bound.dtype)
