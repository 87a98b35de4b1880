"""LocalPolynomialRegressor's bandwidths, degree and clipping."""

import tracemalloc

import numpy as np
import pytest

import icljax as icl
from icljax.sklearn import LocalPolynomialRegressor, RangeWarning, _local_search
from icljax.sklearn._local_search import Search, Setting

pytestmark = pytest.mark.filterwarnings("error")


def draw(n, columns, truth):
    """A table with noise 0.1, and queries inside it with their true values."""
    rng = np.random.default_rng(0)
    x, new = rng.random((n, columns)), rng.uniform(0.05, 0.95, (64, columns))
    return x, truth(*x.T) + 0.1 * rng.normal(size=n), new, truth(*new.T)


def error(fitted, new, truth):
    return np.sqrt(np.mean((fitted.predict(new) - truth) ** 2))


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.usefixtures("x64")
def test_the_search_scores_the_estimator_that_predicts(degree):
    x, y, new, _ = draw(60, 3, lambda a, b, c: np.sin(4 * a) + b)
    errors = Search(x, y, None, 99).held_out(Setting(degree, (0.8, np.inf, 1.5))).errors
    prompt = icl.Prompt(x[:, ::2], y, new[:, ::2])
    expected = icl.reference.cross_validation_error(degree, [0.8, 1.5], prompt)
    assert np.mean(errors**2) == pytest.approx(float(expected), rel=1e-8)


@pytest.mark.parametrize(
    ("rows", "shift", "most"),
    [(7, 999, 0.08), (7, -1e9, 0.08), (slice(30), 365, 0.15), (slice(30), 1e7, 0.15)],
)
def test_gaps_and_outliers(rows, shift, most):
    x, y, new, truth = draw(60, 1, lambda t: np.sin(10 * t))
    x *= 10
    x[rows] += shift
    assert error(LocalPolynomialRegressor().fit(x, y), 10 * new, truth) < most


def test_an_outlier_does_not_widen_the_window_past_what_the_solver_resolves():
    x, y, new, truth = draw(60, 1, lambda t: 30 * t**2)
    x[7] = 1e6
    assert error(LocalPolynomialRegressor().fit(x, y), new, truth) < 0.08


def test_a_narrow_window_is_not_chosen_by_luck():
    """With six points a cycle, some quadratics pass through three that are nearly one."""
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x, new = rng.random((150, 1)), np.linspace(0, 1, 256)[:, None]
        y = np.sin(50 * np.pi * x[:, 0]) + 0.1 * rng.normal(size=150)
        with pytest.warns(RangeWarning, match="too few neighbours|no training point"):
            found = error(LocalPolynomialRegressor().fit(x, y), new, np.sin(50 * np.pi * new[:, 0]))
        assert found < 0.55


@pytest.mark.parametrize("outlier", [0.5, 999])
def test_each_column_has_its_own_scale(outlier):
    x, y, new, truth = draw(250, 2, lambda a, b: np.sin(40 * a) + 2 * b**2)
    x[0, 0] = outlier
    fitted = LocalPolynomialRegressor().fit(x, y)
    widths = fitted.bandwidth_ * fitted.bandwidth_factors_
    assert isinstance(fitted.bandwidth_, float)
    assert widths[1] * x[:, 1].std() > 8 * widths[0] * x[:, 0].std()
    assert error(fitted, new, truth) < 0.12
    again = LocalPolynomialRegressor(fitted.degree_, widths).fit(x, y)
    np.testing.assert_allclose(again.predict(new), fitted.predict(new), atol=1e-9)


@pytest.mark.usefixtures("x64")
def test_a_given_bandwidth_is_in_standard_deviations_of_every_column():
    x, y, new, _ = draw(250, 2, lambda a, b: np.sin(4 * a))
    fitted = LocalPolynomialRegressor(2, 1.5).fit(x, y)
    expected = icl.reference.local_polynomial(2, 1.5 * x.std(axis=0), icl.Prompt(x, y, new)).mean
    np.testing.assert_allclose(fitted.predict(new), expected, atol=1e-6)
    assert (fitted.bandwidth_, *fitted.bandwidth_factors_) == (1.5, 1, 1)
    for wrong in (0, np.nan, np.inf, [1, 2, 3], [1, -1]):
        with pytest.raises(ValueError, match="bandwidth must be a positive number, or one for"):
            LocalPolynomialRegressor(bandwidth=wrong).fit(x, y)


