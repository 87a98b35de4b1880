"""Linear systems and Markov reward processes."""

import dynamics
import jax
import numpy as np
import pytest
from helpers import KEY, close

import icljax as icl
from icljax import priors
from icljax.prompt import along, shortened

pytestmark = pytest.mark.usefixtures("strict")


def steps(prior, tasks, n):
    """Whole sequences, with their truth at every step."""
    draw = jax.jit(jax.vmap(lambda key: along(prior.sample(key, n))))
    return jax.device_get(draw(jax.random.split(KEY, tasks)))


def test_a_systems_draws_have_the_filters_distribution():
    a, c, b = (
        np.array([[0.5, 0.6], [-0.2, 0.8]]),
        np.array([[1, 0.5], [0, 2]]),
        np.array([[1], [3]]),
    )
    q, r, first = np.array([[1, 0.8], [0.8, 1]]), np.array([[1, -0.6], [-0.6, 0.5]]), [4.0, 0.5]
    options = {"initial_mean": [5, -3], "initial_covariance": first, "inputs": priors.Uniform()}
    drawn = steps(priors.LinearSystem(a, c, q, r, control=b, **options), 4096, 4)
    x, y = drawn.prompt.x, drawn.prompt.y
    mean, variance = dynamics.kalman(a, c, q, r, y[0], x[0] @ b.T, [5, -3], np.diag(first))
    close(drawn.truth[0], mean, 1e-4)
    z = (y - drawn.truth) / variance[None] ** 0.5
    assert np.abs(z.mean(axis=0)).max() < 4 / 4096**0.5
    assert np.abs(z.var(axis=0) - 1).max() < 4 * (2 / 4096) ** 0.5
    assert np.abs(np.mean(z[:, 1:] * z[:, :-1], axis=0)).max() < 4 / 4096**0.5
    assert x.min() >= 0


def test_a_random_task_has_the_truth_of_its_own_system(dtype):
    prior = priors.RandomSystems(3, 2, radius=0.7, process_noise=0.3, dim=1, dtype=dtype)
    task, system = along(prior.sample(KEY, 6)), jax.device_get(prior.system(KEY))
    assert task.truth.dtype == dtype
    assert np.abs(np.linalg.eigvals(system.transition)).max() == pytest.approx(0.7, rel=1e-5)
    matrices = system.transition, system.observation, 0.09 * np.eye(3), 0.01 * np.eye(2)
    drive = np.asarray(task.prompt.x) @ system.control.T
    close(task.truth, dynamics.kalman(*matrices, task.target, drive)[0], 1e-4)


@pytest.mark.slow
def test_the_filter_is_the_posterior_at_every_position():
    prior = priors.LinearSystem(0.9, 1, 0.2, 0.5)
    metrics = ["kl", "risk", "squared_error"]
    found = icl.evaluate(KEY, prior.posterior, prior, 2048, 3, metrics=metrics, prefixes=True)
    close((found["kl"].mean, found["risk"].mean), (0, 0), 1e-6)
    variance = dynamics.kalman([[0.9]], [[1]], [[0.2]], [[0.5]], np.zeros(4))[1]
    assert (abs(found["squared_error"].mean - variance) < 4 * found["squared_error"].stderr).all()


@pytest.mark.parametrize("linear", [True, False])
def test_a_value_is_the_expected_discounted_return(linear):
    prior = priors.RewardProcess(2, states=4, discount=0.6, noise=0.1, linear=linear)
    drawn = steps(priors.Pool(KEY, prior, 1), 4096, 24)
    returns, value = drawn.target @ 0.6 ** np.arange(25), drawn.truth[:, 0]
    states, first = np.unique(drawn.prompt.x[:, 0], axis=0, return_index=True)
    assert len(states) == 4
    for state in states:
        gaps = (returns - value)[(drawn.prompt.x[:, 0] == state[None]).all(axis=1)]
        assert abs(gaps.mean()) < 4 * gaps.std() / len(gaps) ** 0.5 < 0.1
    assert (np.linalg.lstsq(states, value[first])[1] < 1e-10) == linear


def test_a_shortened_trajectory_ends_at_its_next_state():
    task = priors.RewardProcess().sample(KEY, 12)
    short, x = shortened(task, np.int32(7)), np.asarray(task.prompt.x)
    out = icl.predict(icl.construct.temporal_difference(3, 2), short.prompt)
    w = dynamics.temporal_difference(0.9, x[:8], task.prompt.y[:7], [0.5, 0.5])[-1]
    close((out.mean, short.truth), (w @ x[7], task.context_truth[7]), 1e-5)


def test_values_are_not_scored_against_rewards():
    prior, zero = priors.RewardProcess(), lambda prompt: 0 * prompt.query[:, 0]
    assert icl.evaluate(KEY, zero, prior, 4, 12).keys() == {"risk", "ok"}
    with pytest.raises(ValueError, match=r"rewards.*Use 'risk'"):
        icl.evaluate(KEY, zero, prior, 4, 12, metrics=["squared_error"])


@pytest.mark.slow
def test_training_on_trajectories_lowers_the_error_of_the_values():
    prior, model = priors.RewardProcess(), icl.construct.temporal_difference(3, 4, step_size=0.1)
    with jax.numpy_dtype_promotion("standard"):  # for optax
        trained = icl.pretrain(KEY, model, prior, 200, 8, (8, 16), trainable="step_size").model
    before, after = (icl.evaluate(KEY, m, prior, 256, 16)["risk"] for m in (model, trained))
    assert (before - after).mean > 4 * (before - after).stderr


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priors.LinearSystem([[1, 0]], 1, 1, 1), "square"),
        (lambda: priors.RandomSystems(2, 3, noise=0), "positive noise"),
        (lambda: priors.RandomSystems(10**6).sample(KEY, 4), "Use fewer"),
        (lambda: priors.RandomSystems().posterior(icl.Prompt.sequence([1])), "no exact posterior"),
        (lambda: priors.RewardProcess(discount=1), "less than 1"),
        (lambda: priors.RewardProcess(states=10**6).sample(KEY, 4), "Use fewer"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
