"""The shipped wavelet model under shifts of growing size, with the split of its risk."""

import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from jaxtyping import PRNGKeyArray

from icljax import analysis, priors, storage
from icljax.experiments._adapt import _shared
from icljax.experiments._rows import Row, plot, row, where

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TERMS = ("risk_bound", "distance_bound", "risk", "posterior_risk", "bayes_risk", "distance")


@dataclasses.dataclass(frozen=True)
class Config:
    """Every κ is tried at the middle size, and `headline` at every size."""

    tasks: int
    shifts: tuple[float, ...] = (0, 1, 10, 100, 1000)
    headline: float = 10
    sizes: tuple[int, ...] = (16, 64, 256)
    smoothness: tuple[float, ...] = _shared.SMOOTHNESS
    levels: int = 9


PRESETS = {
    "smoke": Config(8, (0, 10), 10, (16,), (3,), 2),
    "cpu": Config(256),
    "paper": Config(8192, (0, 1, 3, 10, 30, 100, 300, 1000), sizes=(16, 32, 64, 128, 256)),
}


def run(key: PRNGKeyArray, config: Config, out: Path) -> dict:
    model, prior = storage.pretrained("besov-d1"), _shared.besov_mixture(config.levels)
    rows: list[Row] = []
    for n, beta in itertools.product(config.sizes, config.smoothness):
        level = _shared.SMOOTHNESS.index(beta)
        every = n == config.sizes[len(config.sizes) // 2]
        for kappa in config.shifts if every else (config.headline,):
            test = priors.shifted(prior.priors[level], kappa)
            found = analysis.risk_decomposition(
                jax.random.fold_in(key, level),
                model,
                train=prior,
                test=test,
                tasks=config.tasks,
                context=n,
            )
            values = {name: getattr(found, name).values for name in (*TERMS, "ok")}
            values["ratio"] = (found.risk / found.posterior_risk).values
            labels = {"smoothness": beta, "n": n, "kappa": kappa}
            labels["chi_square_from_mixture"] = round(float(found.chi_square), 2)
            rows.append(row(labels, values))
    return {"risk": rows}


def draw(tables: dict, figure: "Figure") -> None:
    n = where(tables["risk"], kappa=0)[0]["n"]
    for axes, beta in zip(figure.subplots(1, 4, sharey=True), _shared.SMOOTHNESS, strict=True):
        rows = [r | {"1 + κ": 1 + r["kappa"]} for r in where(tables["risk"], smoothness=beta, n=n)]
        for term in TERMS if rows else ():
            plot(axes, rows, "1 + κ", term, linestyle=":" if "bound" in term else "-")
        axes.set(title=f"β = {beta}, n = {n}", ylabel="risk")
