"""Priors, distributions and measurements at sizes past the usual. Nothing large is run."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import icljax as icl
from icljax import analysis, priors
from icljax._core import limits
from icljax.distributions import _blocks
from icljax.kernels import RBF

LINE, TREE = priors.Linear(2, 0.1), priors.DecisionTree(2, 0.1)


def prompt(n=8, m=2, dim=2):
    return icl.Prompt(jnp.zeros((n, dim)), jnp.zeros(n), jnp.zeros((m, dim)))


def mixture(a):
    return icl.GaussianMixture(a, a, 1 + a**2)


def bins(a, tails=True):
    return icl.Binned(np.linspace(-3, 3, a.shape[1] + 1), a, tails)


def rows(prompt):
    return prompt.query.T


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: priors.GP(RBF(), 0.1, 2).sample(KEY, 10**6), "GP at 1,000,001 points.*12,000 GB"),
        (lambda: priors.Mixture([LINE]).sample(KEY, 10**12), "Linear at"),
        (lambda: priors.ReLUNetwork(2, hidden=10**9).sample(KEY, 99), "ReLUNetwork at 100"),
        (lambda: priors.Fourier(terms=10**9).sample(KEY, 99), "Fourier at 100"),
        (lambda: priors.Holder(1).sample(KEY, 2 * 10**9), "Holder at"),
        (lambda: priors.Besov(4).sample(KEY, 10**6), "Besov at"),
        (lambda: priors.MultiIndex(4, 0, priors.Besov(4)).sample(KEY, 10**6), "MultiIndex at"),
        (lambda: priors.Besov(2, 1).posterior(prompt(10**6)), "Besov posterior"),
        (lambda: priors.MultiIndex(60, 0, priors.Besov(8, levels=1), "coordinates"), "frames"),
        (lambda: priors.Pool(KEY, LINE, 10**12), "members"),
        (lambda: priors.FixedPrompts(KEY, LINE, 10**12), "members"),
        (lambda: priors.Pool(KEY, LINE, 2 * 10**9).posterior(prompt()), "GB.*Lower size"),
        (lambda: TREE.sampled_posterior(KEY, prompt(), 10**12), "GB.*Lower samples"),
        (lambda: TREE.sampled_posterior(KEY, prompt(10**5), 10**8), "values of f"),
        (
            lambda: priors.MultiIndex(2, 1, priors.Besov(1)).sampled_posterior(
                KEY, prompt(), 10**8
            ),
            "frames",
        ),
        (lambda: analysis.probe(KEY, lambda p: p.query[None], LINE, 10**12), "tasks"),
        (lambda: analysis.probe(KEY, lambda p: p.query[None], LINE, 10**7, 8, 10**5), "GB"),
        (lambda: analysis.similarity(KEY, rows, rows, LINE, 10**12), "tasks"),
        (
            lambda: analysis.risk_decomposition(
                KEY, rows, train=(b := priors.Besov(1)), test=b, tasks=10**12
            ),
            "tasks",
        ),
        (lambda: analysis.iterates("gd", 10**9, prompt()), "steps"),
        (lambda: analysis.iterates("cg", 2, prompt(10**6), kernel=RBF(), noise=1), "GB"),
        (
            lambda: analysis.iterates("newton_schulz", 10**4, prompt(10**4), kernel=RBF(), noise=1),
            "products",
        ),
        (lambda: analysis.equivalent_kernel(rows, prompt(10**6, 10**6)), "GB.*fewer queries"),
        (lambda: mixture(jnp.zeros((4, 10**6))).crps(0), "terms"),
        (lambda: mixture(jnp.zeros((4, 10**6))).entropy(), "terms"),
        (lambda: analysis.total_variation(*[bins(jnp.zeros((64, 10**5)))] * 2), "terms"),
    ],
)
def test_oversized_jobs_are_refused(call, message, monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 2**36)
    with pytest.raises(ValueError, match=f"{message}.*ICLJAX_NO_LIMITS"):
        jax.eval_shape(call)


def test_priors_that_cannot_be_written_down():
    with pytest.raises(ValueError, match="too many"):
        priors.Besov(10**12)
    with pytest.raises(ValueError, match="above 100, the frequencies overflow float32"):
        priors.Holder(1, octaves=200)
    assert helpers.finite(priors.Holder(1, octaves=100).sample(KEY, 8))


def frames(a):
    prior = priors.MultiIndex(a.shape[1], 1.0, priors.Besov(1, levels=1), a[..., None])
    return priors.chi_square(prior, prior)


def gradients(x):
    model = icl.init(KEY, 2, width=8, depth=2, heads=1)
    return analysis.query_gradient(model, icl.Prompt(x, x[:, 0], x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda a: mixture(a).crps(0), (16, 10_240)),
        (lambda a: mixture(a).entropy(), (16, 10_240)),
        (lambda a: analysis.total_variation(mixture(a), bins(a[:, :2560])), (16, 10_240)),
        (lambda a: analysis.bin_total_variation(bins(a), bins(a)), (160, 2560)),
        (frames, (20_000, 30)),
        (gradients, (640, 2)),
    ],
)
def test_memory_at_ten_times_the_usual_size(function, shape):
    program = jax.jit(function).lower(jax.ShapeDtypeStruct(shape, "float32")).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**29


def test_blocks_give_what_one_pass_gives(monkeypatch):
    monkeypatch.setattr(_blocks, "_AT_ONCE", 6)
    x = jnp.arange(14.0).reshape(7, 2)
    helpers.close(_blocks.by_blocks("", lambda row: row[0] * row[1], x, 2), x.prod(axis=1), 0)
    prompt = helpers.prompt(m=37)
    found = analysis.query_gradient(lambda p: jnp.sum(p.query**2, axis=1), prompt)
    helpers.close(found, 2 * prompt.query, 1e-6)
