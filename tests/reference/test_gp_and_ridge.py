import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from scipy import stats

import icljax as icl
from icljax.kernels import RBF

pytestmark = pytest.mark.usefixtures("strict")


def test_gp_and_its_marginal_likelihood(dtype):
    prompt, oracle = helpers.prompt(dtype=dtype), oracles.rbf(0.8, 1.5)
    x, y, query = oracles.arrays(prompt)
    evidence = stats.multivariate_normal(cov=oracle(x, x) + 0.09 * np.eye(12)).logpdf(y)
    for given in (prompt, helpers.padded(prompt)):
        out = icl.reference.gp(RBF(0.8, 1.5), 0.3, given)
        found = (
            out.mean,
            out.variance,
            icl.reference.gp_log_marginal_likelihood(RBF(0.8, 1.5), 0.3, given),
        )
        helpers.close(
            found, (*oracles.gp(oracle, 0.3, x, y, query), evidence), helpers.tolerance(dtype)
        )
        assert out.ok.all()


def test_a_mixture_of_gps_is_a_ratio_of_joint_densities(x64):
    prompt, parts = helpers.prompt(m=1), [(0.5, 0.2, 1), (1.0, 0.3, 3)]
    x, y, query = oracles.arrays(prompt)

    def joint(x, y):
        covariances = [oracles.rbf(s)(x, x) + noise**2 * np.eye(len(x)) for s, noise, _ in parts]
        return np.dot([stats.multivariate_normal(cov=c).pdf(y) for c in covariances], [1, 3])

    prior = icl.priors.Mixture([icl.priors.GP(RBF(s), noise, 2) for s, noise, _ in parts], [1, 3])
    out = jax.jit(icl.priors.Mixture.posterior)(prior, helpers.padded(prompt))
    expected = joint(np.vstack([x, query]), np.append(y, 0.4)) / joint(x, y)
    helpers.close(out.log_prob(0.4), np.log(expected), 1e-10)
    unlike = icl.priors.Mixture(
        [icl.priors.GP(RBF(), 0.2, 2), icl.priors.Linear(2, 0.2, inputs=icl.priors.Normal())]
    )
    with pytest.raises(ValueError, match="draw x differently"):
        unlike.posterior(prompt)
    assert not jax.jit(icl.priors.Mixture.posterior)(unlike, prompt).ok.any()


@pytest.mark.parametrize(("noise", "tolerance"), [(0.1, 1e-5), (0.01, 0.005)])
def test_repeated_points_are_averaged(noise, tolerance):
    out = icl.reference.gp(RBF(), noise, icl.Prompt([0, 0], [1, 3], [0]))
    assert out.ok[0]
    helpers.close(out.mean, 4 / (2 + noise**2), tolerance)
    helpers.close(out.variance, noise**2 + noise**2 / (2 + noise**2), 1e-5)


@pytest.mark.parametrize("noise", [1e-4, 1e-8, 0])
def test_repeated_points_are_flagged_when_the_noise_is_below_the_rounding(noise):
    out = icl.reference.gp(RBF(), noise, icl.Prompt([0, 0], [1, 3], [0]))
    assert not out.ok[0]
    assert out.variance[0] >= 0


def test_no_noise_is_fine_when_the_matrix_is_regular():
    out = icl.reference.gp(RBF(), 0, icl.Prompt([0, 5], [1, 3], [5]))
    helpers.close(out.mean, 3, 1e-5)
    assert out.ok[0]


@pytest.mark.parametrize("n", [1, 12])
@pytest.mark.parametrize("penalty", [0.0, 0.3])
def test_ridge(n, penalty, dtype):
    prompt = helpers.prompt(n, dtype=dtype)
    expected = oracles.ridge(penalty, *oracles.arrays(prompt))
    out = icl.reference.ridge(penalty, helpers.padded(prompt, extra=15 - n))
    helpers.close(out.mean, expected, helpers.tolerance(dtype))


def test_the_slope_in_the_ridge_even_at_zero(x64):
    prompt = helpers.padded(helpers.prompt())
    ridge = jax.jit(jax.value_and_grad(lambda s: icl.reference.ridge(s, prompt).mean.sum()))
    for s in (0.0, 0.7):
        helpers.close(ridge(s)[1], (ridge(s + 1e-8)[0] - ridge(s)[0]) / 1e-8, 1e-5)


def test_no_context_and_a_bad_query():
    prompt = icl.Prompt([np.nan], [np.nan], [0.5, np.nan], mask=[False])
    out = icl.reference.gp(RBF(amplitude=2), 0.5, prompt)
    helpers.close((out.mean[0], out.variance[0]), (0, 4.25), 1e-6)
    assert out.ok.tolist() == [True, False]
    out = icl.reference.least_squares(prompt)
    assert jnp.isfinite(out.mean[0])
    assert not out.ok.any()


