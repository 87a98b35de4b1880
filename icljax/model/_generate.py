"""Continuing a sequence by drawing each label from a model's prediction of it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, limits
from icljax._core.numerics import where_rows
from icljax._core.types import Numbers
from icljax.distributions import Prediction
from icljax.model import _past
from icljax.model._conclude import head_of, read_out
from icljax.model._past import Past, is_causal
from icljax.model._predict import predict
from icljax.model._prepare import check_arguments, check_length, check_rows, prepare
from icljax.model._transformer import Transformer
from icljax.model._trials import check_function
from icljax.model._view import packed
from icljax.prompt import Prompt, check_single, cleared, keep, sanitize


def generate(
    key: PRNGKeyArray,
    model: Transformer | Callable,
    prompt: Prompt,
    steps: int,
    x: Numbers | None = None,
) -> Array:
    """Draws the next labels of a sequence, each given the prompt and the draws before it.

    A causal model reads the prompt once, and then adds each new token to its layers' memories. Any
    other model reads the whole sequence again at every step.

    Args:
        key: Seeds the draws. A model that predicts only a mean continues with that.
        model: A `Transformer`, or a function of a prompt. The steps still to come are padding, so
            a function whose answer padding changes is refused.
        prompt: The steps so far, of which there may be none. Its queries are ignored.
        steps: How many labels to draw.
        x: The input at each new step, if the sequence has inputs.

    Returns:
        The new labels, in the prompt's dtype. The outputs of a vector label are drawn
        independently. A draw is NaN if its prediction was not finite, or if its context passed
        `max_context`. For the other diagnostics, give the whole sequence to `predict_prefixes`.

    >>> model = icl.init(jax.random.key(0), dim=0, width=16, depth=2, symbols=3)
    >>> icl.generate(jax.random.key(1), model, icl.Prompt.sequence([0, 1, 2]), steps=5).shape
    (5,)
    """
    checks.key(key)
    check_single(prompt)
    steps = checks.integer("steps", steps)
    limits.check_count("generate", steps, "steps", 10**7, "Lower steps.")
    if x is None and prompt.dim:
        raise ValueError("This sequence has inputs, so give those of the new steps as x.")
    if x is not None and (rows := checks.real("x", x)).size != steps * prompt.dim:
        raise ValueError(
            f"x must have a row for each new step, in shape {steps, prompt.dim}; got {rows.shape}."
        )
    prompt = prompt.replace(query=x if prompt.dim else jnp.zeros((steps, 0), prompt.dtype))
    job = f"Drawing {steps:,} steps after {len(prompt.x):,}", "Use fewer of either."
    if callable(model):
        labels = limits.call(*job, jax.jit(functools.partial(_rereading, model)), prompt, key)
        check_function(model, _with_room(prompt), max(len(prompt.x), 1))
        return labels
    check_arguments(model, prompt)
    check_rows(model, len(prompt.x), grows=True)
    check_length(model, prompt, more=steps - 1)
    return limits.call(*job, _generate, model, prompt, key)


@jax.jit
def _generate(given: Transformer, prompt: Prompt, key: PRNGKeyArray) -> Array:
    start = sanitize(prompt)[0]
    if is_causal(model := prepare(given, start, _past.paths())):
        labels = _appending(model, start.replace(query=prompt.query), key)
    else:
        labels = _rereading(given, prompt, key)
    if (most := model.embedding._longest(model.registers)) is None:
        return labels
    return where_rows(prompt.size + jnp.arange(len(labels)) <= most, labels, jnp.nan)


def _appending(model: Transformer, prompt: Prompt, key: PRNGKeyArray) -> Array:
    """Draws a label for each of the prompt's queries in turn, and reads each as one more point."""
    room = len(prompt.x) + len(prompt.query)

    def step(past: Past, each: tuple[PRNGKeyArray, Array]) -> tuple[Past, Array]:
        key, x = each
        point = prompt.replace(x=x[None], y=past.label[None], query=x[None], mask=None)
        if model.embedding.tokens == "shifted":  # the query is the point's token, with no label
            past, token = _past.read(model, point, past, room)
            y = _drawn(key, head_of(model, read_out(model, token, point)), point)
            return past.replace(label=y), y
        token = _past.answer(model, past, point)
        y = _drawn(key, head_of(model, read_out(model, token, point)), point)
        return _past.read(model, point.replace(y=y[None]), past, room)[0], y

    keys = jax.random.split(key, len(prompt.query))
    return jax.lax.scan(step, _past.read(model, prompt, None, room)[0], (keys, prompt.query))[1]


def _rereading(model: Transformer | Callable, prompt: Prompt, key: PRNGKeyArray) -> Array:
    def step(so_far: Prompt, each: tuple[PRNGKeyArray, Array]) -> tuple[Prompt, Array]:
        (key, x), at = each, so_far.size
        y = _drawn(key, predict(model, so_far.replace(query=x[None])), prompt)
        mask = keep(so_far).at[at].set(True)
        return so_far.replace(x=so_far.x.at[at].set(x), y=so_far.y.at[at].set(y), mask=mask), y

    keys = jax.random.split(key, len(prompt.query))
    return jax.lax.scan(step, _with_room(prompt), (keys, prompt.query))[1]


def _drawn(key: PRNGKeyArray, out: Prediction, like: Prompt) -> Array:
    y = out.sample(key) if hasattr(out, "sample") else out.mean
    return jnp.where(jnp.isfinite(out.mean), y.astype(like.dtype), jnp.nan)[0]


def _with_room(prompt: Prompt) -> Prompt:
    """The context with its padding last, and with a further row of padding for each query."""
    steps, prompt = len(prompt.query), sanitize(prompt)[0]
    x, y, mask = (
        jnp.concatenate([rows, jnp.zeros_like(rows, shape=(steps, *rows.shape[1:]))])
        for rows in packed((prompt.x, prompt.y, keep(prompt)), prompt.mask)
    )
    return cleared(prompt.replace(x=x, y=y, query=prompt.query[:1], mask=mask))
