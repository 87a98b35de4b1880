"""From dense arrays back to a model.

Once every map is a matrix, `dense` only renames, cuts and transposes the weights. So there is no
need to write its inverse for each kind of layer: export a model in which each weight is its own
index, and the arrays say where each of their entries belongs.
"""

from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from icljax._core import checks
from icljax._core.types import PyTree
from icljax.export._dense import dense, named, ready
from icljax.model import Map, Skip, Transformer, dense_form, dtype_of


def from_dense(arrays: Mapping[str, ArrayLike], like: Transformer) -> Transformer:
    """The inverse of `dense`: a model with these weights, and the structure of `like`.

    As after `icljax.untie`, every layer is separate and every matrix is dense.

    Args:
        arrays: Exactly the names and shapes of `dense(like)`.
        like: Gives all that is not in the arrays, such as the kind of attention, the dtype, a
            construction's target and a trained model's range. If any array differs from its own,
            later training keeps the shifts and scales that the arrays hold.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> arrays = icl.export.dense(model)
    >>> arrays["W_U"] *= 2
    >>> doubled = icl.export.from_dense(arrays, like=model)
    >>> print(icl.predict(doubled, icl.Prompt([1, -1], [2, -2], query=[1])).mean)
    [3.5]
    """
    checks.instance("arrays", arrays, Mapping, "a dict of arrays, such as export.dense gives")
    checks.instance("like", like, Transformer, "an icljax.Transformer")
    old, model = dense(like), dense_form(ready(like))
    _check_names(arrays, old)
    new = {name: _checked(name, arrays[name], old[name]) for name in old}
    changed = {name for name in old if not np.array_equal(new[name], old[name], equal_nan=True)}
    if "W_E" in changed and model.embedding.projection is None:
        model, new["W_E"] = _with_projection(model, new["W_E"]), new["W_E"][:-1]

    dtype, flat = dtype_of(model), _flat(model)
    # Where a map has a constant factor, its array is that multiple of the weights.
    factors = dense(_filled(model, np.ones_like(flat))).values()
    for (name, array), index, factor in zip(new.items(), _indices(model), factors, strict=True):
        if (index < 0).all():
            flat[index] = array / factor
        elif name in changed:
            raise ValueError(f"{name} is part of the model's structure, so change it in like.")

    def free(node: PyTree) -> PyTree:
        """A skip's output becomes a matrix too, so that like layers compile as a loop."""
        eye = jnp.eye(model.registers.width, dtype=dtype)
        return node.replace(output=node.output @ eye) if type(node) is Skip else node

    model = jax.tree.map(jnp.asarray, _filled(model, flat))
    model = jax.tree.map(free, model, is_leaf=lambda node: type(node) is Skip)
    if changed and model.embedding.calibrated is not None:
        return model.replace(embedding=model.embedding.replace(calibrated=jnp.ones((), dtype)))
    return model


def _check_names(given: Collection, wanted: Collection[str]) -> None:
    def listed(names: list, problem: str) -> str:
        more = f" and {len(names) - 5} more" if names[5:] else ""
        return f" {problem}: {', '.join(map(str, names[:5]))}{more}." if names else ""

    missing = listed([name for name in wanted if name not in given], "Missing")
    extra = listed([name for name in given if name not in wanted], "Not in like")
    if missing or extra:
        raise ValueError(f"The arrays must have the names of export.dense(like).{missing}{extra}")


def _checked(name: str, array: ArrayLike, old: np.ndarray) -> np.ndarray:
    if checks.is_traced(array):
        raise ValueError("Arrays cannot be loaded inside jit, vmap or grad.")
    if (real := checks.real(name, array)).shape != old.shape:
        raise ValueError(f"{name} has shape {real.shape}, but in like it has shape {old.shape}.")
    return np.asarray(real, old.dtype)


def _with_projection(model: Transformer, matrix: np.ndarray) -> Transformer:
    if model.embedding.position or matrix[-1].any():
        raise ValueError(
            "W_E has changed, but a model that embeds |x|² or a position cannot change its "
            "embedding. Leave W_E as it was. If neither is needed, keep its last row, for |x|², 0."
        )
    return model.replace(embedding=model.embedding.replace(projection=matrix[:-1]))


def _indices(model: Transformer) -> Iterator[np.ndarray]:
    """For each array, its entries' indices in `_flat`, counted back from the end.

    So an array that holds structure, and no weights, is known by not being negative.
    """

    def matrix(map_: Map) -> np.ndarray:
        weights = jax.tree.leaves(map_)
        return weights[0] if weights else np.eye(model.registers.width, dtype=int)

    numbered = _filled(model, np.arange(-len(_flat(model)), 0))
    return (np.asarray(array, int) for _, array in named(numbered, matrix) if array is not None)


def _flat(model: Transformer) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(model)])


def _filled(model: Transformer, flat: np.ndarray) -> Transformer:
    """The inverse of `_flat`."""
    leaves, structure = jax.tree.flatten(model)
    parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
    shaped = (part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True))
    return jax.tree.unflatten(structure, shaped)
