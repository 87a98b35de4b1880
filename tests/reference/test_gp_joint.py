"""The exact GP with a noise for each point, and its joint distribution."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.test_util import check_grads
from scipy.stats import multivariate_normal

import icljax as icl
from icljax.kernels import RBF, Constant, Linear
from icljax.reference import gp, gp_joint, gp_log_marginal_likelihood

pytestmark = pytest.mark.usefixtures("strict")
rbf, linear = oracles.rbf(), oracles.linear()
KERNELS = {
    "points": (RBF, rbf),
    "weights": (lambda: 2 * Linear() + 3, lambda a, b: 2 * linear(a, b) + 3),
    "both": (lambda: (RBF() + Linear() + 3) * 2, lambda a, b: 2 * (rbf(a, b) + linear(a, b) + 3)),
}


@pytest.mark.parametrize(
    ("name", "n", "dtype"),
    [
        ("points", 12, "float32"),
        ("weights", 12, "float64"),
        ("weights", 2, "float32"),
        ("both", 12, "float64"),
    ],
    indirect=["dtype"],
)
def test_a_noise_for_each_point(name, n, dtype):
    (kernel, oracle), prompt = KERNELS[name], helpers.prompt(n, dtype=dtype)
    (x, y, query), noise, extra = oracles.arrays(prompt), np.geomspace(2, 0.1, n), [0, 0.1, 1]
    mean, covariance = oracles.gp_joint(oracle, noise, x, y, query)
    arguments = kernel(), np.r_[np.nan, noise, -1, np.inf], helpers.padded(prompt)
    tolerance, alone = helpers.tolerance(dtype), gp(*arguments)
    helpers.close((alone.mean, alone.variance), (mean, np.diag(covariance)), tolerance)
    out, covariance = gp_joint(*arguments, query_noise=extra), covariance + np.diag(extra) ** 2
    helpers.close((out.mean, out.covariance), (mean, covariance), tolerance)
    assert (out.ok & alone.ok).all()
    assert out.covariance.dtype == dtype
    labels = mean + np.array([[0.1, 0, -1], [0, 0.2, 0.3]])
    helpers.close(
        out.log_prob(labels), multivariate_normal(mean, covariance).logpdf(labels), tolerance
    )
    evidence = multivariate_normal(0 * y, oracle(x, x) + np.diag(noise**2)).logpdf(y)
    helpers.close(gp_log_marginal_likelihood(*arguments), evidence, tolerance)


@pytest.mark.slow
def test_derivatives_in_the_noises_of_a_fit_by_weights(x64):
    prompt = helpers.padded(helpers.prompt(5))

    @jax.jit
    def results(kernel, noise):
        arguments = kernel, jnp.pad(noise, (1, 2), constant_values=jnp.nan), prompt
        draws = gp_joint(*arguments, query_noise=0.1).sample(helpers.KEY)
        return draws, gp_log_marginal_likelihood(*arguments)

    check_grads(results, (KERNELS["weights"][0](), jnp.linspace(0.2, 1, 5)), 1, ["rev"], eps=1e-6)


def test_one_noise_is_the_queries_too_and_no_context_gives_the_prior():
    prompt = helpers.prompt()
    noisy, clean = gp_joint(RBF(), 0.5, prompt), gp_joint(RBF(), 0.5, prompt, query_noise=0)
    helpers.close(noisy.covariance - clean.covariance, 0.25 * np.eye(3), 1e-6)
    helpers.close(gp(RBF(), 0.5, prompt, query_noise=0).variance, clean.variance, 1e-6)
    empty = gp_joint(RBF(), [], helpers.prompt(0))
    helpers.close(empty.covariance, RBF()(helpers.prompt(0).query), 1e-6)


def test_an_exact_label_among_noisy_ones(x64):
    prompt, noise = icl.Prompt([0, 1, 2, 3], [1, 3, 2, 5], [1, 4]), np.array([0.5, 0, 0.5, 0.5])
    for name, (kernel, oracle) in KERNELS.items():
        out, exact = (
            gp_joint(kernel(), noise, prompt),
            oracles.gp_joint(oracle, noise, *oracles.arrays(prompt)),
        )
        if name != "weights" or out.ok.any():
            assert out.ok.all()
            helpers.close((out.mean, out.covariance), exact, 1e-9)
    assert not gp(RBF(), [0, 0, 1], icl.Prompt([0, 0, 1], [1, 2, 0], [0])).ok.any()


def test_draws_have_the_covariance_and_a_bad_query_spoils_only_itself():
    prompt = helpers.prompt()
    good = gp_joint(RBF(), 0.3, prompt, query_noise=0)
    query = jnp.insert(prompt.query, 1, jnp.nan, axis=0)
    out = gp_joint(RBF(), 0.3, prompt.replace(query=query), query_noise=0)
    draws = np.asarray(out.sample(helpers.KEY, (20_000,)))
    assert out.ok.tolist() == np.isfinite(draws).any(axis=0).tolist() == [True, False, True, True]
    assert np.isnan(out.covariance[1]).all()
    assert np.isnan(out.log_prob(0.0))
    white = np.linalg.solve(
        np.linalg.cholesky(good.covariance), (draws[:, [0, 2, 3]] - np.asarray(good.mean)).T
    )
    helpers.close((white.mean(axis=1), np.cov(white)), (0, np.eye(3)), 0.04)


@pytest.mark.parametrize(
    "kernel", [RBF(0.5, 100.0), Linear(), RBF(0.5, 100.0) + 1e6], ids=["rbf", "linear", "offset"]
)
def test_repeated_queries_without_noise(kernel):
    x = np.linspace(0, 3, 6, dtype=np.float32)
    prompt = icl.Prompt(x, 50 * x, np.repeat(np.r_[x, x + 0.01], 8))

    def draws(kernel, y):
        return gp_joint(kernel, 0.0, prompt.replace(y=y)).sample(helpers.KEY, (4,))

    values = np.asarray(draws(kernel, prompt.y)).reshape(4, 12, 8)
    assert np.ptp(values, axis=2).max() < 2  # of a deviation of 100
    np.testing.assert_allclose(values[:, :6].mean(axis=(0, 2)), 50 * x, atol=0.5)
    assert helpers.finite(jax.jit(jax.grad(lambda *a: draws(*a).sum(), (0, 1)))(kernel, prompt.y))
    assert np.isnan(gp_joint(kernel, 0.0, prompt).log_prob(values[0].ravel()))


def test_close_queries_whose_covariance_is_mostly_rounding():
    x, query = (np.linspace(0, 3, size, dtype=np.float32) for size in (30, 200))
    out = gp_joint(RBF(1.0, 100.0), 0.0, icl.Prompt(x, 100 * np.sin(x), query))
    assert np.linalg.eigvalsh(out.covariance)[0] < -1e-4
    assert np.abs(out.sample(helpers.KEY) - out.mean).max() < 2  # of a deviation of 100


def test_a_batch_of_joint_distributions_and_an_indefinite_one():
    matrices = np.array([[[1, 0.5], [0.5, 2]], [[1, 2], [2, 1]]], np.float32)
    out = jax.vmap(icl.JointGaussian)(np.zeros((2, 2), np.float32), matrices)
    helpers.close(
        out.log_prob([1, 2])[0], multivariate_normal([0, 0], matrices[0]).logpdf([1, 2]), 1e-6
    )
    assert np.isfinite(out.sample(helpers.KEY, (3,))).all(axis=(0, 2)).tolist() == [True, False]


def test_constants_and_multiples_of_a_linear_kernel_stay_out_of_the_matrix():
    x = np.linspace(1000, 1010, 40, dtype=np.float32)
    prompt = icl.Prompt(x, 300 + (x - 1000) + np.sin(x), np.float32([1003.1, 1011]))
    out = gp(RBF() + 4 * Linear() + Constant(1e4) * 100, 0.1, prompt)
    exact = oracles.gp(
        lambda a, b: rbf(a, b) + 4 * linear(a, b) + 1e6, 0.1, *oracles.arrays(prompt)
    )
    assert out.ok.all()
    np.testing.assert_allclose(helpers.moments(out), exact, rtol=1e-3)


def test_a_linear_model_forms_no_matrix_of_points():
    prompt = jax.eval_shape(
        lambda: icl.Prompt(jnp.ones((10**7, 2)), jnp.ones(10**7), jnp.ones((3, 2)))
    )
    jax.eval_shape(lambda p: gp_joint(2 * Linear() + 1, p.y, p), prompt)
    with pytest.raises(ValueError, match="needs about"):
        jax.eval_shape(lambda p: gp_joint(Linear() * Linear(), p.y, p), prompt)


@pytest.mark.parametrize(
    ("noise", "query_noise", "message"),
    [
        ([1, 1], None, "noise must be a single number, or 3, one for each context point"),
        ([1, np.nan, 1], None, "got nan at point 1"),
        ([1, 1, -1], None, "got -1 at point 2"),
        (1, [1, 1, 1], "query_noise must be a single number, or 2, one for each query"),
        (1, -1, "query_noise must be finite and at least 0"),
    ],
)
def test_bad_noises(noise, query_noise, message):
    for function in gp, gp_joint:
        with pytest.raises(ValueError, match=message):
            function(
                RBF(), noise, icl.Prompt([0, 1, 2], [0, 1, 0], [3, 4]), query_noise=query_noise
            )