def test_columns_of_noise_and_copies_are_left_out():
    x, y, new, truth = draw(60, 5, lambda a, b, c, *_: np.sin(10 * c))
    fitted = LocalPolynomialRegressor().fit(x, y)
    assert list(fitted.columns_) == [2] == list(np.flatnonzero(fitted.bandwidth_factors_ < np.inf))
    assert error(fitted, new, truth) < 0.08
    assert len(LocalPolynomialRegressor().fit(x[:, [2, 2, 2]] * [1, 5, -2], y).columns_) == 1


def test_a_line_is_extrapolated_until_a_warning_says_that_it_is_clipped():
    x = np.arange(20.0, 30)[:, None]
    fitted = LocalPolynomialRegressor().fit(x, 3 * x[:, 0])
    np.testing.assert_allclose(fitted.predict([[15], [35]]), [45, 105], atol=1e-5)
    with pytest.warns(RangeWarning, match="2 of 3 rows are clipped") as caught:
        far = fitted.predict([[-10], [25], [60]])
    assert len(caught) == 1
    np.testing.assert_allclose(far, 73.5 + np.array([-5 * 13.5, 1.5, 5 * 13.5]), atol=1e-5)


@pytest.mark.slow
def test_a_large_table_is_searched_at_its_own_spacing_in_little_memory():
    x, y, *_ = draw(8000, 1, lambda t: np.sin(1200 * np.pi * t))
    tracemalloc.start()
    fitted = LocalPolynomialRegressor().fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.1 < 600 * fitted.bandwidth_ * x.std() < 1  # in periods
    assert peak < 2e7  # the distances from the held-out rows alone would take 3e7


@pytest.mark.usefixtures("x64")
def test_a_window_that_cannot_support_the_polynomial_gets_a_lower_degree():
    """Beside the main rows lie two that are nearly one, and one alone. All are noisy."""
    x, y, *_ = draw(60, 1, lambda t: np.sin(10 * t))
    x[:3, 0], y[:3] = [2, 2.001, 3], [0.2, -0.2, 0.5]
    new = np.array([[0.5], [2.1], [3.1]])
    fitted = LocalPolynomialRegressor(2, 0.2 / x.std()).fit(x, y)
    with pytest.warns(RangeWarning, match="2 of 3 rows have too few .* get a lower degree"):
        found = fitted.predict(new)
    flat, line, curve = (
        icl.reference.local_polynomial(degree, 0.2, icl.Prompt(x, y, new)).mean
        for degree in range(3)
    )
    assert line[1] < -30
    np.testing.assert_allclose(found, [curve[0], flat[1], 0.5], atol=1e-5)


def test_the_search_stops_at_its_count_of_work_and_keeps_the_columns_that_matter(monkeypatch):
    x, y, *_ = draw(400, 300, lambda *x: np.sin(12 * x[77]) + 4 * (x[200] - 0.5) ** 2)
    kept = _local_search.promising(x, y)
    assert (kept[:2].tolist(), len(kept) < 20) == ([77, 200], True)
    monkeypatch.setattr(_local_search, "_WORK", 2**27)
    search = Search((x[:, kept] - 0.5) * 12**0.5, (y - y.mean()) / y.std(), None, 99)
    fits = []
    held_out = search.held_out
    monkeypatch.setattr(search, "held_out", lambda setting: fits.append(1) or held_out(setting))
    assert search.score(search.best())[0] < np.log(0.3)
    assert len(search.held) == 128
    assert len(fits) < 350


def test_the_luckiest_of_many_columns_of_noise_is_not_believed():
    x, y, *_ = draw(60, 40, lambda a, *_: 0 * a)
    best = Search((x - 0.5) * 12**0.5, (y - y.mean()) / y.std(), None, 99, among=40).best()
    assert (best.degree, min(best.widths)) == (0, 25.6 * 40)
