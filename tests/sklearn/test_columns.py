"""Columns that hold no information, numbers of awkward types, and columns that are refused."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier
from sklearn.datasets import make_friedman1

import icljax as icl
from icljax.kernels import RBF
from icljax.sklearn import (
    GPRegressor,
    LocalPolynomialRegressor,
    PretrainedClassifier,
    PretrainedRegressor,
    RangeWarning,
)

pytestmark = pytest.mark.filterwarnings("error")
N = 64
RNG = np.random.default_rng(0)
X = pd.DataFrame({"t": np.linspace(0, 10, N)})
Y = np.sin(X.t.to_numpy()) + 0.1 * RNG.normal(size=N)
JITTER = (1 + 1e-7 * RNG.normal(size=N)).astype(np.float32)
REFUSED = {
    "lists": ([[1, 2]] * N, "holds sequences.*a column of its own"),
    "complex": (X.t + 1j, "holds complex numbers"),
    "infinity": ([1.0] * 63 + [np.inf], "contains infinity"),
    "infinity as text": ([*map(str, range(63)), "-Inf"], "contains infinity"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GPRegressor, LocalPolynomialRegressor, PretrainedRegressor])
def test_columns_without_information_change_nothing(kind):
    assert len(set(JITTER)) > 3
    more = X.assign(jitter=JITTER, nullable=pd.array(-300 * JITTER, "Float32"), zero=0, flag=True)
    more = more[["jitter", "zero", "t", "nullable", "flag"]]
    fitted, expected = kind().fit(more, Y), kind().fit(X, Y).predict(X)
    np.testing.assert_allclose(fitted.predict(more), expected, atol=1e-12, rtol=0)
    with pytest.warns(RangeWarning, match="'jitter' was constant"):
        fitted.predict(more.assign(jitter=np.float32(1.001)))


def test_rounding_is_known_by_the_type_of_an_array_or_of_a_lists_numbers():
    single = np.c_[JITTER, X.t].astype(np.float32)
    for table in (single, [list(row) for row in single]):
        assert np.isinf(LocalPolynomialRegressor(1, 1).fit(table, Y).x_scale_).tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore::icljax.sklearn.RangeWarning")
def test_the_order_of_plain_numeric_columns_changes_nothing():
    x, y = make_friedman1(N, 6, noise=1, random_state=0)
    order = [4, 2, 5, 0, 3, 1]
    first, second = (LocalPolynomialRegressor().fit(table, y) for table in (x, x[:, order]))
    assert first.bandwidth_factors_[order].tolist() == second.bandwidth_factors_.tolist()
    assert (first.degree_, first.bandwidth_) == (second.degree_, second.bandwidth_)
    assert second.columns_.tolist() == sorted(second.columns_)
    first, second = (PretrainedRegressor().fit(t, y).predict(t) for t in (x, x[:, order]))
    np.testing.assert_allclose(first, second, atol=1e-9, rtol=0)


def test_your_own_model_gets_plain_columns_in_their_order():
    x, model = np.c_[X.t, Y], icl.pretrained("gp-d16")
    inputs = PretrainedRegressor(model).fit(x, Y).context_[0]
    np.testing.assert_allclose(np.corrcoef(inputs[:, :2].T, x.T).diagonal(2), 1)


def test_constant_columns_do_not_count_against_a_models_dim():
    wide = np.c_[np.ones((N, 20)), X]
    expected = PretrainedRegressor().fit(X, Y).predict(X)
    np.testing.assert_array_equal(PretrainedRegressor().fit(wide, Y).predict(wide), expected)


@pytest.mark.parametrize(
    "column",
    [
        1.7e9 + np.arange(N) / 1000,
        np.int32(1_700_000_000) + np.arange(N, dtype=np.int32),
        2**52 + np.arange(N) // 6,
        np.arange(2000, 2000 + N, dtype=np.float32),
        np.float32(1.7e9) + 128 * np.arange(N, dtype=np.float32),
        pd.Categorical(range(N)),
        [decimal.Decimal(i) for i in range(N)],
        [str(i) for i in range(N)],
    ],
    ids=["seconds", "int32", "int64", "years", "float32", "categories", "decimals", "numerals"],
)
def test_numbers_stay_whatever_their_offset_or_type(column):
    x = pd.DataFrame({"jitter": JITTER, "t": column})
    assert LocalPolynomialRegressor().fit(x, Y).score(x, Y) > 0.85


STEPS = np.arange(N) % 10
EXACT = {
    "float16 years": np.float16(2015 + STEPS),
    "float16 prices": np.float16(100 + STEPS / 16),
    "float32 Julian dates": np.float32(2_460_000 + STEPS / 4),
    "whole float64": 2.0**52 + STEPS,
    "int64": 2**60 + STEPS,
    "UInt64": pd.array(np.uint64(2**63) + STEPS.astype(np.uint64), "UInt64"),
    "Python integers": [-(2**70) + int(step) for step in STEPS],
    "tiny": 2.0**-700 * STEPS,
    "huge": 2.0**700 * STEPS,
}


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [LocalPolynomialRegressor(), PretrainedClassifier(orders=1)])
def test_values_that_differ_exactly_are_not_rounding(estimator):
    """The regressors share the code that standardises a column, so one stands for all."""
    y = STEPS // 4 if is_classifier(estimator) else STEPS + Y / 10
    plain = pd.DataFrame({"site": 0.5, "t": STEPS})
    expected = estimator.fit(plain, y).predict(plain)
    assert np.corrcoef(expected, y)[0, 1] > 0.99
    for name, column in EXACT.items():
        x = plain.assign(t=column)
        found = estimator.fit(x, y).predict(x[3:])
        np.testing.assert_allclose(found, expected[3:], atol=1e-4, err_msg=name)


def test_exact_columns_stay_even_if_y_seems_not_to_depend_on_them():
    x = X.assign(half=np.float16(100 + STEPS % 2 / 16), whole=np.float32(2**23 + STEPS % 2))
    assert np.isfinite(LocalPolynomialRegressor().fit(x, Y).x_scale_).all()


def test_ten_years_in_float16():
    x = np.arange(2015, 2025, dtype=np.float16)[:, None]
    assert GPRegressor().fit(x, np.arange(10)).score(x, np.arange(10)) > 0.9999


def test_a_kernel_object_sees_the_last_digits_of_large_integers():
    x, y = 2**60 + STEPS[:, None], STEPS + Y / 10
    assert GPRegressor(RBF(3.0)).fit(x, y).score(x, y) > 0.99


@pytest.mark.parametrize("name", EXACT)
def test_labels_that_differ_exactly_are_not_rounding(name):
    fitted = LocalPolynomialRegressor().fit(STEPS[:, None], EXACT[name])
    first, second = np.asarray(EXACT[name]).tolist()[:2]
    assert fitted.y_scale_ / (second - first) == pytest.approx(STEPS.std())
    expected = np.asarray(EXACT[name], float)
    np.testing.assert_allclose(
        fitted.predict(STEPS[:, None]), expected, 2**-52, (second - first) / 100
    )


@pytest.mark.parametrize(("cells", "text"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_column_and_the_cure(cells, text):
    bad, fitted = X.assign(odd=cells), LocalPolynomialRegressor().fit(X.assign(odd=0), Y)
    with pytest.raises(ValueError, match=f"Column 'odd' of X {text}"):
        fitted.predict(bad)
    with pytest.raises(ValueError, match=f"Column 'odd' of X {text}"):
        GPRegressor().fit(bad, Y)
    with pytest.raises(ValueError, match=f"Column 1 of X {text}"):
        PretrainedRegressor().fit(bad.astype(object).to_numpy().tolist(), Y)
    with pytest.raises(ValueError, match=f"y {text}"):
        GPRegressor().fit(X, bad.odd)


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        (["a", "b"] * 32, "y holds text, first in row 0: 'a'"),
        (pd.Series([1.0, pd.NA] * 32, dtype=object), "y contains NaN or a missing value.* row 1"),
        ([datetime.date(2020, 1, 1)] * N, "y holds date objects"),
        (pd.to_timedelta(range(N), "D"), "y holds timedelta64 objects"),
        (np.c_[Y, np.r_[Y[1:], np.nan]], "y contains NaN.* row 63"),
    ],
)
def test_labels_must_be_numbers(labels, text):
    with pytest.raises(ValueError, match=text):
        GPRegressor().fit(X, labels)
