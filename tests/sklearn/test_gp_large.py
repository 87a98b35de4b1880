"""`GPRegressor` with inducing points and with patches, and its choice between them."""

import io
import pickle
import time

import jax
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning

import icljax as icl
from icljax.kernels import RBF, Linear, Matern
from icljax.sklearn import GPRegressor, _base, _gp, _gp_search, _progress
from icljax.sklearn._gp_bound import Bound
from icljax.sklearn._gp_radial import Radial
from icljax.sklearn._gp_solver import Patches
from icljax.sklearn._likelihood import Rows

pytestmark = pytest.mark.filterwarnings("error")


def houses(n, seed=0):
    """In raw units. The last column is idle, and the noise is 1,000."""
    rng = np.random.default_rng(seed)
    u = rng.random((n, 3))
    price = 2e5 + 1e4 * (np.sin(6 * u[:, 0]) * u[:, 1] + 0.1 * rng.normal(size=n))
    return u * [70, 900, 5] + [1950, 300, 0], price


def series(n, seed=0):
    """Timestamps, with 150 cycles and a noise of 0.1."""
    rng = np.random.default_rng(seed)
    u = rng.random((n, 1))
    return 1.7e9 + 1e7 * u, np.sin(300 * np.pi * u[:, 0]) + 0.1 * rng.normal(size=n)


def scores(fitted, x, y):
    """The RMSE, and the share of labels in the 90% intervals."""
    mean, deviation = fitted.predict(x, return_std=True)
    return np.sqrt(np.mean((mean - y) ** 2)), np.mean(np.abs(mean - y) < 1.645 * deviation)


def titsias(kernel, noises, points, x, query):
    """The weights on the labels and the function's covariance, by the dense formulas."""
    with jax.enable_x64(True):
        both = np.vstack([x, query])
        cross, own = np.asarray(kernel(both, points)), np.asarray(kernel(query))
        low = cross @ np.linalg.solve(np.asarray(kernel(points)), cross.T)
    n = len(x)
    gain = np.linalg.solve(low[:n, :n] + np.diag(noises**2), low[:n, n:]).T
    return gain, own - gain @ low[:n, n:]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kernel", [RBF(), Matern()], ids=["rbf", "matern"])
def test_the_bound_and_its_gradient_are_those_of_the_dense_formula(kernel):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(300, 4)), rng.uniform(0.2, 3, 300)
    y, logs = np.sin(x[:, 0]) + rng.normal(size=300) / 4, np.array([0, -1, 0.5, 1, 0, 2])
    bound = Bound(Partial(_gp_search._build, Radial(kernel)), Rows(x, y, weights), 12, 1)
    bound.scaled(logs, limits := np.array([-9, 9]))
    peak, slope = bound.with_slope(logs, limits)

    def dense(logs):
        (fitted, noise), z = _gp_search._build(kernel, logs), bound.points
        low = np.asarray(fitted(x, z) @ np.linalg.solve(fitted(z), fitted(z, x)))
        missed = weights @ (fitted.diagonal(x) - np.diag(low)) / noise**2
        fit = multivariate_normal(cov=low + np.diag(noise**2 / weights)).logpdf(y)
        return float(missed) / 2 - fit + np.log(weights).sum() / 2

    assert peak.loss == pytest.approx(dense(peak.logs), abs=1e-6)
    changes = [dense(peak.logs + step) - dense(peak.logs - step) for step in 1e-5 * np.eye(6)[1:]]
    np.testing.assert_allclose(slope[1:], np.divide(changes, 2e-5), 1e-5, 1e-5)


@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inducing_points_give_titsias_prediction_in_raw_units(weighted):
    (x, y), (new, _) = houses(250), houses(20, seed=1)
    weights = np.resize([1, 4, 0.5] if weighted else 1, 250)
    fitted = GPRegressor(solver="inducing", n_points=10).fit(x, y, sample_weight=weights)
    fitted = pickle.loads(pickle.dumps(fitted))
    points = fitted.model_.tied["points"][:, :3] * fitted.x_scale_ + fitted.x_shift_
    assert (fitted.solver_, len(points)) == ("inducing", 10)
    gain, expected = titsias(fitted.kernel_, fitted.noise_ / np.sqrt(weights), points, x, new)
    expected += fitted.noise_**2 * np.eye(20)
    mean, covariance = fitted.predict(new, return_cov=True)
    np.testing.assert_allclose(mean, fitted.y_shift_ + gain @ (y - fitted.y_shift_), atol=1)
    np.testing.assert_allclose(covariance, expected, atol=1e-4 * expected.max())
    np.testing.assert_allclose(fitted.predict(new, True)[1] ** 2, np.diag(expected), 1e-4)


@pytest.mark.slow
def test_a_large_smooth_table_gets_inducing_points_and_a_lengthscale_for_each_column(monkeypatch):
    monkeypatch.setattr(_gp, "_SMALL", 1000)
    (x, y), (new, truth) = houses(1001), houses(2000, seed=1)
    both = GPRegressor(n_points=48).fit(x, np.c_[y, -y])
    fitted = both.estimators_[0]
    error, covered = scores(fitted, new, truth)
    assert (fitted.solver_, error < 1060, 0.87 < covered < 0.93) == ("inducing", True, True)
    assert fitted.lengthscale_[2] > 20 * 5
    assert both.predict(new[:5], return_cov=True)[1].shape == (5, 5, 2)
    gains = both.log_expected_improvement(new, [2e5, -2e5])
    assert (np.sign(gains[:, 0] - gains[:, 1]) == np.sign(fitted.predict(new) - 2e5)).mean() > 0.99


