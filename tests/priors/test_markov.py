import jax
import numpy as np
import pytest
from helpers import KEY, close
from scipy import stats

import icljax as icl
from icljax.priors import Markov

pytestmark = pytest.mark.usefixtures("strict")


def draws(prior, tasks, n):
    """The symbols, and the true probabilities at every step."""
    task = jax.vmap(lambda key: prior.sample(key, n))(jax.random.split(KEY, tasks))
    y = np.hstack([task.prompt.y, task.target]).astype(int)
    return y, np.hstack([task.context_truth, task.truth])


def table(y, truth, order):
    """The row of each history, or None if some history has two."""
    rows = {}
    for t in range(order, len(y)):
        if not np.allclose(rows.setdefault(tuple(y[t - order : t]), truth[t]), truth[t]):
            return None
    return rows


def test_the_draws_are_chains_of_each_order_and_their_posterior_is_calibrated():
    prior = Markov(3, (0, 2), 0.5)
    y, truth = draws(prior, 2000, 12)
    second = np.isclose(truth[:, :2], 1 / 3).all(axis=(1, 2))
    assert stats.binomtest(int(second.sum()), len(y)).pvalue > 1e-3
    assert (truth[~second] == truth[~second, :1]).all()
    assert all(table(*each, 2) for each in zip(y[second], truth[second], strict=True))
    assert sum(bool(table(*each, 1)) for each in zip(y[second], truth[second], strict=True)) < 100
    assert stats.kstest(truth[:, 2, 1], stats.beta(0.5, 1).cdf).pvalue > 1e-3

    # The truth is the mean of the next symbol, and the posterior is the mean of the truth.
    out = jax.vmap(lambda y: prior.posterior(icl.Prompt.sequence(y), prefixes=True))(y)
    exact = np.asarray(out.probabilities)
    for outcome, mean in ((np.eye(3)[y], truth), (truth, exact)):
        gaps = ((outcome - mean) * mean).sum(axis=(1, 2))
        assert abs(gaps.mean()) < 3 * stats.sem(gaps)


def test_a_pool_holds_the_same_chains_at_any_length():
    """The short sequences draw each row as they come to it, and the long ones draw a table."""
    pool = icl.priors.Pool(KEY, Markov(orders=3), 2)
    (short, rows), (long, more) = draws(pool, 16, 7), draws(pool, 16, 200)
    tables = [table(*each, 3) for each in zip(long, more, strict=True)]
    assert len({tuple(t[1, 0, 1]) for t in tables if (1, 0, 1) in t}) == 2
    assert len(np.unique(long, axis=0)) == 16
    for y, truth, whole in zip(short, rows, tables, strict=True):
        for history, row in table(y, truth, 3).items():
            close(row, whole[history], 1e-6)


def test_a_high_order_or_a_large_alphabet_needs_no_table(dtype):
    prior = Markov(2, 30, 1e-3, dtype=dtype) if dtype == np.float32 else Markov(1000, 3)
    task = prior.sample(KEY, 40)
    assert task.prompt.dtype == task.truth.dtype == dtype
    close(task.context_truth.sum(axis=1), 1.0, 1e-5)
    close(task.context_truth[: prior.orders[0]], 1 / prior.symbols, 1e-7)
    assert task.truth.max() > 1.9 / prior.symbols
    with pytest.raises(ValueError, match="highest order that can be drawn is 3; got 4"):
        Markov(1000, 4)
    with pytest.raises(ValueError, match="1,000,000 steps with 1,000,000 symbols"):
        Markov(10**6).sample(KEY, 10**6)


def test_mixtures_and_fixed_sets_draw_but_have_no_posterior():
    mixture = icl.priors.Mixture([Markov(orders=0), Markov(orders=1)])
    y, truth = draws(icl.priors.FixedPrompts(KEY, mixture, 8), 200, 30)
    assert len(np.unique(truth, axis=0)) == 8
    assert {bool(table(*each, 0)) for each in zip(y, truth, strict=True)} == {True, False}
    with pytest.raises(ValueError, match="give one prior several"):
        mixture.posterior(icl.Prompt.sequence([0, 1]))


def test_the_risk_is_the_kl_from_the_true_row():
    prior = Markov()
    found = icl.evaluate(KEY, prior.posterior, prior, 2048, 1, metrics=["risk"])["risk"]
    # After one symbol the posterior is uniform, and a uniform row's mean entropy is ½.
    assert abs(found.mean - (np.log(2) - 0.5)) < 3 * found.stderr


def test_a_model_of_numbers_is_refused():
    with pytest.raises(ValueError, match=r"heads.Categorical\(3\)"):
        icl.evaluate(KEY, lambda prompt: prompt.y[-1:], Markov(3), metrics=["squared_error"])
