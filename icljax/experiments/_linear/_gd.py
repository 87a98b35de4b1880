"""Linear attention, trained from random weights, against tuned gradient descent."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis, construct, priors
from icljax.experiments._figures import plot
from icljax.experiments._report import Budget, Report
from icljax.model import Attention, Block, Embedding, Registers, concat


class Config(Budget):
    """The tasks are those of von Oswald et al. (arXiv 2212.07677)."""

    tasks: int
    depths: tuple[int, ...] = (1, 2, 4)
    dim: int = 10
    context: int = 10


PRESETS = {
    "smoke": Config(800, 16, 64, (1,), 5),
    "cpu": Config(2000, 64, 8192),
    "paper": Config(50_000, 2048, 100_000),
}


def random_layers(key: Array, dim: int, depth: int) -> icl.Transformer:
    """Tokens are (x, y), and each layer is one linear head with four dense matrices."""
    r = Registers(x=dim, y=1)
    weights = 0.1 * jax.random.normal(key, (depth, 4, dim + 1, dim + 1)) / (dim + 1) ** 0.5
    maps = ([concat(r.x, r.y) @ w for w in layer] for layer in weights)
    layers = (Attention(q, k, v, o, mean=True) for q, k, v, o in maps)
    return icl.Transformer(r, Embedding(dim), tuple(map(Block, layers)), r.y, shared=True)


def run(key: Array, config: Config, report: Report) -> None:
    model_key, train_key, test_key = jax.random.split(key, 3)
    prior = priors.Linear(config.dim, inputs=priors.Uniform(-1, 1))
    sizes: dict = {"context": config.context, "queries": 4, "micro_batch": config.batch_size}
    score = functools.partial(
        icl.evaluate, test_key, prior=prior, tasks=config.tasks, context=config.context
    )

    def trained(model: icl.Transformer, rate: float, trainable: str | None) -> icl.Transformer:
        adam = optax.adam(icl.train.schedule(config.steps, rate))
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), adam)
        options: dict = sizes | {"optimizer": optimizer, "trainable": trainable}
        return report.train(train_key, model, prior, config, **options)[0]

    def agreement(other: icl.Transformer, model: icl.Transformer, task: icl.Task) -> Array:
        return analysis.gradient_agreement(model, other, task.prompt)

    for depth in config.depths:
        # Every step has a size of its own, tuned on as many tasks as the transformer sees. The best
        # sizes are too long to converge on some tasks, which the target would flag.
        start = construct.least_squares(config.dim, depth, step_size=jnp.linspace(0.5, 1.5, depth))
        descent = trained(start.replace(target=None), 0.03, "step_size")
        model = trained(random_layers(model_key, config.dim, depth), 0.02 / depth, None)
        cosine = functools.partial(agreement, descent)
        ours = score(model, metrics={"risk": "risk", "cosine": cosine})
        theirs = score(descent, metrics=["risk"])["risk"]
        found = ours | {"descent_risk": theirs, "gain": theirs - ours["risk"]}
        report.add("depth", {"depth": depth}, found)


def draw(tables: dict, figure: Figure) -> None:
    risk, cosine = figure.subplots(1, 2)
    plot(risk, tables["depth"], "depth", "descent_risk", label="tuned gradient descent")
    plot(risk, tables["depth"], "depth", "risk", label="trained linear attention")
    plot(cosine, tables["depth"], "depth", "cosine", log=False)
    cosine.set_ylabel("cosine with descent's query gradient")
