"""The shipped classifier on real tables, beside logistic regression, neighbours and a forest."""

import warnings
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis
from icljax.experiments._classes import _real
from icljax.experiments._figures import panels
from icljax.experiments._report import Report, Settings, distinct

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

OURS, BASELINE = "tabular-d16", "logistic"
_FLOOR = 1e-3  # added to every probability, since a probability of 0 makes a log loss infinite


class Config(Settings):
    """Each repeat draws its own rows and folds."""

    repeats: int
    tables: tuple[str, ...] = tuple(_real.TEST)
    rows: int = 200
    folds: int = 5
    trees: int = 300


PRESETS = {
    "smoke": Config(1, ("kyphosis", "diabetes"), 64, 2, 10),
    "cpu": Config(2),
    "paper": Config(20),
}


def methods(config: Config) -> dict[str, "BaseEstimator"]:
    """The tuned ones choose by log loss on folds of their own training rows."""
    from sklearn import ensemble, linear_model, model_selection, neighbors, pipeline, preprocessing

    from icljax.sklearn import PretrainedClassifier

    def standardised(estimator: "BaseEstimator", **grid: object) -> "BaseEstimator":
        if grid:
            folds = model_selection.KFold(4, shuffle=True, random_state=0)
            estimator = model_selection.GridSearchCV(estimator, grid, scoring=_fit_score, cv=folds)
        return pipeline.make_pipeline(preprocessing.StandardScaler(), estimator)

    logistic = linear_model.LogisticRegression(max_iter=2000)
    nearest = neighbors.KNeighborsClassifier(weights="distance")
    return {
        OURS: PretrainedClassifier(),
        BASELINE: standardised(logistic),
        "tuned logistic": standardised(logistic, C=np.logspace(-2, 2, 9)),
        "neighbours": standardised(nearest, n_neighbors=[3, 5, 9, 15, 23]),
        "forest": ensemble.RandomForestClassifier(config.trees, random_state=0),
    }


def held_out(method: "BaseEstimator", x: np.ndarray, y: np.ndarray, folds: int) -> np.ndarray:
    """Each row's probabilities, from a fit to the other folds."""
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    with warnings.catch_warnings(action="ignore"):  # of rare classes, and of outlying rows
        found = cross_val_predict(method, x, y, cv=StratifiedKFold(folds), method="predict_proba")
    return (found + _FLOOR) / (1 + _FLOOR * found.shape[1])


def run(key: Array, config: Config, report: Report) -> None:
    seeds = jax.random.randint(key, (config.repeats,), 0, 2**30).tolist()
    estimators = methods(config)
    scores: dict[str, list] = {name: [] for name in estimators}
    pooled: dict[str, list] = {name: [] for name in estimators}
    labels = []
    for table in config.tables:
        samples = [_real.load(table, config.rows, seed) for seed in seeds]
        labels.append(y := np.concatenate([y for _, y in samples]))
        for name, method in estimators.items():
            found = [held_out(method, *rows, config.folds) for rows in samples]
            p = np.vstack([np.pad(p, ((0, 0), (0, 10 - p.shape[1]))) for p in found])
            pooled[name].append(p)
            scores[name].append([np.mean(p.argmax(1) == y), -np.log(p[range(len(y)), y]).mean()])
        shape = {"columns": samples[0][0].shape[1], "classes": int(y.max()) + 1}
        cells = {name: np.round(found[-1], 4).tolist() for name, found in scores.items()}
        report.add("tables", {"table": table, "rows": len(y) // len(seeds)} | shape | cells)

    figure, y = Figure(figsize=(4.5, 4.5), layout="constrained"), np.concatenate(labels)
    axes = figure.subplots()
    for name in estimators:
        accuracy, loss = np.transpose(scores[name])
        gain, excess = np.transpose(scores[name]) - np.transpose(scores[BASELINE])
        together = icl.Categorical(jnp.log(np.vstack(pooled[name])))
        error = {"calibration_error": round(float(analysis.reliability(together, y).error), 4)}
        means = {"accuracy": accuracy, "log_loss": loss, "gain": gain, "excess_loss": excess}
        report.add("methods", {"method": name} | error, means)
        if name in (OURS, BASELINE, "forest"):
            icl.plot.reliability(together, y, name, axes).legend()
    figure.savefig(report.folder / "reliability.png", dpi=90)


def _fit_score(estimator: "BaseEstimator", x: np.ndarray, y: np.ndarray) -> float:
    """Minus the log loss, also where a fold lacks a class."""
    right = (estimator.predict_proba(x) * (estimator.classes_ == y[:, None])).sum(axis=1)
    return np.log(right + _FLOOR).mean()


def draw(tables: dict, figure: Figure) -> None:
    rows, names = tables["tables"], distinct(tables["tables"], "table")
    for index, (axes, name) in enumerate(panels(figure, ("accuracy", "log loss"))):
        for method in (r["method"] for r in tables["methods"] if r["method"] != BASELINE):
            gaps = [r[method][index] - r[BASELINE][index] for r in rows]
            axes.plot(gaps, names, "o" if method == OURS else "x", label=method)
        axes.axvline(0, color="0.7", linewidth=0.8)
        axes.set_xlabel(f"{name}, less that of logistic regression")
    axes.legend(fontsize=7)
