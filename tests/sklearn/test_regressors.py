"""What the three regressors share: the interface, the warnings and the limits."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm, sem
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted

import icljax as icl
from icljax._core import limits
from icljax.sklearn import (
    GPRegressor,
    LocalPolynomialRegressor,
    PretrainedClassifier,
    PretrainedRegressor,
    RangeWarning,
)

each_regressor = pytest.mark.parametrize(
    "kind", [GPRegressor, LocalPolynomialRegressor, PretrainedRegressor]
)


def table(n=64, seed=0):
    """In awkward units, with a column that is constant up to rounding."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"year": 2000 + 10 * rng.random(n), "site": np.resize([0.3, 0.1 + 0.2], n)})
    truth = 5000 + 30 * np.sin(x.year.to_numpy() / 2)
    return x, truth + 3 * rng.normal(size=n), truth


@pytest.mark.slow
@pytest.mark.parametrize(
    "regressor",
    [GPRegressor(), LocalPolynomialRegressor(degree=1), PretrainedRegressor(context=(2, 64))],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(regressor):
    results = check_estimator(regressor)
    assert sum(result["status"] == "passed" for result in results) > 40


@each_regressor
@pytest.mark.filterwarnings("error")
def test_raw_units_constants_and_bad_cells(kind):
    (x, y, _), (new, _, truth) = table(), table(200, seed=1)
    fitted = pickle.loads(pickle.dumps(kind().fit(x, y)))
    assert np.sqrt(np.mean((fitted.predict(new) - truth) ** 2)) < 2.5
    constant = kind().fit(x, np.full(64, 5000, np.float32))
    assert (constant.predict(new) == 5000).all()
    if kind is not LocalPolynomialRegressor:
        mean, deviation = fitted.predict(new, return_std=True)
        expected = mean[:, None] + deviation[:, None] * [-1.644854, 0, 1.644854]
        np.testing.assert_allclose(fitted.predict_quantiles(new), expected, atol=1e-4)
        assert (constant.predict_quantiles(new) == 5000).all()
    with pytest.warns(RangeWarning, match="'site' was constant in training"):
        assert (fitted.predict(new.assign(site=9)) == fitted.predict(new)).all()
    with pytest.raises(ValueError, match="'site' of X contains infinity, first in row 3"):
        fitted.predict(new.assign(site=np.where(np.arange(200) < 3, 7, np.inf)))
    with pytest.raises(ValueError, match="Column 0 of X contains infinity"):
        fitted.fit([[np.inf], [1]], [0, 1])
    with pytest.raises(NotFittedError):
        fitted.predict([[1]])


@pytest.mark.parametrize("kind", [GPRegressor, LocalPolynomialRegressor])
def test_copies_of_rows_leave_the_hyperparameters_alone(kind):
    x, y, _ = table(20)
    fits = kind().fit(x, y), kind().fit(pd.concat([x, x]), np.tile(y, 2))
    once, twice = (getattr(fit, "noise_", None) or fit.bandwidth_ for fit in fits)
    assert twice == pytest.approx(once, rel=1e-3)


def test_repeated_measurements_all_count():
    x = np.repeat(np.arange(20.0), 3)[:, None]
    y = np.round(x[:, 0] // 5 + 0.33 * np.random.default_rng(0).normal(size=60))
    spread = y.reshape(20, 3).var(axis=1, ddof=1).mean() ** 0.5
    assert GPRegressor().fit(x, y).noise_ == pytest.approx(spread, rel=0.2)


def test_warnings():
    x, y, truth = table()
    far = x.assign(year=x.year + 500)
    with pytest.warns(ConvergenceWarning, match="not have converged in 4 layers"):
        GPRegressor(depth=4).fit(x, truth).predict(x)
    with pytest.warns(RangeWarning, match="64 of 64 rows have no training point"):
        assert LocalPolynomialRegressor().fit(x, y).predict(far) == pytest.approx(y.mean())
    with pytest.warns(RangeWarning, match="trained on 15 to 35 rows, and X has 14"):
        fitted = PretrainedRegressor("fourier-d3").fit(x[:14], y[:14])
    with pytest.warns(RangeWarning, match="outside the range"):
        fitted.predict(far)
    with pytest.warns(RangeWarning, match="outside the range"):
        PretrainedRegressor().fit(x, y).predict(far)
    with pytest.warns(RangeWarning, match="outside the range"):
        GPRegressor().fit(x, y).predict(far)
    with pytest.warns(RangeWarning, match="hardly better than the mean"):
        PretrainedRegressor().fit(x, y[::-1][np.argsort(np.arange(64) % 7)])
    with pytest.raises(ValueError, match="only a mean"):
        fitted.predict(x, return_std=True)


@pytest.mark.parametrize("kind", [GPRegressor, PretrainedRegressor])
@pytest.mark.slow
def test_the_deviation_is_calibrated(kind):
    """The mean of z² over new labels is known, so only the tables and the queries are drawn."""
    squares = []
    for seed in range(48):
        (x, y, _), (new, _, truth) = table(seed=seed), table(32, seed=100 + seed)
        with warnings.catch_warnings(action="ignore", category=RangeWarning):
            mean, deviation = kind().fit(x, y).predict(new, return_std=True)
        squares.append(np.mean((3**2 + (mean - truth) ** 2) / deviation**2))
    logs = np.log(squares) / 2
    assert abs(logs.mean()) < 3 * sem(logs) < 0.06


@each_regressor
def test_a_fit_that_is_no_better_than_the_mean_says_so(kind):
    x, y, _ = table()
    for seed in range(3):
        with pytest.warns(RangeWarning, match="hardly better than the mean") as caught:
            kind().fit(x, np.random.default_rng(seed).permutation(y))
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("ignore::icljax.sklearn.RangeWarning")
def test_noisy_labels_get_a_smooth_fit_from_a_model_that_was_trained_on_little_noise():
    rng, errors = np.random.default_rng(0), []
    for x in rng.normal(size=(4, 96, 4)):
        truth = x.sum(axis=1) / 2
        fitted = PretrainedRegressor().fit(x[:64], truth[:64] + 1.5 * rng.normal(size=64))
        errors.append(np.mean((fitted.predict(x[64:]) - truth[64:]) ** 2))
    assert np.mean(errors) < 0.4  # least squares has 0.19 on average, and the mean has 1


def test_a_model_that_flags_its_range_is_not_called_a_failed_solver():
    x, y, _ = table(40)
    model = icl.construct.local_polynomial(1, 0, 1.0, max_context=32, bound=9, products="gated")
    fitted = PretrainedRegressor(model).fit(x, y)
    with pytest.warns(RangeWarning, match="40 rows lie outside the range") as caught:
        fitted.predict(x)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("regressor", "shape", "text"),
    [
        (GPRegressor(solver="newton_schulz"), (20_000, 1), "on 20,000 rows .* limit is 10,000"),
        (PretrainedRegressor(context=(2, 20_000)), (20_000, 1), "passes over 20,000 rows takes"),
        (LocalPolynomialRegressor(degree=6), (2000, 10), "8,008 terms on 2,000 rows"),
        (LocalPolynomialRegressor(degree=30), (2000, 10), "2,000 rows needs about .* GB"),
    ],
)
def test_an_impossible_size_is_refused(regressor, shape, text):
    x = np.random.default_rng(0).random(shape)
    with pytest.raises(ValueError, match=text):
        regressor.fit(x, x[:, 0])


@pytest.mark.parametrize("kind", [LocalPolynomialRegressor, PretrainedRegressor])
def test_a_prediction_counts_all_of_its_queries(kind, monkeypatch):
    x, y, _ = table()
    fitted = kind().fit(x, y)
    monkeypatch.setattr(limits, "_MOST_ON_A_CPU", 2**32)
    monkeypatch.setattr(limits, "_MOST_ON_AN_ACCELERATOR", 2**32)
    assert fitted.score(x, y) > 0.9
    with pytest.raises(ValueError, match="Predicting 128,000 rows from 64 takes"):
        fitted.predict(x.iloc[np.arange(128_000) % 64])


@pytest.mark.parametrize(
    ("estimator", "error"),
    [
        (GPRegressor(kernel="cubic"), ValueError),
        (LocalPolynomialRegressor(degree=-1), ValueError),
        (PretrainedClassifier(orders=0), ValueError),
        (PretrainedRegressor(context=(2, 200)), RangeWarning),  # raised once its model is set
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_fit_that_raises_leaves_nothing_fitted(estimator, error):
    with pytest.raises(error):
        estimator.fit(table()[0], np.random.default_rng(0).integers(3, size=64))
    with pytest.raises(NotFittedError):
        check_is_fitted(estimator)


@pytest.mark.slow
def test_a_scale_that_the_held_out_rows_chose_is_not_out_of_range(recwarn):
    x = np.random.default_rng(0).uniform(size=(140, 1))
    y = (x[:, 0] > 0.5) + 0.05 * np.random.default_rng(0).normal(size=140)
    assert PretrainedRegressor("besov-d1").fit(x[:100], y[:100]).score(x[100:], y[100:]) > 0.9
    assert not [w for w in recwarn if "outside the range" in str(w.message)]


@each_regressor
def test_each_of_several_outputs_is_fitted_alone(kind):
    x, y, _ = table()
    both = pd.DataFrame({"price": y, "other": -y / 7})
    fitted, alone = kind().fit(x, both), kind().fit(x, both.other)
    assert fitted.score(x, both) > 0.9
    np.testing.assert_allclose(fitted.predict(x)[:, 1], alone.predict(x))
    if kind is not LocalPolynomialRegressor:
        assert np.shape(fitted.predict(x, return_std=True)) == (2, 64, 2)
        np.testing.assert_allclose(fitted.predict_quantiles(x)[..., 1], alone.predict_quantiles(x))
        found = fitted.log_expected_improvement(x, [5000, -700])[:, 1]
        np.testing.assert_allclose(found, alone.log_expected_improvement(x, -700))
    assert fitted.fit(x, both[["other"]]).predict(x).shape == (64,)


@pytest.mark.parametrize("kind", [GPRegressor, PretrainedRegressor])
def test_the_log_of_the_improvement_is_in_the_units_of_y(kind):
    x, y, _ = table()
    fitted = kind().fit(x, y)
    mean, deviation = fitted.predict(x, return_std=True)
    z = (5010 - mean) / deviation
    expected = np.log(deviation * (norm.pdf(z) - z * norm.sf(z)))
    np.testing.assert_allclose(fitted.log_expected_improvement(x, 5010), expected, 1e-8)
    far = -(((1e6 - mean) / deviation) ** 2) / 2
    np.testing.assert_allclose(fitted.log_expected_improvement(x, 1e6), far, 1e-8)
    assert fitted.fit(x, 0 * y).log_expected_improvement(x, -1).tolist() == [0] * 64
    with pytest.raises(ValueError, match="best must be a finite number, or one for each output"):
        fitted.log_expected_improvement(x, y)


def test_the_covariance_is_that_of_scikit_learns_gp():
    (x, y, _), (new, _, _) = table(), table(5, seed=1)
    fitted = GPRegressor().fit(x, y)
    kernel = fitted.amplitude_**2 * RBF(fitted.lengthscale_[0]) + WhiteKernel(fitted.noise_**2)
    theirs = GaussianProcessRegressor(kernel, optimizer=None).fit(x[["year"]], y - y.mean())
    mean, covariance = fitted.predict(new, return_cov=True)
    np.testing.assert_allclose(covariance, theirs.predict(new[["year"]], return_cov=True)[1], 1e-6)
    assert (mean == fitted.predict(new)).all()
    with pytest.raises(ValueError, match="at most one of return_std and return_cov"):
        fitted.predict(new, return_std=True, return_cov=True)
