"""The forward pass a layer at a time, so that a function may change the stream between layers.

Only the layers are compiled. So an edit gets a Python integer, and a new one compiles nothing.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks, limits
from icljax._core.scores import map_blocks
from icljax._core.types import Numbers
from icljax.model import _arithmetic
from icljax.model._layers import Part
from icljax.model._maps import State
from icljax.model._optimise import Fast
from icljax.model._prepare import embed, prepare
from icljax.model._run import Pass
from icljax.model._transformer import Transformer, layers
from icljax.model._view import unpacked
from icljax.prompt import Prompt, sanitize

Stream: TypeAlias = dict[str, Array]  # each register, of shape (sequences, tokens, width)
Edit: TypeAlias = Callable[[int, Stream], Mapping[str, Numbers]]
_MOST_SCORES = 2**25  # over the sequences that run together


def streams(model: Transformer, prompt: Prompt, edit: Edit, fast: Fast) -> Iterator[Stream]:
    """The edited stream at layer 0, which is the embedding, and then after each other layer."""
    if not callable(edit):
        raise ValueError(f"edit must be a function of (layer, stream); got {type(edit).__name__}.")
    if hasattr(edit, "_check_depth"):  # a patch of a layer that never comes would do nothing
        edit._check_depth(model.depth)
    prompt, _ = sanitize(prompt)
    model = prepare(model, prompt)
    stream, bare = _embedded(model, prompt), model.replace(blocks=(), tied={})
    _check_work(model, prompt, stream, fast)
    yield (stream := _edited(edit, 0, stream))
    for layer, block in enumerate(layers(model), 1):
        after = _run(bare, [block], prompt, stream, fast)
        yield (stream := _edited(edit, layer, {name: after[name] for name in stream}))


def _embedded(model: Transformer, prompt: Prompt) -> Stream:
    """One sequence that all the queries share, or one for each."""

    def joined(context: Array, queries: Array) -> Array:
        queries = queries[None] if model.shared else queries[:, None]
        return jnp.hstack([jnp.broadcast_to(context, (len(queries), *context.shape)), queries])

    run = Pass.of(model, prompt, frozenset())
    n, m = run.points, len(prompt.query)
    tokens = n + m if model.shared else m * (n + 1)
    job = f"An edited run of {m:,} queries on {len(prompt.x):,} points"
    limits.check_memory(job, 16 * tokens * model.registers.width, "Use fewer queries.")
    rows = embed(model, prompt)
    context = unpacked(rows["context"], run.mask)
    return {name: joined(context[name], rows["query"][name]) for name in model.registers.names}


@functools.partial(jax.jit, static_argnames="fast")
def _check_work(model: Transformer, prompt: Prompt, stream: Stream, fast: Fast) -> None:
    """Counts the work of all the layers together. Being jitted, it does so once for each shape."""
    program = _run.trace(model, model.blocks, prompt, stream, fast - {"scores"})
    job = f"An edited run of {model.depth:,} layers on {len(prompt.x):,} points"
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
def _run(
    model: Transformer, parts: Sequence[Part], prompt: Prompt, stream: Stream, fast: Fast
) -> Stream:
    run = Pass.of(model, prompt, fast)

    def one(sequence: State) -> State:
        return run.as_sequence(run.fold(parts, run.as_sides(sequence))[0])

    with _arithmetic.scope(model, fast):
        return map_blocks(jax.vmap(one), (stream,), max(1, _MOST_SCORES // run.points**2))
