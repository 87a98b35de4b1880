"""`GPRegressor` with a kernel object, in raw units."""

import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs
from sklearn.utils.estimator_checks import estimator_checks_generator

import icljax as icl
from icljax.kernels import RBF, Kernel, Linear, Periodic
from icljax.sklearn import GPRegressor, RangeWarning

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
YEARS, LATER = 1990 + 8 * RNG.random((64, 1)), np.linspace(1998, 2000, 9)[:, None]
NOISE = 0.2 * RNG.normal(size=64)


class Cauchy(Kernel):
    scale: float = 1.0

    def evaluate(self, a, b):
        return 1 / (1 + jnp.sum((a - b) ** 2) / self.scale**2)


class Pivot(Kernel):
    """Lines that are 0 at `center`."""

    center: float = 0.0

    def evaluate(self, a, b):
        return jnp.sum((a - self.center) * (b - self.center))


class Root(Kernel):
    scale: float = 1.0

    def evaluate(self, a, b):
        return jnp.exp(-jnp.sqrt(jnp.sum(((a - b) / self.scale) ** 2)))


class Distance(Kernel):
    def evaluate(self, a, b):
        return 1 + jnp.sum(jnp.abs(a - b))


def seasons(x):
    return 350 + 1.5 * (x[:, 0] - 1990) + 3 * np.sin(2 * np.pi * x[:, 0])


def assert_is_the_gp_of_its_kernel(fitted, x, y, query):
    """Returns that GP's log likelihood."""
    with jax.enable_x64(True):
        arguments = fitted.kernel_, fitted.noise_, icl.Prompt(x, y - fitted.y_shift_, query)
        exact = jax.device_get(icl.reference.gp(*arguments))
        likelihood = float(icl.reference.gp_log_marginal_likelihood(*arguments))
    mean, deviation = fitted.predict(query, return_std=True)
    np.testing.assert_allclose(mean, exact.mean + fitted.y_shift_, rtol=0, atol=1e-3 * y.std())
    np.testing.assert_allclose(deviation**2, exact.variance, rtol=0, atol=1e-3 * y.var())
    return likelihood


@pytest.mark.slow
def test_a_seasonal_forecast_on_calendar_years():
    y, kernel = seasons(YEARS) + NOISE, RBF(50) + RBF(90) * Periodic(period=1.01)
    fitted = pickle.loads(pickle.dumps(clone(GPRegressor(kernel)).fit(YEARS, y)))
    assert np.abs(fitted.predict(LATER) - seasons(LATER)).max() < 0.5
    assert fitted.kernel_.second.second.second.period == pytest.approx(1, abs=0.003)
    assert fitted.get_params()["kernel"].second.second.period == pytest.approx(1.01)
    other = 1 * theirs.RBF(50) + 1 * theirs.RBF(90) * theirs.ExpSineSquared(1, 1.01)
    with pytest.warns(ConvergenceWarning, match="bound"):
        gp = GaussianProcessRegressor(other + theirs.WhiteKernel(0.04)).fit(YEARS, y - y.mean())
    likelihood = assert_is_the_gp_of_its_kernel(fitted, YEARS, y, LATER)
    assert likelihood > gp.log_marginal_likelihood_value_ - 0.5
    with pytest.warns(ConvergenceWarning):
        GPRegressor(kernel, depth=12).fit(YEARS, y).predict(LATER)


@pytest.mark.parametrize("kernel", [Cauchy(3), RBF(3)])
def test_a_kernel_may_be_bounded_or_not(kernel):
    y = 40 * (np.sin(YEARS[:, 0]) + NOISE)
    fitted = GPRegressor(kernel).fit(YEARS, y)
    assert type(fitted.kernel_.second) is type(kernel)
    assert fitted.noise_ == pytest.approx(8, rel=0.2)
    assert_is_the_gp_of_its_kernel(fitted, YEARS, y, LATER)


def test_a_kernel_that_is_not_stationary_sees_the_origin():
    x, later = YEARS - 1985, LATER - 1985
    y = 3 * x[:, 0] + NOISE
    fitted = GPRegressor(Linear()).fit(x, y)
    np.testing.assert_allclose(fitted.predict(later), 3 * later[:, 0], atol=0.1)
    assert_is_the_gp_of_its_kernel(fitted, x, y, later)


def test_a_number_that_is_not_positive_is_fitted_too():
    x = YEARS - 1985
    fitted = GPRegressor(Pivot()).fit(x, 3 * (x[:, 0] + 2) + NOISE)
    assert fitted.kernel_.second.center == pytest.approx(fitted.y_shift_ / 3 - 2, abs=0.2)


def test_a_noise_that_is_held_up_by_a_far_origin_warns():
    with pytest.warns(RangeWarning, match="noise could not be fitted"):
        GPRegressor(Linear() + 4e6, depth=6).fit(YEARS, 10 * YEARS[:, 0] + NOISE - 4e4)


def test_a_variance_of_zero_stays():
    x = np.c_[NOISE, YEARS - 1994]
    fitted = GPRegressor(Linear([1, 0]) + 1).fit(x, 20 * NOISE + x[:, 1])
    assert fitted.kernel_.second.first.variance[1] == 0


@pytest.mark.parametrize("name", ["rbf", "matern"])
def test_a_named_kernel_in_raw_units(name):
    x, y = np.c_[YEARS, np.full(64, 7)], 40 * (np.sin(YEARS[:, 0]) + NOISE)
    assert_is_the_gp_of_its_kernel(GPRegressor(name).fit(x, y), x, y, np.add(x[:5], [0.1, 0]))


def test_constant_labels():
    assert (GPRegressor(Cauchy(3)).fit(YEARS, np.full(64, 5.0)).predict(LATER) == 5).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": theirs.RBF()}, "kernel must be a name or one of icljax.kernels"),
        ({"kernel": RBF(), "ard": True}, "ard needs a named kernel"),
        ({"kernel": RBF([1, 2])}, "have 1 dimension"),
        ({"kernel": Root()}, "Root has no finite derivative in scale"),
        ({"kernel": Distance()}, "Distance is not positive semi-definite"),
        ({"kernel": Linear(0)}, "0 everywhere"),
    ],
)
def test_bad_kernels(options, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(YEARS, NOISE)


@pytest.mark.slow
def test_scikit_learns_checks_of_parameters():
    """The other checks concern the data, and run with a named kernel."""
    checks = estimator_checks_generator(GPRegressor(Cauchy(3.0) + Linear()))
    chosen = [(e, check) for e, check in checks if re.search("param|clon|repr", str(check.func))]
    assert len(chosen) > 5
    with warnings.catch_warnings(action="ignore"):
        for estimator, check in chosen:
            check(estimator)
