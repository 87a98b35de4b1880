"""Any optimiser, on a model whose like layers are rolled into loops.

An optimiser may treat an array by its shape or its path, or take a norm of each. So it is shown the
layers apart, and takes the steps that it would have taken if they had never been stacked.
"""

import collections
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, PyTreeDef, SequenceKey

from icljax._core.pytree import Pytree, static
from icljax._core.types import PyTree
from icljax.model import rolling
from icljax.train import _rows

if TYPE_CHECKING:
    import optax


class _Place(NamedTuple):
    """Where a leaf is kept: in one of an array's `length` rows, or with no length, as all of it."""

    array: int
    row: int = 0
    length: int = 0


class Stacks(Pytree):
    """A tree whose leaves from like layers are kept in stacks."""

    arrays: list[Array]
    structure: PyTreeDef = static()
    places: tuple[_Place, ...] = static()

    def rows(self) -> PyTree:
        """The tree, with a `Row` for each leaf that is in a stack."""
        leaves = (
            _rows.Row(self.arrays[array], row) if length else self.arrays[array]
            for array, row, length in self.places
        )
        return jax.tree.unflatten(self.structure, leaves)

    def apart(self) -> PyTree:
        """The tree, with an array for each leaf."""
        stacks = {place.array for place in self.places if place.length}
        parts = [list(a) if index in stacks else [a] for index, a in enumerate(self.arrays)]
        return jax.tree.unflatten(self.structure, (parts[p.array][p.row] for p in self.places))

    def holding(self, tree: PyTree) -> "Stacks":
        """Another tree of the same form, kept in the same way."""
        groups: dict[tuple[int, int], dict] = collections.defaultdict(dict)
        for place, leaf in zip(self.places, jax.tree.leaves(tree), strict=True):
            groups[place.array, place.length][place.row] = leaf
        arrays = [
            _rows.stacked(rows, length) if length else _rows.as_array(rows[0])
            for (_, length), rows in sorted(groups.items())
        ]
        return self.replace(arrays=arrays)


def on_stacks(
    optimizer: "optax.GradientTransformation", runs: tuple[rolling.Repeat, ...]
) -> "optax.GradientTransformation":
    """The same optimiser, for a model that is rolled by `runs`. Its state is a `Stacks`."""
    import optax

    def init(params: PyTree) -> Stacks:
        return _stack(_rows.call(optimizer.init, _of_model(params, runs).rows()), runs)

    def update(
        gradient: PyTree,
        state: Stacks,
        params: PyTree,
        value: Array,
        grad: PyTree,
        **others: object,
    ) -> tuple[PyTree, Stacks]:
        def apart(gradient: PyTree, state: PyTree, params: PyTree, value: Array) -> tuple:
            inner = optax.with_extra_args_support(optimizer)
            return inner.update(gradient, state, params, value=value, grad=gradient, **others)

        weights = _of_model(params, runs)
        slopes = weights.replace(arrays=jax.tree.leaves(gradient))
        updates, after = _rows.call(apart, slopes.rows(), state.rows(), weights.rows(), value)
        updates = jax.tree.unflatten(jax.tree.structure(params), weights.holding(updates).arrays)
        return updates, state.holding(after)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _of_model(rolled: PyTree, runs: tuple[rolling.Repeat, ...]) -> Stacks:
    """A rolled model's own arrays, as the leaves of the model with its layers apart."""
    paths, structure = jax.tree.flatten_with_path(rolled)
    places = [
        np.array([(i, row, len(a)) for row in range(len(a))] if rolling.is_rolled(p) else (i, 0, 0))
        for i, (p, a) in enumerate(paths)
    ]
    places, structure = jax.tree.flatten(
        rolling.unroll(jax.tree.unflatten(structure, places), runs)
    )
    return Stacks([a for _, a in paths], structure, tuple(_Place(*p.tolist()) for p in places))


def _stack(state: PyTree, runs: tuple[rolling.Repeat, ...]) -> Stacks:
    """Stacks the leaves whose paths differ only in the turn of a run. A mask may leave some out."""
    turns = {
        SequenceKey(start + turn * period + offset): (start + offset, turn, length)
        for start, period, length in runs
        for turn in range(length)
        for offset in range(period)
    }
    arrays: dict[tuple, int] = {}

    def place(path: tuple, leaf: PyTree) -> _Place:
        like, row, length = _rows.like(leaf), 0, 0
        at = path.index(GetAttrKey("blocks")) + 1 if GetAttrKey("blocks") in path[:-1] else None
        is_counter = not like.shape and jnp.issubdtype(like.dtype, jnp.integer)
        if at and path[at] in turns and not is_counter:
            first, row, length = turns[path[at]]
            path = *path[:at], first, *path[at + 1 :], like.shape, like.dtype
        return _Place(arrays.setdefault(path, len(arrays)), row, length)

    paths, structure = jax.tree.flatten_with_path(state)
    return Stacks([], structure, tuple(place(*each) for each in paths)).holding(state)
