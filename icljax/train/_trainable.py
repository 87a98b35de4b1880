"""Which leaves of a pytree train."""

import fnmatch
from collections.abc import Collection
from typing import TypeAlias

import jax
import jax.numpy as jnp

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
