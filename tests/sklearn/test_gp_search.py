"""GPRegressor's hyperparameters, judged by scikit-learn's likelihood."""

import functools
import itertools

import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from icljax.kernels import RBF
from icljax.sklearn import GPRegressor, _gp_plans, _gp_search
from icljax.sklearn._likelihood import Likelihood, Rows


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def draw(n, columns, truth, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random((n, columns))
    return x, truth(*x.T) + noise * rng.normal(size=n)


def changed(values, where, to):
    values = values.copy()
    values[where] = to
    return values


def peer(fitted, x, y, lengthscale, amplitude=1.0, ratio=1.0):
    """With the same floor on noise/amplitude."""
    shapes = {"rbf": kernels.RBF, "matern": functools.partial(kernels.Matern, nu=2.5)}
    shape = shapes[fitted.kernel](lengthscale, (1e-7, 1e5))
    kernel = amplitude**2 * (shape + kernels.WhiteKernel(ratio**2, (1e-8, 1e4)))
    return GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)


def our_peer(fitted, x, y):
    found = fitted.lengthscale_, fitted.amplitude_ / y.std(), fitted.noise_ / fitted.amplitude_
    return peer(fitted, x - x.mean(axis=0), scale(y), *found)


def shortfall(fitted, x, y, starts):
    """In nats, from the best that scikit-learn reaches from each start's log-lengthscales."""
    theirs = peer(fitted, scale(x - x[0]), scale(y), np.ones(len(starts[0])))

    def loss(logs):
        return [-part / len(y) for part in theirs.log_marginal_likelihood(logs, True, False)]

    options = {"jac": True, "bounds": theirs.kernel.bounds, "tol": 1e-6}
    best = min(minimize(loss, np.r_[0, start, -2], **options).fun for start in starts)
    return -len(y) * best - our_peer(fitted, x, y).log_marginal_likelihood_value_


X, Y = draw(60, 1, lambda t: np.sin(10 * t))
X2, Y2 = draw(60, 2, lambda a, b: np.sin(25 * a) + b)
SEASONS = draw(150, 1, lambda t: np.sin(50 * np.pi * t))
MONTHS, SALES = draw(144, 1, lambda t: 10 * t + np.sin(24 * np.pi * t), 0.3)
TABLES = {
    "seasons": (*SEASONS, {}),
    "seasons, matern": (*SEASONS, {"kernel": "matern"}),
    "trend and seasons": (1950 + 12 * MONTHS, 1e6 + 1e4 * SALES, {}),
    "x outlier": (changed(10 * X, 7, 999), Y, {}),
    "y outlier": (X, changed(Y, 7, 30), {}),
    "gap": (10 * X + 365 * (np.arange(60) % 2)[:, None], Y, {}),
    "clusters of timestamps": (1.7e9 + 600 * X + 1e6 * (np.arange(60) % 4)[:, None], Y, {}),
    "noise": (X, Y - np.sin(10 * X[:, 0]), {}),
    "nearly noiseless": (*draw(60, 2, lambda a, b: np.sin(5 * a) * b, 1e-3), {}),
    "two columns": (X2 * [1e-3, 1e5], Y2, {}),
    "ard": (X2, Y2, {"ard": True}),
    "ard, outlier": (changed(X2, (0, 0), 999), Y2, {"ard": True, "kernel": "matern"}),
    "ard, product": (*draw(64, 4, lambda a, b, *_: np.sin(20 * a) * np.cos(4 * b)), {"ard": True}),
}


@pytest.mark.parametrize(("x", "y", "options"), TABLES.values(), ids=TABLES)
@pytest.mark.filterwarnings("ignore:On held-out rows")
def test_the_likelihood_is_within_a_nat_of_scikit_learns_best(x, y, options):
    starts = np.linspace(-10, 2, 12)[:, None]
    if options.get("ard"):
        starts = np.random.default_rng(0).uniform(-7, 3, (24, x.shape[1]))
    assert shortfall(GPRegressor(**options).fit(x, y), x, y, starts) < 1


@pytest.mark.slow
def test_a_large_table_keeps_its_short_lengthscale():
    x, y = draw(1100, 1, lambda t: np.sin(700 * np.pi * t) + 2 * t, 0.5)
    assert shortfall(GPRegressor().fit(x, y), x, y, [[-6.5]]) < 1


