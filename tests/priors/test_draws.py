import chex
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from scipy import stats

import icljax as icl
from icljax import priors
from icljax.kernels import RBF
from icljax.priors import _draw


def draw(prior, tasks, n=8, m=1):
    return jax.jit(jax.vmap(lambda key: prior.sample(key, n, m)))(jax.random.split(KEY, tasks))


def weights(tasks):
    x, y = (np.asarray(a, np.float64) for a in (tasks.prompt.x, tasks.prompt.y))
    return (np.linalg.pinv(x) @ y[..., None])[..., 0]


@pytest.mark.parametrize(
    ("make", "variance"),
    [
        (lambda **k: priors.GP(RBF(0.8, 1.5), 0.3, 4, **k), 2.25),
        (lambda **k: priors.Linear(4, 0.3, variance=[1, 2, 3, 4], **k), 10),
        (lambda **k: priors.SparseLinear(4, 0.3, nonzero=2, **k), 2),
        (lambda **k: priors.ReLUNetwork(4, 0.3, hidden=20, **k), 4),
        (lambda **k: priors.DecisionTree(4, 0.3, **k), 1),
        # ½·Σⱼ 4^−j·E 4^−v, and with vanishing frequencies ½·E a².
        (lambda **k: priors.Holder(2, 0.3, 1, **k), 0.5 / np.log(4)),
        (lambda **k: priors.Fourier(2, 0.3, frequency=1e-3, terms=8, **k), 0.5),
    ],
)
def test_second_moments(make, variance, x64, strict):
    tasks = draw(make(dtype="float32"), 4000, n=2)
    chex.assert_type(jax.tree.leaves(tasks), np.float32)
    for values, expected in ((tasks.truth, variance), (tasks.target - tasks.truth, 0.09)):
        squares = np.ravel(values) ** 2
        assert abs(squares.mean() - expected) < 4 * stats.sem(squares)


@pytest.mark.parametrize(
    "make", [lambda: priors.GP(RBF(0.8), 0.2, 2), lambda: priors.Linear(3, 0.5, 2)]
)
def test_the_posterior_is_calibrated(make):
    tasks = draw(prior := make(), 2000)
    uniform = jax.vmap(prior.posterior)(tasks.prompt).cdf(tasks.target)
    assert stats.kstest(np.ravel(uniform), "uniform").pvalue > 1e-3


def test_the_jitter_counts_towards_small_noise():
    tasks = draw(priors.GP(RBF(100), 0.015, 1, inputs=priors.Uniform(0, 0)), 32, n=256)
    assert np.var(tasks.prompt.y, axis=1).mean() == pytest.approx(0.015**2, rel=0.07)


def test_smooth_float32_draws_are_finite():
    tasks = draw(priors.GP(RBF(1.6), 0, 1, inputs=priors.Uniform(0, 10)), 64, n=200)
    assert helpers.finite(tasks)
    assert 0 <= tasks.prompt.x.min() < 0.1 < 9.9 < tasks.prompt.x.max() <= 10


def test_sparse_weights_and_tree_leaves():
    assert ((np.abs(weights(draw(priors.SparseLinear(5, nonzero=2), 20))) > 1e-4).sum(1) == 2).all()
    labels = draw(priors.DecisionTree(20, depth=2), 20, n=200).prompt.y
    assert max(len(np.unique(y)) for y in labels) == 4


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_finite_sets_stay_finite_under_vmap_with_any_kind_of_key(impl):
    key = jax.random.key(0, impl=impl)
    pool, keys = priors.Pool(key, priors.Linear(2, 1e-4), size=2), jax.random.split(key, 64)
    pooled = jax.vmap(lambda key: pool.sample(key, 8))(keys)
    assert len(np.unique(weights(pooled).round(1), axis=0)) == 2
    helpers.close(jax.vmap(pool.posterior)(pooled.prompt).mean, pooled.truth, 1e-5)
    fixed = priors.FixedPrompts(key, priors.Linear(2), size=2)
    assert len(np.unique(jax.vmap(lambda key: fixed.sample(key, 8))(keys).target)) == 2


def test_a_pool_repeats_functions_and_fixed_prompts_repeat_everything():
    pooled = draw(priors.Pool(KEY, priors.Linear(2), size=3), 60)
    assert len(np.unique(weights(pooled).round(2), axis=0)) == 3
    assert len(np.unique(pooled.target)) == 60
    fixed = draw(priors.FixedPrompts(KEY, priors.Linear(2, noise=1), size=3), 60)
    assert len(np.unique(fixed.target)) == len(np.unique(fixed.prompt.x, axis=0)) == 3


def test_a_mixture_follows_its_weights():
    def constant(key, n, m):
        return icl.Task(icl.Prompt(jnp.ones(n), jnp.ones(n), jnp.ones(m)), *jnp.ones((2, m)))

    tasks = draw(priors.Mixture([constant, priors.Linear(1)], weights=[1, 3]), 2000)
    assert np.mean(tasks.target == 1) == pytest.approx(0.25, abs=0.04)


