"""One block of the forward pass that follows the weights' structure.

Each register is an array of its own, and the context's rows are held apart from the queries'.
Under `vmap` over queries, whatever does not depend on the query is therefore computed once,
and the rest stacks into matrix products.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core.hardware import setting
from icljax._core.numerics import matmul
from icljax._core.scores import MAX_SCORES, Columns, Scores, combine, form, inverse_denominator
from icljax.model._activations import ELEMENTWISE
from icljax.model._implicit import Rows
from icljax.model._layers import Attention, Block, FeedForward, Norm
from icljax.model._maps import State, Writes, join, read, regroup, touched, write
from icljax.model._own_attention import Causal
from icljax.model._registers import Registers
from icljax.model._run._dataflow import key_rows
from icljax.model._run._positions import Places, look_up


class Settings(NamedTuple):
    registers: Registers
    remat: bool


class Formed(NamedTuple):
    """A head's scores for some rows, ready to be applied to values."""

    multiply: Callable[[Columns], Columns]
    unit: Array | None
    inverse: Array | None


class Memory(NamedTuple):
    """What a head attends to."""

    k: Array
    values: Columns
    mask: Array | None
    causal: Causal = False
    position: int | None = None  # of the rows that attend, if they are queries


class ScoreCache:
    """Forms a score matrix once for all the heads that would compute it from the same arrays."""

    def __init__(self, mask: Array | None):
        self.mask = mask
        self._entries: dict[Hashable, tuple[Scores, list]] = {}

    def get(self, head: Attention, stream: Rows, rows: str) -> tuple[Scores, Array | None] | None:
        """The scores and inverse denominators, or None if the head is better run directly."""
        if head.kind not in ("kernel", "normalized", "softmax"):
            return None
        if head.heads > 1 or head.stacked or head.keys not in ("context", "query"):
            return None
        q, k = read(head.query, stream[rows]), read(head.key, stream[head.keys])
        if len(q) * len(k) > MAX_SCORES or q.dtype == jnp.bfloat16:
            return None
        if head.kind == "softmax" and setting().kernel:
            return None
        rule = head._rule()
        mask = None if self.mask is None or head.keys == "query" else self.mask[None]
        arrays, structure = jax.tree.flatten((head.query, head.key, head.kernel))
        arrays += [stream[rows][name] for name in sorted(touched([head.query]))]
        arrays += [stream[head.keys][name] for name in sorted(touched([head.key]))]
        shift = head.kind == "softmax" and head.self_weight is None
        key = (rows, head.keys, structure, shift, *map(id, arrays))
        if key not in self._entries:  # holding the arrays keeps their ids from being reused
            self._entries[key] = form(rule, q, k, mask), arrays
        scores = self._entries[key][0]
        return scores, inverse_denominator(rule, scores, mask)


def run_block(
    block: Block,
    settings: Settings,
    stream: Rows,
    cache: ScoreCache,
    update: Iterable[str] | None = None,
    formed: Mapping[tuple[int | str, ...], Formed] | None = None,
    memory: list[Memory] | None = None,
) -> Rows:
    """Runs one block.

    Args:
        block: Its weights.
        settings: The model's registers, and whether to run the block again in the backward pass.
        stream: The rows that it reads.
        cache: The context's mask, and scores from earlier blocks.
        update: The rows that it writes, by default all.
        formed: Scores that are ready, by head and rows.
        memory: Each head's keys and values, if the stream has no context rows.
    """
    (registers, remat), mask = settings, cache.mask

    def run(block: Block, stream: Rows) -> Rows:
        scores = ScoreCache(mask) if remat else cache
        seen = {rows: normed(block.attention_norm, registers, s) for rows, s in stream.items()}
        heads = memory or [_memory(head, seen, mask) for head in block.attention]
        result = dict(stream)
        for rows in update or stream:
            state = result[rows] = dict(stream[rows])
            for index, head in enumerate(block.attention):
                ready = (formed or {}).get((index, rows))
                ready = ready or (None if memory else _form(head, seen, rows, scores))
                keys = heads[index]
                if rows == "context":
                    keys = keys._replace(causal=head.keys == "causal", position=None)
                _add(state, write(head.output, _attend(head, seen[rows], keys, ready)))
            for skip in block.skips:
                _add(state, write(skip.output, skip.source._read(seen[rows])))
            if (ff := block.feed_forward) is not None:
                inputs = normed(block.feed_forward_norm, registers, state)
                _add(state, write(ff.output, _units(ff, inputs)))
        return result

    return (jax.checkpoint(run) if remat else run)(block, stream)


def normed(norm: Norm | None, registers: Registers, state: State) -> State:
    return state if norm is None else registers._split(norm._apply(registers._join(state)))


def keys_and_values(head: Attention, state: State) -> tuple[Array, Columns]:
    return read(head.key, state), head.value._read(state)


def _memory(head: Attention, stream: Rows, mask: Array | None) -> Memory:
    parts = (keys_and_values(head, stream[rows]) for rows in key_rows(head) or ("context",))
    k, values = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
    if mask is not None and head.keys == "all":
        mask = jnp.append(mask, True)
    n = len(next(iter(stream["context"].values())))
    return Memory(k, values, None if head.keys == "query" else mask, position=n)


def _form(head: Attention, stream: Rows, rows: str, cache: ScoreCache) -> Formed | None:
    if (found := cache.get(head, stream, rows)) is None:
        return None
    (matrix, unit), inverse = found
    return Formed(lambda values: tuple(matmul(matrix, v) for v in values), unit, inverse)


def _attend(head: Attention, state: State, keys: Memory, formed: Formed | None) -> Columns:
    own = None
    if head.self_value is not None:
        own = regroup(head.self_value._read(state), head.value._widths())
    if formed is not None:
        return combine(formed.multiply(keys.values), own, formed.unit, formed.inverse)
    q = read(head.query, state)
    if isinstance(head.key, Places):
        out = (look_up(head, q, join(keys.values), keys.mask),)
        return combine(regroup(out, head.value._widths()), own, None, None)
    if head.keys == "self":
        rows = jax.tree.map(lambda a: a[:, None], (q, *keys_and_values(head, state), own))
        alone = functools.partial(head._attend, mask=None, causal=False)
        return tuple(columns[:, 0] for columns in jax.vmap(alone)(*rows))
    return head._attend(q, keys.k, keys.values, own, keys.mask, keys.causal, keys.position)


def _units(ff: FeedForward, state: State) -> Columns:
    """Groups of columns stay apart where they can, so that `vmap` batches only those it must."""
    hidden = ff.hidden._read(state)
    if ff.bias is not None or ff.activation not in ELEMENTWISE:
        hidden = (join(hidden),)
    if ff.gate is None:
        return tuple(ff._activate(columns, None) for columns in hidden)
    gates = regroup(ff.gate._read(state), tuple(columns.shape[1] for columns in hidden))
    return tuple(map(ff._activate, hidden, gates))


def _add(state: State, writes: Writes) -> None:
    for name, columns in writes:
        state[name] = state[name] + columns
