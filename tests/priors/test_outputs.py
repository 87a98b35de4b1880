"""Priors that draw several functions at the same inputs."""

import helpers
import jax
import numpy as np
import oracles
import pytest
from helpers import KEY, close

from icljax import priors
from icljax.kernels import RBF

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.parametrize(
    "make",
    [
        lambda **more: priors.GP(RBF(), 0.5, 2, **more),
        lambda **more: priors.Linear(2, 0.5, **more),
    ],
    ids=["GP", "Linear"],
)
def test_outputs_are_independent_and_the_posterior_is_calibrated(make):
    def surprises(key):
        task = make(outputs=3).sample(key, 3, 3)
        out = make(outputs=3).posterior(task.prompt)
        return task.truth[0], ((task.target - out.mean) / out.variance**0.5)[0]

    truth, z = jax.jit(jax.vmap(surprises))(jax.random.split(KEY, 4096))
    close((np.corrcoef(truth.T), np.cov(z.T)), (np.eye(3), np.eye(3)), 0.07)  # 3 standard errors


def test_a_pool_weighs_all_of_a_members_outputs_together(x64):
    pool = priors.Pool(KEY, priors.Linear(2, 3.0, outputs=3), 2)
    tasks = jax.vmap(lambda key: pool.sample(key, 3, 3))(jax.random.split(KEY, 16))
    found = np.linalg.pinv(tasks.prompt.query) @ np.asarray(tasks.truth)
    members = found[np.unique(found[:, 0, 0].round(6), return_index=True)[1]]
    assert members.shape == (2, 2, 3)
    x, y, query = oracles.arrays(prompt := helpers.vectors(n=3))
    weights = np.exp(-((x @ members - y) ** 2).sum((1, 2)) / 18)
    wanted = query @ np.einsum("c,cdk->dk", weights / weights.sum(), members)
    close(jax.jit(pool.posterior)(helpers.padded(prompt)).mean, wanted, 1e-9)


@pytest.mark.slow
def test_each_output_has_its_own_frame_and_its_own_draws(x64):
    prompt = helpers.vectors(n=3)
    for prior, posterior in [
        (
            priors.MultiIndex(2, 0.5, priors.Besov(1, levels=2), "coordinates"),
            lambda prior, prompt: prior.posterior(prompt),
        ),
        (
            priors.DecisionTree(2, 2.0, depth=1),
            lambda prior, prompt: prior.sampled_posterior(KEY, prompt),
        ),
    ]:
        run = jax.jit(posterior)
        out = run(prior.replace(outputs=3), prompt)
        close(
            out.mean.T, np.stack([run(prior, prompt.replace(y=y)).mean for y in prompt.y.T]), 1e-9
        )
        assert out.ok.all()


def test_a_shift_is_shared_among_the_outputs():
    prior = priors.Besov(1, 1.0, levels=2, outputs=3)
    moved = priors.shifted(prior, 7, coefficients=1)
    close(priors.chi_square(moved, prior), 7, 1e-5)
    close(moved.shift**2, np.log([2.0]), 1e-5)  # 1 + χ² is the product of 2 for each output


def test_stress_tests_keep_the_outputs():
    for prior in priors.stress_tests(priors.ReLUNetwork(2, outputs=3)).values():
        assert jax.eval_shape(lambda p: p.sample(KEY, 5, 4), prior).target.shape == (4, 3)


def linear(outputs=3):
    return priors.Linear(2, 0.1, outputs=outputs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: linear(0), "outputs must be an integer"),
        (lambda: linear(1).posterior(helpers.vectors(n=3)), "has outputs=1, but y"),
        (lambda: priors.Pool(KEY, linear(), 2).posterior(helpers.prompt(n=3)), "has outputs=3"),
        (lambda: priors.Mixture([linear(), linear(2)]).sample(KEY, 3), "tasks of one shape"),
        (lambda: priors.Linked(linear()), "needs a prior with one output"),
        (lambda: priors.Cut(linear()).sample(KEY, 3, 3), "one number for each label"),
        (lambda: priors.MultiIndex(2, 0.1, priors.Besov(1, outputs=2)), "not to its link"),
        (lambda: priors.chi_square(priors.Besov(1), priors.Besov(1, outputs=2)), "many outputs"),
    ],
)
def test_mismatched_outputs_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
