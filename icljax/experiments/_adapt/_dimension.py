"""Multi-index tasks, whose rate follows the effective dimension r and not d."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import priors
from icljax.experiments._adapt import _levels, _scores, _shared
from icljax.experiments._adapt._shared import NOISE, Training
from icljax.experiments._report import Report, Row, size
from icljax.experiments._tasks import QUERIES, each

DIM, FRAMES = 3, 3  # three axes, and three pairs of them
CASES = tuple({"smoothness": beta, "r": r} for beta in (1, 2) for r in (1, 2))
NAME = "β = {smoothness}, r = {r}"
BANDS = ((24, 48), (48, 128))
GRID = _scores.Grid((0.1, 0.15, 0.22, 0.33, 0.5, 1), (0.3, 1, 3), (0, 1))


class Config(_levels.Config):
    sizes: tuple[int, ...] = (32, 64, 128, 256, 512)
    cycles: int = 8
    grid: _scores.Grid = GRID
    long_tasks: int = 30
    levels: tuple[int, int] = (6, 4)  # of wavelets, for r = 1 and r = 2


PRESETS = {
    "smoke": Config(
        _shared.TINY, 6, (8, 16), 1, _scores.Grid((0.5,), (1,), (0,)), long_tasks=3, levels=(1, 1)
    ),
    "cpu": Config(Training(5000, 4, BANDS, depth=5), 180),
    "paper": Config(
        Training(200_000, 288, BANDS, 1024, 24, 16, 4096, checkpoints=True), 4096, long_tasks=4096
    ),
}


def run(key: Array, config: Config, report: Report) -> None:
    train_key, test_key = jax.random.split(key)
    prior, plan = priors.Mixture([_part(config, **case) for case in CASES]), config.training
    start = _shared.start(train_key, plan, prior, config.cycles, period=2)
    model, seconds = _shared.distil(train_key, start, prior, plan, report)
    report.save("model", model)
    report.add("model", size(model, seconds))

    def level(index: int, case: Row) -> _levels.Level:
        keys = jax.random.split(jax.random.fold_in(test_key, index), config.tasks)
        frames, beta = np.arange(config.tasks) % FRAMES, case["smoothness"]
        prompts = _prompts(prior.priors[index], keys, frames, max(config.sizes))
        dims = {"theory": case["r"], "ambient": DIM}
        theory = {name: round(-2 * beta / (2 * beta + dim), 3) for name, dim in dims.items()}
        return _levels.Level(NAME.format(**case), case, theory, prompts, FRAMES * index + frames)

    levels = [level(*case) for case in enumerate(CASES)]
    _levels.compare(report, config, prior, model, levels, FRAMES)


def _part(config: Config, smoothness: int, r: int) -> priors.MultiIndex:
    link = priors.Besov(r, 0, float(smoothness), config.levels[r - 1])
    return priors.MultiIndex(DIM, NOISE, link, "coordinates")


@functools.partial(jax.jit, static_argnums=3)
def _prompts(prior: priors.MultiIndex, keys: Array, frames: np.ndarray, n: int) -> icl.Prompt:
    def one(key: Array, frame: Array) -> icl.Prompt:
        told = prior.replace(weights=(jnp.arange(FRAMES) == frame).astype(float))
        return told.sample(key, n, QUERIES).prompt

    return each(one, keys, frames)


def draw(tables: dict, figure: Figure) -> None:
    _levels.draw(tables, figure, CASES, NAME)
