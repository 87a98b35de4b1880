"""Which leaves of a pytree train."""

import fnmatch
from collections.abc import Callable, Collection
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from icljax._core.pytree import leaf_name
from icljax._core.types import PyTree
from icljax.model import Transformer

# Names or patterns of weights, a tree of booleans, or None for all.
Trainable: TypeAlias = str | Collection[str] | PyTree | None


def weight_names(params: PyTree) -> list[str]:
    """The names of the weights that can train, which `trainable=` chooses among.

    >>> icl.train.weight_names(icl.construct.least_squares(dim=2, depth=4, solver="momentum"))
    ['tied.momentum', 'tied.ridge', 'tied.step_size']
    """
    return [name for name, free in _leaves(params) if free]


def partition(
    model: PyTree, trainable: Trainable = None
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Splits a model into the weights that can train, and a function that puts them back.

    A model's leaves are not all weights. They include its target's own copy of numbers such as
    `ridge`, and the scales of its data. Flatten, perturb or optimise these weights, not the model.

    Args:
        model: A `Transformer`, or any pytree of arrays.
        trainable: Chooses among the weights, as in `pretrain`.

    Returns:
        The model with None in the place of every other leaf, and a function from such a tree to the
        whole model. That function is a pytree, so it can be passed to `jit`.

    >>> model = icl.construct.least_squares(dim=2, depth=3, ridge=0.5)
    >>> weights, rebuild = icl.train.partition(model)
    >>> doubled = rebuild(jax.tree.map(lambda weight: 2 * weight, weights))
    >>> print(doubled.tied["ridge"], doubled.target.ridge)
    1.0 0.5
    """
    leaves, structure = jax.tree.flatten(model)
    pairs = list(zip(leaves, select(model, trainable), strict=True))
    weights = jax.tree.unflatten(structure, [leaf if free else None for leaf, free in pairs])
    rest = jax.tree.unflatten(structure, [None if free else leaf for leaf, free in pairs])
    return weights, Partial(_combined, rest)


def _combined(rest: PyTree, weights: PyTree) -> PyTree:
    return jax.tree.map(
        lambda fixed, free: free if fixed is None else fixed,
        rest,
        weights,
        is_leaf=lambda node: node is None,
    )


def select(params: PyTree, trainable: Trainable) -> tuple[bool, ...]:
    """Reads a `trainable=` argument as one flag per leaf."""
    leaves = _leaves(params)
    patterns = [trainable] if isinstance(trainable, str) else trainable
    if trainable is None:
        chosen = [True] * len(leaves)
    elif isinstance(patterns, list | tuple | set) and all(isinstance(p, str) for p in patterns):
        names = weight_names(params)
        for pattern in patterns:
            if not any(_matches(name, pattern) for name in names):
                listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
                raise ValueError(f"trainable={pattern!r} matches no weight. They are: {listed}.")
        chosen = [any(_matches(name, p) for p in patterns) for name, _ in leaves]
    else:
        chosen = _flags(params, trainable)
    flags = tuple(wanted and free for wanted, (_, free) in zip(chosen, leaves, strict=True))
    if not any(flags):
        raise ValueError("There is nothing to train: no floating-point weight is trainable.")
    return flags


def _leaves(params: PyTree) -> list[tuple[str, bool]]:
    """Each leaf's name, and whether it is a weight and not an integer or a model's constant."""
    found = []
    nodes = jax.tree.leaves_with_path(params, is_leaf=lambda node: isinstance(node, Transformer))
    for prefix, node in nodes:
        constants = node._constants() if isinstance(node, Transformer) else []
        for path, leaf in jax.tree.leaves_with_path(node):
            free = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            free &= not any(leaf_name(path[: len(c)]) == ".".join(c) for c in constants)
            found.append((leaf_name(prefix + path), free))
    return found


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern fits a run of whole components of the name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _flags(params: PyTree, trainable: Trainable) -> list[bool]:
    expected = "trainable must be weight names, or a tree of booleans shaped like the weights"
    if not all(isinstance(flag, bool) for flag in jax.tree.leaves(trainable)):
        raise ValueError(f"{expected}; got {type(trainable).__name__}.")
    try:
        return jax.tree.leaves(jax.tree.broadcast(trainable, params))
    except ValueError as error:
        raise ValueError(f"{expected}. {str(error).splitlines()[0]}") from None
