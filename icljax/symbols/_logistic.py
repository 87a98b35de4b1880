"""Kernel logistic regression from a kernel matrix, with labels of ±1 and weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.numerics import common_float, epsilon, matmul
from icljax._core.types import Numbers, Scalar
from icljax.reference import classification


class Logistic(NamedTuple):
    coefficients: Float[Array, " n"]
    dual: Float[Array, " n"]
    scores: Float[Array, " n"]
    residual: Float[Array, ""]
    ok: Bool[Array, ""]


def logistic_regression(
    gram: Numbers, labels: Numbers, ridge: Scalar, weights: Numbers | None = None
) -> Logistic:
    """Minimises mean log(1 + exp(−y·f(x))) + ridge·‖f‖²/2, without an intercept.

    It works under jit and vmap. Derivatives come from the implicit function theorem, and so do
    not pass through the iterations.

    Args:
        gram: The positive semi-definite kernel matrix.
        labels: Each is +1 or −1.
        ridge: The penalty λ.
        weights: Each point's weight in the mean. A weight of 0 marks padding, which may hold
            anything and gets a score of 0.

    Returns:
        A named tuple. The score of a new point x is Σ K(x, xᵢ)·cᵢ, for these `coefficients` c.
        They are weight·y·α/(ridge·Σ weight), where α is `dual`, between 0 and 1. `scores` are those
        of the training points, and `residual` is the largest entry of scores − K·c. `ok` says that
        the residual is as small as rounding allows, and small beside the scores.

    >>> fit = icl.symbols.logistic_regression(jnp.eye(2), [1, -1], ridge=0.5)
    >>> print(f"{fit.scores[0]:.4f}", fit.ok)
    0.4011 True
    """
    gram, y = checks.floats("gram", gram), checks.real("labels", labels)
    if y.ndim != 1 or gram.shape != 2 * y.shape or not y.size:
        raise ValueError(f"gram must be (n, n) and labels (n,); got {gram.shape} and {y.shape}.")
    check_memory(f"A fit to {len(y):,} points", 5 * gram.size * gram.dtype.itemsize, "Use fewer.")
    weights = np.ones(len(y)) if weights is None else weights
    kept = checks.weights(weights, len(y)) > 0
    gram, y = jnp.where(kept[:, None] & kept[None], gram, 0), jnp.where(kept, y, 1)
    if (known := checks.known(y)) is not None and not np.isin(known, (1, -1)).all():
        raise ValueError("Each label must be +1 or −1.")
    arrays = (gram, y, checks.positive("ridge", ridge), jnp.asarray(weights))
    return fit(*(array.astype(common_float(gram)) for array in arrays))


@jax.jit
def fit(gram: Array, y: Array, ridge: Array, weights: Array) -> Logistic:
    shares = weights / (ridge * weights.sum())
    scores = classification.scores(gram, (1 + y[:, None]) / 2, shares)[:, 0]
    dual = jax.nn.sigmoid(-y * scores)
    c = shares * y * dual
    residual = jnp.abs(scores - matmul(gram, c)).max()
    # A rounding error in one score moves the others by the slope of its coefficient.
    size = matmul(jnp.abs(gram), jnp.abs(c) * (1 + jnp.abs(scores))).max()
    most = jnp.minimum(
        64 * epsilon(gram) * size, epsilon(gram) ** (1 / 3) * (1 + jnp.abs(scores).max())
    )
    ok = (residual <= most) & (jnp.abs(y) == 1).all()
    return Logistic(c, dual, scores, residual, ok)
