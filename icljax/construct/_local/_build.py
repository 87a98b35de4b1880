"""Local polynomial regression as transformer weights: arguments, depth and assembly."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from icljax._core import checks, monomials, schedules
from icljax._core.numerics import cast, float_type
from icljax.construct import _depth
from icljax.construct._local import _solvers
from icljax.construct._local._attention import KINDS, LinearHeads
from icljax.construct._local._features import Features
from icljax.construct._local._target import LEAST_FLOOR, LocalPolynomialTarget
from icljax.kernels import per_dimension
from icljax.model import Embedding, Transformer

SOLVERS = ("whitening", "chebyshev", "gd")


def local_polynomial(
    dim: int,
    degree: int,
    bandwidth: Any,
    max_context: int,
    bound: Any,
    *,
    solver: str = "whitening",
    tolerance: float = 1e-6,
    products: str = "relu",
    attention: str = "linear",
    density: Any = None,
    spectrum: Any = None,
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
        bound: On the labels' size. A larger one in a window is flagged, and so is a prediction
            that it clips.
        solver: "whitening" takes Newton–Schulz steps on the features. Its depth is logarithmic in
            the window's condition number, and it is stable on any prompt. "chebyshev" needs that
            number's square root and "gd" all of it.
        tolerance: The error to aim for at a well-filled window, as a share of `bound`. It sets
            the depth.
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
    0.0900 [ True False] 31
    """
    checks.one_of("solver", solver, SOLVERS)
    checks.one_of("products", products, ("relu", "gated"))
    checks.one_of("attention", attention, KINDS)
    dtype, dim, degree = (
        float_type(dtype),
        checks.integer("dim", dim),
        checks.integer("degree", degree, 0),
    )
    n, tolerance = (
        checks.integer("max_context", max_context),
        _depth.number("tolerance", tolerance),
    )
    if not 1e-15 <= tolerance < 1:
        raise ValueError(f"tolerance must lie between 1e-15 and 1; got {tolerance}.")
    if attention == "softmax" and dtype != np.float64:
        raise ValueError("Softmax heads take a small difference of large sums. Use dtype=float64.")
    if solver == "whitening" and (density is not None or spectrum is not None):
        raise ValueError("Whitening needs no density or spectrum. They are for the others.")
    bandwidth = per_dimension("bandwidth", checks.positive("bandwidth", bandwidth, 1), dim)
    density = checks.positive("density", 2.0**-dim if density is None else density)
    numbers = cast((bandwidth, checks.positive("bound", bound), density), dtype)
    stated = None if spectrum is None else _depth.interval(spectrum)
    plan = make_plan(Features(dim, degree, None), n, solver, tolerance, stated, dtype)
    if products == "gated":
        plan = plan._replace(features=Features(dim, degree, None))
    return _build(plan, LinearHeads(attention), *numbers)


class Plan(NamedTuple):
    """Everything that sets a shape. `interval` holds singular values, or else eigenvalues."""

    features: Features
    max_context: int
    solver: str
    interval: tuple[float, float]
    steps: int
    gains: tuple[float, ...] = ()


def make_plan(
    features: Features, n: int, solver: str, tolerance: float, spectrum: Any, dtype: np.dtype
) -> Plan:
    dim, degree = features.dim, features.degree
    columns = 3 * features.count + 12 * features.products  # in the stream and the hidden units

    def check_fits(layers: int, steps: int) -> None:
        numbers = 2 * (n + 1) * columns + layers * columns * 10 * features.products + 8 * steps
        monomials.check_fits(dim, degree, (numbers + 8 * features.count**2) * dtype.itemsize)

    check_fits(0, 0)
    lo, hi = monomials.interior_spectrum(dim, degree)
    # An error in the features reaches the fit times the root of the condition number.
    levels = max(1, math.ceil(math.log(math.sqrt(hi / lo) / (4 * tolerance), 16)))
    features, gains = Features(dim, degree, levels), []
    if solver == "whitening":
        interval = max(min(tolerance, 0.01 * math.sqrt(lo)), LEAST_FLOOR[dtype.itemsize]), 1.0
        steps = len(gains := _solvers.whitening_gains(interval[0], tolerance))
    else:
        interval = spectrum or (lo / 4, 2 * hi)
        steps = _depth.first_order_steps(solver, interval[0], interval[1], tolerance)
    check_fits(max(degree, 1) * (levels + 1), steps * (solver == "chebyshev"))
    if steps >= 2**31:
        raise ValueError(f"That takes {steps:.1e} layers. Use solver='whitening'.")
    return Plan(features, n, solver, interval, steps, tuple(gains))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _build(
    plan: Plan, heads: LinearHeads, bandwidth: Array, bound: Array, density: Array
) -> Transformer:
    features, n, dtype = plan.features, plan.max_context, bound.dtype
    floor, ceiling = lo, hi = cast(plan.interval, dtype)
    if plan.solver == "whitening":
        r, marker = features.registers(fit=1), heads.marker
        last, weights = _solvers.whitening(r, heads, n, jnp.array(plan.gains, dtype))
    else:
        r, marker = features.registers(w=features.count, velocity=features.count), None
        mass, schedule = density * bandwidth.prod(), (2 / (lo + hi), None)
        if plan.solver == "chebyshev":
            schedule = schedules.chebyshev(lo, hi, plan.steps)  # type: ignore[assignment]
        last, weights = _solvers.descent(
            r, heads, plan.steps, schedule[0] / (n * mass), schedule[1]
        )
        floor, ceiling = jnp.sqrt(lo * mass), jnp.sqrt(hi * mass)
    first, tied = features.build(r, heads, bandwidth, bound, marker)
    softmax = heads.kind == "softmax"
    target = LocalPolynomialTarget(bandwidth, bound, floor, ceiling, features.degree, n, softmax)
    model = Transformer(
        r,
        Embedding(features.dim),
        (*first, *last),
        bound * r.out,
        tied=tied | weights,
        target=target,
    )
    return cast(model, dtype)
