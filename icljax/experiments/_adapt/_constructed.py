"""The untrained model that `construct.from_prior` builds: its scores, and its size."""

import numpy as np
from matplotlib.axes import Axes

import icljax as icl
from icljax.analysis import Estimate
from icljax.experiments._adapt._scores import risk
from icljax.experiments._adapt._shared import Training
from icljax.experiments._figures import plot
from icljax.experiments._report import Report, Row, rounded
from icljax.experiments._tasks import QUERIES, means, predictions, some

NAME, ORACLE, TOLERANCE = "constructed", "mixture oracle", 1e-2
_CHECKED = 8  # `ok` factorises each component's matrix, so it is read on only so many tasks

Risks = dict[str, Estimate]


def add(
    report: Report,
    labels: Row,
    model: icl.Transformer,
    prompts: icl.Prompt,
    oracle: icl.GaussianMixture,
    best: icl.priors.Posterior,
) -> Risks:
    """Adds a row for the model and the oracle that it should equal, and returns their risks.

    `excess` is the ratio of the two risks, less 1. A ratio's own digits would round that away.
    """
    checked = predictions(model, some(prompts, slice(_CHECKED)))
    fit = np.asarray(checked.mean)
    if len(prompts.y) > _CHECKED:
        fit = np.vstack([fit, means(model, some(prompts, slice(_CHECKED, None)))])
    ours, least = risk(fit, best), risk(oracle.mean, best)
    labels = labels | {"tasks": len(fit), "largest_gap": rounded(abs(fit - oracle.mean).max(), 2)}
    scores = {"risk": ours, "oracle_risk": least, "excess": ours / least - 1}
    report.add(NAME, labels, scores | {"ok": np.asarray(checked.ok).mean(axis=1)})
    return {ORACLE: least, NAME: ours}


def add_slopes(report: Report, labels: Row, curve: dict[int, Risks]) -> None:
    """Adds the oracle's slope and the model's, over the tasks that were scored at every length."""
    tasks = min((len(found[NAME].values) for found in curve.values()), default=0)
    for name in (ORACLE, NAME):
        risks = {n: found[name].values[:tasks] for n, found in curve.items()}
        report.add_slope("constructed_slope", labels | {"tasks": tasks, "method": name}, risks)


def add_sizes(
    report: Report, model: icl.Transformer, components: int, plan: Training, lengths: tuple
) -> None:
    """Adds the shapes of this model and a trained one, and their layers' GFLOP for one prompt.

    The counts leave out the embedding, and the constructed model's first and last layers.
    """
    for n in lengths:
        flops = 2 * (model.depth - 2) * components * n**2 * (n + QUERIES)
        shape = {"method": NAME, "depth": model.depth, "width": model.registers.width}
        report.add("size", shape | {"n": n, "gflop": flops / 1e9})
    for n in (n for n in lengths if n <= plan.bands[-1][1]):
        each_token = plan.width * (plan.width + n + plan.hidden)
        flops = 4 * plan.depth * ((n + QUERIES) * each_token + n * plan.width**2)
        shape = {"method": "transformer", "depth": plan.depth, "width": plan.width}
        report.add("size", shape | {"n": n, "gflop": flops / 1e9})


def mark(axes: Axes, rows: list[Row], x: str = "n") -> None:
    """Draws the model's risk as crosses, since a line would hide the oracle's."""
    plot(axes, rows, x, "risk", label=NAME, color="k", marker="x", markersize=6, linestyle="")
