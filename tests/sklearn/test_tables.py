"""Tables as they come: gaps, text, categories, dates and identifiers."""

import datetime
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import config_context
from sklearn.exceptions import DataConversionWarning
from sklearn.pipeline import make_pipeline

from icljax.kernels import RBF
from icljax.sklearn import (
    GPRegressor,
    LocalPolynomialRegressor,
    PretrainedClassifier,
    PretrainedRegressor,
    _encoding,
    _reading,
)

pytestmark = pytest.mark.filterwarnings("error")
N = 60
Y = np.random.default_rng(0).normal(size=N)
STEPS = np.arange(N)
DAYS = pd.date_range("1970-01-01", periods=N)


def shops(n, seed):
    rng = np.random.default_rng(seed)
    town, area, late = rng.integers(3, size=n), rng.uniform(20, 90, n), rng.random(n) < 0.5
    hours = pd.to_timedelta(rng.integers(9000, size=n), "h")
    x = pd.DataFrame(
        {
            "name": [f"shop {seed}-{i}" for i in range(n)],
            "town": np.array(["Ayr", "Bath", "Cork"])[town],
            "area": np.where(np.arange(n) % 12, area.round(2), np.nan),
            "late": late,
            "opened": pd.Timestamp("2020", tz="Europe/Paris") + hours,
            "notes": None,
        }
    )
    return x, 1000 + 2 * area + np.array([0, 200, -150])[town] + 80 * late + rng.normal(0, 9, n)


def encoded(values, y=Y, room=16):
    """The names and the values of one column's features, and a function that encodes new rows."""

    def columns(values):
        library = pl if hasattr(values, "scatter") else pd
        return _reading.columns(library.DataFrame({"c": values}))

    encoding, features = _encoding.fit(columns(values), np.c_[y], room)
    later = lambda values: np.transpose(encoding.transform(columns(values))).astype(float)  # noqa: E731
    return encoding.names, np.transpose(features).astype(float), later


@pytest.mark.parametrize(
    "kind",
    [
        GPRegressor,
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (LocalPolynomialRegressor, PretrainedRegressor, PretrainedClassifier)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::icljax.sklearn.RangeWarning")
def test_a_table_gives_the_same_however_it_is_named_ordered_or_read(kind):
    (x, y), (new, truth) = shops(64, 0), shops(32, 1)
    y, truth = (y > 1150, truth > 1150) if kind is PretrainedClassifier else (y, truth)
    method = "predict_proba" if kind is PretrainedClassifier else "predict"
    with config_context(transform_output="pandas"):
        fitted = pickle.loads(pickle.dumps(make_pipeline(kind()).fit(x, y)))
    assert fitted.score(new, truth) > 0.85
    assert list(fitted.feature_names_in_) == list(x)
    expected = getattr(fitted, method)(new)

    def csv(table):
        return io.BytesIO(table.to_csv(index=False, na_rep="NA").encode())

    for change in (
        lambda t: t.replace({"Ayr": "z", "Cork": "a"}).astype({"town": "category"}).iloc[:, ::-1],
        lambda t: pd.read_csv(csv(t)).to_numpy(),
        lambda t: pl.read_csv(csv(t), try_parse_dates=True),
    ):
        found = getattr(kind().fit(change(x), y), method)(change(new))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_new_category_is_an_average_one_and_a_new_gap_is_the_median():
    x, y = shops(64, 0)
    fitted = GPRegressor().fit(x, y)
    rows = x.iloc[[1] * 4].assign(town=["Cork", "Derry", None, "Bath"], notes="new", late=None)
    low, new, unknown, high = fitted.predict(rows)
    assert low + 100 < new == unknown < high - 100
    assert fitted.predict(rows.assign(late=x.late.median()))[0] == low
    assert len(fitted.features_) == len(fitted.lengthscale_) == 9
    assert np.isinf(fitted.lengthscale_[np.isin(fitted.features_, ["name", "notes"])]).all()


@pytest.mark.parametrize(
    "values",
    [
        DAYS,
        DAYS.date,
        DAYS.to_period("D"),
        DAYS.tz_localize("UTC").tz_convert("America/Lima"),
        DAYS.strftime("%Y-%m-%d"),
        DAYS.strftime("%m/%d/%Y"),
        DAYS.strftime("%d/%m/%Y %H:%M"),
        DAYS.strftime("%Y-%m-%dT05:30:00+05:30"),
        DAYS.strftime("%d/%m/%y"),
        DAYS.strftime("%d-%b-%Y"),
        DAYS.strftime("%A, %B %d, %Y"),
        DAYS.strftime("%B %d, %Y, %I:%M %p"),
        DAYS.strftime("%Y-%m-%d %H:%M:%S UTC"),
        DAYS - DAYS[0],
        (DAYS - DAYS[0]).astype(str),
        pl.Series(DAYS.to_numpy()).dt.date(),
        pl.Series(DAYS.to_numpy()).dt.convert_time_zone("Asia/Tokyo"),
        pl.Series((DAYS - DAYS[0]).to_numpy()),
        [f" {i} " for i in STEPS],
        [f"{i}%" for i in STEPS],
        pd.array(STEPS, "Int8"),
        pl.Series(STEPS, dtype=pl.Int128),
    ],
)
def test_dates_are_days_and_numerals_are_numbers_with_or_without_gaps(values):
    np.testing.assert_array_equal(encoded(values)[1], STEPS[:, None])
    if hasattr(values, "scatter"):
        gappy = values[1:].extend_constant(None, 1).gather(np.roll(STEPS, 1))
    else:
        gappy = pd.Series(values).where(STEPS > 0)
    names, found, _ = encoded(gappy)
    assert names == ["c", "c is missing"]
    np.testing.assert_array_equal(found, np.c_[np.r_[30, STEPS[1:]], STEPS == 0])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,200.50", "-$3"], [1200.5, -3]),
        (["$1,200", "$3"], [1200, 3]),
        (["1,200", "1,200,000"], [1200, 1.2e6]),
        (["1.200,5 €", "0,25"], [1200.5, 0.25]),
        (["1\N{NO-BREAK SPACE}200,5", "7"], [1200.5, 7]),
        (["0,125", "1,500"], [0.125, 1.5]),
        (["\N{MINUS SIGN}3.5", "($1,200)"], [-3.5, -1200]),
        (["3.5-", "\N{FULLWIDTH DIGIT SEVEN}"], [-3.5, 7]),
        (["TRUE", "false"], [1, 0]),
        (["12:00 PM", "6:00 pm"], [0.5, 0.75]),
        (["-1 days +06:00:00", "2 days 12:00:00"], [-0.75, 2.5]),
        (np.array([0, 864], "timedelta64[ns]"), [0, 1e-11]),
        (["1970/01/02 6:00 PM", "1970-01-01"], [1.75, 0]),
        (pd.date_range("1800", periods=2, tz="UTC").tz_convert("Asia/Tokyo"), [-62091, -62090]),
        (["6:00", "18:00:00.0"], [0.25, 0.75]),
        ([datetime.time(6), datetime.time(18)], [0.25, 0.75]),
    ],
)
def test_other_ways_to_write_a_number(cells, expected):
    assert encoded(cells, Y[:2])[1].ravel().tolist() == expected


