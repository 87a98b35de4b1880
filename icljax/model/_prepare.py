"""From a model and a prompt as the user gave them, to what the fold runs."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax import heads
from icljax._core import checks
from icljax._core.numerics import cast
from icljax.distributions import check_classes, check_counts
from icljax.model import _arithmetic
from icljax.model._layers import Sides
from icljax.model._optimise import Fast, loops, positions
from icljax.model._transformer import Transformer, bind
from icljax.model._validate import validate
from icljax.model._view import packed, packed_prompt
from icljax.prompt import Prompt


def check_arguments(model: Transformer, prompt: Prompt) -> None:
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    check_shapes(model, prompt, "the prompt's")
    if isinstance(model.head, heads.Categorical):
        check_classes(prompt.y, model.head.classes, prompt.mask)
    if isinstance(model.head, heads.LatentCounts):
        check_counts(prompt.y, prompt.mask)
    check_length(model, prompt)


def check_shapes(model: Transformer, prompt: Prompt, whose: str) -> None:
    if prompt.dim != model.dim:
        hint = " A sequence with no inputs needs dim=0." if prompt.dim == 0 else ""
        raise ValueError(
            f"The model was built with dim={model.dim}, but {whose} x has shape {prompt.x.shape}."
            + hint
        )
    if prompt.outputs != model.outputs:
        raise ValueError(
            f"The model was built with outputs={model.outputs}, but {whose} y has shape "
            f"{prompt.y.shape}, which is {prompt.outputs} number(s) for each point."
        )


def check_length(model: Transformer, prompt: Prompt, more: int = 0) -> None:
    """Refuses a context that is too long, with `more` points. A traced mask is flagged instead."""
    check_rows(model, prompt.x.shape[-2])
    most = model.embedding._longest(model.registers)
    mask = checks.known(np.ones(prompt.x.shape[:-1]) if prompt.mask is None else prompt.mask)
    if most is not None and mask is not None and (n := int(mask.sum(axis=-1).max()) + more) > most:
        raise ValueError(
            f"The context has {n:,} points, and the model has room for {most:,}. Build it with a "
            "larger max_context."
        )


def check_rows(model: Transformer, rows: int, grows: bool = False) -> None:
    """A model with a noise for each point takes a context of just that many rows."""
    if (shares := model.embedding.shares) is not None and (grows or rows != shares.shape[-1]):
        raise ValueError(
            f"The model has a noise for each of {shares.shape[-1]:,} points, so "
            + ("it cannot take more." if grows else f"it cannot take a context of {rows:,} rows.")
            + " Build it again, with a noise for each row."
        )


def prepare(model: Transformer, prompt: Prompt, fast: Fast = frozenset()) -> Transformer:
    """Casts, binds and checks a model, and applies the fast paths that rewrite it."""
    model = cast(model, prompt.dtype)
    model = bind(loops.roll(model, loops.runs(model)) if "loops" in fast else model)
    _arithmetic.check(model)
    if model.bfloat16:
        blocks, tied = cast((model.blocks, model.tied), jnp.bfloat16)
        model = model.replace(blocks=blocks, tied=tied)
    validate(model, prompt)
    return positions.fitted(model, len(prompt.x)) if "positions" in fast else model


def embed(
    model: Transformer,
    prompt: Prompt,
    prefixes: bool = False,
    earlier: tuple[Array, Array] | None = None,
) -> Sides:
    """The first stream, with the context's padding last. See `Embedding._tokens`."""
    if (shares := (embedding := model.embedding).shares) is not None:
        shares = jnp.resize(shares, (len(prompt.x),))  # a lone query has a stand-in context
        embedding = embedding.replace(shares=packed(shares, prompt.mask))
    prompt = packed_prompt(prompt)
    prompt = prompt.replace(query=prompt.x) if prefixes else prompt
    context, query = embedding._tokens(model.registers, model.head, prompt, prefixes, earlier)
    stream = {"context": context, "query": query}
    return cast(stream, jnp.bfloat16) if model.bfloat16 else stream
