import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import icljax as icl

pytestmark = pytest.mark.usefixtures("x64")
EDGES, LOGITS = np.array([-1.5, -1, -0.25, 0.5, 2]), np.array([[0, 1, -1, 0.5], [2, 0, 0, -3.0]])
KINDS = {
    "gaussian": lambda: icl.Gaussian([0.3, -1.0], [0.5, 2.0]),
    "mixture": lambda: icl.GaussianMixture(
        [[0, 1], [0, 0]], [[-1, 1], [0, 0]], [[0.1, 1], [0.1, 2]]
    ),
    "tails": lambda: icl.Binned(EDGES, LOGITS),
    "no-tails": lambda: icl.Binned(EDGES, LOGITS, tails=False),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
STEP = 1 / 4000
GRID = np.arange(-20, 20, STEP)[:, None] + STEP / 2


def integral(values):
    return np.sum(values, axis=0) * STEP


def test_known_values():
    out = icl.Binned([-2, -1, 1, 2], np.log([0.25, 0.5, 0.25]))
    found = (out.cdf(-2), out.quantile(0.99), out.log_prob(10), out.variance, out.crps(0))
    helpers.close(found, (0.125, 4.04489, -20.43081, 2.948667, 0.378286), 2e-6)
    helpers.close(out.expected_improvement(0), 0.670736, 1e-6)
    assert np.mean(np.abs(out.sample(helpers.KEY, (40_000,))) > 2) == pytest.approx(0.25, abs=0.01)


def test_the_gaussian_density():
    expected = stats.norm([0.3, -1], np.sqrt([0.5, 2])).logpdf([1, 2])
    helpers.close(KINDS["gaussian"]().log_prob([1, 2]), expected, 1e-12)


@each_kind
def test_every_method_follows_from_the_density(kind):
    out = KINDS[kind]()
    density = np.exp(out.log_prob(GRID))
    cdf, logs = (np.cumsum(density, axis=0) - density / 2) * STEP, np.log(density + 1e-300)
    found = [1, out.mean, out.variance, out.entropy()]
    weights = [1, GRID, (GRID - out.mean[None]) ** 2, -logs]
    helpers.close([integral(density * w) for w in weights], found, 1e-6)
    for y in (-3, -1.25, 0, 1, 2.5):
        found = out.cdf(y), out.expected_improvement(y), out.crps(y)
        terms = density * (y > GRID), density * np.maximum(GRID - y, 0), (cdf - (y < GRID)) ** 2
        helpers.close(found, [integral(term) for term in terms], 1e-6)
        helpers.close(np.exp(out.log_expected_improvement(y)), found[1], 1e-12)


@pytest.mark.parametrize("kind", ["gaussian", "mixture", "tails"])
def test_the_log_of_the_improvement_and_its_slope_far_in_the_tail(kind):
    out, best = KINDS[kind](), np.array([[2.2], [2.5], [9], [100], [3000]]) + np.zeros(2)
    logs = np.arange(-30, 4, 0.05)[:, None, None]  # of the distance beyond `best`
    terms = np.asarray(out.log_prob(best + np.exp(logs))) + logs + np.log(0.05)
    improvement, chance = special.logsumexp([terms + logs, terms], axis=1)
    np.testing.assert_allclose(out.log_expected_improvement(best), improvement, 1e-12, 1e-7)
    slope = jax.jit(jax.grad(lambda best: out.log_expected_improvement(best).sum()))(best)
    np.testing.assert_allclose(slope, -np.exp(chance - improvement), 1e-6)


def test_the_log_of_the_improvement_in_float32_and_at_the_ends():
    z = np.array([-1e4, 0, 2.9, 3.1, 20, 1e6, np.inf, np.nan])
    exact, single = (icl.Gaussian(t(0), t(1)) for t in (np.float64, np.float32))
    found = single.log_expected_improvement(z)
    np.testing.assert_allclose(found, exact.log_expected_improvement(z), 3e-6)
    assert (found.dtype, found[-2], np.isnan(found[-1])) == (np.float32, -np.inf, True)


@each_kind
def test_quantiles_invert_the_cdf(kind):
    out, p = KINDS[kind](), np.array([1e-6, 0.05, 0.5, 0.9, 1 - 1e-6])[:, None]
    helpers.close(out.cdf(out.quantile(p)), np.tile(p, 2), 1e-10)
    uniform = out.cdf(out.sample(helpers.KEY, (2000,)))
    assert stats.kstest(np.ravel(uniform), "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("first", "second"),
    [("gaussian", "tails"), ("mixture", "tails"), ("mixture", "gaussian"), ("mixture", "mixture")],
)
def test_kl(first, second):
    exact, other = KINDS[first](), KINDS[second]()
    logs = exact.log_prob(GRID)
    helpers.close(exact.kl(other), integral(np.exp(logs) * (logs - other.log_prob(GRID))), 1e-6)


def test_kl_between_gaussians():
    helpers.close(icl.Gaussian([1], 2).kl(icl.Gaussian([0], 1)), 1 - np.log(2) / 2, 1e-12)


def test_a_mixture_with_a_spike_and_a_square_grid_of_labels():
    out = icl.GaussianMixture(np.zeros((2, 2)), np.zeros((2, 2)), [[1, 1e-4], [1, 1]])
    logs = out.log_prob(GRID)
    helpers.close(out.entropy(), integral(-np.exp(logs) * logs), 1e-5)
    helpers.close(out.cdf([[0, 0], [9, 9]]), np.array([[0.5, 0.5], [1, 1]]), 1e-10)


def test_a_mixtures_quantile_is_differentiable():
    out = KINDS["mixture"]()
    slope = jax.grad(lambda shift: out.replace(means=out.means + shift).quantile(0.3).sum())(0.0)
    helpers.close(slope, 2, 1e-10)


def test_a_label_outside_bins_without_tails():
    out = KINDS["no-tails"]()
    assert (out.log_prob(2.1) == -np.inf).all()
    helpers.close(out.log_prob(2.1, clamp=True), out.log_prob(1.9), 0)


@each_kind
def test_a_nan_label_scores_nan(kind):
    out = KINDS[kind]()
    assert np.isnan([out.log_prob(np.nan), out.cdf(np.nan), out.crps(np.nan)]).all()


def test_empty_bins():
    out = icl.Binned(EDGES, [-np.inf, 0, -np.inf, -np.inf])
    helpers.close(
        (out.mean, out.entropy(), out.quantile(0.5)), (-0.625, np.log(0.75), -0.625), 1e-12
    )


def test_results_of_vmap_keep_their_methods():
    shifts = jnp.array([0.0, 1.0, 5.0])
    batch, one = jax.vmap(lambda s: icl.Binned(EDGES + s, LOGITS))(shifts), KINDS["tails"]()
    helpers.close(batch.quantile(0.01), one.quantile(0.01) + shifts[:, None], 1e-12)
    helpers.close(batch.crps(shifts[:, None]), np.tile(one.crps(0), (3, 1)), 1e-12)


@each_kind
def test_labels_never_broadcast_to_a_square(kind):
    out = KINDS[kind]()
    assert out.log_prob(np.ones((3, 1))).shape == (3, 2)
    with pytest.raises(ValueError, match="one value per query or a grid"):
        out.log_prob(np.ones((2, 1)))
    with pytest.raises(ValueError, match=r"y has shape \(3,\)"):
        out.crps(np.ones(3))
    with pytest.raises(ValueError, match="between 0 and 1"):
        out.quantile(95)


def test_bad_arguments():
    with pytest.raises(ValueError, match="increase strictly"):
        icl.Binned([0, 1, 1, 2], np.zeros(3))
    with pytest.raises(ValueError, match="make 4 bins"):
        icl.Binned(EDGES, np.zeros(5))
    with pytest.raises(AttributeError, match="only a mean"):
        _ = icl.Point([1.0]).variance


def far_and_near(kind):
    """In float32, about 2²⁰ where its numbers are ⅛ apart, and the same about 0 in float64."""

    def make(center, dtype):
        def array(values):
            return jnp.asarray(values, dtype)

        logits = array([[0.3, 1.1, -0.6, 0.2, 0.7]])
        places = array(center + np.array([[0, 1, 2, 4, 5, 7]]) / 8)
        if kind == "mixture":
            return icl.GaussianMixture(logits, places[:, 1:], array([[1, 2, 3, 4, 5]]) / 1000)
        return icl.Binned(places[0], logits, kind == "tails")

    return make(2**20, "float32"), make(0, "float64")


@pytest.mark.parametrize("kind", ["mixture", "tails", "no-tails"])
def test_an_offset_changes_no_spread_and_no_score(kind):
    @jax.jit
    def scores(out, y):
        normal = icl.Gaussian(y[None], y[None] * 0 + 0.01)
        found = [out.variance, out.entropy(), out.crps(y), out.expected_improvement(y)]
        found += [icl.analysis.total_variation(normal, out), out.cdf(y), out.log_prob(y)]
        return found + ([out.kl(normal)] if kind == "mixture" else [])

    far, near = far_and_near(kind)
    expected = scores(near, jnp.float64(0.375))
    np.testing.assert_allclose(scores(far, jnp.float32(2**20 + 0.375)), expected, rtol=1e-4)
    assert abs(np.float64(far.mean[0]) - 2**20 - near.mean[0]) <= 1 / 16


def test_a_quadrature_that_rounding_defeats_gives_nan():
    arrays = [[0, 0]] * 2, [[0, 2**21], [0, 1]], [[1e-4, 1e-4]] * 2
    out = icl.GaussianMixture(*np.float32(arrays))
    for found in (out.entropy(), icl.analysis.total_variation(out, out)):
        assert np.isnan(found).tolist() == [True, False]


def test_a_negative_variance_is_not_ok():
    assert icl.Gaussian([0, 0], [1, -1]).ok.tolist() == [True, False]


def test_a_mixture_is_ok_only_if_its_components_are():
    out = icl.GaussianMixture(np.zeros((2, 2)), np.zeros((2, 2)), [[1, 1], [1, np.inf]])
    assert out.ok.tolist() == [True, False]


def test_bins_without_tails_are_infinitely_far_from_a_gaussian():
    assert (KINDS["gaussian"]().kl(KINDS["no-tails"]()) == np.inf).all()


def test_an_edge_belongs_to_the_bin_above_it():
    out = KINDS["no-tails"]()
    helpers.close(out.log_prob(-1), out.log_prob(-0.9), 0)
