"""What a causal model keeps of the points that it has read, and reading more after them."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from icljax._core.pytree import Pytree, static
from icljax._core.types import PyTree
from icljax.model import _arithmetic, _optimise
from icljax.model._conclude import limits_of
from icljax.model._layers import Block, Sides
from icljax.model._maps import State
from icljax.model._optimise import Fast
from icljax.model._prepare import embed
from icljax.model._run import Pass
from icljax.model._tally import Tally, Totals
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.model._view import packed
from icljax.prompt import Prompt, keep


class Past(Pytree):
    """All that later tokens need of a context.

    Attributes:
        memory: Each layer's, as the fold records them.
        label: The last point's, which a shifted token holds.
        totals: The context's tally, for the diagnostics.
        room: How many points fit in the memories that have a row for each token, or 0 if none has.
    """

    memory: tuple
    label: Array
    totals: Totals
    room: int = static()

    @property
    def size(self) -> Int[Array, ""]:
        """How many points there have been."""
        return self.totals["count"]


def is_causal(model: Transformer) -> bool:
    """Whether no token of a bound model depends on a later one."""
    keys = {layer.keys for block in distinct_blocks(model) for layer in block._layers()}
    return model.shared and not model.embedding.center and keys <= {"causal", "earlier", "self"}


def _grows(model: Transformer) -> bool:
    """Whether any layer of a bound model remembers each token."""
    layers = (layer for block in distinct_blocks(model) for layer in block._layers())
    return any(layer.keys != "self" and (layer._grows or not layer._by_row) for layer in layers)


def paths(causal: bool = True) -> Fast:
    """The fast paths that allow the context and the queries to go through in separate passes.

    A causal model's context may grow, so it must keep all the columns of its one-hot positions.
    """
    return _optimise.chosen({"scores": False, "liveness": False, "positions": not causal})


def following(
    model: Transformer, prompt: Prompt, past: Past | None, fast: Fast, prefixes: bool = False
) -> tuple[Pass, Sides]:
    """The pass and the first stream for a prompt whose points come after the past's, if any."""
    run = Pass.of(model, prompt, fast, prefixes)
    if past is None:
        return run, embed(model, prompt, prefixes)
    each = model.embedding._tokens_per_point
    run = run.after(each * past.size, each * past.room)
    return run, embed(model, prompt, prefixes, (past.size, past.label))


def read(model: Transformer, prompt: Prompt, past: Past | None, room: int) -> tuple[Past, State]:
    """Reads a prompt's points. Also returns their last registers, with the padding last."""
    run, stream = following(model, prompt, past, fast := paths())
    run, room = run.replace(growing=True), room if _grows(model) else 0
    rows = model.embedding._tokens_per_point * room

    def record(block: Block, _: Sides, memories: list) -> PyTree:
        return [run.stored(*each, rows) for each in zip(block._layers(), memories, strict=True)]

    memory, totals = (past.memory, past.totals) if past else (None, None)
    with _arithmetic.scope(model, fast):
        given = {"context": stream["context"]}
        stream, memory = run.fold(model.blocks, given, None, memory, record)
    limits_of(model, prompt, tally := Tally(keep(prompt), earlier=totals))
    label = packed(prompt.y, prompt.mask)[jnp.maximum(prompt.size - 1, 0)]
    label = label if past is None else jnp.where(prompt.size > 0, label, past.label)
    return Past(memory, label, tally.totals, room), stream["context"]


def answer(model: Transformer, past: Past, prompt: Prompt) -> State:
    """The last registers of the prompt's queries. Its own points are ignored."""
    prompt = prompt.replace(x=prompt.x[:1], y=prompt.y[:1], mask=jnp.zeros(1, bool))
    run, stream = following(model, prompt, past, fast := paths())
    run = run.replace(points=model.embedding._tokens_per_point * past.room, start=None)
    with _arithmetic.scope(model, fast):
        return run.fold(model.blocks, {"query": stream["query"]}, None, past.memory)[0]["query"]