@pytest.mark.slow
def test_patches_stand_in_for_a_table_too_large_to_factorise(monkeypatch):
    monkeypatch.setattr(_gp_plans, "FACTORISED", 512)
    monkeypatch.setattr(_gp_plans, "SCANNED", 128)
    x, y = draw(3000, 1, lambda t: np.sin(1000 * np.pi * t))
    fitted = GPRegressor().fit(x, y)
    assert fitted.noise_ == pytest.approx(0.1, rel=0.1)
    assert 0.1 < 500 * fitted.lengthscale_[0] < 1  # in periods


@pytest.mark.filterwarnings("error")
def test_predictions_follow_seasons_gaps_and_outliers():
    new = np.linspace(0.02, 0.98, 64)[:, None]
    theirs = GaussianProcessRegressor(1.0 * kernels.RBF(0.01) + kernels.WhiteKernel(0.01))
    ours, theirs = (
        rmse(model.fit(*SEASONS).predict(new), np.sin(50 * np.pi * new[:, 0]))
        for model in (GPRegressor(), theirs)
    )
    assert ours < 1.05 * theirs < 0.35  # the mean errs by 0.71
    for name in ("x outlier", "gap"):
        fitted = GPRegressor().fit(*TABLES[name][:2])
        assert rmse(fitted.predict(10 * new), np.sin(10 * new[:, 0])) < 0.1


def test_an_outlier_does_not_squash_its_column_against_the_others():
    (x, y), (new, truth) = (
        draw(64, 2, lambda a, b: np.sin(5 * a) + np.sin(5 * b), *rest) for rest in [(), (0, 1)]
    )
    assert rmse(GPRegressor().fit(changed(x, (0, 0), 999), y).predict(new), truth) < 0.15
    plain = GPRegressor().fit(x, y)
    assert np.ptp(plain.lengthscale_ / x.std(axis=0)) < 1e-9


def test_the_mean_and_deviation_are_the_exact_gps():
    fitted, new = GPRegressor().fit(X, 50 * Y), np.linspace(-0.3, 1.3, 32)[:, None]
    mean, deviation = our_peer(fitted, X, 50 * Y).predict(new - X.mean(), return_std=True)
    expected = 50 * (Y.mean() + Y.std() * mean), 50 * Y.std() * deviation
    np.testing.assert_allclose(fitted.predict(new, return_std=True), expected, atol=0.03)


def test_the_noise_falls_to_a_ten_thousandth_of_the_amplitude():
    clean = np.sin(10 * X[:, 0])
    fitted = GPRegressor().fit(X, clean)
    assert fitted.noise_ == pytest.approx(fitted.amplitude_ / 1e4)
    assert GPRegressor().fit(X, clean + (Y - clean) / 100).noise_ == pytest.approx(1e-3, rel=0.2)


@pytest.mark.usefixtures("x64")
def test_a_scan_of_the_noises_equals_a_factorisation_for_each():
    x, y = draw(370, 2, lambda a, b: np.sin(5 * a) + b)
    blocks, shifts = np.split(np.arange(370), [1, 70]), np.array([0, 1e-3, 50])
    view = Likelihood(Partial(_gp_search._build, RBF()), Rows(x, y, np.ones(370)), blocks)
    expected = np.zeros((2, 3))
    for rows, (i, shift) in itertools.product(blocks, enumerate(shifts)):
        matrix = 4 * kernels.RBF(0.3)(x[rows]) + (0.02**2 + shift) * np.eye(len(rows))
        expected[:, i] += y[rows] @ np.linalg.solve(matrix, y[rows]), np.linalg.slogdet(matrix)[1]
    np.testing.assert_allclose(view.shifted(np.log([2, 0.01, 0.3]), shifts), expected, rtol=1e-8)


@pytest.mark.slow
def test_the_gp_is_as_good_as_scikit_learns_on_diabetes():
    (x, y), folds = load_diabetes(return_X_y=True), KFold(3, shuffle=True, random_state=0)
    family = kernels.ConstantKernel() * kernels.RBF(3.0) + kernels.WhiteKernel()
    peer = make_pipeline(StandardScaler(), GaussianProcessRegressor(family, normalize_y=True))
    ours, theirs = (
        cross_val_score(model, x, y, cv=folds, scoring="neg_mean_squared_error").mean()
        for model in (GPRegressor(), peer)
    )
    assert ours == pytest.approx(theirs, rel=0.02)
