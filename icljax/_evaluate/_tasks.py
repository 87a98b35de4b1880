"""Scores on fresh tasks, with standard errors."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, compiling, cores, hardware, spread
from icljax._core.keys import threefry
from icljax._core.types import Context, PyTree
from icljax._evaluate import _table, losses, sizes
from icljax._evaluate._checks import check
from icljax._evaluate._map import Plan, map_tasks, together
from icljax._evaluate.losses import Loss
from icljax.analysis import Estimate, Estimator
from icljax.model import Transformer, as_pytree, function_of, predict, predict_along
from icljax.priors import Prior, PriorLike, as_prior, draw, is_built_in
from icljax.prompt import along

_Metrics: TypeAlias = Sequence[str] | Mapping[str, Loss]

_STREAM = 0x6576616C  # keeps these tasks apart from those that the same key trains on


@spread.outside_any_mesh
def evaluate(
    key: PRNGKeyArray,
    model: Estimator | Mapping[str, Estimator] | PyTree,
    prior: PriorLike | Mapping[str, PriorLike],
    tasks: int = 1024,
    context: Context = 64,
    queries: int = 16,
    *,
    metrics: _Metrics | None = None,
    contexts: Sequence[Context] | None = None,
    prefixes: bool = False,
    baseline: str | None = None,
    devices: Sequence[jax.Device] | None = None,
    shard: bool = False,
) -> Any:  # noqa: ANN401 (the arguments decide: a dict of estimates, or a Table)
    """Scores models on fresh tasks. The same key gives every model the same ones.

    Args:
        key: Decides the tasks. They differ from the ones that `pretrain` draws from it, unless
            the prior is a finite set.
        model: A `Transformer`, or a function from a prompt to a prediction or to means, such as
            `prior.posterior` or a Flax or Equinox module, whose dropout is turned off; or a dict of
            them by name. With metrics of your own, any pytree.
        prior: A prior, or a function of (key, n, m); or a dict of them by name.
        tasks: How many to draw.
        context: A length, or the tuple (shortest, longest). A range pads each prompt with zeros.
            It is refused if that changes the answer of a function of yours, or if the prior's
            points come in an order.
        queries: How many in each task. A sequence has just one.
        metrics: Names of `pretrain`'s losses, or a dict whose values may also be functions of
            (model, task). The default is those of "squared_error", "risk", "log_loss" and "crps"
            that apply. For classes it is "log_loss", "brier", "accuracy" and "calibration_error",
            which is that of `analysis.reliability` over all the tasks together. With
            vector labels, each score is the mean over the outputs.
        contexts: Context lengths to score one by one, in the place of `context`.
        prefixes: Score the prediction of each point from those before it, and then of the first
            query. Each estimate then holds `context` + 1 numbers, of which number i is for a
            context of i points, and a table gains the column "position". A causal model takes one
            pass.
        baseline: The name of the model that the others are paired with. The default is the first.
        devices: Those that share the tasks, which are the same on any. With several processes, all
            must make the call. The default is wherever the model is, and on a CPU all its cores.
        shard: Split the weights over those devices too. A model that is split already stays so.

    Returns:
        An `Estimate` for each metric, or a `train.Table` of them if there is a dict of models or
        of priors, or `contexts`. Unless every metric is a function of yours, "ok" holds the share
        of predictions that were ok. The others stay in the scores, and outside jit a warning counts
        them. A model from `init` flags a few of its own prior's prompts, so it warns only above 1%
        plus one task. A score against a posterior that is not ok is NaN.

    >>> prior, key = icl.priors.Linear(dim=2, noise=0.1), jax.random.key(0)
    >>> shallow = icl.evaluate(key, icl.construct.least_squares(dim=2, depth=2), prior)
    >>> gap = shallow["risk"] - icl.evaluate(key, prior.posterior, prior)["risk"]
    >>> print(gap.mean > 3 * gap.stderr)
    True
    """
    checks.key(key)
    if isinstance(context, list):
        raise ValueError(
            f"Write contexts={context} to score each length, or context={tuple(context)} to draw "
            "lengths from a range."
        )
    chosen = () if devices is None else spread.as_devices(devices)
    if shard and not chosen:
        raise ValueError("shard=True needs devices, such as devices=jax.devices().")
    if contexts is not None and context != 64:
        raise ValueError("Give context or contexts, not both. Each of contexts may be a range.")
    tasks, queries = sizes.count("tasks", tasks, 2), sizes.count("queries", queries)
    metrics = [metrics] if isinstance(metrics, str) else metrics
    named = metrics if isinstance(metrics, Mapping) else {name: name for name in metrics or ()}
    for metric in named.values():
        if not callable(metric):
            checks.one_of("A metric", metric, (*losses.NAMES, *losses.ONLY_METRICS))

    if prefixes and any(map(callable, named.values())):
        raise ValueError(
            "prefixes=True takes only named metrics. In one of your own, use predict_prefixes."
        )

    def score(model: PyTree, prior: PriorLike, context: Context, where: str = "") -> dict:
        drawn = as_prior(prior), tasks, sizes.context(context), queries
        found = _checked_scores(
            key, model, drawn, None if metrics is None else named, chosen, shard, prefixes
        )
        ok = checks.known(found["ok"].values) if "ok" in found else None
        ok = ok[1:] if prefixes and ok is not None and len(ok) > 1 else ok  # the first is empty
        if ok is not None and np.mean(1 - ok) > _flagged_by_chance(model, tasks):
            warnings.warn(
                f"{1 - ok.mean():.2%} of the predictions{where} were not ok, and are included in "
                "the scores. Their diagnostics say why.",
                RuntimeWarning,
                stacklevel=5 if where else 4,
            )
        return found

    compared = _table.are_estimators(model) or contexts is not None or baseline
    if compared or isinstance(prior, Mapping):
        contexts = [context] if contexts is None else contexts
        return _table.table(score, model, prior, contexts, baseline)
    return score(model, prior, context)


def _checked_scores(
    key: PRNGKeyArray,
    model: Estimator | PyTree,
    drawn: tuple[Prior, int, tuple[int, int], int],
    metrics: Mapping[str, Loss] | None,
    devices: tuple[jax.Device, ...],
    shard: bool,
    prefixes: bool,
) -> dict[str, Estimate]:
    """Places the model on its devices, checks that the job is sound and will fit, and runs it."""
    (prior, tasks, context, queries), named = drawn, metrics or {}
    direct = isinstance(model, Transformer) and not any(map(callable, named.values()))
    function = _scores if direct and is_built_in(prior) else None
    model, spare = as_pytree(model), cores.Devices()
    if not (traced := hardware.any_traced(key, model, prior)):
        if not devices and hardware.is_outermost():
            spare = cores.for_tasks(tasks, sizes.nbytes(model))
        shard |= spread.is_split(model)
        devices = devices or spread.sharing(model) or hardware.devices_of(model, key, prior)[:1]

    def prepared(devices: cores.Devices) -> Callable[[], dict[str, Estimate]]:
        given, scores = (key, model, prior), scorer(devices, function)
        if not traced and (len(devices) > 1 or devices != hardware.devices_of(given)):
            layout = map(spread.layout, given, [devices] * 3, (False, shard, False))
            given = spread.send(given, tuple(layout))
        plan = Plan(devices, shard, together(context[1] + queries), direct and not traced)
        arguments = *given, *drawn[1:], tuple(named.items()), metrics is None, plan, prefixes
        program = scores.trace(*arguments)
        if traced or hardware.any_traced(program.jaxpr.consts):
            return lambda: scores(*arguments)
        job = f"Scoring tasks={tasks} with context={context[1]} and queries={queries}"
        sizes.check_program(job, program, devices, "Lower one of them.")
        return lambda: (spread.to_host if len(devices) > 1 else dict)(scores(*arguments))

    run = cores.or_else(prepared, spare, devices, shard)
    asked = {f"The metric {name!r}": metric for name, metric in named.items()}
    check(lambda model: model, model, prior, context, queries, asked or {"": None}, (), prefixes)
    return run()


def _flagged_by_chance(model: PyTree, tasks: int) -> float:
    """The share of flags to expect: a range measured on a sample leaves out a few new prompts."""
    measured = isinstance(model, Transformer) and model.embedding.ranges is not None
    return 0.01 + 1 / tasks if measured else 0.0


def scorer(devices: cores.Devices = (), function: Callable | None = None) -> jax.stages.Wrapped:
    """Jits `_scores`, by default anew, since a user's function may read variables that change."""
    function, quickly = function or functools.partial(_scores), compiling.options(devices)
    return jax.jit(function, static_argnums=(3, 4, 5, 6, 7, 8, 9), compiler_options=quickly)