@pytest.mark.slow
def test_a_series_that_the_points_would_miss_gets_patches(monkeypatch):
    monkeypatch.setattr(_gp, "_SMALL", 1000)
    (x, y), (new, truth) = series(1500), series(2000, seed=1)
    fitted = pickle.loads(pickle.dumps(GPRegressor(n_points=48).fit(x, y)))
    error, covered = scores(fitted, new, truth)
    assert (fitted.solver_, error < 0.15, 0.87 < covered < 0.93) == ("patches", True, True)
    with jax.enable_x64(True):
        prompt = icl.Prompt(x, y - fitted.y_shift_, new[:200])
        exact = jax.device_get(icl.reference.gp(fitted.kernel_, fitted.noise_, prompt))
    mean, covariance = fitted.predict(new[:200], return_cov=True)
    np.testing.assert_allclose(mean, exact.mean + fitted.y_shift_, atol=0.005)
    np.testing.assert_allclose(np.diag(covariance), exact.variance, 0.01)
    with pytest.warns(icl.sklearn.RangeWarning, match="hardly better than the mean"):
        forced = GPRegressor(solver="inducing", n_points=48).fit(x, y)
    error, covered = scores(forced, new, truth)
    assert (error > 0.6, covered > 0.87) == (True, True)


@pytest.mark.slow
def test_patches_are_fitted_as_they_are_used_whatever_the_other_columns():
    """Patches that are cut along the idle columns too take the fine wiggle for noise."""
    rng = np.random.default_rng(0)
    x = rng.random((4000, 4))
    t = x[:, 0] = np.sort(x[:, 0])
    y = np.sin(40 * t) + 0.2 * np.sin(600 * t) + 0.05 * rng.normal(size=4000)
    assert GPRegressor(solver="patches").fit(x, y).noise_ == pytest.approx(0.05, rel=0.1)


def test_a_patch_holds_the_rows_that_are_nearest_to_its_cell():
    x = np.random.default_rng(0).lognormal(size=(3000, 3))
    patches = Patches(RBF(), 0.1, Rows(x, np.arange(3000), np.ones(3000)), 1e-3, None)
    for cell, own in enumerate(patches._cells):
        outside = np.linalg.norm(x - np.clip(x, x[own].min(axis=0), x[own].max(axis=0)), axis=1)
        assert set(patches._patch(cell).y) == set(np.argsort(outside)[:256])


@pytest.mark.slow
def test_a_wild_label_that_the_search_does_not_see_still_counts():
    (x, y), (new, truth) = houses(9000), houses(500, seed=1)
    y[np.setdiff1d(np.arange(9000), _base.spread_rows(9000, 8192))[0]] = 99_999_999
    with pytest.warns(icl.sklearn.RangeWarning, match="Look for outliers in y"):
        fitted = GPRegressor(solver="inducing", n_points=16).fit(x, y)
    assert fitted.noise_ == pytest.approx(y.std(), rel=0.05)
    assert scores(fitted, new, truth)[0] < 2e4


@pytest.mark.slow
def test_patches_take_weights_and_queries_that_crowd_one_cell():
    x, y = series(600)
    x, weights = (x - 1.7e9) / 1e7, np.resize([1, 1e-6], 600)
    y[1::2] += np.random.default_rng(0).normal(0, 100, 300)
    fitted = GPRegressor(Matern(1.5, 0.003), solver="patches").fit(x, y, sample_weight=weights)
    new = np.r_[np.linspace(0.3, 0.31, 300), 0.9, 0.1][:, None]
    with jax.enable_x64(True):
        noises, prompt = fitted.noise_ / np.sqrt(weights), icl.Prompt(x, y - fitted.y_shift_, new)
        exact = icl.reference.gp(fitted.kernel_, noises, prompt, query_noise=fitted.noise_)
    expected = np.asarray(exact.mean) + fitted.y_shift_, np.sqrt(np.asarray(exact.variance))
    np.testing.assert_allclose(fitted.predict(new, return_std=True), expected, atol=0.01)


@pytest.mark.slow
def test_a_kernel_of_low_rank_needs_few_points_and_too_few_layers_warn():
    x = np.random.default_rng(0).random((250, 2)) * [10, 1000]
    y = x @ [3, 0.05] + np.random.default_rng(1).normal(size=250)
    fitted = GPRegressor(Linear(), solver="inducing").fit(x, y)
    assert len(fitted.model_.tied["points"]) == 2
    np.testing.assert_allclose(fitted.predict(x), x @ np.linalg.lstsq(x, y)[0], atol=0.1)
    with pytest.warns(ConvergenceWarning, match="250 of 250 rows"):
        fitted.set_params(depth=3).fit(x, y).predict(x)


@pytest.mark.parametrize(
    ("options", "text"), [({"solver": "cg"}, "'inducing'"), ({"n_points": 0}, "points must be")]
)
def test_bad_options(options, text):
    with pytest.raises(ValueError, match=text):
        GPRegressor(**options).fit(*houses(20))


@pytest.mark.parametrize(("terminal", "wait"), [(True, 0), (True, 1000), (False, 0)])
def test_only_a_long_job_on_a_terminal_shows_progress(monkeypatch, terminal, wait):
    screen, shown = io.StringIO(), terminal and not wait
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", wait)
    with _progress.shown("Fitting"):
        _progress.note("step 7")
        for _ in range(600 if shown else 2):
            time.sleep(0 if "step 7" in screen.getvalue() else 0.05)
    assert "Fitting: step 7" in screen.getvalue() if shown else not screen.getvalue()
