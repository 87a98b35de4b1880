"""The GP at every prefix, against a separate solve for each."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import close, moments

import icljax as icl
from icljax.kernels import RBF, Linear

pytestmark = pytest.mark.usefixtures("strict")

KERNELS = {
    "points": (lambda: RBF(), oracles.rbf()),
    "weights": (lambda: Linear(), lambda a, b: a @ b.T),
    "both": (lambda: RBF() + Linear() + 2.0, lambda a, b: oracles.rbf()(a, b) + a @ b.T + 2),
}
MASK = np.arange(12) % 5 != 0
along = functools.partial(icl.reference.gp, prefixes=True)


def exact(kernel, noise, x, y):
    """The moments of f at each point, given the points before it."""
    noise, found = np.broadcast_to(noise, len(x)), []
    for j in range(len(x)):
        k = kernel(x[:j], x[j : j + 1])[:, 0]
        w = np.linalg.solve(kernel(x[:j], x[:j]) + np.diag(noise[:j] ** 2), k)
        found.append([w @ y[:j], kernel(x[j : j + 1], x[j : j + 1])[0, 0] - w @ k])
    return np.array(found).T


@pytest.mark.parametrize("name", KERNELS)
def test_each_point_is_predicted_from_those_before_it_alone(name, x64):
    (kernel, oracle), (x, y, query) = KERNELS[name], oracles.arrays(helpers.prompt())
    x, y = np.where(MASK[:, None], x, np.nan), np.where(MASK, y, np.nan)
    noise = np.where(MASK, np.linspace(0.1, 0.5, 12), np.nan)

    def run(x, y):
        return along(kernel(), noise, icl.Prompt(x, y, query, MASK))

    out = run(x, y)
    close(moments(out)[:, MASK], exact(oracle, noise[MASK], x[MASK], y[MASK]), 1e-10)
    np.testing.assert_array_equal(out.ok, MASK)
    for value in (np.nan, np.inf, 1e300, 1e9):
        later_x, later_y = x.copy(), y.copy()
        later_x[8], later_y[7] = value, value
        for changed in (run(later_x, y), run(x, later_y)):
            np.testing.assert_array_equal(moments(changed)[:, :8], moments(out)[:, :8])
            np.testing.assert_array_equal(changed.ok[:8], MASK[:8])
            assert np.isfinite(value) or not changed.ok[8:].any()


@pytest.mark.parametrize("name", ["points", pytest.param("both", marks=pytest.mark.slow)])
def test_gradients_are_those_of_the_shorter_prompt(name, x64):
    prompt = helpers.prompt()

    def at_row(kernel, noise, x, y):
        return moments(along(kernel, noise, prompt.replace(x=x, y=y)))[:, 7].sum()

    def alone(kernel, noise, x, y):
        return moments(icl.reference.gp(kernel, noise, icl.Prompt(x[:7], y[:7], x[7]))).sum()

    arguments = KERNELS[name][0](), 0.3, prompt.x.at[9].set(np.nan), prompt.y.at[8].set(np.nan)
    close(*(jax.jit(jax.grad(f, range(4)))(*arguments) for f in (at_row, alone)), 1e-9)


def test_only_the_prefixes_that_rounding_spoils_are_flagged():
    x = np.array([0, 3, 6, 9, 3.0001, 3.0002, 3.1, 12])
    prompt = icl.Prompt(x, np.sin(x) + np.arange(8) / 10, [])
    out = along(RBF(), 0.0, prompt)
    np.testing.assert_array_equal(out.ok, np.arange(8) < 5)
    close(moments(out)[:, :5], exact(oracles.rbf(), 0, x[:5, None], np.asarray(prompt.y)), 1e-4)
    # The later cluster needs more jitter, which must not reach the points before it.
    apart = along(RBF(), 0.0, prompt.replace(x=np.append(x[:5], [20, 30, 40])))
    np.testing.assert_array_equal(moments(apart)[:, :5], moments(out)[:, :5])
    assert along(RBF(), 0.1, prompt).ok.all()
    assert along(RBF(), 0.1, icl.Prompt([], [], [])).mean.shape == (0,)


def test_a_trend_in_years_keeps_its_digits():
    x = np.arange(2000.0, 2024)[:, None]
    y = 300 + 2 * (x[:, 0] - 2000) + np.sin(x[:, 0])
    out = along(RBF() + Linear(100.0) + 1e8, 0.1, icl.Prompt(x, y, []))
    wanted = exact(lambda a, b: oracles.rbf()(a, b) + 100 * a @ b.T + 1e8, 0.1, x, y)
    np.testing.assert_array_equal(out.ok, np.arange(24) != 1)  # one point cannot fix two weights
    assert (np.abs(out.mean - wanted[0]) < 0.02 * np.sqrt(wanted[1])).all()
    np.testing.assert_allclose(out.variance, wanted[1] + 0.01, rtol=0.01)


@pytest.mark.parametrize(
    "make",
    [lambda: icl.priors.GP(RBF(), 0.2, 2), lambda: icl.priors.Linear(2)],
    ids=["GP", "Linear"],
)
def test_a_priors_posterior_takes_one_pass(make):
    prior, plain = make(), helpers.prompt()
    prompt = helpers.padded(plain.replace(y=plain.x @ jnp.array([1.0, -2.0])))
    out = icl.predict_prefixes(prior.posterior, prompt)
    slow = icl.predict_prefixes(lambda prompt: prior.posterior(prompt), prompt)
    close(moments(out)[:, prompt.mask], moments(slow)[:, prompt.mask], 2e-4)
    np.testing.assert_array_equal(out.ok, slow.ok)
