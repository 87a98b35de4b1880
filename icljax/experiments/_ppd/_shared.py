"""The setting, training and scoring that the posterior predictive experiments share."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax import analysis, construct, heads, kernels, priors
from icljax.analysis import Distribution
from icljax.distributions import Binned
from icljax.model import Transformer
from icljax.priors import draw
from icljax.prompt import Task
from icljax.train import pretrain, relative_adam, weight_names

NOISE, LENGTHSCALE, BINS = 0.2, 0.8, 256
_THEORY = ("step_size", "momentum", "noise_variance", "lengthscale", "variance")


@dataclasses.dataclass(frozen=True)
class Budget:
    """For each model: training steps of `batch_size` tasks, then `tasks` fresh ones to score."""

    steps: int
    batch_size: int
    tasks: int
    checkpoints: bool = False


class Exam(NamedTuple):
    """Evaluation tasks with their exact posteriors, on which every model is scored."""

    tasks: Task
    exact: priors.Posterior


def rbf_prior(dim: int) -> priors.GP:
    return priors.GP(kernels.RBF(jnp.full(dim, LENGTHSCALE)), NOISE, dim)


def label_range(key: PRNGKeyArray, prior: priors.Prior) -> tuple[Array, Array]:
    """The 0.1% and 99.9% quantiles of the labels."""
    edges = heads.Bins.from_prior(key, prior, 2, tails=False, tasks=32768).edges
    return edges[0], edges[-1]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def exam(
    key: PRNGKeyArray, prior: priors.Prior, context: tuple[int, int], tasks: int, queries: int
) -> Exam:
    def one(key: PRNGKeyArray) -> Exam:
        task = draw(key, prior, context, queries)
        return Exam(task, prior.posterior(task.prompt))

    return jax.lax.map(one, jax.random.split(key, tasks))


def train(
    key: PRNGKeyArray,
    model: Transformer,
    prior: priors.Prior,
    context: tuple[int, int],
    mode: str,
    rate: float,
    budget: Budget,
    folder: Path,
) -> tuple[Transformer, int]:
    """Minimises the total variation from the exact posterior. Also returns the seconds taken.

    "theory" trains the steps, the noise and one kernel. "learnable" trains every non-zero
    weight, with a kernel for each layer, and "gains" does so with one kernel for all.
    """
    start, model = time.monotonic(), model.replace(head=heads.Moments(floor=NOISE**2))
    if mode != "theory":
        model = construct.learnable(model, scores=mode == "learnable")
    trainable = [name for name in weight_names(model) if name != "head.floor"]
    if mode == "theory":
        trainable = [name for name in trainable if name.split(".")[-1] in _THEORY]
    run = pretrain(
        key,
        model,
        prior,
        steps=budget.steps,
        batch_size=budget.batch_size,
        context=context,
        queries=4,
        optimizer=relative_adam(budget.steps, rate),
        loss="total_variation",
        trainable=trainable,
        checkpoint_dir=folder if budget.checkpoints else None,
    )
    return run.model, round(time.monotonic() - start)


@jax.jit
def scores(out: Binned, exam: Exam) -> dict[str, Array]:
    """Of bins without tails, against the exact posterior truncated to them, as in the paper."""

    def one(arguments: tuple) -> dict[str, Array]:
        out, exact, y = arguments
        # A solver that overflowed has no distribution. It counts as wholly wrong.
        broken = ~jnp.isfinite(out.mean)
        found = calibration(out, y) | {
            "tv": jnp.where(broken, 1, analysis.total_variation(exact, out, truncate=True)),
            "bin_tv": jnp.where(broken, 1, analysis.bin_total_variation(exact, out, truncate=True)),
        }
        return {name: jnp.mean(values) for name, values in found.items()}

    return jax.lax.map(one, (out, exam.exact, exam.tasks.target))


def calibration(out: Distribution, y: Array) -> dict[str, Array]:
    return {
        "crps": out.crps(y),
        "coverage": analysis.coverage(out, y),
        "interval_width": analysis.interval_width(out),
        "ok": out.ok,
    }
