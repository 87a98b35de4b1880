"""The single-index tasks of Ma, Wang and Samworth, with and without their shifts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import priors
from icljax._core import cost
from icljax._core.types import Numbers
from icljax.experiments._adapt import _scores, _shared
from icljax.experiments._adapt._shared import Training
from icljax.experiments._figures import panels, plot
from icljax.experiments._report import Report, Row, Settings, distinct, rounded, size, where
from icljax.experiments._tasks import means, predictions, sample, some

DIM, NOISE, CONTEXT, SMOOTHNESS = 5, 0.01, 30, (2.0, 2.5, 3.0, 4.0)
SCALING_FUNCTIONS = 11
RANGES = ((-1, 1), (0, 1), (0, 2), (1, 2))  # of their coefficients; training has the first
FLOOR = 5e-3  # a task whose risk is below this gains little more weight in the loss
BANDS = ((CONTEXT, CONTEXT),)
GRID = _scores.Grid((0.25, 0.35, 0.5, 0.7, 1, 2, 4), (1e-5, 1e-4, 1e-3, 1e-2, 0.1))


class Config(Settings):
    training: Training
    tasks: int
    few_tasks: int  # of those, for the local polynomial and the intervals, which cost more
    levels: int = 11
    grid: _scores.Grid = GRID
    training_levels: int = 5  # the finer ones add a variance under 2e-6, and cost the most
    search: tuple[int, int] | None = None  # the construction's heads and steps, if not its defaults


PRESETS = {
    "smoke": Config(_shared.TINY, 64, 32, 2, _scores.Grid((1,), (0.01,), (1,)), 2, (2, 3)),
    "cpu": Config(Training(28_000, 16, BANDS, 48, 8, hidden=96), 2000, 384),
    "paper": Config(
        Training(200_000, 576, BANDS, 1024, 24, 16, 4096, learning_rate=1e-3, checkpoints=True),
        16384,
        16384,
        training_levels=11,
    ),
}


def run(key: Array, config: Config, report: Report) -> None:
    train_key, test_key = jax.random.split(key)
    prior = priors.Mixture([_prior(alpha, config.training_levels) for alpha in SMOOTHNESS])
    start = _shared.start(train_key, config.training, prior)
    model, seconds = _shared.train(train_key, start, prior, config.training, report, loss=_loss)
    report.save("model", model)
    search = dict(zip(("heads", "steps"), config.search or (), strict=False))
    built = icl.construct.single_index(DIM, CONTEXT, **search)  # type: ignore[arg-type]
    models = {"constructed": built, "trained": model}
    for name, each in models.items():
        report.add("model", {"method": name} | _cost(each) | size(each, seconds * (each is model)))

    last: dict = {}
    keys = jax.random.split(test_key, config.tasks)  # every α has the same draws
    for (low, high), alpha in itertools.product(RANGES, SMOOTHNESS):
        shift, spread = (np.full(SCALING_FUNCTIONS, (high + end) / 2) for end in (low, -low))
        tasks = sample(_prior(alpha, config.levels, shift, spread), keys, CONTEXT)
        few = some(tasks, slice(config.few_tasks))
        fits = {name: means(each, tasks.prompt) for name, each in models.items()}
        fits["local polynomial"] = _scores.cross_validated(config.grid, few.prompt)
        risks = {
            k: np.mean((fit - tasks.truth[: len(fit)]) ** 2, axis=1) for k, fit in fits.items()
        }
        for name, risk in risks.items():
            values = {"risk": risk, "above_constructed": risk - risks["constructed"][: len(risk)]}
            values |= {"fall": last[name] - risk} if alpha != SMOOTHNESS[0] else {}
            labels = {"coefficients": f"[{low}, {high}]", "smoothness": alpha, "method": name}
            report.add("risk", labels, values)
            last[name] = risk
        if (low, high) == RANGES[0]:
            out = predictions(built, few.prompt)
            inside = np.abs(out.cdf(few.target) - 0.5) < 0.45
            shares = {"covered": inside.mean(axis=1), "ok": np.mean(out.ok, axis=1)}
            report.add("intervals", {"smoothness": alpha}, shares)


def _cost(model: icl.Transformer) -> Row:
    """The operations are those of the matrix products for the mean at one query."""
    prompt = icl.Prompt(np.zeros((CONTEXT, DIM)), np.zeros(CONTEXT), np.zeros((1, DIM)))
    program = jax.make_jaxpr(lambda: icl.predict(model, prompt).mean)().jaxpr
    operations = rounded(cost.live(program).products, 2)
    return {"depth": model.depth, "width": model.registers.width, "operations": operations}


def _prior(
    alpha: float, levels: int, shift: Numbers | None = None, spread: Numbers | None = None
) -> priors.MultiIndex:
    link = priors.Besov(1, 0, alpha, levels, "db6", shift=shift, spread=spread)
    return priors.MultiIndex(DIM, NOISE, link)


def _loss(model: icl.Transformer, task: icl.Task) -> Array:
    """The log of the risk. With the risk itself, the roughest tasks would decide every step."""
    return jnp.log(FLOOR + jnp.mean((icl.predict(model, task.prompt).mean - task.truth) ** 2))


def draw(tables: dict, figure: Figure) -> None:
    for axes, name in panels(figure, distinct(tables["risk"], "coefficients")):
        plot(axes, where(tables["risk"], coefficients=name), "smoothness", "risk", "method")
        axes.set_title(f"scaling coefficients on {name}")