@pytest.mark.parametrize("n", [0, 2, 3, 12])
def test_a_linear_gp_on_either_side_of_its_rank(n, x64):
    prompt, variance = helpers.prompt(n=12), np.array([0.5, 2])
    prompt = prompt.replace(mask=np.arange(12) >= 12 - n)
    x, y, query = (np.asarray(a) for a in (prompt.x[12 - n :], prompt.y[12 - n :], prompt.query))

    def oracle(a, b):
        return a * variance @ b.T

    kernel, gram = icl.kernels.Linear(variance), oracle(x, x) + 0.09 * np.eye(n)
    out = icl.reference.gp(kernel, 0.3, prompt)
    helpers.close((out.mean, out.variance), oracles.gp(oracle, 0.3, x, y, query), 1e-12)
    evidence = stats.multivariate_normal(cov=gram).logpdf(y) if n else 0
    helpers.close(icl.reference.gp_log_marginal_likelihood(kernel, 0.3, prompt), evidence, 1e-10)


@pytest.mark.parametrize("active", [5, 3])
def test_a_linear_posterior_keeps_its_digits_at_small_noise(active):
    prior = icl.priors.Linear(5, noise=0.02, active_dim=active)
    prompt = jax.jit(prior.sample, static_argnums=(1, 2))(helpers.KEY, 512, 8).prompt
    prompt = prompt.replace(query=prompt.query + 1e-3)
    mean, variance = oracles.gp(lambda a, b: a @ b.T, 0.02, *oracles.arrays(prompt))
    out = prior.posterior(prompt)
    np.testing.assert_allclose(out.variance - 0.02**2, variance - 0.02**2, rtol=1e-3)
    np.testing.assert_allclose(out.mean, mean, atol=5e-6)
    assert out.ok.all()


def test_gp_mixture_equals_the_posterior_of_a_mixture():
    prompt, kernels = helpers.prompt(), [RBF(0.5), RBF(1.0)]
    prior = icl.priors.Mixture([icl.priors.GP(k, 0.3, 2) for k in kernels], [1, 3])
    out = icl.reference.gp_mixture(kernels, [0.3, 0.3], prompt, [1, 3])
    helpers.close(out, jax.jit(icl.priors.Mixture.posterior)(prior, prompt), 1e-4)


def test_a_linear_gp_on_collinear_columns_and_without_noise():
    a, linear = np.random.default_rng(1).normal(size=(512, 2)).astype("f"), icl.kernels.Linear()
    x, noise = np.c_[a, a.sum(1)], np.sin(np.arange(512) ** 2)
    prompt = icl.Prompt(x, x @ [1, 0.5, 2] + 0.1 * noise, [[0.3, 1.2, -0.7]])
    out = icl.reference.gp(linear, 0.1, prompt)
    expected = oracles.gp(lambda a, b: a @ b.T, 0.1, *oracles.arrays(prompt))
    helpers.close((out.mean, out.variance), expected, 2e-4)
    assert out.ok[0]
    assert not icl.reference.gp(linear, 1e-5, prompt).ok[0]

    x = np.c_[a, 0 * a[:, 0]]  # the last weight keeps its prior
    prompt = icl.Prompt(x, x @ [1, 0.5, 2], prompt.query)
    out = icl.reference.gp(linear, 0.0, prompt)
    helpers.close((out.mean, out.variance), (0.9, 0.49), 1e-5)
    assert out.ok[0]
    assert np.isnan(icl.reference.gp_log_marginal_likelihood(linear, 0.0, prompt))
    assert not icl.reference.gp(linear, 0.0, prompt.replace(y=noise)).ok[0]


@pytest.mark.slow
def test_a_linear_gp_has_slopes_at_a_zero_variance_and_a_zero_column(x64):
    x, y, query = oracles.arrays(helpers.prompt(dim=3))
    variance, x, along = np.array([1.0, 0, 2]), x * [1, 1, 0], np.cos(x)

    def ours(t):
        kernel, prompt = (
            icl.kernels.Linear(variance + t[:3]),
            icl.Prompt(x + t[3] * along, y, query),
        )
        return icl.reference.gp_log_marginal_likelihood(kernel, 0.3, prompt)

    def exact(t):
        return oracles.gp_evidence(oracles.linear(variance + t[:3]), 0.3, x + t[3] * along, y)

    expected = np.array([(exact(h) - exact(-h)) / 2e-7 for h in 1e-7 * np.eye(4)])
    helpers.close(jax.jit(jax.grad(ours))(np.zeros(4)), expected, 1e-5)
