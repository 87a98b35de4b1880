"""Linear, delta, ridge and softmax attention beside the Bayes predictor, on long sequences."""

import functools
import time
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax.experiments._figures import plot
from icljax.experiments._report import Budget, Report, distinct, size, where
from icljax.experiments._sequences._forgetting import Forgetting, compare
from icljax.experiments._tasks import sample, some
from icljax.model import RelativeAttention, predict_along
from icljax.prompt import along

Problem: TypeAlias = icl.priors.Drift | icl.priors.Recall
_LONGER = 8  # times the trained length


class Config(Budget):
    """Each model trains at every learning rate. The best on `tuning_tasks` is scored on `tasks`."""

    tasks: int
    tuning_tasks: int
    forgetting: Forgetting
    learning_rates: tuple[float, ...] = (0.01, 0.02, 0.04)
    problems: tuple[str, ...] = ("regression", "drift", "recall")
    kinds: tuple[str, ...] = ("gated_linear", "delta", "ridge", "softmax")
    context: int = 31
    width: int = 32
    depth: int = 2
    heads: int = 2
    dim: int = 8
    noise: float = 0.3
    rate: float = 0.1
    keys: int = 16
    symbols: int = 8
    change: float = 0.25


_QUICK = Forgetting(32, 32, 31, (0.1,), 20)
_ONE_MODEL = (1e-5, 0.03), ("recall",), ("delta",)
_LARGE: dict = {"context": 127, "width": 128, "depth": 4, "heads": 4, "checkpoints": True}
PRESETS = {
    "smoke": Config(120, 16, 32, 32, _QUICK, *_ONE_MODEL, 15, 16, 1, 1, keys=4),
    "cpu": Config(500, 16, 256, 64, Forgetting(2048, 128)),
    "paper": Config(20_000, 64, 8192, 1024, Forgetting(8192, 1024), (0.001, 0.003, 0.01), **_LARGE),
}


def run(key: Array, config: Config, report: Report) -> None:
    train_key, constructed_key, test_key = jax.random.split(key, 3)
    for name in config.problems:
        tasks, exact = _drawn(
            jax.random.split(test_key, config.tasks), problem(name, config), config
        )
        _add_bands(report, {"problem": name, "kind": "no context"}, {"distance": _blind(exact)})
        for kind in config.kinds:
            model = tuned(train_key, name, kind, config, report)
            _add_bands(report, {"problem": name, "kind": kind}, _scores(model, tasks, exact))
    for rate in config.forgetting.rates:
        prior = icl.priors.Drift(config.dim, config.noise, rate)
        compare(constructed_key, prior, config.forgetting, report)


def problem(name: str, config: Config) -> Problem:
    if name == "recall":
        return icl.priors.Recall(config.keys, config.symbols, config.change)
    return icl.priors.Drift(config.dim, config.noise, config.rate if name == "drift" else 0.0)


def untrained(key: Array, name: str, kind: str, config: Config) -> icl.Transformer:
    """Where the order matters, softmax learns a bias for each distance. The others need none."""
    prior, sizes = problem(name, config), (config.width, config.depth, config.heads)
    options: dict = {"attention": kind, "causal": True, "symbols": getattr(prior, "symbols", None)}
    if kind != "softmax" or name == "regression":
        return icl.init(key, prior.dim, *sizes, **options)
    longest = _LONGER * config.context
    model = icl.init(key, prior.dim, *sizes, positions="relative", max_context=longest, **options)
    # The biases start by falling with distance, so those that training never meets still forget.
    bias = -jnp.arange(longest + 1)[None] / jnp.geomspace(32, 4, config.heads)[:, None]

    def is_relative(node: object) -> bool:
        return isinstance(node, RelativeAttention)

    return jax.tree.map(
        lambda a: a.replace(bias=bias) if is_relative(a) else a, model, is_leaf=is_relative
    )


def tuned(key: Array, name: str, kind: str, config: Config, report: Report) -> icl.Transformer:
    """Of the runs at each learning rate, the nearest to Bayes within the trained length."""
    (model_key, train_key, tuning_key), prior = jax.random.split(key, 3), problem(name, config)
    start = untrained(model_key, name, kind, config)
    tuning = _drawn(jax.random.split(tuning_key, config.tuning_tasks), prior, config)
    runs, distances = {}, {}
    for rate in config.learning_rates:
        began, folder = time.monotonic(), report.folder / f"checkpoints/{name}-{kind}-{rate}"
        if config.checkpoints:
            model = _trained(train_key, start, prior, rate, config, str(folder))
        else:
            model = jax.block_until_ready(_compiled(train_key, start, prior, rate, config))
        runs[rate] = model, round(time.monotonic() - began)
        found = _scores(model, *tuning)["distance"]
        distances[rate] = found[:, 1 : config.context + 1].mean(axis=1)
    best = min(runs, key=lambda rate: np.nan_to_num(distances[rate].mean(), nan=np.inf))
    for rate, found in distances.items():
        labels = {"problem": name, "kind": kind, "learning_rate": rate, "chosen": rate == best}
        report.add("search", labels | size(*runs[rate]), {"distance": found})
    return runs[best][0]


