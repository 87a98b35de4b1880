"""`GPRegressor`'s `sample_weight`, which divides the variance of a row's noise."""

import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from icljax.sklearn import GPRegressor

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X, NEW = 1990 + 8 * RNG.random((60, 1)), np.linspace(1990, 1998, 30)[:, None]
WEIGHTS = np.resize([0.01, 1, 25], 60)
Y = 5000 + 40 * np.sin(X[:, 0]) + 4 * RNG.normal(size=60) / np.sqrt(WEIGHTS)


def test_the_fit_is_the_likeliest_gp_with_that_noise_on_each_row():
    fitted = GPRegressor().fit(X, Y, sample_weight=WEIGHTS)
    assert fitted.y_shift_ == pytest.approx(np.average(Y, weights=WEIGHTS))

    def peer(noise, optimizer=None):
        kernel = fitted.amplitude_**2 * kernels.RBF(fitted.lengthscale_[0])
        gp = GaussianProcessRegressor(kernel, alpha=noise**2 / WEIGHTS, optimizer=optimizer)
        return gp.fit(X - 1990, Y - fitted.y_shift_)

    ours = peer(fitted.noise_)
    for factor in (0.9, 1, 1.1):
        theirs = peer(factor * fitted.noise_, "fmin_l_bfgs_b")
        assert ours.log_marginal_likelihood_value_ > theirs.log_marginal_likelihood_value_ - 0.01
    mean, covariance = ours.predict(NEW - 1990, return_cov=True)
    covariance += fitted.noise_**2 * np.eye(30)
    expected = mean + fitted.y_shift_, np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(fitted.predict(NEW, return_std=True), expected, atol=0.01)
    np.testing.assert_allclose(fitted.predict(NEW, return_cov=True)[1], covariance, atol=1e-4)


def test_whole_weights_are_copies_and_zero_drops_a_row():
    counts, rows = np.resize([0, 1, 2], 60), np.arange(60)
    x, y = pd.DataFrame({"year": np.where(counts, X[:, 0], 1e9)}), np.where(counts, Y, -1e9)
    weighted = GPRegressor().fit(x, np.c_[y, -y], sample_weight=pd.Series(counts, index=rows + 5))
    copied = GPRegressor().fit(x.iloc[rows.repeat(counts)], y.repeat(counts))
    new = pd.DataFrame({"year": NEW[:, 0]})
    np.testing.assert_allclose(weighted.predict(new), copied.predict(new)[:, None] * [1, -1], 1e-8)


def test_many_copies_of_one_row_do_not_narrow_the_intervals():
    y = 5000 + 40 * np.sin(X[:, 0]) + 4 * np.random.default_rng(1).normal(size=60)
    rows = np.r_[np.arange(60), np.zeros(900, int)]
    assert GPRegressor().fit(X[rows], y[rows]).noise_ == pytest.approx(4, rel=0.3)


@pytest.mark.parametrize("labels", [[0, 1], [3, -2, 9, 0.5, 7]])
def test_inputs_that_always_have_one_label_get_that_label(labels):
    x = np.arange(len(labels))[:, None]
    found = GPRegressor().fit(x.repeat(12, axis=0), np.repeat(labels, 12)).predict(x)
    np.testing.assert_allclose(found, labels, atol=0.01)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_the_scale_of_the_weights_changes_only_the_noise(factor):
    plain, scaled = (GPRegressor().fit(X, Y, sample_weight=f * WEIGHTS) for f in (1, factor))
    assert scaled.noise_ == pytest.approx(plain.noise_ * factor**0.5)
    np.testing.assert_allclose(scaled.predict(NEW), plain.predict(NEW), atol=0.01)


def test_one_exact_label_is_passed_through():
    truth = 5000 + 40 * np.sin(X[:, 0])
    y, weights = truth + np.r_[0, RNG.normal(0, 4, 59)], np.r_[1e8, np.ones(59)]
    errors = GPRegressor().fit(X, y, sample_weight=weights).predict(X) - truth
    assert abs(errors[0]) < 0.05
    assert errors.std() < 2.5


@pytest.mark.parametrize(
    ("weights", "text"),
    [
        (np.ones(59), r"shape \(60,\); got \(59,\)"),
        (np.r_[1, -1, np.ones(58)], "not be negative; got -1.0 in row 1"),
        (np.r_[np.nan, np.ones(59)], "sample_weight contains NaN"),
        (np.eye(60)[0], "above zero in at least two rows"),
    ],
)
def test_bad_weights(weights, text):
    with pytest.raises(ValueError, match=text):
        GPRegressor().fit(X, Y, sample_weight=weights)