def test_bins_from_a_prior_are_equally_likely():
    head = icl.heads.Bins.from_prior(jax.random.key(1), priors.DecisionTree(3), 8)
    counts = np.bincount(
        np.digitize(np.ravel(draw(priors.DecisionTree(3), 4000).target), head.edges[1:-1])
    )
    helpers.close(counts / 4000, 1 / 8, 0.025)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: priors.Linear(2).sample(0, 4), "random key"),
        (lambda: priors.Linear(2, noise=-1), "noise must be"),
        (lambda: priors.SparseLinear(2), "exceeds dim"),
        (lambda: priors.Pool(KEY, priors.GP(RBF(), 0.1, 1), 3), "FixedPrompts"),
        (lambda: priors.Mixture([priors.Linear(1), priors.Linear(2)]).sample(KEY, 4), "one shape"),
        (lambda: priors.DecisionTree(2).posterior(helpers.prompt()), "no exact posterior"),
        (lambda: priors.from_function(lambda *_: helpers.prompt()).sample(KEY, 4), "no answers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_default_inputs_follow_a_replaced_dimension():
    wider = priors.GP(RBF(), 0.1, dim=2).replace(dim=16)
    assert wider.sample(KEY, 64).prompt.x.std() == pytest.approx(0.25, rel=0.1)
    with pytest.raises(ValueError, match="dim=16"):
        wider.posterior(icl.Prompt([0, 1], [0, 1], [2]))


def test_a_pool_is_scored_against_its_own_posterior():
    pool = priors.Pool(KEY, priors.Linear(2, 0.1), 4)
    models = {"bayes": pool.posterior, "zero": lambda prompt: 0 * prompt.query[:, 0]}
    rows = icl.evaluate(KEY, models, pool, 8, 4, metrics=["posterior_mean"])
    bayes, zero = (row["mean"] for row in rows if row["metric"] == "posterior_mean")
    assert bayes < 1e-8 < 0.1 < zero


def test_a_singular_posterior_gives_no_score():
    prior = priors.GP(RBF(10.0), 0.0, 1)
    found = icl.evaluate(KEY, lambda p: 0 * p.query[:, 0], prior, 2, metrics=["posterior_mean"])
    assert np.isnan(found["posterior_mean"].mean)


def values(prior, points):
    """Many functions, at the same points."""
    prior = prior.replace(inputs=lambda *_: jnp.array(points))
    return np.asarray(draw(prior, 20_000, 0, len(points)).truth, float)


def fourier(gap):
    w = np.linspace(-12, 12, 2401)
    return np.sum(stats.norm.pdf(w, 0, 2) * np.cos(w * gap) * (1 + w**2) ** -1.5) / 200


def holder(gap):
    scales = 2 ** (np.arange(2000) / 1000 + 0.0005)
    return np.sum(np.cos(4 * scales * gap) / scales**2) / 2000


@pytest.mark.parametrize(
    ("make", "points", "covariance"),
    [
        (lambda: priors.Fourier(1, 0, 1, 2, 8), [[0.0], [0.7]], fourier(0.7)),
        (lambda: priors.Holder(1, 0, 1, 2), [[0.0], [0.3]], holder(0.3)),
        (lambda: priors.ReLUNetwork(2, hidden=8), [[1.0, 0], [0, 1]], 1 / np.pi),
        (lambda: priors.DecisionTree(2, depth=2), [[0.1, 0.1], [1, -0.1]], 1 / 4),
        (lambda: priors.DecisionTree(1, depth=2), [[0.1], [1]], 1),
    ],
)
def test_covariances(make, points, covariance):
    products = values(make(), points).prod(axis=1)
    assert abs(products.mean() - covariance) < 4 * stats.sem(products)


def test_normal_inputs():
    x = priors.Linear(2, inputs=priors.Normal([3, -1], [1, 2])).sample(KEY, 10_000).prompt.x
    helpers.close((x.mean(0), x.std(0)), (np.array([3, -1]), np.array([1, 2])), 0.04)


def test_a_multi_index_priors_inputs_are_uniform_in_the_ball():
    x = priors.MultiIndex(3, 0, priors.Besov(1, levels=1)).sample(KEY, 2000).prompt.x
    assert stats.kstest(np.linalg.norm(x, axis=1) ** 3, "uniform").pvalue > 1e-3


def test_inactive_coordinates_are_zero():
    x = priors.Linear(3, active_dim=2).sample(KEY, 4).prompt.x
    assert x.any(axis=0).tolist() == [True, True, False]


def test_a_range_of_lengths_includes_both_ends():
    keys, prior = jax.random.split(KEY, 100), priors.Linear(1)
    sizes = jax.jit(jax.vmap(lambda key: _draw.draw(key, prior, (2, 4), 1).prompt.size))(keys)
    assert set(sizes.tolist()) == {2, 3, 4}


def test_the_queries_have_an_orthant_of_their_own():
    prompts = draw(priors.stress_tests(priors.Linear(1))["orthants"], 1000, n=1).prompt
    assert np.mean(prompts.x * prompts.query > 0) == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_a_priors_numbers_are_leaves_and_jit_changes_no_task():
    chex.clear_trace_counter()
    compiled = jax.jit(chex.assert_max_traces(lambda prior: prior.sample(KEY, 4, 2), 1))
    for noise, weights in ((0.1, [1.0, 0.0]), (0.5, [0.0, 1.0])):
        prior = priors.Mixture([priors.Linear(2, noise), priors.Holder(2, noise, 3.0, 2)], weights)
        with jax.disable_jit():
            eager = prior.sample(KEY, 4, 2)
        chex.assert_trees_all_equal_shapes_and_dtypes(compiled(prior), eager)
        chex.assert_trees_all_close(compiled(prior), eager, atol=1e-5)
