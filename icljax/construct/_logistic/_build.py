"""Kernel logistic regression as transformer weights."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from icljax import heads
from icljax._core import checks, depths, limits
from icljax._core.numerics import cast, float_type
from icljax._core.types import PyTree, Scalar
from icljax.construct import relu
from icljax.construct._logistic._target import LogisticTarget, slope
from icljax.kernels import Kernel, Linear
from icljax.model import (
    Attention,
    Block,
    Embedding,
    FeedForward,
    Loop,
    Registers,
    Skip,
    Tied,
    Transformer,
    concat,
)


def logistic(
    kernel: Kernel,
    ridge: Scalar,
    dim: int,
    depth: int,
    classes: int = 2,
    *,
    largest: Scalar | None = None,
    relus: int | None = None,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A transformer whose class probabilities tend to those of `reference.logistic` with depth.

    Each layer is one step of Nesterov's method in the kernel's function space. With p for the
    sigmoid or the softmax, Y for the one-hot labels, and L = ridge + largest/4 (or /2, for more
    than two classes), every token j takes

        g = f + β·v,    v ← β·v + (meanᵢ κᵢⱼ·(Yᵢ − p(gᵢ)) − ridge·g)/L,    f ← f + v,

    where β = (√L − √ridge)/(√L + √ridge). The error shrinks by about 1 − √(ridge/L) in a layer. It
    needs one kernel head, or a linear one, and a feed-forward step that applies p.

    Args:
        kernel: `kernels.Linear()` gives ordinary logistic regression. Add 1 for an intercept.
        ridge: The weight of ‖f‖²/2, beside the mean cross-entropy.
        dim: The dimension of x.
        depth: The number of layers.
        classes: The labels are 0 to classes − 1.
        largest: A bound on the eigenvalues of K/n, such as the mean of κ(x, x). The default is the
            peak of a bounded kernel. For another it is κ(x, x) at x = (1, ..., 1), which suits
            standardised inputs.
        relus: For two classes, build the sigmoid from this many ReLUs, as Bai et al. do (arXiv
            2306.04637). It errs by up to 1.1/relus², which the diagnostics count.
        dtype: Of the weights.

    >>> model = icl.construct.logistic(icl.kernels.RBF(), ridge=0.01, dim=1, depth=80, classes=3)
    >>> out = icl.predict(model, icl.Prompt([0, 1, 2, 3], [0, 0, 1, 2], query=[0.5, 3]))
    >>> print(out.mode, out.diagnostics.error_bound < 1e-3)
    [0 2] [ True  True]
    """
    dtype, depth = float_type(dtype), checks.integer("depth", depth)
    limits.check_count(f"depth={depth}", depth, "layers", 10**8, "Lower it.")
    kernel, ridge, smoothness = _checked(kernel, ridge, dim, classes, largest, dtype)
    width, root = 1 if classes == 2 else classes, jnp.sqrt(ridge / smoothness)
    # `excess` is p(g) − 1/classes, which starts at 0. The target reads a, for which f = K·a/n.
    iterates = dict.fromkeys(("f", "v", "a", "w", "excess"), width)
    r = Registers(x=dim, y=classes, one=1, **iterates)
    step, momentum = Tied("step_size"), Tied("momentum")
    tied: dict[str, PyTree] = {"step_size": 1 / smoothness, "momentum": (1 - root) / (1 + root)}
    error = step * ((r.y[1] if classes == 2 else r.y) - r.excess - 1 / classes)
    if type(kernel) is Linear:
        tied["variance"] = checks.per_dimension("variance", kernel.variance, dim)
        head = Attention(r.x * Tied("variance"), r.x, error, r.f + r.v, mean=True)
    else:
        tied["kernel"] = kernel
        head = Attention(r.x, r.x, error, r.f + r.v, "kernel", kernel=Tied("kernel"), mean=True)
    place, speed = concat(r.f, r.a), concat(r.v, r.w)
    decay = step * (Tied("ridge") * (place + momentum * speed))
    skips = [
        Skip(momentum * speed - decay, place + speed),
        Skip(-speed, speed),
        Skip(error, r.a + r.w),
        Skip(-r.excess - 1 / classes, r.excess),
    ]
    link = FeedForward(r.f + momentum * r.v, r.excess, "sigmoid" if classes == 2 else "softmax")
    if relus is not None:
        if classes > 2:
            raise ValueError("ReLUs stand in for the sigmoid of two classes, not for a softmax.")
        units = relu.sigmoid(link.hidden, link.output, r.one, relus, dtype)
        link = FeedForward(units.hidden, units.output)
    return Transformer(
        r,
        Embedding(dim),
        [Loop(Block(head, skips, link), depth)],
        concat(0, r.f) if classes == 2 else r.f,
        heads.Categorical(classes),
        tied | {"ridge": ridge},
        shared=True,
        target=LogisticTarget(kernel, ridge, classes),
    )


def logistic_depth(
    kernel: Kernel,
    ridge: Scalar,
    dim: int,
    tolerance: float,
    classes: int = 2,
    *,
    largest: Scalar | None = None,
) -> int:
    """A depth at which `logistic`, given the same arguments, errs by at most `tolerance`.

    That holds for each probability on any labels, at a query whose κ(x, x) is within `largest`.
    Rounding is left out. Most prompts need half as many layers or fewer.

    >>> icl.construct.logistic_depth(icl.kernels.RBF(), ridge=0.01, dim=2, tolerance=1e-5)
    119
    """
    _, ridge, smoothness = _checked(kernel, ridge, dim, classes, largest, float_type(None))
    low, high = depths.number("ridge", ridge), depths.number("largest", smoothness)
    # Nesterov's bound: ‖f − f*‖² ≤ 4·ln(classes)/ridge·(1 − √(ridge/L))^depth.
    first = 4 * math.log(classes) / low * (high - low) / _curvature(classes) * slope(classes) ** 2
    shrink = depths.number("tolerance", tolerance) ** 2 / max(first, 1e-300)
    return depths.geometric(1 - math.sqrt(low / high), shrink)


def _curvature(classes: int) -> float:
    """A bound on the second derivative of the cross-entropy in the scores."""
    return 0.25 if classes == 2 else 0.5


def _checked(
    kernel: Kernel, ridge: Scalar, dim: int, classes: int, largest: Scalar | None, dtype: DTypeLike
) -> tuple[Kernel, Array, Array]:
    """Checks the arguments, and gives the kernel, the ridge and the smoothness L."""
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    ones = jnp.ones((1, checks.integer("dim", dim)), dtype)
    kernel, ridge = cast((kernel, checks.positive("ridge", ridge)), dtype)
    jax.eval_shape(lambda: kernel(ones))  # checks the number of lengthscales
    if largest is None:
        top = kernel.peak(dim) if kernel.bounded else kernel.diagonal(ones)[0]
    else:
        top = checks.positive("largest", largest)
    curvature = _curvature(checks.integer("classes", classes, 2))
    return kernel, jnp.asarray(ridge), ridge + curvature * jnp.asarray(top, dtype)
