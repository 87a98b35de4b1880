import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

import icljax as icl
from icljax.sklearn import PretrainedClassifier, PretrainedRegressor, RangeWarning

pytestmark = pytest.mark.filterwarnings("error")
NAMES = np.array(["flat", "house", "villa"])


def homes(n=60, seed=0):
    """In raw units, with a constant column. Also gives the Bayes classifier's answers."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n)
    centres = np.array([[0, 0], [2.5, 0], [1, 2.5]])
    z = centres[y] + rng.normal(size=(n, 2))
    columns = {"year": 1990 + 8 * z[:, 0], "price": 4e5 + 5e4 * z[:, 1], "site": 7.0}
    x = pd.DataFrame(columns | {"stamp": 1.7e9 + 1e6 * rng.random(n)})
    return x, NAMES[y], NAMES[((z[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)]


@pytest.mark.slow
def test_scikit_learns_checks():
    with warnings.catch_warnings(action="ignore"):  # of outlying rows and skipped checks
        results = check_estimator(PretrainedClassifier(context=(2, 64), orders=2))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_it_nears_the_bayes_classifier_in_raw_units():
    (x, y, _), (new, _, best) = homes(), homes(300, seed=1)
    fitted = pickle.loads(pickle.dumps(PretrainedClassifier().fit(x, y)))
    found = fitted.predict_proba(new)
    assert found.shape == (300, 3)
    np.testing.assert_allclose(found.sum(axis=1), 1)
    assert np.mean(fitted.predict(new) == best) > 0.88


@pytest.mark.parametrize("typo", [19_900, -1e12])
def test_one_mistyped_value_does_not_flatten_its_column(typo):
    (x, y, _), (new, _, best) = homes(), homes(300, seed=1)
    x.loc[0, "year"] = typo
    assert np.mean(PretrainedClassifier(orders=4).fit(x, y).predict(new) == best) > 0.88


def test_constant_columns_leave_the_shares_of_the_classes():
    fitted = PretrainedClassifier().fit(np.full((100, 2), 2020), np.arange(100) < 80)
    assert fitted.predict_proba([[2020, 2020]])[0] == pytest.approx([0.2, 0.8], abs=0.06)


def test_the_order_of_columns_and_rows_and_the_names_of_classes_do_not_matter():
    (x, y, _), (new, _, _) = homes(), homes(20, seed=1)
    expected = PretrainedClassifier().fit(x, y).predict_proba(new)
    order, names = ["stamp", "site", "price", "year"], {"flat": 30, "house": -1, "villa": 7}
    other = PretrainedClassifier().fit(x[order][::-1], pd.Series(y).map(names)[::-1])
    np.testing.assert_allclose(other.predict_proba(new[order])[:, [2, 0, 1]], expected, atol=1e-9)


def test_the_order_of_columns_that_hold_the_same_values_does_not_matter():
    grid = np.indices((4, 4, 4)).reshape(3, -1).T
    y = grid @ [3, 2, 1] > 8
    first, second = (
        PretrainedClassifier(orders=2).fit(x, y).predict_proba(x) for x in (grid, grid[:, ::-1])
    )
    np.testing.assert_allclose(first, second, atol=1e-9)


@pytest.mark.parametrize(
    "convert",
    [
        pd.Categorical,
        lambda y: y == "flat",
        lambda y: (y == "flat").astype(float),
        lambda y: pd.Series(y, dtype="string"),
        lambda y: np.where(y == "flat", *np.array(["2020-01-01", "2021-05-05"], "datetime64[D]")),
        list,
        lambda y: pd.Series(np.searchsorted(NAMES, y), dtype=object),
        lambda y: pd.Series(y == "flat", dtype=object),
        lambda y: pd.Series(y == "flat", dtype="boolean"),
        lambda y: pd.cut(np.searchsorted(NAMES, y), 3),
        lambda y: pd.Series(2**60 + np.searchsorted(NAMES, y), dtype="Int64"),
        lambda y: pd.Categorical(2**60 + np.searchsorted(NAMES, y)),
        lambda y: [2**70 + int(i) for i in np.searchsorted(NAMES, y)],
    ],
)
def test_labels_of_any_type(convert):
    x, y, _ = homes()
    fitted, given = PretrainedClassifier(orders=1).fit(x, convert(y)), np.asarray(convert(y))
    found = fitted.predict(x)
    assert (found.dtype, set(found.tolist())) == (given.dtype, set(given.tolist()))
    assert fitted.score(x, convert(y)) == np.mean(found == given) > 0.8


def test_a_list_keeps_integers_that_no_one_dtype_holds():
    x, y, _ = homes()
    labels = [-1, 2**63, 2**63 + 1]
    fitted = PretrainedClassifier().fit(x, [labels[i] for i in np.searchsorted(NAMES, y)])
    assert fitted.classes_.tolist() == labels


def test_a_score_takes_weights_and_refuses_labels_of_another_kind():
    x, y, _ = homes()
    fitted = PretrainedClassifier(orders=1).fit(x, y)
    wrong = fitted.predict(x) != y
    assert fitted.score(x, y, 1 + wrong) == pytest.approx((~wrong).sum() / (60 + wrong.sum()))
    with pytest.raises(ValueError, match="y holds labels like"):
        fitted.score(x, np.searchsorted(NAMES, y))


def test_a_job_of_hours_is_refused_before_it_starts():
    x = np.random.default_rng(0).random((100_000, 2))
    with pytest.raises(ValueError, match=r"16 passes over 100,000 rows takes .* operations"):
        PretrainedClassifier(context=(2, 100_000)).fit(x, x[:, 0] > 0.5)
    fitted = PretrainedClassifier(context=(2, 30_000)).fit(x[:30_000], x[:30_000, 0] > 0.5)
    with pytest.raises(ValueError, match="Predicting 100,000 rows from 30,000"):
        fitted.predict(x)


@pytest.mark.slow
def test_many_queries_share_a_long_context():
    (x, y, _), (new, _, _) = homes(300), homes(130, seed=1)
    fitted = PretrainedClassifier(context=(2, 300), orders=1).fit(x, y)
    np.testing.assert_allclose(fitted.predict_proba(new)[-9:], fitted.predict_proba(new[-9:]))


def test_one_class_is_certain():
    x, _, _ = homes()
    assert (PretrainedClassifier(orders=2).fit(x, ["a"] * 60).predict_proba(x) == 1).all()


def test_warnings_outside_its_range():
    x, y, _ = homes()
    with pytest.warns(RangeWarning, match="trained on 32 to 200 rows, and X has 12"):
        PretrainedClassifier().fit(x[:12], y[:12])
    fitted, far = PretrainedClassifier(orders=2).fit(x, y), x[:2].assign(year=[1990, 1e200])
    with pytest.warns(RangeWarning, match="1 of 2 rows lie outside") as caught:
        found, _ = fitted.predict_proba(far), fitted.predict(far)
    assert np.isfinite(found).all()
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_refusals():
    x, y, _ = homes()
    for table, labels, message in (
        (x, np.arange(60) % 11, "11 classes, but the model takes at most 10"),
        (x, x.year, "Unknown label type"),
        (x, [*y[:-1], None], "missing label, first in row 59"),
        (x, pd.Series([*y[:-1], None], dtype="string"), "missing label, first in row 59"),
        (x, [*y[:-1], 3], "mixes text with other labels"),
        (x, pd.Series([1, (2, 3)] * 30), "labels do not sort"),
    ):
        with pytest.raises(ValueError, match=message):
            PretrainedClassifier().fit(table, labels)
    with pytest.raises(ValueError, match="Use PretrainedRegressor"):
        PretrainedClassifier("gp-d16").fit(x, y)
    with pytest.raises(ValueError, match="Use PretrainedClassifier"):
        PretrainedRegressor("tabular-d16").fit(x, x.year)


def test_a_construction_serves_as_the_model(x64):
    x, y, _ = homes()
    kernel, z = (
        icl.kernels.RBF(2.0, 3.0),
        icl.priors.squashed(x.drop(columns="site").apply(_scaled)),
    )
    fitted = PretrainedClassifier(icl.construct.logistic(kernel, 0.05, 5, 200, 3), orders=2)
    prompt = icl.Prompt(z.to_numpy(), np.searchsorted(NAMES, y), z.to_numpy())
    expected = icl.reference.logistic(kernel, 0.05, prompt, 3).probabilities
    np.testing.assert_allclose(fitted.fit(x, y).predict_proba(x), expected, atol=1e-6)


def _scaled(column):
    return (column - column.mean()) / column.std(ddof=0)
