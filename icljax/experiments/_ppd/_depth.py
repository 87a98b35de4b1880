"""Total variation against depth, bins and head width, for linear and RBF priors."""

import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from icljax import analysis, construct, kernels, priors
from icljax.experiments import _models
from icljax.experiments._ppd import _published as published
from icljax.experiments._ppd import _shared
from icljax.experiments._rows import plot, row, where
from icljax.model import Transformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONTEXTS = {"linear": (128, 512), "rbf": (64, 128)}


@dataclasses.dataclass(frozen=True)
class Config:
    budget: _shared.Budget
    depths: tuple[int, ...] = published.DEPTHS
    bins: tuple[int, ...] = published.BINS
    widths: tuple[int, ...] = (16, 64, 256, 1024, 4096)
    families: tuple[str, ...] = ("rbf", "linear")
    solvers: tuple[str, ...] = ("paper", "ours")
    modes: tuple[str, ...] = ("theory", "learnable")


PRESETS = {
    "smoke": Config(
        _shared.Budget(2, 2, 4), (2,), (256,), (64,), ("rbf",), ("ours",), ("learnable",)
    ),
    "cpu": Config(_shared.Budget(1000, 4, 512)),
    "paper": Config(_shared.Budget(100_000, 128, 8192, checkpoints=True)),
}


def start(family: str, prior: priors.GP, solver: str, depth: int) -> Transformer:
    """The paper's unnormalised Richardson iteration, or the best of ours for the depth."""
    options: dict[str, Any]
    if family == "linear":  # 512 points put the top eigenvalue near 512 × 2/5
        options = {"solver": "momentum", "spectrum": (8, 280)}
        options = options if solver == "ours" else {"solver": "richardson", "spectrum": (100, 280)}
    elif solver == "ours":
        options = {"solver": "momentum" if depth <= 8 else "chebyshev"}
    else:
        options = {"solver": "richardson", "attention": "kernel"}
    return construct.gp(prior.kernel, prior.noise, prior.dim, depth, CONTEXTS[family][1], **options)


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    train_key, test_key, range_key = jax.random.split(key, 3)
    tables: dict[str, list] = {"depth": [], "bins": [], "width": []}
    for family in config.families:
        linear = priors.GP(kernels.Linear([2, 1, 1, 0.4, 0.4]), _shared.NOISE, 5)
        prior, context = linear if family == "linear" else _shared.rbf_prior(2), CONTEXTS[family]
        exam = _shared.exam(test_key, prior, context, config.budget.tasks, 8)
        ends = _shared.label_range(range_key, prior)

        def score(
            model: Transformer,
            bins: int,
            exam: _shared.Exam = exam,
            ends: tuple[jax.Array, jax.Array] = ends,
        ) -> dict:
            binned = construct.binned(model, jnp.linspace(*ends, bins + 1))
            return _shared.scores(_models.predictions(binned, exam.tasks.prompt), exam)

        for solver, mode, depth in itertools.product(config.solvers, config.modes, config.depths):
            # Deep Chebyshev steps start near their best, and a large change makes them diverge.
            rate = (
                0.03
                if solver == "paper"
                else min(0.03, 1 / depth**2 if depth > 8 else 0.15 / depth)
            )
            cheap = solver == "ours" and mode == "learnable" and depth > 8
            model, seconds = _shared.train(
                train_key,
                start(family, prior, solver, depth),
                prior,
                context=context,
                mode="gains" if cheap else mode,
                rate=rate,
                budget=config.budget,
                folder=out / "checkpoints" / f"{family}-{solver}-{mode}-{depth}",
            )
            theirs = published.at(published.DEPTHS, published.BY_DEPTH[family, mode], depth)
            labels = {"family": family, "solver": solver, "mode": mode, "depth": depth}
            labels |= {"seconds": seconds, "published_ln_tv": theirs}
            tables["depth"].append(row(labels, score(model, _shared.BINS)))

        for bins in config.bins:  # with the last model: ours, learnable and deepest
            theirs = published.at(published.BINS, published.BY_BINS[family], bins)
            labels = {"family": family, "bins": bins, "published_ln_tv": theirs}
            tables["bins"].append(row(labels, score(model, bins)))
        for width in config.widths:
            network = construct.binned(
                model, jnp.linspace(*ends, _shared.BINS + 1), width, max_variance=1.05
            )
            tables["width"].append(row({"family": family, "width": width}, _terms(network, exam)))
    return tables


@jax.jit
def _terms(model: Transformer, exam: _shared.Exam) -> dict:
    terms = jax.lax.map(
        lambda e: analysis.total_variation_terms(e.exact, model, e.tasks.prompt), exam
    )
    return {name: values.mean(axis=1) for name, values in terms._asdict().items()}


def draw(tables: dict, figure: "Figure") -> None:
    rbf, linear, bins, width = figure.subplots(1, 4)
    for axes, family in ((rbf, "rbf"), (linear, "linear")):
        for mode, style in (("theory", "k:"), ("learnable", "k--")):
            values = np.exp(published.BY_DEPTH[family, mode])
            axes.plot(published.DEPTHS, values, style, label=f"published, {mode}")
        plot(axes, where(tables["depth"], family=family), "depth", "tv", "solver", "mode")
        axes.set_title(family)
    for family, style in (("rbf", "k--"), ("linear", "k:")):
        bins.plot(
            published.BINS, np.exp(published.BY_BINS[family]), style, label=f"published, {family}"
        )
    plot(bins, tables["bins"], "bins", "tv", "family")
    for term in analysis.TotalVariationTerms._fields:
        plot(width, where(tables["width"], family="rbf"), "width", term)
    width.set(ylabel="tv", title="rbf, with a ReLU head")
