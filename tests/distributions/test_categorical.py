"""The categorical distribution's scores, and its reliability."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close
from matplotlib.figure import Figure
from scipy import stats
from sklearn import metrics

import icljax as icl

P, Q = np.random.default_rng(0).dirichlet(np.ones(4), (2, 50))
Y = np.arange(50) % 4


def test_a_categorical_against_scipy_and_scikit_learn(strict):
    out = icl.Categorical(np.log(P) + 300)
    close(out.probabilities, P, 1e-4)
    close(-out.log_prob(Y).mean(), metrics.log_loss(Y, P), 1e-4)
    close(out.brier(Y), ((P - np.eye(4)[Y]) ** 2).sum(1), 1e-4)
    close(out.correct(Y).mean(), metrics.accuracy_score(Y, P.argmax(1)), 1e-6)
    close(out.entropy(), stats.entropy(P, axis=1), 1e-4)
    close(out.kl(icl.Categorical(np.log(Q))), stats.entropy(P, Q, axis=1), 1e-4)
    close(out.log_prob(np.arange(4)[:, None]), np.log(P).T, 1e-4)
    shares = np.eye(4)[out.sample(KEY, (4000,))].mean(axis=0)
    assert np.abs(shares - P).max() < 4 * 0.5 / 4000**0.5


def test_classes_that_are_ruled_out_and_labels_that_are_none():
    out = icl.Categorical([[0, 0, -np.inf], [np.nan, 0, 0]])
    close((out.entropy()[0], out.log_prob(0)[0], out.kl(out)[0]), (np.log(2), -np.log(2), 0), 1e-6)
    assert out.log_prob(2)[0] == -np.inf
    assert (out.ok.tolist(), out.mode.tolist()) == ([True, False], [0, -1])
    assert np.isnan(out.correct(0)[1])
    for method in (out.log_prob, out.brier, out.correct):
        with pytest.raises(ValueError, match="label 3"):
            method([3, 0])
        assert np.isnan(jax.jit(method)(jnp.array([0.5, 0]))[0])


def test_reliability_and_its_plot():
    said, right = P.max(axis=1), P.argmax(axis=1) == Y
    gaps = [abs((right - said)[(said * 10).astype(int) == i].sum()) for i in range(10)]
    found = icl.analysis.reliability(out := icl.Categorical(np.log(P)), Y)
    close(found.error, sum(gaps) / 50, 1e-5)
    curve = icl.plot.reliability(out, Y, ax=Figure().subplots()).lines[1]
    close(np.asarray(curve.get_ydata(), float), found.accuracy[found.counts > 0], 1e-6)
    with pytest.raises(ValueError, match=r"plot\.reliability"):
        icl.plot.calibration(out, Y)
