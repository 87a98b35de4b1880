"""A pretrained model against the exact posterior under a mixture of GP hyperparameters."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis, heads, kernels, priors
from icljax.analysis import Distribution
from icljax.experiments._figures import plot
from icljax.experiments._ppd import _shared
from icljax.experiments._ppd._shared import Exam
from icljax.experiments._report import Report
from icljax.experiments._tasks import component, each, predictions

DIM = 2


class Config(_shared.Config):
    width: int = 64
    depth: int = 5
    bins: int = 128
    context: tuple[int, int] = (8, 64)
    sizes: tuple[int, ...] = (8, 16, 32, 64)
    lengthscales: tuple[float, ...] = (0.4, 0.8, 1.2)
    noises: tuple[float, ...] = (0.1, 0.2, 0.3)


PRESETS = {
    "smoke": Config(200, 8, 32, 16, 1, 16, (8, 8), (8,), (0.4, 1.2), (0.2,)),
    "cpu": Config(3000, 12, 512),
    "paper": Config(100_000, 128, 8192, 256, 12, 256, (8, 128), (8, 32, 128), checkpoints=True),
}


def run(key: Array, config: Config, report: Report) -> None:
    head_key, model_key, train_key, test_key = jax.random.split(key, 4)
    pairs = itertools.product(config.lengthscales, config.noises)
    prior = priors.Mixture([priors.GP(kernels.RBF(scale), noise, DIM) for scale, noise in pairs])
    head = heads.Bins.from_prior(head_key, prior, config.bins)
    start = icl.init(model_key, DIM, config.width, config.depth, head=head, fourier_features=16)
    model, seconds = report.train(
        train_key, start, prior, config, context=config.context, queries=24, loss="kl"
    )
    report.save("model", model)
    for n in config.sizes:
        exam = tasks, exact = _shared.exam_at(test_key, prior, n, config.tasks, 4)
        assert isinstance(exact, icl.GaussianMixture)
        # The fixed GP is chosen on these same tasks, which can only flatter it.
        parts = [component(exact, i) for i in range(len(prior.priors))]
        methods = {
            "pretrained": predictions(model, tasks.prompt),
            "best fixed GP": max(parts, key=lambda part: float(part.log_prob(tasks.target).mean())),
            "most probable GP": component(exact, exact.logits.argmax(axis=-1)),
            "exact": exact,
        }
        for name, prediction in methods.items():
            labels = {"method": name, "n": n, "seconds": seconds if name == "pretrained" else None}
            report.add("distance", labels, _scores(prediction, exam))


@jax.jit
def _scores(out: Distribution, exam: Exam) -> dict:
    def one(out: Distribution, exact: icl.GaussianMixture, y: Array) -> dict:
        found = {"tv": analysis.total_variation(exact, out), "kl": exact.kl(out)}
        return jax.tree.map(jnp.mean, found | _shared.calibration(out, y))

    return each(one, out, exam.exact, exam.tasks.target)


def draw(tables: dict, figure: Figure) -> None:
    tv, kl, coverage = figure.subplots(1, 3)
    inexact = [row for row in tables["distance"] if row["method"] != "exact"]
    plot(tv, inexact, "n", "tv", "method")
    plot(kl, inexact, "n", "kl", "method")
    plot(coverage, tables["distance"], "n", "coverage", "method", log=False)
