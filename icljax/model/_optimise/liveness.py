"""The fast path "liveness": leaves out the registers that the result does not need.

A register is live if something that is wanted depends on it. A loop carries from turn to turn only
the live registers that it writes, and a block skips a side on which it writes none.
"""

import itertools
from collections.abc import Iterable, Sequence

from icljax.model import _loops
from icljax.model._layers import Block, Part
from icljax.model._maps import touched

Live = dict[str, frozenset[str]]  # register names, for the "context" side and the "query" side
_REMEMBERED = {"self": (), "query": ("query",), "all": ("context", "query")}


def remembered_sides(keys: str) -> tuple[str, ...]:
    """The sides from which a layer with these `keys` makes its memory."""
    return _REMEMBERED.get(keys, ("context",))


def written(blocks: Iterable[Block]) -> frozenset[str]:
    return touched(layer.output for block in blocks for layer in block._layers())


def plan(parts: Sequence[Part], wanted: Live, everything: frozenset[str]) -> list[Live]:
    """What is live during each part, if the `wanted` registers must be right after the last."""
    live = [wanted]
    for part in reversed(parts):
        live.insert(0, _needed(list(_loops.blocks([part])), live[0], everything))
    return live[:-1]


def query_inputs(
    parts: Sequence[Part], read: frozenset[str], everything: frozenset[str]
) -> frozenset[str]:
    """The registers of a query's own first row on which its last `read` registers depend."""
    wanted = {"context": frozenset[str](), "query": read}
    return [*plan(parts, wanted, everything), wanted][0]["query"]


def changing(part: Part, live: Live) -> Live:
    """The live registers that a part writes. A side that has none is left out."""
    names = written(_loops.blocks([part]))
    return {side: names & live[side] for side in live if names & live[side]}


def _needed(blocks: Sequence[Block], after: Live, everything: frozenset[str]) -> Live:
    """The `after` registers, and all that they depend on through any number of these blocks."""
    live, stages = dict(after), [stage for block in blocks for stage in block._stages()]
    for (norm, layers), side in itertools.product(reversed(stages), after):
        for layer in (layer for layer in layers if touched([layer.output]) & live[side]):
            own, others = (everything if norm else touched(maps) for maps in layer._reads())
            live[side] |= own | (others if layer.keys == "causal" else set())  # it may see itself
            for source in remembered_sides(layer.keys):
                live[source] |= others
    return live if live == after else _needed(blocks, live, everything)
