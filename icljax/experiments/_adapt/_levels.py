"""Compares models that are never told a task's level with oracles that know or assume one.

The prior is a mixture with one part for each level, such as a smoothness. A part may itself be a
mixture over frames, which are the sets of axes that a function can depend on.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax.experiments._adapt import _constructed, _scores
from icljax.experiments._adapt._shared import Training
from icljax.experiments._figures import panels, plot
from icljax.experiments._report import Report, Row, Settings, where
from icljax.experiments._tasks import component, means, posteriors, some


class Config(Settings):
    """Past the trained model's lengths, the constructed one meets only the first `long_tasks`."""

    training: Training
    tasks: int
    sizes: tuple[int, ...]
    cycles: int
    grid: _scores.Grid
    slope_from: int = 0
    long_tasks: int | None = None
    tolerance: float = _constructed.TOLERANCE


class Level(NamedTuple):
    """One part of the prior, and its test tasks.

    Attributes:
        name: What the tables call it, as in "assumes 0.5".
        labels: What its rows have in common.
        theory: The slopes that theory gives its risk.
        prompts: At the longest length. A shorter prompt is the start of one of these.
        true: The component of the prior's posterior that drew each prompt.
    """

    name: str
    labels: Row
    theory: Row
    prompts: icl.Prompt
    true: np.ndarray


def compare(
    report: Report,
    config: Config,
    prior: icl.priors.Mixture,
    trained: icl.Transformer,
    levels: Sequence[Level],
    frames: int = 1,
) -> None:
    """Scores the trained model, a constructed one, the oracles and a local polynomial."""
    built = icl.construct.from_prior(prior, max(config.sizes), tolerance=config.tolerance)
    _constructed.add_sizes(report, built, frames * len(levels), config.training, config.sizes)
    for level in levels:
        curves: dict[str, dict] = {}
        built_curve = {}
        for n in config.sizes:
            prompts = level.prompts.replace(x=level.prompts.x[:, :n], y=level.prompts.y[:, :n])
            labels, oracle = level.labels | {"n": n}, posteriors(prior, prompts)
            best, fits = component(oracle, level.true[:, None]), {_constructed.ORACLE: oracle.mean}
            if frames > 1:
                fits["known level and frame"] = best.mean
            for index, other in enumerate(levels):
                name = "known level" if other is level else f"assumes {other.name}"
                fits[name] = _among(oracle, slice(frames * index, frames * (index + 1)))
            if within := n <= config.training.bands[-1][1]:
                fits["transformer"] = means(trained, prompts)
                fits["local polynomial"] = _scores.cross_validated(config.grid, prompts)

            on_truth = oracle.weights[np.arange(config.tasks), 0, level.true]
            report.add("weight", labels, {"on_truth": on_truth})
            risks = {name: _scores.risk(fit, best) for name, fit in fits.items()}
            for name, risk in risks.items():
                scores = {"risk": risk, "ratio": risk / risks[_constructed.ORACLE]}
                report.add("risk", labels | {"method": name}, scores)
            batch = some((prompts, oracle, best), slice(None if within else config.long_tasks))
            built_risks = _constructed.add(report, labels, built, *batch)
            if n >= config.slope_from:
                built_curve[n] = built_risks
                for name, risk in risks.items():
                    curves.setdefault(name, {})[n] = risk
        for name, curve in curves.items():
            report.add_slope("slope", level.labels | level.theory | {"method": name}, curve)
        _constructed.add_slopes(report, level.labels, built_curve)


def _among(oracle: icl.GaussianMixture, components: slice) -> Array:
    """The posterior mean of an oracle who is told that the component is one of these."""
    weights = jax.nn.softmax(oracle.logits[..., components])
    return jnp.sum(weights * oracle.means[..., components], axis=-1)


def draw(tables: dict, figure: Figure, levels: Sequence[Row], title: str) -> None:
    """Draws a panel for each level's labels, which also fill in the title."""
    for axes, labels in panels(figure, levels):
        rows = where(tables["risk"], **labels)
        wrong = [row for row in rows if row["method"].startswith("assumes")]
        plot(axes, wrong, "n", "risk", "method", color="0.8", marker="", label=None)
        plot(axes, [row for row in rows if row not in wrong], "n", "risk", "method")
        _constructed.mark(axes, where(tables["constructed"], **labels))
        axes.set_title(f"{title.format(**labels)}; wrong levels in grey")
