"""From loops to the blocks that they stand for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from icljax._core import checks
from icljax._core.pytree import static
from icljax._core.types import Count, PyTree
from icljax.model._layers import Block, Loop, Part
from icljax.model._maps import PerLayer, Reference

Weights = dict[str, PyTree]


class Stack(Reference):
    """A `PerLayer` with its weights, which have an axis in front for each of its `loops`."""

    loops: int = static()
    weights: PyTree


class Stop(NamedTuple):
    """Ends a loop after `turns[chosen]` turns. `turns` is in ascending order, and may be traced.

    The loop keeps its stream at all of those turns, so a `vmap` over `chosen` runs it only once.
    """

    turns: Int[Array, " stops"]
    chosen: Count


def stopping(turn: Callable, start: PyTree, each: PyTree, length: int, turns: Array) -> tuple:
    """As `lax.scan`, but it gives the carry after each of the `turns`, and skips any later ones."""

    @jax.checkpoint  # or the backward pass would keep the loop's constants for every turn
    def unless_done(going: Array, carry: PyTree, each: PyTree) -> tuple:
        def skip(carry: PyTree, each: PyTree) -> tuple:
            return carry, jax.tree.map(jnp.zeros_like, jax.eval_shape(turn, carry, each)[1])

        return jax.lax.cond(going, turn, skip, carry, each)

    def step(state: tuple, given: tuple) -> tuple:
        (carry, kept), (going, row, each) = state, given
        carry, found = unless_done(going, carry, each)
        return (carry, jax.tree.map(lambda a, b: a.at[row].set(b), kept, carry)), found

    # Each turn writes to the row of the next stop, whose own turn is the last to do so.
    count = jnp.arange(1, length + 1)
    rows = jnp.searchsorted(turns[:-1], count)
    kept = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(len(turns), *a.shape)), start)
    given = count <= turns[-1], rows, each
    scanned: tuple = jax.lax.scan(step, (start, kept), given)
    return scanned[0][1], scanned[1]


def with_stacks(parts: Iterable[Part], tied: Mapping[str, PyTree]) -> tuple[Part, ...]:
    """Gives every `PerLayer` its weights, so that each loop holds all that it needs."""

    def attach(node: Reference, around: int) -> Reference:
        if not isinstance(node, PerLayer):
            return node
        if around == 0:
            raise ValueError(f"PerLayer({node.name!r}) is used outside a Loop. Use Tied.")
        if around < node.loops:
            raise ValueError(f"{node} is inside only {around} loop(s).")
        checks.one_of("The name of a tied weight", node.name, tied)
        return Stack(node.name, node.loops, tied[node.name])

    return _ready(_map_references(attach, tuple(parts)))


def stacks(loop: Loop) -> Weights:
    """The weights that differ between a loop's turns, each with the turns on its first axis."""
    found: Weights = {}

    def note(node: Reference, inner: int) -> Reference:
        if isinstance(node, Stack) and node.loops == inner + 1:
            found[node.name] = node.weights
        return node

    _map_references(note, loop.block)
    for name, weights in found.items():
        for leaf in jax.tree.leaves(weights):
            if leaf.shape[:1] != (loop.length,):
                raise ValueError(
                    f"{name!r} has shape {leaf.shape}, but its loop has {loop.length} turns and "
                    "needs an entry for each."
                )
    return found


def turn(loop: Loop, weights: Weights | int = 0) -> tuple[Part, ...]:
    """The loop's body in one turn, given that turn's index, or its slice of the `stacks`."""
    taken = (
        jax.tree.map(lambda a: a[weights], stacks(loop)) if isinstance(weights, int) else weights
    )

    def take(node: Reference, inner: int) -> PyTree:
        if not isinstance(node, Stack) or node.loops != inner + 1:
            return node
        return Stack(f"{node.name}[i]", inner, taken[node.name]) if inner else taken[node.name]

    return _ready(_map_references(take, loop.block))


def blocks(parts: Iterable[Part]) -> Iterator[Block]:
    """Each distinct block: those of every loop's first turn."""
    for part in parts:
        yield from blocks(turn(part)) if isinstance(part, Loop) else [part]


def layers(parts: Iterable[Part]) -> Iterator[Block]:
    """Every layer, in order."""
    for part in parts:
        if isinstance(part, Loop):
            for index in range(part.length):
                yield from layers(turn(part, index))
        else:
            yield part


def depth(part: PyTree, tied: Mapping[str, PyTree]) -> int:
    if isinstance(part, Reference):
        return depth(tied.get(part.name), tied)
    if isinstance(part, tuple | list):
        return sum(depth(each, tied) for each in part)
    return part.length * depth(part.block, tied) if isinstance(part, Loop) else 1


def _map_references(
    function: Callable[[Reference, int], PyTree], tree: PyTree, around: int = 0
) -> PyTree:
    """`function` also gets the number of loops, within the tree, that are around the reference."""

    def visit(node: PyTree) -> PyTree:
        if isinstance(node, Loop):
            return node.replace(block=_map_references(function, node.block, around + 1))
        return function(node, around) if isinstance(node, Reference) else node

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, Loop | Reference))


def _ready(part: PyTree) -> tuple[Part, ...]:
    if isinstance(part, tuple | list):
        return tuple(each for inner in part for each in _ready(inner))
    checks.instance("Each of a model's blocks", part, Block | Loop, "a Block or a Loop")
    return (part._broadcast() if isinstance(part, Block) else part,)
