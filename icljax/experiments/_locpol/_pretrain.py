"""A small pretrained transformer on random Fourier tasks, and how many prompts it needs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis, priors, reference
from icljax._core import monomials
from icljax._core.types import Context, Numbers
from icljax.experiments._figures import plot
from icljax.experiments._report import Budget, Report, distinct, size
from icljax.experiments._tasks import (
    each,
    means,
    sample,
)

UNIT, QUERIES = 1e-5, 24
BANDWIDTHS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1, 1.25, 1.5, 2)
RIDGES = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5)
# The loss that each model trains on, and the file that keeps it.
MODELS = {
    "transformer": ("squared_error", "noisy-labels"),
    "noise-free labels": ("risk", "fourier-d3"),
}
# Read from the plots of Ching et al. (arXiv 2601.15014), in units of `UNIT`, to about ±0.1.
PUBLISHED = {
    "transformer": {15: 2.985, 20: 2.411, 25: 2.004, 30: 1.733, 35: 1.496},
    "local cubic": {15: 5.031, 20: 3.617, 25: 2.943, 30: 2.494, 35: 2.076},
}


class Config(Budget):
    tasks: int
    pool_steps: int
    pools: tuple[int, ...] = (128, 512, 2048, 8192)
    sizes: tuple[int, ...] = (15, 20, 25, 30, 35)
    width: int = 64
    depth: int = 6
    heads: int = 4
    hidden: int = 128
    pool_sizes: tuple[int, ...] = (15, 25, 35)


PRESETS = {
    "smoke": Config(150, 8, 16, 150, (2,), (15, 35), 16, 1, 2, 16, pool_sizes=(15,)),
    "cpu": Config(7000, 16, 2048, 1000),
    "paper": Config(
        50_000, 640, 16384, 5000, width=256, depth=12, heads=1, hidden=1024, checkpoints=True
    ),
}


def run(key: Array, config: Config, report: Report) -> None:
    model_key, train_key, pool_key, test_key = jax.random.split(key, 4)
    prior, longest = priors.Fourier(), max(config.sizes)
    shape: dict = {name: getattr(config, name) for name in ("width", "depth", "heads", "hidden")}
    start = icl.init(model_key, 3, attention="linear", **shape)
    tasks = sample(prior, jax.random.split(test_key, config.tasks), longest)

    def train(name: str, prior: priors.Prior, budget: Budget, context: Context, loss: str) -> tuple:
        options: dict = {"context": context, "queries": QUERIES, "loss": loss}
        return report.train(train_key, start, prior, budget, f"checkpoints/{name}", **options)

    def risk(method: Callable[[icl.Prompt], Numbers], n: int) -> np.ndarray:
        mask = jnp.broadcast_to(jnp.arange(longest) < n, tasks.prompt.y.shape)
        fit = np.asarray(method(tasks.prompt.replace(mask=mask)))
        return np.mean((fit - tasks.truth) ** 2, axis=1) / UNIT

    methods: dict[str, Callable] = {}
    for name, (loss, file) in MODELS.items():
        model, seconds = train(loss, prior, config, (min(config.sizes), longest), loss)
        report.add("model", size(model, seconds))
        report.save(file, model)
        methods[name] = functools.partial(means, model)
    methods["local cubic"] = jax.jit(functools.partial(each, local_cubic))
    methods["best linear"] = functools.partial(best_linear, prior)
    curves = {name: {n: risk(method, n) for n in config.sizes} for name, method in methods.items()}
    best = curves["best linear"]
    for name, curve in curves.items():
        for n, found in curve.items():
            labels = {"method": name, "n": n, "published": PUBLISHED.get(name, {}).get(n)}
            report.add("risk", labels, {"risk": found, "above_best_linear": found - best[n]})
        report.add_slope("slope", {"method": name}, curve)

    budget = dataclasses.replace(config, steps=config.pool_steps)
    for n, count in itertools.product(config.pool_sizes, config.pools):
        pool = priors.FixedPrompts(pool_key, prior, count)  # as in the theorem, with noisy labels
        model, _ = train(f"pool-{n}-{count}", pool, budget, n, "squared_error")
        found = risk(functools.partial(means, model), n)
        labels = {"n": n, "prompts": count}
        labels["threshold"] = round(analysis.local_polynomial_orders(n, 3, 3).prompts)
        ratio = analysis.Estimate(found) / analysis.Estimate(best[n])
        report.add("prompts", labels, {"risk": found, "over_best_linear": ratio})


def local_cubic(prompt: icl.Prompt) -> Array:
    """The paper's baseline: Gaussian weights, with a bandwidth and a ridge by five-fold CV."""
    orders = jnp.array(list(map(sum, monomials.exponents(prompt.dim, 3))), prompt.dtype)
    grid = jnp.array([(h, ridge) for h in BANDWIDTHS for ridge in RIDGES], prompt.dtype)

    def options(pair: Array) -> dict:  # their ridge is on the coefficients of x − query, not of u
        return {"kernel": "gaussian", "ridge": pair[1] / pair[0] ** (2 * orders)}

    def error(pair: Array) -> Array:
        return reference.cross_validation_error(3, pair[0], prompt, folds=5, **options(pair))

    best = grid[jnp.argmin(each(error, grid))]
    return reference.local_polynomial(3, best[0], prompt, **options(best)).mean


def best_linear(prior: priors.Fourier, prompts: icl.Prompt) -> np.ndarray:
    """The mean of the GP that has the prior's covariance, a radial integral in three dimensions."""
    radii, step = np.linspace(1e-9, 30, 3000, retstep=True)
    scale, power = float(prior.frequency), float(prior.smoothness) + 1.5
    density = np.sqrt(2 / np.pi) * radii**2 / scale**3 * np.exp(-((radii / scale) ** 2) / 2)
    distances = np.linspace(0, 2, 2001)
    weights = density * (1 + radii**2) ** -power
    table = np.sinc(np.outer(distances, radii) / np.pi) @ weights * step / 2

    def one(x: np.ndarray, y: np.ndarray, query: np.ndarray, kept: np.ndarray) -> np.ndarray:
        x, y = x[kept].astype(float), y[kept]
        gram, k = (
            np.interp(np.linalg.norm(a[:, None] - x, axis=-1), distances, table) for a in (x, query)
        )
        return k @ np.linalg.solve(gram + float(prior.noise) ** 2 * np.eye(len(x)), y)

    return np.array(list(map(one, *map(np.asarray, jax.tree.leaves(prompts)))))


def draw(tables: dict, figure: Figure) -> None:
    sizes, prompts = figure.subplots(1, 2)
    for (name, values), style in zip(PUBLISHED.items(), ("k--", "k:"), strict=True):
        sizes.plot(list(values), list(values.values()), style, label=f"published {name}")
    plot(sizes, tables["risk"], "n", "risk", "method")
    plot(prompts, tables["prompts"], "prompts", "over_best_linear", "n")
    for color, threshold in enumerate(distinct(tables["prompts"], "threshold")):
        prompts.axvline(threshold, color=f"C{color}", linestyle=":")
    sizes.set_ylabel("excess risk × 10⁵")
    prompts.set(ylabel="risk over the best linear predictor's", title="dotted: the theorem's Γ")
