"""The distance from the posterior mean, against the model's size and its number of prompts."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from jaxtyping import PRNGKeyArray

from icljax import priors
from icljax.experiments import _models
from icljax.experiments._adapt import _scores as scores
from icljax.experiments._adapt import _shared
from icljax.experiments._adapt._shared import Training
from icljax.experiments._rows import plot, row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Config:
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


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    """As in the theorem, these models see only noisy labels."""
    train_key, pool_key, test_key = jax.random.split(key, 3)
    prior, keys = _shared.besov_mixture(config.levels), jax.random.split(test_key, config.tasks)
    prompts = scores.tasks(prior, keys, config.training.bands[0][1]).prompt
    oracle = scores.oracles(prior, prompts)
    least = (oracle.variance - _shared.NOISE**2).mean(axis=1)

    def trained(name: str, labels: dict, source: priors.Prior, plan: Training) -> dict:
        start = _shared.start(train_key, plan, prior, config.cycles)
        model, seconds = _shared.train(train_key, start, source, plan, out / name)
        distance = ((_models.predictions(model, prompts).mean - oracle.mean) ** 2).mean(axis=1)
        labels = labels | {"parameters": _models.parameters(model), "seconds": seconds}
        return row(labels, {"distance": distance, "posterior_risk": least})

    sizes = []
    for width, depth in config.shapes:
        plan = dataclasses.replace(config.training, width=width, depth=depth, hidden=2 * width)
        sizes.append(trained(f"width-{width}", {"width": width, "depth": depth}, prior, plan))
    pools = [
        trained(
            f"pool-{n}", {"prompts": n}, priors.FixedPrompts(pool_key, prior, n), config.training
        )
        for n in config.pools
    ]
    return {"size": sizes, "prompts": pools}


def draw(tables: dict, figure: "Figure") -> None:
    size, prompts = figure.subplots(1, 2, sharey=True)
    for axes, rows, x in ((size, "size", "parameters"), (prompts, "prompts", "prompts")):
        for y in ("distance", "posterior_risk") if tables[rows] else ():
            plot(axes, tables[rows], x, y)
        axes.set_ylabel("mean square")
