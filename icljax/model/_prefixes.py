"""Predicting every point of a context from the points before it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from icljax import heads
from icljax._core import checks, limits
from icljax.distributions import Diagnostics, Prediction, gathered, is_class
from icljax.model import _arithmetic, _functions, _optimise
from icljax.model._conclude import apply_head, limits_of, read_by_read_out, read_out
from icljax.model._maps import State
from icljax.model._optimise import liveness
from icljax.model._past import Past, following, is_causal, paths
from icljax.model._predict import predict
from icljax.model._prepare import check_arguments, prepare
from icljax.model._tally import Tally
from icljax.model._target import Equals, Target, ran_away
from icljax.model._transformer import Transformer, distinct_blocks
from icljax.model._trials import check_function
from icljax.model._view import unpacked
from icljax.prompt import Prompt, Task, along, keep, sanitize, sanitize_prefixes


def predict_prefixes(model: Transformer | Callable, prompt: Prompt) -> Any:  # noqa: ANN401
    """Predicts each context label from the points before it, in one compiled program.

    The result has one entry per context point, and the prompt's queries are ignored. `ok` is false
    on padding, and at the first point unless the model has a prior to give.

    A causal model takes one pass. So does a function with a parameter named `prefixes`, which is
    called with `prefixes=True`. Any other model or function runs once for each point, with the
    later ones masked. A function whose answer that padding changes is refused.

    >>> model = icl.init(jax.random.key(0), dim=1, width=16, depth=2, causal=True)
    >>> print(icl.predict_prefixes(model, icl.Prompt([0, 1, 2], [1, 0, 1], query=[])).ok)
    [False  True  True]
    """
    if not callable(model):
        check_arguments(model, prompt)
        return _arithmetic.call(at_each_point, model, prompt)
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if _functions.takes_prefixes(model):
        return _functions.at_prefixes(model, prompt)
    job = f"Predicting each of {len(prompt.x):,} points from those before it"
    each = jax.jit(functools.partial(_functions.at_prefixes, model))
    out = limits.call(job, "Use fewer points.", each, prompt)
    if (n := len(prompt.x)) > 1:  # only now, when it is known not to be too large
        whole = sanitize(prompt)[0]
        check_function(model, whole.replace(query=whole.x[-1:]), n // 2)
    return out


def predict_along(model: Transformer | Callable, task: Task) -> Prediction:
    """The predictions for `along(task)`, whose last point is beyond the context that must fit."""
    if callable(model):
        return predict_prefixes(model, along(task).prompt)
    check_arguments(model, task.prompt)
    return _arithmetic.call(at_each_point, model, along(task).prompt)


@jax.jit
def at_each_point(given: Transformer, original: Prompt, past: Past | None = None) -> Prediction:
    """With a `past`, the model must be causal, and the prompt's points come after those."""

    def point_by_point() -> Prediction:
        return _functions.point_by_point(functools.partial(predict, given), original)

    if not is_causal(model := prepare(given, original)) or len(original.x) == 0:
        return point_by_point()
    is_label: Callable = jnp.isfinite
    if isinstance(model.head, heads.Categorical):
        is_label = functools.partial(is_class, classes=model.head.classes)
    prompt, finite = sanitize_prefixes(original, is_label)
    readouts, context, queries = _last_layer(given, prompt, past)
    raw = sanitize(original)[0].replace(query=prompt.query)
    tally = Tally(keep(prompt), prefixes=True, earlier=past.totals if past else None)
    far, most = limits_of(model, raw, tally)
    out = apply_head(model, readouts, finite, far.replace(empty=~keep(prompt)))
    target, inside = jax.lax.stop_gradient((model.target, (prompt, out, context, queries)))
    if target is None:
        judged = Diagnostics(empty=tally.count == 0), ran_away(out, most)
    else:
        judged = Diagnostics(), target.compare_prefixes(*inside) or point_by_point().diagnostics
    out._set(diagnostics=gathered(out.diagnostics, *judged, shape=prompt.y.shape))
    return out


def _last_layer(
    model: Transformer, prompt: Prompt, past: Past | None
) -> tuple[Array, State, State]:
    """The read-outs, and the registers of the context's tokens and of those that predict."""
    # A target of ours may name the context's registers that it reads, and takes them at any width.
    # Any other that might read some gets all of both sides, at their full width.
    usual = Target.compare_prefixes, Equals.compare_prefixes
    named: frozenset[str] = getattr(model.target, "_read_at_prefixes", frozenset())
    reads = not named and type(model.target or Target()).compare_prefixes not in usual
    fast = _optimise.chosen({"positions": not reads}) if past is None else paths() | {"liveness"}
    model = prepare(model, prompt, fast)
    run, stream = following(model, prompt, past, fast, prefixes=True)
    read = frozenset(model.registers.names) if reads else read_by_read_out(model)
    if run.decoder or _points_act_as_queries(model, read):  # the context's own tokens predict
        stream, wanted = {"context": stream["context"]}, {"context": read | named}
    else:  # each point is also a query, which stands at its place and sees the points before it
        wanted = {"context": read if reads else named, "query": read}
    with _arithmetic.scope(model, fast):
        stream, _ = run.fold(model.blocks, stream, wanted, past.memory if past else None)
    each = model.embedding._tokens_per_point
    queries = stream.get("query") or {name: a[::each] for name, a in stream["context"].items()}
    readouts, queries = unpacked((read_out(model, queries, prompt), queries), prompt.mask)
    return readouts, unpacked(stream["context"], run.mask), queries


def _points_act_as_queries(model: Transformer, read: frozenset[str]) -> bool:
    """Whether the `read` registers of each point's own token end up as those of a query at it.

    They do if no token sees itself among the keys, and none of them depends on what tells a point
    from a query: its own label, `is_query`, or its one-hot position.
    """
    layers = [layer for block in distinct_blocks(model) for layer in block._layers()]
    if any(layer.keys == "causal" or layer._has_users_code for layer in layers):
        return False
    inputs = liveness.query_inputs(model.blocks, read, frozenset(model.registers.names))
    plain = model.embedding.projection is None and model.embedding.shares is None
    return plain and not inputs & {"y", "is_query", "position"}