def test_a_column_is_not_judged_by_its_first_rows():
    hours = pd.date_range("1970-01-01", periods=600, freq="h")  # 288 of them read month first too
    found = encoded(hours.strftime("%d/%m/%Y %H:%M"), np.zeros(600))[1]
    np.testing.assert_allclose(found[:, 0], np.arange(600) / 24)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2021", "03/04/2021"], "31/03/2024, .* '03/04/2021' in row 1.*to_datetime"),
        (["1/2/21 9:00", "?", *(f"3/{i}/21" for i in range(1, 9))], "'1/2/21 9:00' in row 0"),
        (["950", None, "1,234"], "1,234.5 or numbers like 1.234,5, .* '1,234' in row 2.*decimal="),
        (["€1.234", "€7"], "'€1.234' in row 0"),
        (["25/12/71", "25/12/65"], "'25/12/65' in row 1 may be in either century"),
    ],
)
def test_text_that_reads_in_two_ways_is_refused(cells, message):
    with pytest.raises(ValueError, match=f"'c' of X is ambiguous: .*{message}"):
        encoded(cells, Y[: len(cells)])


@pytest.mark.parametrize(("form", "day"), [("%d/%m/%Y", 31), ("%m/%d/%Y", 1)])
def test_one_row_settles_the_order_of_day_and_month_for_new_rows_too(form, day):
    days = pd.date_range("1970-01-01", periods=600, freq="MS").insert(301, "1995-01-13")
    later = encoded(days.strftime(form), np.zeros(601))[2]
    assert later(["01/02/1970", "1970-01-25"]).tolist() == [[day], [24]]


def test_text_is_not_ambiguous_if_it_is_constant_or_declared_to_be_categories():
    assert encoded(["03/04/2021"] * N)[0] == ["c"]
    assert encoded(pd.Categorical(["1,234", "950"] * 30))[0] == ["c=950"]


@pytest.mark.parametrize(
    "cells", [["1-2", "3-5", "10-20"], ["T1", "P1", "5 m"], ["May", "now", "1st"]]
)
def test_codes_are_not_taken_for_times(cells):
    assert encoded(cells * 20)[0] == [f"c={cell}" for cell in cells]


def test_numbers_with_a_unit_are_not_ignored_in_silence_as_names_are():
    with pytest.warns(DataConversionWarning, match="'c' of X is taken for names.*'0 kg'"):
        encoded([f"{i} kg" for i in STEPS])
    assert not encoded([f"{i}{i * 7919:x}" for i in STEPS])[1].any()


def test_an_accent_is_the_same_however_it_is_stored():
    assert encoded(["Malm\xf6", "Malmo\u0308", "Ayr"] * 20)[0] == ["c=Ayr"]


