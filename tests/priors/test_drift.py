"""Regressions whose weights drift."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close

import icljax as icl
from icljax import priors
from icljax.prompt import along

pytestmark = pytest.mark.usefixtures("strict")
VARIANCE = np.array([1.0, 0.25, 4.0])


def covariance(x, rate, variance=VARIANCE):
    """Of the noise-free values: a linear kernel on x, times one that decays with time."""
    time = np.arange(len(x))
    return (x * variance) @ x.T * (1 - rate**2) ** (np.abs(time[:, None] - time) / 2)


def oracle(x, y, noise, rate, variance=VARIANCE):
    """Each label's mean and variance given those before it, by the batch formula of a GP."""
    k = covariance(np.asarray(x, float), rate, variance) + noise**2 * np.eye(len(x))
    weights = [np.linalg.solve(k[:t, :t], k[:t, t]) for t in range(len(x))]
    return np.array([(w @ y[:t], k[t, t] - w @ k[:t, t]) for t, w in enumerate(weights)]).T


def moments(out):
    return np.stack([out.mean, out.variance])


def data(dtype=float):
    rng = np.random.default_rng(0)
    return rng.normal(size=(12, 3)).astype(dtype), rng.normal(size=12).astype(dtype)


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_the_posterior_is_that_of_a_gp_on_inputs_and_time(rate, dtype):
    (x, y), prior = data(dtype), priors.Drift(3, 0.4, rate, VARIANCE)
    out = prior.posterior(icl.Prompt.sequence(y, x), prefixes=True)
    assert out.ok.all()
    assert out.mean.dtype == dtype
    close(moments(out), oracle(x, y, 0.4, rate), 1e-5 if dtype == "float32" else 1e-11)


def test_padding_takes_no_time_and_each_query_is_the_next_step():
    (x, y), mask = data("float32"), np.arange(10) % 3 > 0
    holed = np.where(mask[:, None], x[:10], np.nan), np.where(mask, y[:10], np.nan)
    out = priors.Drift(3, 0.4, 0.3, VARIANCE).posterior(icl.Prompt(*holed, x[10:], mask))
    found = [oracle(np.vstack([x[:10][mask], q]), y[:10][mask], 0.4, 0.3)[:, -1] for q in x[10:]]
    close(moments(out), np.transpose(found), 1e-5)


@pytest.mark.usefixtures("x64")
def test_the_gradients_are_the_oracles():
    (x, y), mask, first = data(), np.arange(12) != 4, np.array([0.4, 0.3, 1.0, 1.0])

    def score(numbers):
        noise, rate, variance, stretch = numbers
        prompt = icl.Prompt.sequence(y, jnp.where(mask[:, None], stretch * x, np.nan), mask=mask)
        out = priors.Drift(3, noise, rate, variance * VARIANCE).posterior(prompt, prefixes=True)
        return (out.mean + out.variance)[mask].sum()

    def exact(noise, rate, variance, stretch):
        return oracle(stretch * x[mask], y[mask], noise, rate, variance * VARIANCE).sum()

    gradient = jax.jit(jax.grad(score))
    for at in (first, first * [1, 0, 1, 1]):
        slopes = [(exact(*at + h) - exact(*at - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
        close(gradient(at), np.array(slopes), 1e-6)


def test_raw_units_are_right_in_float32():
    rng = np.random.default_rng(0)
    x = np.stack([np.ones(12), 2000.0 + np.arange(12), rng.uniform(50, 200, 12)], 1).astype("f4")
    variance = np.array([1e10, 1e2, 1e6])
    y = (x @ [5e4, 10, 2e3] + 5e3 * rng.normal(size=12)).astype("f4")
    out = priors.Drift(3, 5e3, 0.01, variance).posterior(icl.Prompt.sequence(y, x), prefixes=True)
    mean, spread = oracle(x, y, 5e3, 0.01, variance)
    assert out.ok.all()
    close(((out.mean - mean) / spread**0.5, out.variance / spread), (0, 1), 1e-3)


def test_the_draws_are_stationary_and_the_posterior_is_calibrated():
    prior = priors.Drift(3, 0.4, 0.5, VARIANCE, inputs=priors.Uniform(1, 2))

    def draw(key):
        task = along(prior.sample(key, 7))
        return task, prior.posterior(task.prompt, prefixes=True)

    tasks, out = jax.device_get(jax.jit(jax.vmap(draw))(jax.random.split(KEY, 4096)))
    x, error = tasks.prompt.x, 4 / 4096**0.5
    assert x.min() >= 1
    sizes = (x**2 @ VARIANCE) ** 0.5
    for z in (tasks.truth / sizes, (tasks.target - tasks.truth) / 0.4):
        assert np.abs(np.mean(z**2, axis=0) - 1).max() < error * 2**0.5
    z = (tasks.target - out.mean) / out.variance**0.5
    assert np.abs(z.T @ z / 4096 - np.eye(8)).max() < error * 2**0.5


def test_the_draws_have_the_priors_type(dtype):
    task = jax.eval_shape(lambda: priors.Drift(2, dtype=dtype).sample(KEY, 0))
    assert {leaf.dtype for leaf in jax.tree.leaves(task)} == {dtype}


ONE = icl.Prompt([[1.0]], [1.0], [[1.0]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priors.Drift(2, rate=1.5), "rate must be from 0 to 1"),
        (lambda: priors.Drift(2, noise=0), "noise must be positive"),
        (lambda: priors.Drift(2, variance=[1, 2, 3]).sample(KEY, 4), "one per dimension"),
        (lambda: priors.Drift(2).posterior(ONE), "dim=2"),
        (lambda: priors.Drift(1).posterior(ONE.replace(y=[[1, 2]])), "each label is one number"),
        (lambda: priors.Drift(1).sampled_posterior(KEY, ONE), "cannot be mixed"),
        (lambda: priors.Drift(10**6).sample(KEY, 10**6), "Use fewer"),
        (lambda: priors.Drift(10**6).posterior(icl.Prompt.sequence([1], [[0] * 10**6])), "fewer"),
        (lambda: priors.LinearSystem(1, None, 1, 1), "use Drift"),
        (lambda: icl.reference.kalman(np.eye(2), None, 1, 1, ONE), "a column for each"),
        (lambda: icl.reference.kalman(1, None, 1, 1, ONE, control=1), "not a control"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
