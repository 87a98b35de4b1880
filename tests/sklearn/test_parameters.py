"""A kernel's fields are parameters of `GPRegressor`, as scikit-learn's own kernels' are."""

import numpy as np
import parts
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

from icljax.kernels import RBF, Matern, Periodic
from icljax.sklearn import GPRegressor


def test_a_field_is_set_on_a_new_kernel():
    regressor = GPRegressor(kernel := RBF(3.0, 5.0))
    assert regressor.set_params(kernel__lengthscale=2, depth=8) is regressor
    found = regressor.get_params()
    assert [found[name] for name in ("kernel__lengthscale", "kernel__amplitude", "depth")] == [
        2,
        5,
        8,
    ]
    assert kernel.lengthscale == 3
    assert "kernel__lengthscale" not in regressor.get_params(deep=False)


def test_sums_products_and_kernels_of_ones_own():
    regressor = GPRegressor(RBF() + Periodic() * parts.Polynomial())
    regressor.set_params(
        kernel__first__nu=1.5,
        kernel__first=Matern(lengthscale=4.0),
        kernel__second__first__period=7,
        kernel__second__second__degree=np.int64(3),
    )
    wanted = repr(Matern(1.5, 4.0) + Periodic(7) * parts.Polynomial(degree=np.int64(3)))
    copies = clone(regressor), GPRegressor().set_params(**regressor.get_params())
    assert [repr(each.kernel) for each in (regressor, *copies)] == [wanted] * 3


@pytest.mark.parametrize(
    ("kernel", "change", "message"),
    [
        ("rbf", {"kernel__lengthscale": 2}, "kernel is 'rbf'. Only a kernel object"),
        (RBF(), {"kernel__period": 2}, "one of 'kernel__lengthscale', 'kernel__amplitude'"),
        (RBF(), {"kernel__lengthscale": -1}, "must be positive"),
    ],
)
def test_a_refused_change_changes_nothing(kernel, change, message):
    regressor = GPRegressor(kernel)
    with pytest.raises(ValueError, match=message):
        regressor.set_params(depth=8, **change)
    assert (regressor.kernel, regressor.depth) == (kernel, None)


@pytest.mark.filterwarnings("ignore::icljax.sklearn.RangeWarning")
def test_a_grid_search_finds_the_period():
    rng = np.random.default_rng(0)
    days = rng.uniform(0, 365, (60, 1))
    y = np.sin(2 * np.pi * days[:, 0] / 7) + 0.1 * rng.normal(size=60)
    grid = {"gpregressor__kernel__second__period": [5.0, 7.0, 30.0]}
    search = GridSearchCV(make_pipeline(GPRegressor(2 * Periodic())), grid, cv=KFold(2))
    assert list(search.fit(days, y).best_params_.values()) == [7]
    assert search.best_score_ > 0.9
