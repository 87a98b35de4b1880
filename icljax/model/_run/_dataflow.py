"""Which registers a block reads and writes, found from its structure alone."""

from icljax.model._layers import Attention, Block
from icljax.model._maps import touched

Live = dict[str, frozenset[str]]  # register names, for the "context" rows and the "query" rows


def key_rows(head: Attention) -> tuple[str, ...]:
    return {"query": ("query",), "all": ("context", "query")}.get(head.keys, ("context",))


def written(block: Block) -> frozenset[str]:
    parts = (*block.attention, *block.skips, block.feed_forward)
    return touched(part.output for part in parts if part is not None)


def needed_before(block: Block, after: Live, everything: frozenset[str]) -> Live:
    """The registers that the `after` ones depend on, through any number of such blocks."""
    live = dict(after)
    for rows in live:
        ff = block.feed_forward
        if ff is not None and touched([ff.output]) & live[rows]:
            live[rows] |= everything if block.feed_forward_norm else touched([ff.hidden, ff.gate])
        whole = everything if block.attention_norm else frozenset()
        for skip in block.skips:
            if touched([skip.output]) & live[rows]:
                live[rows] |= whole | touched([skip.source])
        for head in block.attention:
            if touched([head.output]) & live[rows]:
                live[rows] |= whole | touched([head.query, head.self_value])
                for keys in key_rows(head):
                    live[keys] |= whole | touched([head.key, head.value])
    return live if live == after else needed_before(block, live, everything)
