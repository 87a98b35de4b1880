"""The setting, training and scoring that the posterior predictive experiments share."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import icljax as icl
from icljax import analysis, construct, heads, kernels, priors
from icljax.analysis import Distribution
from icljax.experiments._report import Budget, Report
from icljax.experiments._tasks import each, predictions

NOISE, LENGTHSCALE, BINS = 0.2, 0.8, 256
_THEORY = ("step_size", "momentum", "noise_variance", "lengthscale", "variance")


class Config(Budget):
    tasks: int  # fresh ones, on which each model is scored


class Exam(NamedTuple):
    """Evaluation tasks with their exact posteriors, on which every model is scored."""

    tasks: icl.Task
    exact: priors.Posterior


def rbf_prior(dim: int) -> priors.GP:
    return priors.GP(kernels.RBF(jnp.full(dim, LENGTHSCALE)), NOISE, dim)


def label_range(key: Array, prior: priors.Prior) -> tuple[Array, Array]:
    """The 0.1% and 99.9% quantiles of the labels."""
    edges = heads.Bins.from_prior(key, prior, 2, tails=False, tasks=32768).edges
    return edges[0], edges[-1]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def exam(
    key: Array, prior: priors.Prior, context: tuple[int, int], tasks: int, queries: int
) -> Exam:
    def one(key: Array) -> Exam:
        task = priors.draw(key, prior, context, queries)
        return Exam(task, prior.posterior(task.prompt))

    return jax.lax.map(one, jax.random.split(key, tasks))


def exam_at(key: Array, prior: priors.Prior, n: int, tasks: int, queries: int) -> Exam:
    """An exam whose contexts all have n points. Each n has tasks of its own."""
    return exam(jax.random.fold_in(key, n), prior, (n, n), tasks, queries)


def train(
    key: Array,
    model: icl.Transformer,
    prior: priors.Prior,
    context: tuple[int, int],
    recipe: tuple[str, float],
    budget: Budget,
    report: Report,
    name: str,
) -> tuple[icl.Transformer, int]:
    """Minimises the total variation from the exact posterior. Also returns the seconds taken.

    The recipe is a mode and a learning rate. The mode "theory" trains the steps, the noise and one
    kernel. "learnable" trains every non-zero weight, with a kernel for each layer, and "gains" does
    so with one kernel for all.
    """
    (mode, rate), model = recipe, model.replace(head=heads.Moments(floor=NOISE**2))
    if mode != "theory":
        model = construct.learnable(model, scores=mode == "learnable")
    trainable = [path for path in icl.train.weight_names(model) if path != "head.floor"]
    if mode == "theory":
        trainable = [path for path in trainable if path.split(".")[-1] in _THEORY]
    options = {"context": context, "queries": 4, "loss": "total_variation", "trainable": trainable}
    options["optimizer"] = icl.train.relative_adam(budget.steps, rate)
    return report.train(key, model, prior, budget, f"checkpoints/{name}", **options)


def binned_scores(model: icl.Transformer, edges: Array, exam: Exam) -> dict[str, Array]:
    return scores(predictions(construct.binned(model, edges), exam.tasks.prompt), exam)


@jax.jit
def scores(out: icl.Binned, exam: Exam) -> dict[str, Array]:
    """Scores bins against the exact posterior, truncated to their range as in the paper."""

    def one(out: icl.Binned, exact: Distribution, y: Array) -> dict[str, Array]:
        # A solver that overflowed has no distribution. It counts as wholly wrong.
        broken = ~jnp.isfinite(out.mean)
        found = calibration(out, y) | {
            "tv": jnp.where(broken, 1, analysis.total_variation(exact, out, truncate=True)),
            "bin_tv": jnp.where(broken, 1, analysis.bin_total_variation(exact, out, truncate=True)),
        }
        return {name: jnp.mean(values) for name, values in found.items()}

    return each(one, out, exam.exact, exam.tasks.target)


def calibration(out: Distribution, y: Array) -> dict[str, Array]:
    return {
        "crps": out.crps(y),
        "coverage": analysis.coverage(out, y),
        "interval_width": analysis.interval_width(out),
        "ok": out.ok,
    }