def _trained(
    key: Array,
    model: icl.Transformer,
    prior: Problem,
    rate: float,
    config: Config,
    folder: str | None = None,
) -> icl.Transformer:
    sizes = config.steps, config.batch_size, config.context
    muon = icl.train.muon(config.steps, rate)
    options: dict = {"optimizer": muon, "loss": "risk", "checkpoint_dir": folder}
    return icl.pretrain(key, model, prior, *sizes, **options).model


# One program serves every learning rate and every rate of drift, but it cannot keep checkpoints.
_compiled = jax.jit(_trained, static_argnames="config")


@functools.partial(jax.jit, static_argnames="config")
def _drawn(keys: Array, prior: Problem, config: Config) -> tuple[icl.Task, icl.Prediction]:
    """Long tasks, and the Bayes predictor at each of their positions."""
    tasks = sample(prior, keys, _LONGER * config.context)
    return tasks, jax.vmap(lambda task: prior.posterior(along(task).prompt, prefixes=True))(tasks)


def _distance(exact: icl.Prediction, out: icl.Prediction) -> Array:
    """Either is the amount by which the expected loss is above the least possible."""
    if isinstance(exact, icl.Categorical) and isinstance(out, icl.Categorical):
        return exact.kl(out)
    return (out.mean - exact.mean) ** 2


def _blind(exact: icl.Prediction) -> Array:
    """The distance of the best prediction that reads no context."""
    if isinstance(exact, icl.Categorical):
        return exact.kl(icl.Categorical(jnp.zeros_like(exact.logits)))
    return exact.mean**2


def _scores(model: icl.Transformer, tasks: icl.Task, exact: icl.Prediction) -> dict:
    """At every position of every task. One at a time, any number of tasks share a program."""
    both = jax.device_get((tasks, exact))
    found = [_of_task(model, *some(both, i)) for i in range(len(tasks.target))]
    return jax.tree.map(lambda *rows: np.stack(rows), *found)


@jax.jit
def _of_task(model: icl.Transformer, task: icl.Task, exact: icl.Prediction) -> dict[str, Array]:
    out = predict_along(model, task)
    return {"distance": _distance(exact, out), "ok": out.ok}


def _add_bands(report: Report, labels: dict, scores: dict[str, Array]) -> None:
    """Averages each score over bands of positions, each ending twice as far on as the last."""
    longest = scores["distance"].shape[1] - 1
    for last in (longest >> halvings for halvings in reversed(range(longest.bit_length()))):
        first = last // 2 + 1
        means = {k: np.asarray(a)[:, first : last + 1].mean(axis=1) for k, a in scores.items()}
        report.add("positions", labels | {"first": first, "last": last}, means)


def draw(tables: dict, figure: Figure) -> None:
    names, longest = distinct(tables["positions"], "problem"), tables["positions"][-1]["last"]
    *curves, ratios = figure.subplots(1, len(names) + 1)
    for axes, name in zip(curves, names, strict=True):
        rows = where(tables["positions"], problem=name)
        blind = where(rows, kind="no context")
        plot(axes, blind, "last", "distance", "kind", color="gray", ls=":", marker="")
        plot(axes, [row for row in rows if row not in blind], "last", "distance", "kind")
        axes.axvspan(longest // _LONGER, longest, color="0.93", zorder=0)
        measure = "KL" if name == "recall" else "squared distance"
        axes.set(title=name, ylabel=f"{measure} from the Bayes predictor")
        axes.set_xlabel("points seen (shaded: past training)")
        axes.tick_params(labelsize=8)
        axes.legend().remove()
    figure.legend(*curves[0].get_legend_handles_labels(), loc="outside lower left", ncols=5)
    plot(ratios, tables["constructed"], "rate", "ratio", "method", log=False)
    ratios.axhline(1, color="gray", linestyle=":")
    ratios.set(title="constructed", xlabel="rate of drift", ylabel="risk over the Kalman filter's")
