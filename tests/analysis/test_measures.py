import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.test_util import check_grads
from scipy import stats

import icljax as icl
from icljax import analysis
from icljax.kernels import RBF

pytestmark = pytest.mark.usefixtures("x64")
EDGES, LOGITS = np.array([-1.5, -1, -0.25, 0.5, 2]), np.array([[0, 1, -1, 0.5], [2, 0, 0, -3.0]])
KINDS = {
    "gaussian": lambda: icl.Gaussian([0.3, -1.0], [0.05, 2.0]),
    "other": lambda: icl.Gaussian([0.5, 1.0], [0.5, 2.0]),
    "mixture": lambda: icl.GaussianMixture(
        [[0, 1], [0, 0]], [[-1, 1], [0, 0]], [[0.1, 1], [0.1, 2]]
    ),
    "tails": lambda: icl.Binned(EDGES, LOGITS),
    "bins": lambda: icl.Binned(EDGES, LOGITS, tails=False),
}
STEP = 1 / 4000
GRID = np.arange(-12, 12, STEP)[:, None] + STEP / 2


def masses(out, truncate=False):
    values = np.exp(out.log_prob(GRID)) * STEP
    values = values * ((EDGES[0] < GRID) & (EDGES[-1] > GRID) if truncate else 1)
    return values / values.sum(0)


@pytest.mark.parametrize(
    ("first", "second", "truncate", "tolerance"),
    [
        ("gaussian", "gaussian", False, 1e-12),
        ("gaussian", "other", False, 1e-6),
        ("other", "gaussian", False, 1e-6),
        ("gaussian", "bins", False, 1e-6),
        ("gaussian", "bins", True, 1e-6),
        ("gaussian", "tails", False, 1e-4),
        ("mixture", "bins", True, 1e-4),
        ("mixture", "other", False, 1e-4),
    ],
)
def test_total_variation_against_quadrature(first, second, truncate, tolerance):
    exact, out = KINDS[first](), KINDS[second]()
    gap = masses(exact, truncate) - masses(out)
    found = jax.jit(lambda: analysis.total_variation(exact, out, truncate=truncate))()
    helpers.close(found, np.abs(gap).sum(0) / 2, tolerance)
    if isinstance(out, icl.Binned):
        cell = np.digitize(GRID[:, 0], EDGES[1:-1] if out.tails else EDGES)
        expected = sum(np.abs(gap[cell == i].sum(0)) for i in range(6)) / 2
        helpers.close(analysis.bin_total_variation(exact, out, truncate=truncate), expected, 1e-6)


def test_total_variation_can_be_a_loss():
    exact = KINDS["gaussian"]()
    check_grads(
        jax.jit(lambda m, v: analysis.total_variation(exact, icl.Gaussian(m, v))),
        (jnp.array([0.5, 1]), jnp.array([0.4, 1])),
        1,
    )
    check_grads(
        jax.jit(lambda a: analysis.total_variation(exact, icl.Binned(EDGES, a, False))),
        (LOGITS,),
        1,
    )
    assert helpers.finite(jax.grad(lambda out: analysis.total_variation(exact, out).sum())(exact))


@pytest.mark.parametrize("kind", ["other", "bins", "tails"])
def test_a_nan_prediction_is_never_close(kind):
    out = jax.tree.map(lambda a: a if a.shape == EDGES.shape else a * np.nan, KINDS[kind]())
    assert np.isnan(analysis.total_variation(KINDS["gaussian"](), out)).all()
    assert np.isnan(analysis.coverage(out, 0)).all()


def test_intervals():
    out = icl.Gaussian(np.zeros(4), 4.0)
    helpers.close(analysis.interval_width(out, 0.95), 4 * stats.norm.ppf(0.975), 1e-10)
    assert analysis.coverage(out, [-3.3, -3.2, 3.2, 3.3]).tolist() == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="between 0 and 1"):
        analysis.coverage(out, 0, 90)


