"""Whether training keeps gradient descent that was planted in a wider transformer."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax.experiments._figures import panels
from icljax.experiments._report import Report, Settings
from icljax.experiments._tasks import means, posteriors, sample


class Config(Settings):
    """Each start is tuned on one seed, and then trained and scored on `seeds` others."""

    steps: int
    seeds: int
    tasks: int
    rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2, 3e-2)
    noises: tuple[float, ...] = (0.0, 0.03, 0.1, 0.3)
    random_sizes: tuple[float, ...] = (0.3, 0.6)
    dim: int = 4
    context: int = 16
    label_noise: float = 0.25
    depth: int = 3
    width: int = 16
    batch_size: int = 32


PRESETS = {
    "smoke": Config(100, 2, 64, (1e-6, 1e-2), (0.0,), (0.3,), dim=2, depth=1, width=4),
    "cpu": Config(1000, 5, 2048),
    "paper": Config(50_000, 20, 16_384, dim=10, context=40, depth=4, width=64, batch_size=256),
}
# How the inputs and the labels of a test prompt are scaled.
SHIFTS = {"distance": (1.0, 1.0), "large_labels": (1.0, 4.0), "small_inputs": (0.5, 1.0)}


def run(key: Array, config: Config, report: Report) -> None:
    descent_key, tuning_key, *seeds = jax.random.split(key, config.seeds + 2)
    prior = icl.priors.Linear(config.dim, config.label_noise)
    sizes = config.steps, config.batch_size, config.context, 4

    def pretrain(
        key: Array, model: icl.Transformer, rule: optax.GradientTransformation, only: str | None
    ) -> icl.Transformer:
        """With no norms, one task's gradient can be large enough to swamp the momentum."""
        clipped = optax.chain(optax.clip_by_global_norm(1.0), rule)
        options: dict = {"optimizer": clipped, "trainable": only, "micro_batch": config.batch_size}
        return icl.pretrain(key, model, prior, *sizes, **options).model

    steps = jnp.linspace(0.5, 1.5, config.depth)
    adam = optax.adam(icl.train.schedule(config.steps, 0.03))
    descent = icl.construct.least_squares(config.dim, config.depth, step_size=steps)
    descent = pretrain(descent_key, descent.replace(target=None), adam, "step_size")
    plant = jax.jit(lambda key, s: icl.plant(key, descent, config.width, 2, weight_noise=s))
    algorithm = plant(key, 0.0)

    @jax.jit
    def trained(key: Array, model: icl.Transformer, rate: float) -> icl.Transformer:
        return pretrain(key, model, icl.train.muon(config.steps, rate), None)

    def tasks_of(seed: Array) -> icl.Task:
        keys = jax.random.split(jax.random.fold_in(seed, 2), config.tasks)
        return sample(prior, keys, config.context)

    def scores(predict: Callable, seed: Array) -> dict[str, float]:
        """A distance is a median, since a polynomial is astronomically far off on a few tasks."""
        tasks = tasks_of(seed)
        found = {"risk": np.mean(np.square(predict(tasks.prompt) - tasks.truth, dtype=float))}
        for name, (a, b) in SHIFTS.items():
            x, y, query = a * tasks.prompt.x, b * tasks.prompt.y, a * tasks.prompt.query
            prompts = tasks.prompt.replace(x=x, y=y, query=query)
            gaps = np.square((predict(prompts) - means(algorithm, prompts)) / b, dtype=float)
            found[name] = np.median(np.nan_to_num(gaps.mean(axis=1), nan=np.inf))
        return found

    def trial(random: bool, seed: Array, noise: float, rate: float) -> dict[str, float]:
        model_key, train_key = (jax.random.fold_in(seed, index) for index in range(2))
        start = plant(model_key, noise)
        start = only_noise(start, plant(model_key, 0.0)) if random else start
        end = trained(train_key, start, rate)
        before, after = (scores(functools.partial(means, model), seed) for model in (start, end))
        cosines = {"first_cosine": cosine(start, algorithm), "cosine": cosine(end, algorithm)}
        return after | cosines | {"first_distance": before["distance"]}

    def add(table: str, labels: dict, found: list[dict]) -> None:
        report.add(table, labels, {name: [each[name] for each in found] for name in found[0]})

    references: dict[str, Callable] = {"descent": functools.partial(means, algorithm)}
    references["Bayes"] = lambda prompts: posteriors(prior, prompts).mean
    for name, predict in references.items():
        add("references", {"start": name}, [scores(predict, seed) for seed in seeds])
    starts = {f"noise {noise:g}": (noise,) for noise in config.noises}
    for name, noises in (starts | {"random": config.random_sizes}).items():
        attempt, grid = functools.partial(trial, name == "random"), []
        for noise, rate in itertools.product(noises, config.rates):
            risk = float(np.nan_to_num(attempt(tuning_key, noise, rate)["risk"], nan=np.inf))
            report.add("tuning", {"start": name, "noise": noise, "rate": rate, "risk": risk})
            grid.append((risk, noise, rate))
        _, noise, rate = min(grid)
        found = [attempt(seed, noise, rate) for seed in seeds]
        labels = {"start": name, "noise": noise, "rate": rate}
        add("starts", labels | {"risks": [float(each["risk"]) for each in found]}, found)


def only_noise(noisy: icl.Transformer, clean: icl.Transformer) -> icl.Transformer:
    """The same architecture, in which every matrix is the noise that was added to it."""

    def one(path: tuple, a: Array, b: Array) -> Array:
        return a - b if path[-1].name in ("matrix", "projection") else a

    return jax.tree.map_with_path(one, noisy, clean)


def cosine(model: icl.Transformer, other: icl.Transformer) -> float:
    """Between the planted heads' products QKᵀ ⊗ VO, averaged over the layers.

    A head computes only that product, so a change of basis inside it leaves this as it is.
    """
    both = icl.export.dense(model), icl.export.dense(other)

    def between(layer: int, first: str, second: str) -> float:
        pairs = ([w[f"blocks.{layer}.attention.0.W_{n}"][0] for n in (first, second)] for w in both)
        a, b = (left @ (right.T if second == "K" else right) for left, right in pairs)
        return np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b))

    return float(np.mean([between(i, "Q", "K") * between(i, "V", "O") for i in range(model.depth)]))


def draw(tables: dict, figure: Figure) -> None:
    rows = tables["starts"]
    names = {"risk": "risk", "distance": "distance from descent", "cosine": "cosine in weights"}
    for axes, field in panels(figure, list(names), sharey=False):
        mean, stderr = (
            np.array([r[field][part] for r in rows], float) for part in ("mean", "stderr")
        )
        axes.errorbar([row["start"] for row in rows], mean, stderr, fmt="o", label="trained")
        for row, style in zip(tables["references"], ("--", ":"), strict=True):
            if row.get(field, {}).get("mean"):
                axes.axhline(row[field]["mean"], color="gray", linestyle=style, label=row["start"])
        axes.set(ylabel=names[field], yscale="linear" if field == "cosine" else "log")
        axes.legend(fontsize=7)
