"""The forward pass a layer at a time, so that a function may change the stream between layers.

Only the layers are compiled. So an edit gets a Python integer, and a new one compiles nothing.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks, limits
from icljax._core.scores import map_blocks
from icljax._core.types import Numbers
from icljax.model import _arithmetic, _loops, _run
from icljax.model._layers import Block
from icljax.model._maps import State
from icljax.model._transformer import Transformer, layers

Stream: TypeAlias = dict[str, Array]  # each register, of shape (sequences, tokens, width)
Edit: TypeAlias = Callable[[int, Stream], Mapping[str, Numbers]]
_MOST_SCORES = 2**25  # over the sequences that run together


def sequences(model: Transformer, context: State, queries: State) -> Stream:
    """One that all the queries share, or one for each."""

    def joined(context: Array, queries: Array) -> Array:
        queries = queries[None] if model.shared else queries[:, None]
        return jnp.hstack([jnp.broadcast_to(context, (len(queries), *context.shape)), queries])

    n, m = (len(next(iter(rows.values()))) for rows in (context, queries))
    tokens = n + m if model.shared else m * (n + 1)
    job = f"An edited run of {m:,} queries on {n:,} points"
    limits.check_memory(job, 16 * tokens * model.registers.width, "Use fewer queries.")
    return {name: joined(context[name], queries[name]) for name in model.registers.names}


def walk(
    model: Transformer, stream: Stream, mask: Array, edit: Edit, fast: bool
) -> Iterator[Stream]:
    """A bound model's edited stream at layer 0, the embedding, and then at each other."""
    if not callable(edit):
        raise ValueError(f"edit must be a function of (layer, stream); got {type(edit).__name__}.")
    if hasattr(edit, "_check_depth"):  # a patch of a layer that never comes would do nothing
        edit._check_depth(model.depth)
    settings = model.replace(blocks=(), tied={})
    _check_work(model, stream, mask, fast)
    yield (stream := _edited(edit, 0, stream))
    for layer, block in enumerate(layers(model), 1):
        after = _layer(settings, block, stream, mask, fast)
        yield (stream := _edited(edit, layer, {name: after[name] for name in stream}))


@functools.partial(jax.jit, static_argnames="fast")
def _check_work(model: Transformer, stream: Stream, mask: Array, fast: bool) -> None:
    """Counts all the layers together. Being jitted, it does so once for each shape."""
    settings = model.replace(blocks=(), tied={})

    def step(block: Block, stream: Stream, _: None) -> tuple[Stream, None]:
        return _layer(settings, block, stream, mask, fast), None

    program = jax.jit(lambda stream: _loops.fold(step, model.blocks, stream)[0]).trace(stream)
    job = f"An edited run of {model.depth:,} layers on {len(mask):,} points"
    limits.check_work(job, [program], "Use fewer layers, points or queries.")


def _edited(edit: Edit, layer: int, stream: Stream) -> Stream:
    changes = edit(layer, dict(stream))
    checks.instance(f"At layer {layer}, what edit returns", changes, Mapping, "a dict of registers")
    stream = dict(stream)
    for name, value in changes.items():
        checks.one_of("A register that edit returns", name, stream)
        if value is not (old := stream[name]):
            stream[name] = fitting(f"At layer {layer}, the edited {name!r}", value, old)
    return stream


def fitting(name: str, value: Numbers, like: Array) -> Array:
    """`value`, with the shape and the type of the register that it replaces."""
    value = checks.real(name, value)
    sizes = zip(value.shape[::-1], like.shape[::-1], strict=False)
    if value.ndim > 3 or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{name} has shape {value.shape}, which does not fit (sequences, tokens, width) = "
            f"{like.shape}."
        )
    return jnp.broadcast_to(value.astype(like.dtype), like.shape)


@functools.partial(jax.jit, static_argnames="fast")
def _layer(model: Transformer, block: Block, stream: Stream, mask: Array, fast: bool) -> Stream:
    registers, n = model.registers, len(mask)

    def plain(state: State) -> State:
        z = _run.streams(model.replace(blocks=block), registers._join(state), mask)[0]
        return registers._split(z)

    def structured(state: State) -> State:
        parts = {"context": slice(n), "query": slice(n, None)}
        rows = {kind: {name: a[part] for name, a in state.items()} for kind, part in parts.items()}
        settings = _run.Settings(registers, model.remat)
        rows = _run.run_block(block, settings, rows, _run.ScoreCache(mask))
        return {name: jnp.vstack([rows[kind][name] for kind in parts]) for name in state}

    with _arithmetic.of(model, fast):
        most = max(1, _MOST_SCORES // n**2)
        return map_blocks(jax.vmap(structured if fast else plain), (stream,), most)
