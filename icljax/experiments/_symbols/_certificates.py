"""How tight the five certificates are, against the vocabulary, n and the ridge."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from icljax import symbols
from icljax.experiments._figures import plot
from icljax.experiments._report import Report, Row, Settings, rounded, where
from icljax.symbols import NAMES, checked, generator, order_statistic
from icljax.symbols import draw as draw_strings

TASK, TEST, FAILURE = symbols.equality(), ("ABA", "xyx"), 0.1
CENTER: Row = {"vocabulary": 100, "n": 64, "ridge": 0.03}


class Config(Settings):
    """Each sweep keeps the other two settings at the centre."""

    draws: int
    vocabulary: tuple[int, ...] = (10, 30, 100, 1000, 10000)
    n: tuple[int, ...] = (8, 16, 64, 256)
    ridge: tuple[float, ...] = (1e-4, 1e-3, 0.03, 0.1, 1)
    instances: int = 10_000


PRESETS = {"smoke": Config(30, (1000,), (), (), 4), "cpu": Config(200), "paper": Config(5000)}


def run(key: Array, config: Config, report: Report) -> None:
    sweep_key, random_key = jax.random.split(key)
    for sweep in CENTER:
        for value in getattr(config, sweep):
            _measure(sweep_key, config.draws, {"sweep": sweep} | CENTER | {sweep: value}, report)
    _stress(random_key, config.instances, report)


def _measure(key: Array, draws: int, labels: Row, report: Report) -> None:
    law, n, ridge = symbols.Substitution(labels["vocabulary"]), labels["n"], labels["ridge"]
    sets = (symbols.sample(k, TASK, n, law) for k in jax.random.split(key, draws))
    found = [symbols.certify(TASK, train, TEST, ridge) for train in sets]
    margin, errors = found[0].margin, np.array([abs(c.score - c.ideal) for c in found])
    costs = np.array([list(c.costs.values()) for c in found])
    for name, cost in zip(NAMES, costs.T, strict=True):
        scores = {"certified": cost < margin, "log10_slack": np.log10(cost / errors)}
        report.add("certificates", labels | {"certificate": name}, scores)
    rank, _ = order_statistic(draws, FAILURE, 0.95)
    low, high = symbols.a_priori_interval(
        TASK, n, TEST[0], ridge, diversity=law.diversity(TASK), failure=FAILURE
    )
    bounds = {
        "margin": margin,
        "observed": np.quantile(errors, 1 - FAILURE),
        "sampled": np.sort(costs.min(axis=1))[rank - 1],
        "a_priori": max(abs(low - margin), abs(high - margin)),
    }
    shares = {"right": [c.score > 0 for c in found]}
    shares["within_a_priori"] = [low <= c.score <= high for c in found]
    shares["decided"] = [c.verdict != "undecided" for c in found]
    report.add("quantiles", labels | {name: rounded(b, 3) for name, b in bounds.items()}, shares)


def random_instance(rng: np.random.Generator) -> tuple[dict, dict, tuple, float, Callable]:
    """Arguments for `certify`: up to four templates with literals, and a test that may collide."""
    length, size = int(rng.integers(2, 4)), int(rng.choice([5, 8, 20, 100]))
    labels: dict = {}
    for _ in range(rng.integers(2, 5)):
        template = "".join(rng.choice(list("ABCpq"), length, p=[0.35, 0.3, 0.15, 0.1, 0.1]))
        with contextlib.suppress(ValueError):  # it contradicts an earlier one
            labels = checked(labels | {template: int(rng.choice([1, -1]))})
    alphabet = rng.permutation(np.array(["p", "q", *range(size - 2)], object))
    law = symbols.Substitution(alphabet, zipf=float(rng.choice([0, 1.2])))
    train = draw_strings(rng, labels, int(rng.integers(4, 81)), law)
    template = list(labels)[rng.integers(len(labels))]
    (text,) = (law if rng.random() < 0.5 else law.fresh(3))._draw(rng, template, 1)
    kernel = symbols.FrozenKernel(rng.choice([0.5, 1]), 1, *rng.integers(2, size=2))
    return labels, train, (template, text), 10 ** rng.uniform(-4, 0), kernel


def _stress(key: Array, instances: int, report: Report) -> None:
    rng = generator(key)
    found = [symbols.certify(*random_instance(rng)) for _ in range(instances)]
    scores = np.array([c.score for c in found])
    for name in NAMES:
        low, high = np.transpose([c.intervals[name] for c in found])
        labels: Row = {"certificate": name, "instances": instances}
        labels["violations"] = int(np.sum(~((low <= scores) & (scores <= high))))
        used = np.abs(2 * scores - low - high) / (high - low)
        labels["most_of_radius_used"] = rounded(used.max(), 3)
        report.add("random", labels, {"sign_decided": (low > 0) | (high < 0)})


def draw(tables: dict, figure: Figure) -> None:
    figure.set_figheight(6)
    for (top, bottom), sweep in zip(figure.subplots(2, 3).T, CENTER, strict=True):
        for axes, score in ((top, "certified"), (bottom, "log10_slack")):
            if rows := where(tables["certificates"], sweep=sweep):
                plot(axes, rows, sweep, score, "certificate", log=False)
        top.set_ylabel("share certified")
        bottom.set_ylabel("log₁₀ of cost over error")
