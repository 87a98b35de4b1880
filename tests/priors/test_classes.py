"""Priors of classes, and evaluating and training on them."""

import chex
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close
from scipy import special, stats
from sklearn import linear_model

import icljax as icl
from icljax import priors
from icljax._evaluate._tasks import _STREAM
from icljax.kernels import RBF, Linear


def many(prior, tasks, n, m=4):
    return jax.jit(jax.vmap(lambda key: prior.sample(key, n, m)))(jax.random.split(KEY, tasks))


@pytest.mark.slow
def test_evaluate_pools_the_calibration_error_over_tasks():
    prior, sizes = priors.Logistic(2, 3), {"tasks": 200, "context": 20, "queries": 10}
    model = icl.construct.logistic(Linear(), 1 / 20, 2, 40, classes=3)
    scores = icl.evaluate(KEY, model, prior, **sizes)
    assert set(scores) == {"log_loss", "brier", "accuracy", "calibration_error", "ok"}
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(KEY, _STREAM), np.arange(200))
    tasks = jax.vmap(lambda key: priors.draw(key, prior, (20, 20), 10))(keys)
    out = jax.vmap(icl.predict, (None, 0))(model, tasks.prompt)
    close(scores["accuracy"].values, out.correct(tasks.target).mean(axis=1), 1e-6)
    close(scores["brier"].values, out.brier(tasks.target).mean(axis=1), 1e-5)
    close(scores["calibration_error"].mean, icl.analysis.reliability(out, tasks.target).error, 1e-5)


@pytest.mark.slow
def test_scores_of_the_wrong_kind_are_refused():
    classifier, prior = helpers.standard(head=icl.heads.Categorical(2)), priors.Logistic(2)
    with pytest.raises(ValueError, match="'squared_error' is for numbers"):
        icl.evaluate(KEY, classifier, prior, metrics=["squared_error"])
    with pytest.raises(ValueError, match="'accuracy' is for classes"):
        icl.evaluate(KEY, helpers.standard(), prior, metrics=["accuracy"])
    with pytest.raises(ValueError, match="no useful gradient"):
        icl.pretrain(KEY, classifier, prior, 2, loss="accuracy")
    for wrong in (priors.Logistic(2, 3), priors.Linear(2).sample):
        with pytest.raises(ValueError, match="not one of the classes 0 to 1"):
            icl.pretrain(KEY, classifier, wrong, 2)


@pytest.mark.parametrize(("classes", "link"), [(2, "logit"), (2, "probit"), (3, "logit")])
def test_a_link_gives_the_probabilities_that_it_says(classes, link):
    """For a linear function, a fit to many points recovers weights of unit variance."""
    tasks = many(priors.Linked(priors.Linear(1), classes, link), 150, 1500)
    fit, slopes = linear_model.LogisticRegression(C=1e4, fit_intercept=False), []
    for x, y in zip(np.asarray(tasks.prompt.x), np.asarray(tasks.prompt.y), strict=True):
        slopes.append(np.sum(fit.fit(x, y).coef_ ** 2) / (classes - 1))
    scale = 1 if link == "logit" else 1.73**2  # Φ(f) is close to sigmoid(1.7·f)
    assert np.mean(slopes) / scale == pytest.approx(1, abs=float(3 * stats.sem(slopes) / scale))


def test_a_gp_through_a_link_has_the_right_chance_of_agreement():
    def two_points(key, shape, dtype):
        return jnp.arange(shape[0], dtype=dtype)[:, None]

    prior = priors.Linked(priors.GP(RBF(1.0, 2.0), 0.0, 1, inputs=two_points), link="probit")
    y = many(prior, 4000, 2, 1).prompt.y
    expected = 0.5 + np.arcsin(4 * np.exp(-0.5) / 5) / np.pi  # Sheppard's formula
    assert np.mean(y[:, 0] == y[:, 1]) == pytest.approx(expected, abs=0.025)


def test_cuts():
    source = priors.Linear(2, noise=0.1)
    task, cut = source.sample(KEY, 50, 9), priors.Cut(source, 3, [-0.5, 0.2]).sample(KEY, 50, 9)
    assert (cut.prompt.y == np.digitize(task.prompt.y, [-0.5, 0.2])).all()
    assert (cut.truth == np.digitize(task.truth, [-0.5, 0.2])).all()
    shares = np.eye(4)[many(priors.Cut(source, 4), 100, 50).prompt.y.astype(int)].mean((0, 1))
    close(shares, 0.25, 0.03)
    with pytest.raises(ValueError, match="2 increasing edges"):
        priors.Cut(source, 3, [1, 0])
    with pytest.raises(ValueError, match="draws classes or symbols"):  # its truth is probabilities
        priors.Cut(priors.Markov(3), 2, [0.5]).sample(KEY, 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda d, k: priors.Logistic(4, 5, active_dim=d, active_classes=k),
        lambda d, k: priors.Linked(priors.GP(RBF(), 0.0, 4, active_dim=d), 5, active_classes=k),
        lambda d, k: priors.Cut(priors.ReLUNetwork(4, active_dim=d), 5, active_classes=k),
        lambda d, k: priors.Tabular(4, 5, active_dim=d, active_classes=k),
    ],
    ids=["logistic", "linked", "cut", "tabular"],
)
def test_fewer_features_and_classes_need_no_new_compilation(make):
    def draw(d, k):
        return jax.vmap(lambda key: make(d, k).sample(key, 40, 2))(jax.random.split(KEY, 8))

    chex.clear_trace_counter()
    compiled = jax.jit(chex.assert_max_traces(draw, n=1))
    for d, k in ((1, 2), (3, 4), (4, 5)):
        prompts = compiled(d, k).prompt
        assert np.unique(prompts.y).tolist() == list(range(k))
        assert prompts.x.any(axis=(0, 1)).tolist() == [j < d for j in range(4)]


@pytest.mark.slow
def test_tables_vary_in_size_and_in_difficulty():
    tasks = jax.device_get(many(priors.Tabular(), 200, 150, 100))
    assert helpers.finite(tasks)
    assert np.abs(tasks.prompt.x).max() <= 4
    assert {1, 16} <= set(tasks.prompt.x.any(axis=1).sum(axis=1))
    assert {1, 9} <= set(tasks.prompt.y.max(axis=1))
    gains = []
    for i in np.flatnonzero(np.ptp(tasks.prompt.y, axis=1))[:60]:
        x, y, query, target = (a[i] for a in jax.tree.leaves(tasks))
        right = linear_model.LogisticRegression().fit(x, y).score(query, target)
        gains.append(right - np.mean(target == stats.mode(y).mode))
    assert np.quantile(gains, 0.1) < 0.03 < 0.3 < np.quantile(gains, 0.9)


@pytest.mark.slow
def test_pretraining_learns_to_classify_and_leaves_the_labels_alone():
    prior = priors.Logistic(2, 3, variance=0.04, inputs=priors.Uniform(-30, 30))
    model = icl.init(KEY, 2, width=24, depth=2, heads=2, head=icl.heads.Categorical(3))
    model = icl.pretrain(KEY, model, prior, 400, batch_size=8, context=24, queries=8).model
    assert (model.embedding.y_shift, model.embedding.y_scale) == (None, None)
    close(model.embedding.x_scale, 30 / 3**0.5, 0.1)
    scores = icl.evaluate(jax.random.key(1), model, prior, context=24)
    assert scores["accuracy"].mean > 0.7
    assert scores["log_loss"].mean < 0.65 * special.entr(np.full(3, 1 / 3)).sum()
