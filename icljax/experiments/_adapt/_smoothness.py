"""A constructed and a trained model, never told the smoothness, against the oracles."""

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from icljax.experiments._adapt import _levels, _scores, _shared
from icljax.experiments._adapt._shared import SMOOTHNESS, Training
from icljax.experiments._report import Report, size
from icljax.experiments._tasks import sample

BANDS = ((16, 40), (40, 100), (100, 256))
GRID = _scores.Grid((0.012, 0.02, 0.035, 0.06, 0.1, 0.2), (1, 3), (0, 1), periodic=True)


class Config(_levels.Config):
    sizes: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    cycles: int = 16
    grid: _scores.Grid = GRID
    slope_from: int = 64
    levels: int = 9  # of wavelets


PRESETS = {
    "smoke": Config(_shared.TINY, 64, (8,), 2, _scores.Grid((0.2,), (1,), (0,)), 8, levels=2),
    "cpu": Config(Training(5000, 4, BANDS, depth=5), 256),
    "paper": Config(Training(200_000, 192, BANDS, 1024, 24, 16, 4096, checkpoints=True), 4096),
}


def run(key: Array, config: Config, report: Report) -> None:
    train_key, test_key = jax.random.split(key)
    prior, plan = _shared.besov_mixture(config.levels), config.training
    start = _shared.start(train_key, plan, prior, config.cycles)
    model, seconds = _shared.distil(train_key, start, prior, plan, report)
    report.save("besov-d1", model)
    report.add("model", size(model, seconds))

    def level(index: int, beta: float) -> _levels.Level:
        keys = jax.random.split(jax.random.fold_in(test_key, index), config.tasks)
        prompts = sample(prior.priors[index], keys, max(config.sizes)).prompt
        theory, true = {"theory": round(-2 * beta / (2 * beta + 1), 3)}, np.full(len(keys), index)
        return _levels.Level(str(beta), {"smoothness": beta}, theory, prompts, true)

    _levels.compare(report, config, prior, model, [level(*case) for case in enumerate(SMOOTHNESS)])


def draw(tables: dict, figure: Figure) -> None:
    _levels.draw(tables, figure, [{"smoothness": beta} for beta in SMOOTHNESS], "β = {smoothness}")