@pytest.mark.slow
def test_the_terms_bound_the_total_and_each_answers_to_its_own_cause():
    prompt = helpers.prompt()
    exact = icl.Gaussian(*oracles.gp(oracles.rbf(), 0.2, *oracles.arrays(prompt)))

    def terms(depth=8, limit=2, bins=64, width=32):
        model = icl.construct.gp(RBF(), 0.2, 2, depth, 12)
        model = icl.construct.binned(model, np.linspace(-limit, limit, bins + 1), width)
        found = analysis.total_variation_terms(exact, model, prompt)
        assert (found.total <= sum(found[:4])).all()
        return jax.tree.map(np.mean, found)

    coarse, fine = terms(), terms(64, 4, 1024, 2048)
    assert all(after < before / 5 for before, after in zip(coarse, fine, strict=True))


def test_a_rates_interval_covers_the_truth_as_often_as_it_says():
    sizes, rng = np.array([10, 100, 1000]), np.random.default_rng(0)
    fits = [
        analysis.fit_rate(sizes, sizes[:, None] ** -0.7 * rng.exponential(size=(3, 200)), 0.8)
        for _ in range(300)
    ]
    assert np.mean([low < -0.7 < high for *_, (low, high) in fits]) == pytest.approx(0.8, abs=0.07)
    with pytest.raises(ValueError, match="positive mean risks"):
        analysis.fit_rate([1, 2], np.zeros((2, 5)))


def test_estimates_pair_with_constants_and_equals_only():
    two = icl.analysis.Estimate(np.array([[1.0, 3], [5, 15]]))
    helpers.close(((two / np.array([1, 5])).mean, (two - 1).mean), (2, np.array([1, 9])), 1e-6)
    with pytest.raises(ValueError, match="2 and 3"):
        two - icl.analysis.Estimate(np.ones(3))


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 0.1), (0, 1e-25), (0, 1e25)])
def test_a_standard_error_follows_the_units(offset, unit):
    values = np.float32(offset + unit * np.random.default_rng(0).normal(size=(2, 5000)))
    found = analysis.Estimate(jnp.asarray(values)).stderr
    np.testing.assert_allclose(found, stats.sem(np.float64(values), axis=1), rtol=1e-4)
    assert analysis.Estimate(jnp.full(3, offset + unit, "float32")).stderr == 0


def test_numbers_from_numpy_keep_their_digits_in_32_bit_mode():
    with jax.enable_x64(False):
        gap = analysis.Estimate(1.7e9 + np.array([1.0, 2, 6])) - (1.7e9 + 1)
        helpers.close((gap.mean, gap.stderr), (2, (7 / 3) ** 0.5), 1e-9)
        rate = analysis.fit_rate([10**9, 10**11], [[3, 5], [0.3, 0.5]])
        assert rate.slope == pytest.approx(-0.5)


def test_a_ratios_error_is_paired():
    below = np.array([1.0, 2, 6])
    exact = analysis.Estimate(3 * below) / analysis.Estimate(below)
    helpers.close((exact.mean, exact.stderr), (3, 0), 1e-12)
    found = analysis.Estimate(3 * below + [1, -1, 0]) / analysis.Estimate(below)
    helpers.close(found.stderr, 1 / 3 / 3**0.5, 1e-12)


def test_a_rates_error_by_hand():
    rate = analysis.fit_rate([1, np.e], [[1, 3], [1, 1]])
    assert rate[:2] == pytest.approx((-np.log(2), 0.5))


def test_the_orders():
    size = np.log(32)
    found = analysis.local_polynomial_orders(32, smoothness=2, dim=1)
    assert found == pytest.approx((1 / 16, size, size**3, 16 * size**3))


@pytest.mark.slow
@pytest.mark.parametrize("term", ["tail", "bins"])
def test_the_terms_of_the_bins(term):
    prompt, model = helpers.prompt(), icl.construct.gp(RBF(), 0.2, 2, 8, 12)
    binned = icl.construct.binned(model, EDGES / 4)
    out, bins = icl.predict(model, prompt), icl.predict(binned, prompt)
    normal = stats.norm(out.mean, np.sqrt(out.variance))
    inside = normal.cdf(EDGES[-1] / 4) - normal.cdf(EDGES[0] / 4)
    density = np.exp(bins.log_prob(GRID))
    gap = np.abs(normal.pdf(GRID) * (density > 0) / inside - density).sum(0) * STEP / 2
    found = analysis.total_variation_terms(out, binned, prompt)
    helpers.close(getattr(found, term), {"tail": 1 - inside, "bins": gap}[term], 1e-5)
