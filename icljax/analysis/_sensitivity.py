"""How a prediction answers to the labels and to the query.

Each `model` is a `Transformer`, or a differentiable function from a prompt to a prediction. A
prediction that is not `ok` gives NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._numerics import divide
from icljax.model import predict
from icljax.prompt import Prompt, sanitize


def equivalent_kernel(model: Any, prompt: Prompt) -> Float[Array, "m n"]:
    """∂mean/∂y: the weight of each label in each prediction.

    >>> prompt = icl.Prompt([1, 2], [0, 0], query=[5])
    >>> print(icl.analysis.equivalent_kernel(icl.reference.least_squares, prompt).round(3))
    [[1. 2.]]
    """
    return _gradients(model, prompt)[0]


def query_gradient(model: Any, prompt: Prompt) -> Float[Array, "m d"]:
    """∂mean/∂query, at each query."""
    return _gradients(model, prompt)[1]


def gradient_agreement(model: Any, reference: Any, prompt: Prompt) -> Float[Array, " m"]:
    """The cosine between two models' query gradients, or NaN where either is zero."""
    a, b = query_gradient(model, prompt), query_gradient(reference, prompt)
    return jnp.where((a != 0).any(axis=-1) & (b != 0).any(axis=-1), cosine(a, b), jnp.nan)


def cosine(a: Array, b: Array) -> Array:
    """Along the last axis. Zero agrees with zero alone."""

    def unit(v: Array) -> Array:
        v = divide(v, jnp.abs(v).max(axis=-1, keepdims=True))  # or its square could underflow
        return divide(v, jnp.linalg.norm(v, axis=-1, keepdims=True))

    zeros = (a == 0).all(axis=-1) & (b == 0).all(axis=-1)
    return jnp.where(zeros, 1, jnp.sum(unit(a) * unit(b), axis=-1))


def _gradients(model: Any, prompt: Prompt) -> tuple[Array, Array]:
    finite = sanitize(prompt)[1]

    def mean(y: Array, query: Array) -> tuple[Array, Array]:
        out = predict(model, prompt.replace(y=y, query=query[None]))
        return out.mean[0], out.ok[0]

    slopes, ok = jax.vmap(jax.grad(mean, (0, 1), has_aux=True), (None, 0))(prompt.y, prompt.query)
    valid = (finite & ok)[:, None]
    return jnp.where(valid, slopes[0], jnp.nan), jnp.where(valid, slopes[1], jnp.nan)
