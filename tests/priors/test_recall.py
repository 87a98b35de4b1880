"""Associative recall."""

import itertools

import jax
import numpy as np
import pytest
from helpers import KEY, close

import icljax as icl
from icljax import priors
from icljax.prompt import along

pytestmark = pytest.mark.usefixtures("strict")
SHOWN, Y = np.array([0, 1, 0, 0, 2, 1, 0, 2]), np.array([1, 3, 1, 2, 0, 3, 2, 1])
X = np.eye(3, dtype="float32")[SHOWN]


def oracle(shown, y, change):
    """Filters over all 4³ tables of values, and returns each label's predicted probabilities."""
    tables = np.array(list(itertools.product(range(4), repeat=3)))
    belief, found = np.full(64, 1 / 64), []
    for key, label in zip(shown, y, strict=True):
        others = np.delete(tables, key, axis=1)
        redrawn = (others[:, None] == others[None]).all(axis=2) @ belief / 4
        belief = (1 - change) * belief + change * redrawn
        found.append(np.bincount(tables[:, key], belief))
        belief = belief * (tables[:, key] == label) / found[-1][label]
    return np.array(found)


@pytest.mark.parametrize("change", [0.0, 0.3, 1.0])
def test_the_posterior_is_bayes_rule_over_every_table(change, dtype):
    y = Y if change else SHOWN + 1
    out = priors.Recall(3, 4, change).posterior(icl.Prompt.sequence(y, X.astype(dtype)), True)
    assert out.ok.all()
    assert out.logits.dtype == dtype
    close(out.probabilities, oracle(SHOWN, y, change), 10 * np.finfo(dtype).eps)
    close(out.kl(out), 0, 1e-6)


def test_padding_is_not_seen_and_each_query_is_the_next_step():
    prior, mask = priors.Recall(3, 4, 0.3), np.array([0, 1, 1, 1, 0, 1, 0, 0], bool)
    x, y = np.where(mask[:, None], X, np.nan), np.where(mask, Y, np.nan)
    prompt = icl.Prompt(x, y, np.eye(3), mask)
    found = [oracle([*SHOWN[mask], key], [*Y[mask], 0], 0.3)[-1] for key in range(3)]
    close(prior.posterior(prompt).probabilities, np.array(found), 1e-6)
    steps = prior.posterior(prompt, prefixes=True)
    close(steps.probabilities[mask], oracle(SHOWN[mask], Y[mask], 0.3), 1e-6)
    assert (steps.ok == mask).all()
    close(prior.posterior(icl.Prompt(X[:0], Y[:0], X)).probabilities, 0.25, 1e-6)


def test_the_gradient_is_the_oracles():
    def score(change):
        out = priors.Recall(3, 4, change).posterior(icl.Prompt.sequence(Y, X), prefixes=True)
        return (out.probabilities**2).sum()

    low, high = (np.sum(oracle(SHOWN, Y, 0.3 + h) ** 2) for h in (-1e-6, 1e-6))
    close(jax.jit(jax.grad(score))(0.3), (high - low) / 2e-6, 1e-5)


def test_the_truth_and_the_posterior_are_calibrated():
    prior = priors.Recall(3, 4, 0.4)

    def draw(key):
        task = along(prior.sample(key, 7))
        return task, prior.posterior(task.prompt, prefixes=True).probabilities

    tasks, posterior = jax.device_get(jax.jit(jax.vmap(draw))(jax.random.split(KEY, 2048)))
    happened = np.eye(4)[tasks.target.astype(int)]
    for chances, levels in ((posterior, (0.1, 0.25, 0.7)), (tasks.truth, (0.1, 0.7))):
        for level in levels:
            hits = happened[np.isclose(chances, level)]
            assert abs(hits.mean() - level) < 4 * hits.std() / len(hits) ** 0.5
    close(happened[:, 0].mean(axis=0), 0.25, 0.04)
    close(tasks.prompt.x.mean(axis=(0, 1)), 1 / 3, 0.015)


def test_under_jit_a_bad_step_is_flagged_from_there_on():
    posterior = jax.jit(lambda y, x: priors.Recall(3, 4).posterior(icl.Prompt.sequence(y, x), True))
    at = np.arange(8) == 3
    for y, x, sound in ((np.where(at, 4, Y), X, 4), (Y, np.where(at[:, None], 0.5, X), 3)):
        assert (posterior(y, x).ok == (np.arange(8) < sound)).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priors.Recall(change=2), "change must be from 0 to 1"),
        (lambda: priors.Recall(symbols=1), "symbols"),
        (lambda: priors.Recall(10**6).sample(KEY, 10**6), "Use fewer"),
        (lambda: priors.Recall(3).posterior(icl.Prompt.sequence(Y, SHOWN)), "dim=3"),
        (lambda: priors.Recall(3).posterior(icl.Prompt.sequence(Y, 2 * X)), "row of x"),
        (lambda: priors.Recall(3).posterior(icl.Prompt(X, Y, [1, 1, 0])), "row of query"),
        (lambda: priors.Recall(3).posterior(icl.Prompt.sequence(X, X)), "one symbol"),
        (lambda: priors.Recall(3, 3).posterior(icl.Prompt.sequence(Y, X)), "not one of the class"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
