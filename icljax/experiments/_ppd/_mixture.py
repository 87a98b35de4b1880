"""A pretrained model against the exact posterior under a mixture of GP hyperparameters."""

import dataclasses
import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from icljax import analysis, heads, kernels, priors, storage
from icljax.analysis import Distribution
from icljax.distributions import Gaussian, GaussianMixture
from icljax.experiments import _models
from icljax.experiments._ppd import _shared
from icljax.experiments._rows import plot, row
from icljax.model import init
from icljax.train import pretrain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DIM = 2


@dataclasses.dataclass(frozen=True)
class Config:
    budget: _shared.Budget
    width: int = 64
    depth: int = 5
    bins: int = 128
    context: tuple[int, int] = (8, 64)
    sizes: tuple[int, ...] = (8, 16, 32, 64)
    lengthscales: tuple[float, ...] = (0.4, 0.8, 1.2)
    noises: tuple[float, ...] = (0.1, 0.2, 0.3)


PRESETS = {
    "smoke": Config(_shared.Budget(200, 8, 32), 16, 1, 16, (8, 8), (8,), (0.4, 1.2), (0.2,)),
    "cpu": Config(_shared.Budget(3000, 12, 512)),
    "paper": Config(_shared.Budget(100_000, 128, 8192, True), 256, 12, 256, (8, 128), (8, 32, 128)),
}


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    head_key, model_key, train_key, test_key = jax.random.split(key, 4)
    pairs = itertools.product(config.lengthscales, config.noises)
    prior = priors.Mixture([priors.GP(kernels.RBF(scale), noise, DIM) for scale, noise in pairs])
    head, budget = heads.Bins.from_prior(head_key, prior, config.bins), config.budget
    start = time.monotonic()
    model = pretrain(
        train_key,
        init(model_key, DIM, config.width, config.depth, head=head, fourier_features=16),
        prior,
        steps=budget.steps,
        batch_size=budget.batch_size,
        context=config.context,
        queries=24,
        loss="kl",
        checkpoint_dir=out / "checkpoints" if budget.checkpoints else None,
    ).model
    seconds, rows = round(time.monotonic() - start), []
    storage.save(out / "model.safetensors", model)
    for n in config.sizes:
        exam = _shared.exam(jax.random.fold_in(test_key, n), prior, (n, n), budget.tasks, 4)
        exact = exam.exact
        # The fixed GP is chosen on these same tasks, which can only flatter it.
        parts = [_part(exact, jnp.full(exact.mean.shape, i)) for i in range(len(prior.priors))]
        methods = {
            "pretrained": _models.predictions(model, exam.tasks.prompt),
            "best fixed GP": max(parts, key=lambda p: float(p.log_prob(exam.tasks.target).mean())),
            "most probable GP": _part(exact, exact.logits.argmax(axis=-1)),
            "exact": exact,
        }
        for name, prediction in methods.items():
            labels = {"method": name, "n": n, "seconds": seconds if name == "pretrained" else None}
            rows.append(row(labels, _scores(prediction, exam)))
    return {"distance": rows}


def _part(mixture: GaussianMixture, index: jax.Array) -> Gaussian:
    moments = (mixture.means, mixture.variances)
    mean, variance = (jnp.take_along_axis(a, index[..., None], axis=-1)[..., 0] for a in moments)
    return Gaussian(mean, variance)


@jax.jit
def _scores(out: Distribution, exam: _shared.Exam) -> dict:
    def one(arguments: tuple) -> dict:
        out, exact, y = arguments
        found = {"tv": analysis.total_variation(exact, out), "kl": exact.kl(out)}
        return jax.tree.map(jnp.mean, found | _shared.calibration(out, y))

    return jax.lax.map(one, (out, exam.exact, exam.tasks.target))


def draw(tables: dict, figure: "Figure") -> None:
    tv, kl, coverage = figure.subplots(1, 3)
    inexact = [row for row in tables["distance"] if row["method"] != "exact"]
    plot(tv, inexact, "n", "tv", "method")
    plot(kl, inexact, "n", "kl", "method")
    plot(coverage, tables["distance"], "n", "coverage", "method")
    coverage.set_yscale("linear")
