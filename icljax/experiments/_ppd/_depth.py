"""Total variation against depth, bins and head width, for linear and RBF priors."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis, construct, kernels, priors
from icljax.experiments._figures import plot
from icljax.experiments._ppd import _published as published
from icljax.experiments._ppd import _shared
from icljax.experiments._ppd._shared import Exam
from icljax.experiments._report import Report, where
from icljax.experiments._tasks import each

CONTEXTS = {"linear": (128, 512), "rbf": (64, 128)}


class Config(_shared.Config):
    depths: tuple[int, ...] = published.DEPTHS
    bins: tuple[int, ...] = published.BINS
    widths: tuple[int, ...] = (16, 64, 256, 1024, 4096)
    families: tuple[str, ...] = ("rbf", "linear")
    solvers: tuple[str, ...] = ("paper", "ours")
    modes: tuple[str, ...] = ("theory", "learnable")


PRESETS = {
    "smoke": Config(2, 2, 4, (2,), (256,), (64,), ("rbf",), ("ours",), ("learnable",)),
    "cpu": Config(1000, 4, 512),
    "paper": Config(100_000, 128, 8192, checkpoints=True),
}


def start(family: str, prior: priors.GP, solver: str, depth: int) -> icl.Transformer:
    """The paper's unnormalised Richardson iteration, or the best of ours for the depth."""
    options: dict
    if family == "linear":  # 512 points put the top eigenvalue near 512 × 2/5
        options = {"solver": "momentum", "spectrum": (8, 280)}
        options = options if solver == "ours" else {"solver": "richardson", "spectrum": (100, 280)}
    elif solver == "ours":
        options = {"solver": "momentum" if depth <= 8 else "chebyshev"}
    else:
        options = {"solver": "richardson", "attention": "kernel"}
    return construct.gp(prior.kernel, prior.noise, prior.dim, depth, CONTEXTS[family][1], **options)


def recipe(solver: str, mode: str, depth: int) -> tuple[str, float]:
    """What trains, and at which learning rate."""
    if solver == "paper":
        return mode, 0.03
    if depth <= 8:
        return mode, min(0.03, 0.15 / depth)
    # Deep Chebyshev steps start near their best, and a large change makes them diverge.
    return "gains" if mode == "learnable" else mode, 1 / depth**2


def run(key: Array, config: Config, report: Report) -> None:
    train_key, test_key, range_key = jax.random.split(key, 3)
    for family in config.families:
        linear = priors.GP(kernels.Linear([2, 1, 1, 0.4, 0.4]), _shared.NOISE, 5)
        prior, context = linear if family == "linear" else _shared.rbf_prior(2), CONTEXTS[family]
        exam = _shared.exam(test_key, prior, context, config.tasks, 8)
        ends = _shared.label_range(range_key, prior)
        edges = jnp.linspace(*ends, _shared.BINS + 1)
        for solver, mode, depth in itertools.product(config.solvers, config.modes, config.depths):
            model, plan = start(family, prior, solver, depth), recipe(solver, mode, depth)
            name = f"{family}-{solver}-{mode}-{depth}"
            model, seconds = _shared.train(
                train_key, model, prior, context, plan, config, report, name
            )
            theirs = published.at(published.DEPTHS, published.BY_DEPTH[family, mode], depth)
            labels = {"family": family, "solver": solver, "mode": mode, "depth": depth}
            labels |= {"seconds": seconds, "published_ln_tv": theirs}
            report.add("depth", labels, _shared.binned_scores(model, edges, exam))

        for bins in config.bins:  # with the last model: ours, learnable and deepest
            theirs = published.at(published.BINS, published.BY_BINS[family], bins)
            scores = _shared.binned_scores(model, jnp.linspace(*ends, bins + 1), exam)
            report.add("bins", {"family": family, "bins": bins, "published_ln_tv": theirs}, scores)
        for width in config.widths:
            network = construct.binned(model, edges, width, max_variance=1.05)
            report.add("width", {"family": family, "width": width}, _terms(network, exam))


@jax.jit
def _terms(model: icl.Transformer, exam: Exam) -> dict:
    terms = each(lambda e: analysis.total_variation_terms(e.exact, model, e.tasks.prompt), exam)
    return {name: values.mean(axis=1) for name, values in terms._asdict().items()}


def draw(tables: dict, figure: Figure) -> None:
    rbf, linear, bins, width = figure.subplots(1, 4)
    for axes, family in ((rbf, "rbf"), (linear, "linear")):
        for mode, style in (("theory", "k:"), ("learnable", "k--")):
            values = np.exp(published.BY_DEPTH[family, mode])
            axes.plot(published.DEPTHS, values, style, label=f"published, {mode}")
        plot(axes, where(tables["depth"], family=family), "depth", "tv", "solver", "mode")
        axes.set_title(family)
    for family, style in (("rbf", "k--"), ("linear", "k:")):
        values = np.exp(published.BY_BINS[family])
        bins.plot(published.BINS, values, style, label=f"published, {family}")
    plot(bins, tables["bins"], "bins", "tv", "family")
    for term in ("solver", "tail", "bins", "head", "total"):
        plot(width, where(tables["width"], family="rbf"), "width", term)
    width.set(ylabel="tv", title="rbf, with a ReLU head")
