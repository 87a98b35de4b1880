"""From a model and a prompt as the user gave them, to what the fold runs."""

import jax.numpy as jnp
import numpy as np

from icljax import heads
from icljax._core import checks
from icljax._core.numerics import cast
from icljax.distributions import check_classes
from icljax.model import _arithmetic
from icljax.model._layers import Sides
from icljax.model._maps import width
from icljax.model._optimise import Fast, loops, positions
from icljax.model._transformer import Transformer, bind
from icljax.model._validate import validate
from icljax.model._view import packed
from icljax.prompt import Prompt


def check_arguments(model: Transformer, prompt: Prompt) -> None:
    checks.instance("model", model, Transformer, "an icljax.Transformer")
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if prompt.dim != model.dim:
        raise ValueError(
            f"The model was built with dim={model.dim}, but x has shape {prompt.x.shape}."
        )
    if isinstance(model.head, heads.Categorical):
        check_classes(prompt.y, model.head.classes, prompt.mask)
    if model.embedding.position == "one_hot" and "position" in model.registers.names:
        most = width(model.registers.position)
        mask = checks.known(np.ones(prompt.y.shape) if prompt.mask is None else prompt.mask)
        if mask is not None and (n := int(mask.sum(axis=-1).max())) > most:  # else it is flagged
            raise ValueError(
                f"The context has {n:,} points, and the model has a column for each of {most:,}. "
                "Build it with a larger max_context."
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


def embed(model: Transformer, prompt: Prompt, prefixes: bool = False) -> Sides:
    """The first stream, with the context's padding last. `prefixes` is as in `Pass`."""
    if prompt.mask is not None:
        x, y, mask = packed((prompt.x, prompt.y, prompt.mask), prompt.mask)
        prompt = Prompt(x, y, x if prefixes else prompt.query, mask)
    context, query = model.embedding._tokens(model.registers, model.head, prompt, prefixes)
    stream = {"context": context, "query": query}
    return cast(stream, jnp.bfloat16) if model.bfloat16 else stream
