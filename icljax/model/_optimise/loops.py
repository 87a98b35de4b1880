"""The fast path "loops": rolls a run of like blocks into a loop, which compiles only once.

Without it, the time to compile a standard transformer would grow with its depth.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from icljax._core.types import PyTree
from icljax.model._layers import Block, Loop, Part
from icljax.model._maps import Fixed, Map, Mixed, PerLayer, Reference
from icljax.model._transformer import Transformer

LEAST_TURNS, _LONGEST_BODY = 8, 4  # a shorter run compiles quickly, and is faster unrolled
_PREFIX = "blocks.#"  # of the stacked weights' names


class Repeat(NamedTuple):
    """`turns` times through `period` blocks."""

    start: int
    period: int
    turns: int


def runs(model: Transformer) -> tuple[Repeat, ...]:
    """Finds the runs of blocks that have the same shapes, and dense matrices of their own."""
    kinds, found, start = [_kind(part) for part in model.blocks], [], 0
    if model.shared:  # outside a loop, the last block can skip the context
        kinds = kinds[:-1]

    while start < len(kinds):
        run = longest(kinds, start, LEAST_TURNS)
        found += [run] if run.turns else []
        start += max(1, run.period * run.turns)
    return tuple(found)


def longest(kinds: list[Hashable | None], start: int, least: int) -> Repeat:
    """The run from `start` that has the most turns. It has none if that is fewer than `least`."""

    def run(period: int) -> Repeat:
        body, turns = kinds[start : start + period], 1
        while None not in body and body == kinds[start + turns * period :][:period]:
            turns += 1
        return Repeat(start, period, turns if turns >= least else 0)

    return max(map(run, range(1, _LONGEST_BODY + 1)), key=lambda run: run.turns)


def form(tree: PyTree) -> Hashable:
    """Trees that have the same form can be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((jnp.shape(a), jnp.result_type(a)) for a in leaves)


def roll(tree: PyTree, runs: tuple[Repeat, ...]) -> PyTree:
    """Rolls a model, or whatever in a tree has its shape, such as an optimiser's moments."""

    def one(model: Transformer) -> Transformer:
        blocks: list[PyTree] = list(model.blocks)
        tied = dict(model.tied)
        for start, period, turns in reversed(runs):
            end, names = start + period * turns, _names(start, period)
            for first, name in enumerate(names, start):
                tied[name] = jax.tree.map(lambda *a: jnp.stack(a), *blocks[first:end:period])
            blocks[start:end] = [Loop(tuple(map(PerLayer, names)), turns)]
        return model.replace(blocks=blocks, tied=tied)

    return _each_model(one, tree) if runs else tree


def unroll(tree: PyTree, runs: tuple[Repeat, ...]) -> PyTree:
    """The inverse of `roll`."""

    def one(model: Transformer) -> Transformer:
        blocks, tied = list(model.blocks), dict(model.tied)
        for start, period, turns in runs:
            flat = [jax.tree.flatten(tied.pop(name)) for name in _names(start, period)]
            body = [([list(a) for a in leaves], structure) for leaves, structure in flat]
            blocks[start : start + 1] = [
                jax.tree.unflatten(structure, [layers[turn] for layers in leaves])
                for turn in range(turns)
                for leaves, structure in body
            ]
        return model.replace(blocks=blocks, tied=tied)

    return _each_model(one, tree) if runs else tree


def is_rolled(path: tuple) -> bool:
    """Whether the leaf at a path has an axis of layers that `roll` gave it."""
    return any(str(getattr(entry, "key", "")).startswith(_PREFIX) for entry in path)


def _each_model(change: Callable[[Transformer], Transformer], tree: PyTree) -> PyTree:
    def is_model(node: PyTree) -> bool:
        return isinstance(node, Transformer)

    return jax.tree.map(
        lambda node: change(node) if is_model(node) else node, tree, is_leaf=is_model
    )


def _names(start: int, period: int) -> list[str]:
    return [f"{_PREFIX}{start + index}" for index in range(period)]


def _kind(part: Part | Reference) -> Hashable | None:
    nodes = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Reference))
    maps = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Map))
    if not isinstance(part, Block) or any(isinstance(node, Reference) for node in nodes):
        return None
    if not all(is_matrix(node) for node in maps if isinstance(node, Map)):
        return None
    return form(part)


def is_matrix(map_: Map) -> bool:
    return is_matrix(map_.inner) if isinstance(map_, Fixed) else isinstance(map_, Mixed)
