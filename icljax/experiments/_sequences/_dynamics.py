"""Filtering an unknown linear system, and TD(0)'s convergence with depth."""

import functools
import itertools

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import construct, priors, reference
from icljax.analysis import Estimate
from icljax.experiments._figures import plot
from icljax.experiments._report import Budget, Report, size, where
from icljax.experiments._tasks import each, predictions, sample


class Config(Budget):
    """The systems' sizes are those of Balim, Du et al., and the trajectories' of Wang et al."""

    tasks: int
    width: int = 64
    depth: int = 3
    state: int = 10
    outputs: int = 5
    context: int = 50
    orders: tuple[int, ...] = (1, 2, 4, 6)
    penalties: tuple[float, ...] = (0.3, 1.0, 3.0, 10.0)
    tuning_tasks: int = 256
    td_tasks: int = 256
    td_steps: tuple[int, ...] = (1, 2, 4, 8, 16, 40, 80, 120)
    td_context: int = 100
    discounts: tuple[float, ...] = (0.5, 0.9)
    step_size: float = 0.5


PRESETS = {
    "smoke": Config(300, 16, 64, 16, 1, 2, 2, 16, (1,), (0.1, 100.0), 32, 16, (40, 80), 50, (0.9,)),
    "cpu": Config(3000, 32, 2048),
    "paper": Config(100_000, 64, 16_384, 256, 12, td_tasks=4096, checkpoints=True),
}


def run(key: Array, config: Config, report: Report) -> None:
    model_key, train_key, tuning_key, td_key, test_key = jax.random.split(key, 5)
    prior = priors.RandomSystems(config.state, config.outputs)
    start = icl.init(model_key, 0, config.width, config.depth, outputs=config.outputs)
    model, seconds = report.train(
        train_key, start, prior, config, context=config.context, loss="risk"
    )
    report.add("model", size(model, seconds))
    constructed = tuned(tuning_key, prior, config, report)
    filtering(test_key, prior, {"trained": model, "autoregression": constructed}, config, report)
    with jax.enable_x64(True):
        for discount in config.discounts:
            convergence(td_key, discount, config, report)


def tuned(key: Array, prior: priors.Prior, config: Config, report: Report) -> icl.Transformer:
    """The autoregression with the least geometric mean, over the positions, of its error."""
    options: dict = {"metrics": ["squared_error"], "prefixes": True}
    build = functools.partial(
        construct.autoregression, max_context=config.context, outputs=config.outputs
    )

    def error(setting: tuple[int, float]) -> float:
        found = icl.evaluate(
            key, build(*setting), prior, config.tuning_tasks, config.context, **options
        )
        return float(np.exp(np.log(found["squared_error"].mean).mean()))

    errors = {s: error(s) for s in itertools.product(config.orders, config.penalties)}
    best = min(errors, key=errors.__getitem__)
    for (order, penalty), value in errors.items():
        setting = {"order": order, "penalty": penalty, "chosen": (order, penalty) == best}
        report.add("tuning", setting | {"error": round(value, 5)})
    return build(*best)


def filtering(
    key: Array, prior: priors.Prior, models: dict, config: Config, report: Report
) -> None:
    """Scores the models by position, beside the Kalman filter that knows each task's system."""

    def told(key: Array, n: int, m: int) -> icl.Task:
        """The same tasks, with the filter's predictions as their inputs, for it to read off."""
        task = prior.sample(key, n, m)
        prompt = task.prompt.replace(x=task.context_truth, query=task.truth)
        return task.replace(prompt=prompt)

    def kalman(prompt: icl.Prompt, prefixes: bool = False) -> Array:
        return prompt.x if prefixes else prompt.query

    def score(model: object, source: priors.PriorLike) -> dict[str, Estimate]:
        return icl.evaluate(key, model, source, config.tasks, config.context, prefixes=True)

    found = {name: score(model, prior) for name, model in models.items()}
    found["zero"] = score(lambda prompt, prefixes=False: 0 * kalman(prompt, prefixes), told)
    found["Kalman filter"] = score(kalman, told)
    least, trained = (found[name]["squared_error"] for name in ("Kalman filter", "trained"))
    for name, scores in found.items():
        error = scores["squared_error"]
        columns = {"error": error, "risk": scores["risk"], "ratio": error / least}
        columns["above_trained"] = error - trained
        for n in range(1, config.context + 1):
            row = {column: np.asarray(each.values)[n] for column, each in columns.items()}
            report.add("positions", {"method": name, "n": n}, row)


def convergence(key: Array, discount: float, config: Config, report: Report) -> None:
    """TD(0)'s error shrinks in each step by the spectral radius of I − step_size·A."""
    prior, labels = priors.RewardProcess(discount=discount), {"discount": discount}
    tasks = sample(prior, jax.random.split(key, config.td_tasks), config.td_context)
    limit = each(functools.partial(reference.temporal_difference, discount), tasks.prompt).mean
    x = np.concatenate([tasks.prompt.x, tasks.prompt.query], axis=1)
    matrices = x[:, :-1].mT @ (x[:, :-1] - discount * x[:, 1:]) / config.td_context
    rates = -np.log(np.abs(1 - config.step_size * np.linalg.eigvals(matrices)).max(axis=1))
    logs = []
    for steps in config.td_steps:
        model = construct.temporal_difference(prior.dim, steps, discount, config.step_size)
        out = predictions(model, tasks.prompt)
        logs.append(np.log(out.diagnostics.residual[:, 0]))
        scores = {
            "predicted": -steps * rates,
            "residual": logs[-1],
            "distance": np.log(np.abs(out.mean - limit)[:, 0]),
            "risk": (out.mean - tasks.truth)[:, 0] ** 2,
            "ok": out.ok[:, 0],
        }
        report.add("depth", labels | {"steps": steps}, scores)
    measured = (logs[-2] - logs[-1]) / (config.td_steps[-1] - config.td_steps[-2])
    scores = {"predicted": rates, "rate": measured, "ratio": Estimate(measured) / Estimate(rates)}
    report.add("rates", labels, scores | {"limit_risk": (limit - tasks.truth)[:, 0] ** 2})


def draw(tables: dict, figure: Figure) -> None:
    errors, depth, risk = figure.subplots(1, 3)
    plot(errors, tables["positions"], "n", "error", "method", marker="")
    ticks = range(0, tables["positions"][-1]["n"] + 1, 10)
    errors.set(xscale="linear", xticks=ticks, xlabel="labels seen", ylabel="squared error")
    for index, row in enumerate(tables["rates"]):
        rows, color = where(tables["depth"], discount=row["discount"]), f"C{index}"
        style: dict = {"log": False, "color": color}
        plot(depth, rows, "steps", "residual", "discount", **style)
        plot(depth, rows, "steps", "predicted", label="predicted", marker="", ls="--", **style)
    ticks = range(0, tables["depth"][-1]["steps"] + 1, 20)
    depth.set(xscale="linear", xticks=ticks, ylabel="ln of TD(0)'s residual")
    plot(risk, tables["depth"], "steps", "risk", "discount")
    risk.set_ylabel("squared error against the true value")