def _scores(
    key: PRNGKeyArray,
    model: Estimator | PyTree,
    prior: Prior,
    tasks: int,
    context: tuple[int, int],
    queries: int,
    metrics: tuple[tuple[str, Loss], ...],
    defaults: bool,
    plan: Plan,
    prefixes: bool = False,
) -> dict[str, Estimate]:
    def one(model: PyTree, index: Array, fixed: tuple) -> dict[str, Array]:
        key, prior = fixed
        task_key = jax.random.fold_in(jax.random.fold_in(key, _STREAM), index)
        task = draw(task_key, prior, context, queries, truths=prefixes)
        found = {name: jnp.mean(f(function_of(model), task)) for name, f in metrics if callable(f)}
        named = {name: metric for name, metric in metrics if isinstance(metric, str)}
        if not named and not defaults:
            return found
        losses.check_task(task)
        if prefixes and task.prompt.mask is not None:
            raise ValueError(
                "prefixes=True needs tasks of one length, with no mask. Give context as one "
                "number: every shorter length is among the positions."
            )
        if prefixes and losses.has_noises(model):
            raise ValueError(
                "prefixes=True cannot score a model that has a noise for each point. Use "
                "predict_prefixes in a metric of your own."
            )
        out = predict_along(function_of(model), task) if prefixes else predict(model, task.prompt)
        task, score = (along(task), losses.at_each_position) if prefixes else (task, losses.of_task)
        if defaults:
            named |= {name: name for name in losses.applicable(out, task, prior)}
        found |= {name: score(m, out, task, prior) for name, m in named.items()}
        axes = range(prefixes, out.ok.ndim)
        return found | {"ok": 1 - jnp.mean(~out.ok, axes, dtype=out.mean.dtype)}

    values = map_tasks(one, model, jnp.arange(tasks), (threefry(key), prior), plan)
    return {name: losses.estimate(dict(metrics).get(name, name), a) for name, a in values.items()}
