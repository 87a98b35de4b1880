"""Linear attention, trained from random weights, against tuned gradient descent."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from icljax import analysis, construct, priors
from icljax._evaluate import evaluate
from icljax.analysis import Estimator
from icljax.experiments._rows import plot, row
from icljax.model import Attention, Block, Embedding, Registers, Transformer, concat
from icljax.prompt import Task
from icljax.train import Trainable, pretrain, schedule

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Config:
    """The tasks are those of von Oswald et al. (arXiv 2212.07677)."""

    steps: int
    batch_size: int
    tasks: int
    depths: tuple[int, ...] = (1, 2, 4)
    dim: int = 10
    context: int = 10


PRESETS = {
    "smoke": Config(800, 16, 64, (1,), 5),
    "cpu": Config(2000, 64, 8192),
    "paper": Config(50_000, 2048, 100_000),
}


def random_layers(key: PRNGKeyArray, dim: int, depth: int) -> Transformer:
    """Tokens are (x, y), and each layer is one linear head with four dense matrices."""
    r = Registers(x=dim, y=1)
    weights = 0.1 * jax.random.normal(key, (depth, 4, dim + 1, dim + 1)) / (dim + 1) ** 0.5
    maps = ([concat(r.x, r.y) @ w for w in layer] for layer in weights)
    heads = (Attention(q, k, v, o, mean=True) for q, k, v, o in maps)
    return Transformer(r, Embedding(dim), tuple(map(Block, heads)), r.y, shared=True)


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    import optax

    model_key, train_key, test_key = jax.random.split(key, 3)
    prior, rows = priors.Linear(config.dim, inputs=priors.Uniform(-1, 1)), []

    def trained(model: Transformer, rate: float, trainable: Trainable = None) -> Transformer:
        optimizer = optax.chain(
            optax.clip_by_global_norm(1.0), optax.adam(schedule(config.steps, rate))
        )
        return pretrain(
            train_key,
            model,
            prior,
            steps=config.steps,
            batch_size=config.batch_size,
            context=config.context,
            queries=4,
            optimizer=optimizer,
            trainable=trainable,
            micro_batch=config.batch_size,
        ).model

    for depth in config.depths:
        # Every step has a size of its own, tuned on as many tasks as the transformer sees. The best
        # sizes are too long to converge on some tasks, which the target would flag.
        start = construct.least_squares(config.dim, depth, step_size=jnp.linspace(0.5, 1.5, depth))
        descent = trained(start.replace(target=None), 0.03, "step_size")
        model = trained(random_layers(model_key, config.dim, depth), 0.02 / depth)

        def agreement(model: Transformer, task: Task, other: Estimator = descent) -> jax.Array:
            return analysis.gradient_agreement(model, other, task.prompt)

        score = functools.partial(
            evaluate, test_key, prior=prior, tasks=config.tasks, context=config.context
        )
        ours = score(model, metrics={"risk": "risk", "cosine": agreement})
        theirs = score(descent, metrics=["risk"])["risk"]
        found = ours | {"descent_risk": theirs, "gain": theirs - ours["risk"]}
        rows.append(row({"depth": depth}, {name: e.values for name, e in found.items()}))
    return {"depth": rows}


def draw(tables: dict, figure: "Figure") -> None:
    risk, cosine = figure.subplots(1, 2)
    plot(risk, tables["depth"], "depth", "descent_risk", label="tuned gradient descent")
    plot(risk, tables["depth"], "depth", "risk", label="trained linear attention")
    plot(cosine, tables["depth"], "depth", "cosine", log=False)
    cosine.set_ylabel("cosine with descent's query gradient")
