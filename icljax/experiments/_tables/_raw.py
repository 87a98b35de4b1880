"""The four estimators on tables as they come, beside boosted trees, a linear model and the mean."""

import warnings
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure

from icljax.experiments._figures import panels
from icljax.experiments._report import Report, Settings, distinct, where
from icljax.experiments._tasks import r_table

if TYPE_CHECKING:
    import pandas as pd
    from sklearn.base import BaseEstimator

# Each table's label. The estimators were developed on the first eight, and never on the others.
DEVELOPMENT = {
    "mosaicData/Births78": "births",
    "ggplot2/mpg": "hwy",
    "ISLR/Hitters": "Salary",
    "mosaicData/Gestation": "wt",
    "carData/TitanicSurvival": "survived",
    "Stat2Data/Hawks": "Species",
    "modeldata/attrition": "Attrition",
    "medicaldata/strep_tb": "improved",
}
HELD_OUT = {
    "modeldata/ames": "Sale_Price",
    "mosaicData/Weather": "avg_humidity",
    "openintro/ncbirths": "weight",
    "openintro/fastfood": "calories",
    "modeldata/credit_data": "Status",
    "mosaicData/HELPrct": "homeless",
    "Stat2Data/SuicideChina": "Died",
    "modeldata/mlc_churn": "churn",
}
RIVALS = "boosting", "linear"


class Config(Settings):
    """Each table is cut to a sample of `rows`. The trees choose among the `leaves` and `rates`."""

    rows: int
    folds: int
    tables: tuple[str, ...] = (*DEVELOPMENT, *HELD_OUT)
    leaves: tuple[int, ...] = (5, 20)  # the fewest rows in one
    rates: tuple[float, ...] = (0.03, 0.1)


PRESETS = {
    "smoke": Config(64, 2, ("carData/TitanicSurvival",), (5,), (0.1,)),
    "cpu": Config(340, 4),
    "paper": Config(5000, 10),
}


def load(name: str, rows: int, seed: int) -> tuple["pd.DataFrame", np.ndarray]:
    """A sample of the rows whose label is known, with every other column as it is."""
    label = (DEVELOPMENT | HELD_OUT)[name]
    table = r_table(*name.split("/")).dropna(subset=label).sample(frac=1, random_state=seed)[:rows]
    return table.drop(columns=label), table[label].to_numpy()


def methods(config: Config, classifies: bool) -> dict[str, "BaseEstimator"]:
    """Ours get the table as it is. The rivals get pipelines, and tune on their training rows."""
    from sklearn import compose, dummy, ensemble, impute, linear_model, model_selection, pipeline
    from sklearn import preprocessing as pre

    import icljax.sklearn as ours

    numbers = compose.make_column_selector(dtype_include=["number", "bool"])

    def tuned(encoder: "BaseEstimator", model: "BaseEstimator", **grid: object) -> "BaseEstimator":
        scoring = "neg_log_loss" if classifies else "neg_mean_squared_error"
        search = model_selection.GridSearchCV(model, grid, scoring=scoring, cv=3)
        return pipeline.make_pipeline(pre.FunctionTransformer(_with_days), encoder, search)

    filled = pipeline.make_pipeline(impute.SimpleImputer(add_indicator=True), pre.StandardScaler())
    one_hot = pre.OneHotEncoder(handle_unknown="ignore", min_frequency=2, sparse_output=False)
    dense = compose.make_column_transformer((filled, numbers), remainder=one_hot)
    codes = pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    codes.set_params(min_frequency=2, max_categories=250)
    typed = pre.FunctionTransformer(lambda table: table.astype("category"))
    native = compose.make_column_transformer(
        ("passthrough", numbers), remainder=pipeline.make_pipeline(codes, typed)
    ).set_output(transform="pandas")
    trees = {"min_samples_leaf": config.leaves, "learning_rate": config.rates}
    penalties = np.logspace(-2, 4, 13)
    if classifies:
        return {
            "baseline": dummy.DummyClassifier(),
            "boosting": tuned(native, ensemble.HistGradientBoostingClassifier(), **trees),
            "linear": tuned(dense, linear_model.LogisticRegression(max_iter=500), C=1 / penalties),
            "PretrainedClassifier": ours.PretrainedClassifier(),
        }
    return {
        "baseline": dummy.DummyRegressor(),
        "boosting": tuned(native, ensemble.HistGradientBoostingRegressor(), **trees),
        "linear": tuned(dense, linear_model.Ridge(), alpha=penalties),
        "GPRegressor": ours.GPRegressor(),
        "LocalPolynomialRegressor": ours.LocalPolynomialRegressor(),
        "PretrainedRegressor": ours.PretrainedRegressor(),
    }


def run(key: Array, config: Config, report: Report) -> None:
    from sklearn.model_selection import KFold, cross_val_predict
    from threadpoolctl import threadpool_limits

    seed, folds = int(jax.random.randint(key, (), 0, 2**30)), KFold(config.folds)
    for name in config.tables:
        x, y = load(name, config.rows, seed)
        classifies, losses = y.dtype.kind not in "if", {}
        for method, estimator in methods(config, classifies).items():
            # Warnings are of outlying rows and weak fits. OpenMP's threads stall on a busy machine.
            with warnings.catch_warnings(action="ignore"), threadpool_limits(1, "openmp"):
                found = cross_val_predict(estimator, x, y, cv=folds)
            losses[method] = 1.0 * (found != y) if classifies else (found - y) ** 2 / y.var()
        labels = {"table": name, "held_out": name in HELD_OUT, "classes": classifies}
        for method, loss in losses.items():
            gaps = {f"less_{other}": loss - losses[other] for other in ("baseline", *RIVALS)}
            report.add("losses", labels | {"method": method}, {"loss": loss} | gaps)


def _with_days(table: "pd.DataFrame") -> "pd.DataFrame":
    """Dates become days, and a gap in other text becomes a category."""
    import pandas as pd

    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        dates = pd.to_datetime(table[name], format="%Y-%m-%d", errors="coerce")
        text = table[name].fillna("missing").astype(str)
        table[name] = (dates - pd.Timestamp(0)).dt.days if dates.notna().any() else text
    return table


def draw(tables: dict, figure: Figure) -> None:
    for axes, classifies in panels(figure, (False, True), sharey=False):
        rows = where(tables["losses"], classes=classifies)
        for method in distinct(rows, "method"):
            own = where(rows, method=method)
            marker = "x" if method in ("baseline", *RIVALS) else "o"
            losses = [row["loss"]["mean"] for row in own]
            axes.plot(losses, distinct(own, "table"), marker, label=method)
        axes.set_xlabel("error rate" if classifies else "squared error over y's variance")
        if rows:
            axes.legend(fontsize=7)
