"""A small pretrained transformer on random Fourier tasks, and how many prompts it needs."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from icljax import analysis, priors, reference, storage
from icljax._core import monomials
from icljax._core.types import Context, Numbers
from icljax.experiments import _models
from icljax.experiments._rows import plot, row, slope_row, where
from icljax.model import Transformer, init
from icljax.prompt import Prompt
from icljax.train import pretrain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNIT, QUERIES, POOL_CONTEXT = 1e-5, 24, 25
BANDWIDTHS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1, 1.25, 1.5, 2)
RIDGES = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5)
# Read from the plots of Ching et al. (arXiv 2601.15014), in the unit above, to about ±0.1.
PUBLISHED = {
    "transformer": {15: 2.985, 20: 2.411, 25: 2.004, 30: 1.733, 35: 1.496},
    "local cubic": {15: 5.031, 20: 3.617, 25: 2.943, 30: 2.494, 35: 2.076},
}


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int
    batch_size: int
    tasks: int
    pool_steps: int
    pools: tuple[int, ...] = (32, 256, 2048, 16384)
    sizes: tuple[int, ...] = (15, 20, 25, 30, 35)
    width: int = 64
    depth: int = 6
    heads: int = 4
    hidden: int = 128
    checkpoints: bool = False


PRESETS = {
    "smoke": Config(150, 8, 16, 150, (2,), (15, 35), 16, 1, 2, 16),
    "cpu": Config(7000, 16, 2048, 1000),
    "paper": Config(
        50_000, 640, 16384, 5000, width=256, depth=12, heads=1, hidden=1024, checkpoints=True
    ),
}


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    model_key, train_key, pool_key, test_key = jax.random.split(key, 4)
    prior, longest = priors.Fourier(), max(config.sizes)
    start = init(
        model_key,
        3,
        width=config.width,
        depth=config.depth,
        heads=config.heads,
        attention="linear",
        hidden=config.hidden,
    )

    def train(
        name: str, prior: priors.Prior, steps: int, context: Context, loss: str
    ) -> Transformer:
        folder = out / "checkpoints" / name if config.checkpoints else None
        return pretrain(
            train_key,
            start,
            prior,
            steps=steps,
            batch_size=config.batch_size,
            context=context,
            queries=QUERIES,
            loss=loss,
            checkpoint_dir=folder,
        ).model

    began = time.monotonic()
    model = train("main", prior, config.steps, (min(config.sizes), longest), "risk")
    tables = {"model": [_models.size_row(model, round(time.monotonic() - began))]}
    storage.save(out / "fourier-d3.safetensors", model)

    tasks = jax.lax.map(
        lambda k: prior.sample(k, longest, 16), jax.random.split(test_key, config.tasks)
    )

    def first(n: int) -> Prompt:
        return tasks.prompt.replace(
            mask=jnp.broadcast_to(jnp.arange(longest) < n, tasks.prompt.y.shape)
        )

    def risk(means: Numbers) -> np.ndarray:
        return np.mean((np.asarray(means) - tasks.truth) ** 2, axis=1) / UNIT

    methods: dict[str, Callable[[Prompt], Numbers]] = {
        "transformer": lambda prompts: _models.predictions(model, prompts).mean,
        "local cubic": _local_cubics,
        "best linear": lambda prompts: best_linear(prior, prompts),
    }
    risks = {
        name: [risk(method(first(n))) for n in config.sizes] for name, method in methods.items()
    }
    tables["risk"] = [
        row(
            {"method": name, "n": n, "published": PUBLISHED.get(name, {}).get(n)},
            {"risk": values, "above_best_linear": values - best},
        )
        for name, by_size in risks.items()
        for n, values, best in zip(config.sizes, by_size, risks["best linear"], strict=True)
    ]
    tables["slope"] = [
        slope_row({"method": m}, config.sizes, values) for m, values in risks.items()
    ]

    tables["prompts"] = []
    threshold = round(analysis.local_polynomial_orders(POOL_CONTEXT, 3, 3).prompts)
    for size in config.pools:  # as in the theorem: fixed prompts, one length, noisy labels
        pool = priors.FixedPrompts(pool_key, prior, size)
        trained = train(f"pool-{size}", pool, config.pool_steps, POOL_CONTEXT, "squared_error")
        scores = {"risk": risk(_models.predictions(trained, first(POOL_CONTEXT)).mean)}
        tables["prompts"].append(row({"prompts": size, "threshold": threshold}, scores))
    return tables


def local_cubic(prompt: Prompt) -> Array:
    """The paper's baseline: Gaussian weights, with a bandwidth and a ridge by five-fold CV."""
    orders = jnp.array(
        [sum(exponent) for exponent in monomials.exponents(prompt.dim, 3)], prompt.dtype
    )
    grid = jnp.array([(h, ridge) for h in BANDWIDTHS for ridge in RIDGES], prompt.dtype)

    def options(pair: Array) -> dict:  # their ridge is on the coefficients of x − query, not of u
        return {"kernel": "gaussian", "ridge": pair[1] / pair[0] ** (2 * orders)}

    errors = jax.lax.map(
        lambda pair: reference.cross_validation_error(3, pair[0], prompt, folds=5, **options(pair)),
        grid,
    )
    best = grid[jnp.argmin(errors)]
    return reference.local_polynomial(3, best[0], prompt, **options(best)).mean


_local_cubics = jax.jit(lambda prompts: jax.lax.map(local_cubic, prompts))


def best_linear(prior: priors.Fourier, prompts: Prompt) -> np.ndarray:
    """The mean of the GP that has the prior's covariance, a radial integral in three dimensions."""
    radii, step = np.linspace(1e-9, 30, 3000, retstep=True)
    scale, power = float(prior.frequency), float(prior.smoothness) + 1.5
    density = np.sqrt(2 / np.pi) * radii**2 / scale**3 * np.exp(-((radii / scale) ** 2) / 2)
    distances = np.linspace(0, 2, 2001)
    table = (
        np.sinc(np.outer(distances, radii) / np.pi)
        @ (density * (1 + radii**2) ** -power)
        * step
        / 2
    )

    def one(x: np.ndarray, y: np.ndarray, query: np.ndarray, kept: np.ndarray) -> np.ndarray:
        x, y = x[kept].astype(float), y[kept]
        gram, k = (
            np.interp(np.linalg.norm(a[:, None] - x, axis=-1), distances, table) for a in (x, query)
        )
        return k @ np.linalg.solve(gram + float(prior.noise) ** 2 * np.eye(len(x)), y)

    return np.array(list(map(one, *map(np.asarray, jax.tree.leaves(prompts)))))


def draw(tables: dict, figure: "Figure") -> None:
    sizes, prompts = figure.subplots(1, 2)
    for (name, values), style in zip(PUBLISHED.items(), ("k--", "k:"), strict=True):
        sizes.plot(list(values), list(values.values()), style, label=f"published {name}")
    plot(sizes, tables["risk"], "n", "risk", "method")
    prompts.axvline(
        tables["prompts"][0]["threshold"], color="k", linestyle=":", label="the theorem's Γ"
    )
    for best in where(tables["risk"], method="best linear", n=POOL_CONTEXT):
        prompts.axhline(best["risk"]["mean"], color="C2", label="best linear")
    plot(prompts, tables["prompts"], "prompts", "risk")
    for axes in (sizes, prompts):
        axes.set_ylabel("excess risk × 10⁵")