@pytest.mark.parametrize("names", [[2019, 2020], pd.MultiIndex.from_product([["a"], ["b", "c"]])])
def test_columns_in_another_order_are_refused_whatever_their_names(names):
    x = pd.DataFrame(np.c_[STEPS, Y], columns=names)
    fitted = LocalPolynomialRegressor(1, [0.5, np.inf]).fit(x, np.sin(STEPS / 9))
    with pytest.raises(ValueError, match="must be in the same order"):
        fitted.predict(x.iloc[:, ::-1])


def test_a_masked_value_is_a_gap():
    (column,) = _reading.columns(np.ma.masked_equal([[1], [-999]], -999))
    assert column.values.tolist() == [1, None]


def test_large_integers_keep_their_digits_beside_a_gap():
    x = pd.DataFrame({"c": pd.array([None, 2**60 + 1, 2**60 + 2], "Int64")})
    assert _encoding.fit(_reading.columns(x), np.c_[Y[:3]], 0)[1][0][1] == 2**60 + 1


def test_a_stray_word_among_numbers_is_a_gap_and_says_so():
    with pytest.warns(DataConversionWarning, match="'c' of X should hold numbers.* 59 is '\\?'"):
        _, found, later = encoded([*STEPS[:-1], "?"])
    with pytest.warns(DataConversionWarning):
        assert found[-2:].tolist() == [[58, 0], *later(["?"]).tolist()] == [[58, 0], [29, 1]]
    with pytest.raises(ValueError, match="should hold numbers, but row 0 is 'Ayr'"):
        encoded(STEPS)[2](["Ayr", "Bath"])
    with pytest.raises(ValueError, match="should hold dates, but row 0 is '3'"):
        encoded(DAYS)[2]([3, 4])
    with pytest.raises(ValueError, match="'c' of X holds dict objects"):
        encoded([{"a": 1}] * N)


@pytest.mark.parametrize(
    "values",
    [
        pd.Categorical(STEPS % 3),
        pd.cut(STEPS % 3, 3),
        pl.Series(["a", "b", "c"] * 20, dtype=pl.Categorical),
        pl.Series(["a", "b", None] * 20),
        [1, "2", "3+"] * 20,
    ],
)
def test_a_few_categories_are_one_hot(values):
    _, found, later = encoded(values)
    np.testing.assert_array_equal(found, np.eye(3)[STEPS % 3])
    np.testing.assert_array_equal(later(values[1:3]), found[1:3])
    np.testing.assert_allclose(later(["new"]), [[1 / 3] * 3])


def test_with_little_room_a_category_is_its_mean_label_unless_that_is_chance():
    values, effect = ["a", "b", "c"] * 20, np.resize([0, 2, -2], N)
    assert encoded(values, Y, 2)[1].ravel().tolist() == [0, 1, 2] * 20
    np.testing.assert_allclose(encoded(values, effect, 2)[1].ravel(), effect * 20 / 22)


def test_many_categories_do_not_leak_a_rows_own_label():
    values, effect = [f"k{i % 15}" for i in STEPS], 4 * Y[STEPS % 15]
    _, found, later = encoded(values, y := effect + Y)
    assert np.corrcoef(found[:, 0], effect)[0, 1] > 0.9
    assert np.corrcoef(later(values)[:, 0], effect)[0, 1] > 0.95
    assert encoded(values, y + (STEPS == 7))[1][7] == found[7]
    assert not encoded(values, Y)[1].any()
    assert not encoded([f"id{i // 2}" for i in STEPS], Y[STEPS // 2])[1].any()  # copies of rows


def test_a_date_gives_only_the_cycles_that_the_labels_follow():
    weekly = STEPS + 3.0 * (DAYS.day_of_week > 4) + Y / 3
    names, _, later = encoded(DAYS, weekly)
    assert names == ["c", "c cos(week)", "c sin(week)"]
    np.testing.assert_allclose(later(["1970-04-02"]), [[91, 1, 0]])
    assert encoded(DAYS, STEPS + Y)[0] == encoded(DAYS, weekly, room=0)[0] == ["c"]


@pytest.mark.slow
def test_a_kernel_object_sees_each_column_once_and_dates_in_days():
    x = pd.DataFrame({"day": DAYS.where(STEPS > 0), "town": ["a", "b", "c"] * 20})
    y = np.sin(np.r_[30, STEPS[1:]] / 5) + np.resize([0, 2, -2], N) + Y / 20
    fitted = GPRegressor(RBF([5.0, 1.0])).fit(x, y)
    assert list(fitted.features_) == ["day", "town"]
    assert 5 < fitted.kernel_.second.lengthscale[0] < 20
    assert fitted.score(x, y) > 0.99


def test_a_bandwidth_is_given_for_each_column_or_each_feature():
    x = pd.DataFrame({"town": ["a", "b", "c"] * 20, "t": STEPS})
    for bandwidth in ([np.inf, 0.5], [np.inf] * 3 + [0.5]):
        fitted = LocalPolynomialRegressor(1, bandwidth).fit(x, np.sin(STEPS / 9))
        assert list(fitted.features_[fitted.columns_]) == ["t"]
