"""How a prediction answers to the labels and to the query.

Each `model` is a `Transformer`, or a differentiable function from a prompt to a prediction. A
prediction that is not `ok` gives NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._numerics import divide
from icljax.analysis._estimator import as_estimator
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
    """The cosine between two models' query gradients."""
    return cosine(query_gradient(model, prompt), query_gradient(reference, prompt))


def cosine(a: Array, b: Array) -> Array:
    """Along the last axis. Zero agrees with zero alone."""
    sizes = [jnp.linalg.norm(v, axis=-1, keepdims=True) for v in (a, b)]
    found = jnp.sum(divide(a, sizes[0]) * divide(b, sizes[1]), axis=-1)
    return jnp.where((sizes[0] + sizes[1])[..., 0] == 0, 1, found)


def _gradients(model: Any, prompt: Prompt) -> tuple[Array, Array]:
    model, finite = as_estimator(model), sanitize(prompt)[1]

    def mean(y: Array, query: Array) -> tuple[Array, Array]:
        out = model(prompt.replace(y=y, query=query[None]))
        return out.mean[0], out.ok[0]

    slopes, ok = jax.vmap(jax.grad(mean, (0, 1), has_aux=True), (None, 0))(prompt.y, prompt.query)
    valid = (finite & ok)[:, None]
    return jnp.where(valid, slopes[0], jnp.nan), jnp.where(valid, slopes[1], jnp.nan)
