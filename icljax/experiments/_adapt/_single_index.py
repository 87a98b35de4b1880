"""The single-index tasks of Ma, Wang and Samworth, with and without their shift."""

import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from icljax import priors, storage
from icljax.experiments import _models
from icljax.experiments._adapt import _scores as scores
from icljax.experiments._adapt import _shared
from icljax.experiments._adapt._shared import Training
from icljax.experiments._rows import Row, plot, row, where

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DIM, NOISE, CONTEXT, SMOOTHNESS = 5, 0.01, 30, (2.0, 2.5, 3.0, 4.0)
SCALING_FUNCTIONS = 11  # the shift keeps each of their coefficients to the top half of its range
BANDS = ((CONTEXT, CONTEXT),)
GRID = scores.Grid((0.25, 0.35, 0.5, 0.7, 1, 2, 4), (1e-5, 1e-4, 1e-3, 1e-2, 0.1))


@dataclasses.dataclass(frozen=True)
class Config:
    training: Training
    tasks: int
    levels: int = 11
    grid: scores.Grid = GRID


PRESETS = {
    "smoke": Config(_shared.TINY, 64, 2, scores.Grid((1,), (0.01,), (1,))),
    "cpu": Config(Training(4000, 16, BANDS, 64, 5), 384),
    "paper": Config(
        Training(200_000, 576, BANDS, 1024, 24, 16, 4096, learning_rate=1e-3, checkpoints=True),
        16384,
    ),
}


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    train_key, test_key = jax.random.split(key)
    links = [priors.Besov(1, 0, alpha, config.levels, "db6") for alpha in SMOOTHNESS]
    prior = priors.Mixture([priors.MultiIndex(DIM, NOISE, link) for link in links])
    start = _shared.start(train_key, config.training, prior)
    model, seconds = _shared.train(train_key, start, prior, config.training, out)
    storage.save(out / "model.safetensors", model)

    rows: list[Row] = []
    last: dict = {}
    keys = jax.random.split(test_key, config.tasks)  # every α has the same draws
    for kappa, part in itertools.product((0, 2**SCALING_FUNCTIONS - 1), prior.priors):
        tasks = scores.tasks(priors.shifted(part, kappa, SCALING_FUNCTIONS), keys, CONTEXT)
        fits = {
            "transformer": _models.predictions(model, tasks.prompt).mean,
            "local polynomial": scores.cross_validated(config.grid, tasks.prompt),
        }
        risks = {name: np.mean((fit - tasks.truth) ** 2, axis=1) for name, fit in fits.items()}
        for name, risk in risks.items():
            values = {"risk": risk, "above_transformer": risk - risks["transformer"]}
            values |= {"fall": last[kappa, name] - risk} if (kappa, name) in last else {}
            labels = {"kappa": kappa, "smoothness": float(part.link.smoothness), "method": name}
            rows.append(row(labels, values))
            last[kappa, name] = risk
    return {"model": [_models.size_row(model, seconds)], "risk": rows}


def draw(tables: dict, figure: "Figure") -> None:
    shifts = dict.fromkeys(row["kappa"] for row in tables["risk"])
    for axes, kappa in zip(figure.subplots(1, 2, sharey=True), shifts, strict=True):
        plot(axes, where(tables["risk"], kappa=kappa), "smoothness", "risk", "method")
        axes.set_title(f"χ² = {kappa}")
