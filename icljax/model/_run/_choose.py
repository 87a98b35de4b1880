"""The one place that picks a forward pass."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from icljax._core.hardware import by_platform
from icljax.model._implicit import ImplicitLoop, Rows
from icljax.model._layers import Part
from icljax.model._maps import State, touched
from icljax.model._run import _cpu_columns, _plain, _structured
from icljax.model._run._dataflow import Live, key_rows, written
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.prompt import Prompt, keep


def run(
    model: Transformer, context: State, query: State, prompt: Prompt, fast: bool, inside: bool
) -> tuple[State, State]:
    """One sequence's last layer. Its context's rows are returned only with `inside`.

    Of the queries' rows, only what the read-out needs is valid, unless they share the sequence and
    `inside` is set.
    """
    everything = frozenset(model.registers.names)

    def through(parts: Sequence[Part], rows: Rows) -> Rows:
        wanted = dict.fromkeys(rows, everything)
        return _pass(model.replace(blocks=parts), rows, prompt, fast, wanted)

    rows, done = {"context": context, "query": query}, 0
    for index, part in enumerate(model.blocks):
        if isinstance(part, ImplicitLoop):
            rows = through(model.blocks[done:index], rows)
            rows, done = part._differentiable(through, rows, keep(prompt)), index + 1
    last = everything if model.norm or (inside and model.shared) else touched([model.readout])
    wanted = {"context": everything if inside else frozenset(), "query": last}
    rows = _pass(model.replace(blocks=model.blocks[done:]), rows, prompt, fast, wanted)
    return rows["context"], rows["query"]


def _pass(model: Transformer, rows: Rows, prompt: Prompt, fast: bool, wanted: Live) -> Rows:
    """The last layer, in which only the `wanted` registers need be valid."""
    registers, n, inside = model.registers, len(prompt.x), bool(wanted["context"])

    def dense() -> tuple[Array, Array]:
        return registers._join(rows["context"]), registers._join(rows["query"])

    if not fast:
        z = _plain.streams(model, jnp.concatenate(dense()), keep(prompt))[0]
        return {
            "context": registers._split(z[:n]) if inside else {},
            "query": registers._split(z[n:]),
        }

    def structured() -> Rows:
        found = _structured.run(model, rows, prompt.mask, wanted)
        return found if inside else found | {"context": {}}

    def columns() -> Rows:
        z = _cpu_columns.run(model, *dense(), prompt.mask)
        return {"context": {}, "query": registers._split(z)}

    if inside or not _cpu_columns.applies(model):
        return structured()
    return by_platform(columns, structured)


def numbers_per_query(model: Transformer, n: int, fast: bool) -> int:
    """About how many numbers each further query holds, if it has a sequence of its own."""
    blocks, width = distinct_blocks(model), model.registers.width
    heads = [(block, head) for block in blocks for head in block.attention]
    linear = all(head.kind == "linear" for _, head in heads)
    if fast and all("query" not in key_rows(head) for _, head in heads):
        return width if linear else n
    changing = written(blocks)
    own_scores = any(
        block.attention_norm or head.keys == "all" or touched([head.query, head.key]) & changing
        for block, head in heads
        if head.kind != "linear"
    )
    return n * (width if linear or (fast and not own_scores) else max(n, width))
