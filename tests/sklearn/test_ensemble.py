"""Tables with more rows or columns than a pretrained model takes."""

import pickle

import numpy as np
import pytest

import icljax as icl
from icljax.sklearn import PretrainedClassifier, PretrainedRegressor, _ensemble

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (2032, 100))
TRUTH = np.sin(3 * X[:, 71]) + X[:, 5]
Y = TRUTH + 0.1 * RNG.normal(size=len(X))


def test_a_regressor_finds_two_columns_among_a_hundred_and_keeps_few_rows():
    fitted = PretrainedRegressor(context=(2, 64)).fit(X[32:], Y[32:])
    saved = pickle.dumps(fitted)
    assert len(saved) < 200_000
    mean, deviation = pickle.loads(saved).predict(X[:32], return_std=True)
    told = PretrainedRegressor(context=(2, 64)).fit(X[32:, [5, 71]], Y[32:])
    np.testing.assert_allclose(mean, told.predict(X[:32, [5, 71]]), atol=1e-6)
    assert np.std(mean - TRUTH[:32]) < 0.2 * TRUTH.std()
    assert 0.6 < np.std((Y[:32] - mean) / deviation) < 1.3
    backwards = fitted.fit(X[32:, ::-1], Y[32:]).predict(X[:32, ::-1])
    np.testing.assert_allclose(backwards, mean, atol=1e-9)


def test_a_classifier_does_too_and_every_subset_has_the_rare_class():
    y = np.where(np.arange(len(X)) == 99, "rare", np.where(Y > 0, "up", "down"))
    fitted = PretrainedClassifier(context=(2, 64)).fit(X[32:], y[32:])
    assert fitted.score(X[:32], y[:32]) > 0.8
    assert all(len(set(member.y)) == 3 for member in fitted._members)


@pytest.mark.parametrize("kind", [PretrainedRegressor, PretrainedClassifier])
def test_by_default_a_context_has_1024_rows(kind, monkeypatch):
    asked = []
    monkeypatch.setattr(_ensemble, "rows", lambda *a: asked.append(a[:2]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kind().fit(X[:, :2], Y > 0)
    assert asked == [(2032, 1024)]


def test_subsets_share_out_the_rows_and_the_columns():
    rows = _ensemble.rows(100, 30, 4)
    assert [len(set(own)) for own in rows] == [30] * 4
    assert len(set(np.concatenate(rows))) == 100
    counts = np.bincount(np.ravel(_ensemble.columns(np.r_[9, np.zeros(9)], 4, 30)))
    assert counts[0] == 30 > counts[1:].max() >= counts.min() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda a: icl.Gaussian(a[0], np.exp(a[1])),
        lambda a: icl.GaussianMixture(a, a.T, np.exp(a)),
        lambda a: icl.Binned([-2, -1, 1, 3], 3 * a),
    ],
)
def test_the_ensemble_predicts_the_mixture_of_its_members(make):
    outs = [make(a) for a in X[:2, :9].reshape(2, 3, 3)]
    expected = np.mean([out.cdf(0.3) for out in outs], axis=0)
    np.testing.assert_allclose(_ensemble.mixed(outs).cdf(0.3), expected, atol=1e-6)


def test_means_are_averaged_and_any_members_flag_counts():
    flags = [icl.Diagnostics(empty=np.array([flag, False])) for flag in (False, True)]
    out = _ensemble.mixed([icl.Point([1.0, 2.0], flags[0]), icl.Point([3.0, 6.0], flags[1])])
    assert (out.mean.tolist(), out.ok.tolist()) == ([2, 4], [False, True])
