"""The derivatives of a prediction in the labels and in the query.

Each `model` is a `Transformer`, or a differentiable function from a prompt to a prediction. A
prediction that is not `ok` gives NaN. With vector labels, the axis of the queries and that of the
labels are each followed by an axis of outputs.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.numerics import divide, where_rows
from icljax.analysis._tasks import Estimator
from icljax.model import predict
from icljax.prompt import Prompt, sanitize
from icljax.reference import check_pairs

_AT_ONCE = 16  # queries, each with a backward pass through the whole context


def equivalent_kernel(model: Estimator, prompt: Prompt) -> Float[Array, "m n"]:
    """∂mean/∂y: the weight of each label in each prediction.

    >>> prompt = icl.Prompt([1, 2], [0, 0], query=[5])
    >>> print(icl.analysis.equivalent_kernel(icl.reference.least_squares, prompt).round(3))
    [[1. 2.]]
    """
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    m, n = len(prompt.query), prompt.y.size
    size = 2 * m * prompt.outputs * n * prompt.y.dtype.itemsize
    check_memory(f"Weighing {n:,} labels at {m:,} queries", size, "Pass fewer queries at a time.")
    return _gradients(model, prompt, 0)


def query_gradient(model: Estimator, prompt: Prompt) -> Float[Array, "m d"]:
    """∂mean/∂query, at each query."""
    check_pairs("A gradient in the query", prompt)
    return _gradients(model, prompt, 1)


def gradient_agreement(
    model: Estimator, reference: Estimator, prompt: Prompt
) -> Float[Array, " m"]:
    """The cosine between two models' query gradients, or NaN where either is zero."""
    a, b = query_gradient(model, prompt), query_gradient(reference, prompt)
    return jnp.where((a != 0).any(axis=-1) & (b != 0).any(axis=-1), cosine(a, b), jnp.nan)


def cosine(a: Array, b: Array) -> Array:
    """The cosine along the last axis. It is 1 for two zero vectors, and 0 if only one is zero."""

    def unit(v: Array) -> Array:
        v = divide(v, jnp.abs(v).max(axis=-1, keepdims=True))  # so that no square underflows
        return divide(v, jnp.linalg.norm(v, axis=-1, keepdims=True))

    zeros = (a == 0).all(axis=-1) & (b == 0).all(axis=-1)
    return jnp.where(zeros, 1, jnp.sum(unit(a) * unit(b), axis=-1))


def _gradients(model: Estimator, prompt: Prompt, argument: int) -> Array:
    """Each mean's gradient in the labels, if `argument` is 0, or in its query, if it is 1."""
    finite = sanitize(prompt)[1]

    def mean(y: Array, query: Array) -> tuple[Array, Array]:
        out = predict(model, prompt.replace(y=y, query=query[None]))
        return out.mean[0], out.ok[0]

    gradient = functools.partial(jax.jacrev(mean, argument, has_aux=True), prompt.y)
    slopes, ok = jax.lax.map(gradient, prompt.query, batch_size=_AT_ONCE)
    return where_rows(where_rows(finite, ok, False), slopes, jnp.nan)
