"""The forward pass as the equations state it: one dense stream and dense weight matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import matmul
from icljax.model._layers import Attention, Block, Loop, Norm
from icljax.model._maps import Map, PerLayer
from icljax.model._registers import Registers
from icljax.model._transformer import Transformer, stacks, substitute


def run(model: Transformer, z: Array, mask: Array) -> tuple[Array, list[Array]]:
    """Runs a bound model on one sequence, whose first `len(mask)` tokens are the context.

    Also returns the stream after each layer, in a stack for each of the model's parts.
    """

    def loop(part: Loop, z: Array) -> tuple[Array, Array]:
        def step(z: Array, weights: dict) -> tuple[Array, Array]:
            z = _block(substitute(part.block, PerLayer, weights), model.registers, z, mask)
            return z, z

        return jax.lax.scan(step, z, stacks(part, model.tied), length=part.length)

    streams = []
    for part in model.blocks:
        if isinstance(part, Loop):
            z, stacked = loop(part, z)
        else:
            stacked = (z := _block(part, model.registers, z, mask))[None]
        streams.append(stacked)
    return z, streams


def attention_weights(block: Block, registers: Registers, z: Array, mask: Array) -> Array:
    """The weight κᵢⱼ/Dⱼ of every key i for every token j, with shape (heads, j, i)."""
    z, tokens = normed(block.attention_norm, z), len(z)
    weights = [jnp.zeros((0, tokens, tokens), z.dtype)]
    for head in block.attention:
        q, k = (matmul(z, registers.matrix(m, z.dtype)) for m in (head.query, head.key))
        identity = jnp.tile(jnp.eye(tokens, dtype=z.dtype), (1, head.heads))
        out = _attend(head, q, k, identity, None, mask)
        weights.append(out.reshape(tokens, head.heads, tokens).swapaxes(0, 1))
    return jnp.concatenate(weights)


def normed(norm: Norm | None, z: Array) -> Array:
    return z if norm is None else norm._apply(z)


def _block(block: Block, registers: Registers, z: Array, mask: Array) -> Array:
    def read(map_: Map | None, z: Array) -> Any:
        return None if map_ is None else matmul(z, registers.matrix(map_, z.dtype))

    def write(map_: Map, out: Array) -> Array:
        return matmul(out, registers.matrix(map_, out.dtype).T)

    seen = normed(block.attention_norm, z)
    for head in block.attention:
        q, k, v, s = (read(m, seen) for m in (head.query, head.key, head.value, head.self_value))
        z = z + write(head.output, _attend(head, q, k, v, s, mask))
    for skip in block.skips:
        z = z + write(skip.output, read(skip.source, seen))
    if (ff := block.feed_forward) is not None:
        seen = normed(block.feed_forward_norm, z)
        z = z + write(ff.output, ff._activate(read(ff.hidden, seen), read(ff.gate, seen)))
    return z


def _attend(head: Attention, q: Array, k: Array, v: Array, s: Array | None, mask: Array) -> Array:
    context = jnp.zeros_like(mask) if head.keys == "query" else mask
    queries = jnp.full(len(q) - len(mask), head.keys in ("query", "all"))
    keys = jnp.concatenate([context, queries])
    k, v = jnp.where(keys[:, None], k, 0), jnp.where(keys[:, None], v, 0)
    n, causal = len(mask), head.keys == "causal"
    if not callable(head.kind):
        return head._attend(q, k, (v,), None if s is None else (s,), keys, causal)[0]
    rows = {"query": slice(n, None), "all": slice(None)}.get(head.keys, slice(n))
    given = (k[rows], (v[rows],), None, keys[rows])
    parts = head._attend(q[:n], *given, causal), head._attend(q[n:], *given, False, n)
    return jnp.concatenate([out for (out,) in parts])
