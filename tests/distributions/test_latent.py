import itertools

import jax
import numpy as np
import pytest
from helpers import KEY, close
from scipy import special, stats

import icljax as icl
from icljax.distributions import LatentCategorical

# Latent means and deviations, from far narrower than a likelihood to far wider.
MEANS, SDS = np.array(list(itertools.product([-8, 0, 3, 9.2], [1e-3, 0.1, 1, 10, 100]))).T


def latent(dtype):
    columns = (np.asarray(a[:, None], dtype) for a in (0 * MEANS, MEANS, SDS**2))
    return icl.GaussianMixture(*columns)


def log_expected(log_likelihood):
    """For each latent distribution, by a fine grid over where the integrand is not negligible."""

    def one(mean, sd):
        def logs(f):
            return log_likelihood(np.minimum(f, 600)) + stats.norm.logpdf(f, mean, sd)

        f = np.linspace(min(mean - 12 * sd, -12), max(mean + 12 * sd, 12), 20_001)
        (near,) = np.nonzero(logs(f) > logs(f).max() - 40)
        f = np.linspace(f[near[0] - 1], f[near[-1] + 1], 20_001)
        return special.logsumexp(logs(f)) + np.log((f[-1] - f[0]) / 20_000)

    return np.array(list(map(one, MEANS, SDS)))


def test_the_probabilities_of_classes(x64, strict):
    out = jax.jit(LatentCategorical.of)(latent(np.float64))
    close(out.logits[:, 0], log_expected(lambda f: special.log_expit(-f)), 1e-10)
    close(out.logits[:, 1], log_expected(special.log_expit), 1e-10)


@pytest.mark.parametrize("y", [0, 3, 30, 10_000])
def test_the_probabilities_of_counts_even_far_in_the_tails(y, dtype, strict):
    expected = log_expected(lambda f: y * f - np.exp(f) - special.gammaln(y + 1))
    close(icl.Counts(latent(dtype)).log_prob(y), expected, 1e-8 if dtype == np.float64 else 1e-4)


def test_the_methods_of_a_mixture_of_counts_agree(x64, strict):
    means, variances = [[0.0, 2.0], [5.0, 4.0]], [[0.3, 0.0], [1e-3, 0.1]]
    out = icl.Counts(icl.GaussianMixture([[0.0, 1.0]] * 2, means, variances))
    y = np.arange(-1.0, 700)[:, None]
    masses, below = np.exp(out.log_prob(y)), np.asarray(out.cdf(y))
    close(below, masses.cumsum(0), 1e-9)
    close(
        (out.mean, out.variance),
        (mean := (y * masses).sum(0), ((y - mean) ** 2 * masses).sum(0)),
        1e-8,
    )
    assert np.isneginf(out.log_prob(y + 0.5)).all()
    close(out.cdf(y + 0.5), below, 0)

    p = np.array([0, 1e-6, 0.3, 0.5, 0.999, 1])[:, None]
    least = np.maximum((below[:, None] < p).sum(0) - 1, 0)
    close(out.quantile(p), np.where(p < 1, least, np.inf), 0)
    assert not np.signbit(out.quantile(p)).any()
    draws = np.asarray(jax.jit(lambda key: out.sample(key, (4000,)))(KEY))
    assert np.abs((draws <= y[:, None]).mean(1) - below).max() < 0.03


def test_the_prior_draws_poisson_counts_at_small_and_huge_rates():
    @jax.jit
    def drawn(mean):
        task = icl.priors.Poisson(icl.priors.Linear(1, 5.0, 0.1), mean).sample(KEY, 0, 8000)
        return task.target, task.truth

    for mean in (0.0, 8.0, 23.0):  # the last is beyond a 32-bit integer
        y, rate = (np.asarray(a, float) for a in drawn(mean))
        assert abs(np.log(rate).mean() - mean) < 0.1
        uniform = stats.poisson.cdf(y - 1, rate)
        uniform += np.random.default_rng(0).random(8000) * (stats.poisson.cdf(y, rate) - uniform)
        assert stats.kstest(uniform, "uniform").pvalue > 1e-3
