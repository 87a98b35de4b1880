"""The fast path "liveness": leaves out the rows and registers that the result does not need.

A register is live if something that is wanted depends on it. A loop carries from turn to turn only
the live registers that it writes, and a block skips rows in which it writes none.
"""

import itertools
from collections.abc import Iterable, Sequence

from icljax.model import _loops
from icljax.model._layers import Block, Part
from icljax.model._maps import touched

Live = dict[str, frozenset[str]]  # register names, for the "context" rows and the "query" rows
_REMEMBERED = {"self": (), "query": ("query",), "all": ("context", "query")}


def remembered_rows(keys: str) -> tuple[str, ...]:
    """The rows from which a layer with these `keys` makes its memory."""
    return _REMEMBERED.get(keys, ("context",))


def written(blocks: Iterable[Block]) -> frozenset[str]:
    return touched(layer.output for block in blocks for layer in block._layers())


def plan(parts: Sequence[Part], wanted: Live, everything: frozenset[str]) -> list[Live]:
    """What is live during each part, if the `wanted` registers must be right after the last."""
    live = [wanted]
    for part in reversed(parts):
        live.insert(0, _needed(list(_loops.blocks([part])), live[0], everything))
    return live[:-1]


def changing(part: Part, live: Live) -> Live:
    """The live registers that a part writes. Rows that have none are left out."""
    names = written(_loops.blocks([part]))
    return {rows: names & live[rows] for rows in live if names & live[rows]}


def _needed(blocks: Sequence[Block], after: Live, everything: frozenset[str]) -> Live:
    """The `after` registers, and all that they depend on through any number of these blocks."""
    live, stages = dict(after), [stage for block in blocks for stage in block._stages()]
    for (norm, layers), rows in itertools.product(reversed(stages), after):
        for layer in (layer for layer in layers if touched([layer.output]) & live[rows]):
            own, others = (everything if norm else touched(maps) for maps in layer._reads())
            live[rows] |= own
            for source in remembered_rows(layer.keys):
                live[source] |= others
    return live if live == after else _needed(blocks, live, everything)
