"""The distance from the posterior mean, against the model's size and its number of prompts."""

import dataclasses

import jax
from jax import Array
from matplotlib.figure import Figure

from icljax import priors
from icljax.experiments._adapt import _shared
from icljax.experiments._adapt._shared import NOISE, Training
from icljax.experiments._figures import panels, plot
from icljax.experiments._report import Report, Row, Settings, size
from icljax.experiments._tasks import (
    means,
    posteriors,
    sample,
)


class Config(Settings):
    """`shapes` are widths and depths. The pools train a model of the shape in `training`."""

    training: Training
    tasks: int
    shapes: tuple[tuple[int, int], ...] = ((8, 1), (16, 2), (32, 3), (64, 4))
    pools: tuple[int, ...] = (16, 128, 1024, 8192)
    levels: int = 9
    cycles: int = 8


PRESETS = {
    "smoke": Config(_shared.TINY, 64, ((16, 1),), (2,), 2, 1),
    "cpu": Config(Training(1200, 16, ((32, 32),), 32, 3, 4, 64), 1024),
    "paper": Config(
        Training(200_000, 576, ((32, 32),), 256, 12, 4, 512, checkpoints=True),
        16384,
        shapes=((16, 2), (64, 4), (256, 12), (1024, 24)),
        pools=(2**7, 2**10, 2**13, 2**16, 2**19),
    ),
}


def run(key: Array, config: Config, report: Report) -> None:
    """As in the theorem, these models see only noisy labels."""
    train_key, pool_key, test_key = jax.random.split(key, 3)
    prior, keys = _shared.besov_mixture(config.levels), jax.random.split(test_key, config.tasks)
    prompts = sample(prior, keys, config.training.bands[0][1]).prompt
    oracle = posteriors(prior, prompts)
    least = (oracle.variance - NOISE**2).mean(axis=1)

    def add(table: str, name: str, labels: Row, source: priors.Prior, plan: Training) -> None:
        start, folder = _shared.start(train_key, plan, prior, config.cycles), f"{name}/checkpoints"
        model, seconds = _shared.train(train_key, start, source, plan, report, folder=folder)
        distance = ((means(model, prompts) - oracle.mean) ** 2).mean(axis=1)
        scores = {"distance": distance, "posterior_risk": least}
        report.add(table, labels | size(model, seconds), scores)

    for width, depth in config.shapes:
        plan = dataclasses.replace(config.training, width=width, depth=depth, hidden=2 * width)
        add("size", f"width-{width}", {"width": width, "depth": depth}, prior, plan)
    for n in config.pools:
        pool = priors.FixedPrompts(pool_key, prior, n)
        add("prompts", f"pool-{n}", {"prompts": n}, pool, config.training)


def draw(tables: dict, figure: Figure) -> None:
    for axes, (table, x) in panels(figure, [("size", "parameters"), ("prompts", "prompts")]):
        for y in ("distance", "posterior_risk"):
            plot(axes, tables[table], x, y)
        axes.set_ylabel("mean square")
