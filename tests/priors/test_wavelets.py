import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pywt
from scipy import special, stats

import icljax as icl
from icljax import priors
from icljax.priors import _wavelets

KEY = jax.random.key(0)
pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def meyer(t, levels):
    """The basis and its levels, straight from the definition."""

    def ramp(s):
        s = np.clip(s, 0, 1)
        return np.pi / 2 * s**4 * (35 - 84 * s + 70 * s**2 - 20 * s**3)

    m, columns, level = np.arange(1, 2**levels + 1), [np.ones_like(t)], [0]
    for j in range(levels):
        amplitude = np.sin(ramp(3 * m / 2**j - 1)) * np.cos(ramp(1.5 * m / 2**j - 1))
        for k in range(2**j):
            waves = np.cos(2 * np.pi * np.outer(t - (k + 0.5) / 2**j, m))
            columns.append(2 ** (1 - j / 2) * waves @ amplitude)
            level.append(j)
    return np.column_stack(columns), np.array(level)


def terms(x, alpha, levels):
    """sₑ·ψₑ(x), with every product written out, in order of level."""
    factors = [meyer(t, levels) for t in np.asarray(x).T]
    index = list(itertools.product(range(2**levels), repeat=len(factors)))
    level = np.array([factors[0][1][list(i)].max() for i in index])
    products = [np.prod([f[0][:, e] for f, e in zip(factors, i, strict=True)], 0) for i in index]
    scales = 2.0 ** (-level * (alpha + len(factors) / 2))
    return (np.transpose(products) * scales / np.linalg.norm(scales))[:, level.argsort(stable=True)]


def brute_force(a, at_query, y, noise, shift=0.0, spread=1.0):
    """Bayesian regression on the coefficients: the log evidence, the mean and the variance."""
    shift, spread = (np.broadcast_to(v, a.shape[1]) for v in (shift, spread))
    covariance = np.linalg.inv(a.T @ a / noise**2 + np.diag(spread**-2.0))
    mean = covariance @ (a.T @ y / noise**2 + shift / spread**2)
    marginal = stats.multivariate_normal(a @ shift, a * spread**2 @ a.T + noise**2 * np.eye(len(y)))
    return (
        marginal.logpdf(y),
        at_query @ mean,
        np.sum(at_query @ covariance * at_query, 1) + noise**2,
    )


def draws(prior, count, n=0, m=1):
    return jax.jit(jax.vmap(lambda key: prior.sample(key, n, m)))(jax.random.split(KEY, count))


def test_meyer_wavelets_are_orthonormal():
    t = jnp.arange(256) / 256
    basis = np.hstack(jax.jit(lambda t: _wavelets.BASES["meyer"].blocks(t, 6))(t))
    np.testing.assert_allclose(basis, meyer(np.asarray(t), 6)[0], atol=1e-11)
    np.testing.assert_allclose(basis.T @ basis / 256, np.eye(64), atol=1e-12)


def test_the_daubechies_series_is_the_papers():
    phi, psi, grid = pywt.Wavelet("db6").wavefun(13)
    t = np.append(np.random.default_rng(0).random(20), [0, 0.5, 1])
    columns = [2**0.5 * np.interp(t - k, grid, phi) for k in range(-10, 1)]
    for j in (1, 2):
        weight = 2 * 2 ** (-j * (2.5 + 0.5)) * 2 ** (j / 2)
        columns += [weight * np.interp(2**j * t - k, grid, psi) for k in range(-10, 2**j)]
    chosen = np.linspace(-1, 1, len(columns))
    prior = priors.Besov(1, 0, 2.5, 3, "db6", shift=chosen, spread=0 * chosen)
    found = draws(prior.replace(inputs=lambda *_: t[:, None]), 1, m=len(t)).truth[0]
    np.testing.assert_allclose(found, chosen @ np.array(columns), atol=1e-9)
    free = draws(priors.Besov(1, 0, 2.5, 3, "db6", inputs=priors.Uniform(t[0], t[0])), 20_000)
    assert free.truth.var() == pytest.approx(np.sum(np.array(columns)[:, 0] ** 2) / 3, rel=0.03)


def test_a_shifted_prior_in_two_dimensions_draws_and_conditions_as_defined():
    shift, spread = np.zeros(16), np.ones(16)
    shift[:6], spread[:5] = [1, -1, 0.5, 0, 2, 3], [0.5, 1.2, 1, 0.1, 3]
    prior = priors.Besov(2, 0.3, 0.5, 2, shift=shift[:6], spread=spread[:5])
    prompt = jax.tree.map(lambda a: a[0], draws(prior, 1, 7, 3).prompt)
    a, at_query = terms(prompt.x, 0.5, 2), terms(prompt.query, 0.5, 2)
    _, mean, variance = brute_force(a, at_query, prompt.y, 0.3, shift, spread)
    out = jax.jit(prior.posterior)(prompt)
    np.testing.assert_allclose([out.mean, out.variance], [mean, variance], atol=1e-10)
    f = draws(prior.replace(inputs=lambda *_: prompt.query), 40_000, m=3).truth
    np.testing.assert_allclose(f.mean(0), at_query @ shift, atol=0.03)
    np.testing.assert_allclose(np.cov(f.T), at_query * spread**2 @ at_query.T, atol=0.05)


def test_the_multi_index_oracle_is_the_brute_force_posterior():
    cases = [(1.0, 1, [1, 2, 3]), (2.0, 2, [1, 1, 1])]
    parts = [
        priors.MultiIndex(3, 0.5, priors.Besov(r, 0, alpha, 2), "coordinates", weights)
        for alpha, r, weights in cases
    ]
    prior, prompt = priors.Mixture(parts, [1, 3]), draws(parts[1], 1, 9, 2).prompt
    prompt, found = jax.tree.map(lambda a: a[0], prompt), []
    for (alpha, r, weights), share in zip(cases, (0.25, 0.75), strict=True):
        for axes, weight in zip(itertools.combinations(range(3), r), weights, strict=True):
            a, b = (terms((x[:, list(axes)] + 1) / 2, alpha, 2) for x in (prompt.x, prompt.query))
            evidence, mean, _ = brute_force(a, b, prompt.y, 0.5)
            found.append((evidence + np.log(share * weight / sum(weights)), mean))
    weights = special.softmax([logit for logit, _ in found])
    nan = jnp.full((2, 3), jnp.nan)
    padded = icl.Prompt(
        jnp.vstack([prompt.x, nan]),
        jnp.append(prompt.y, nan[:, 0]),
        prompt.query,
        np.arange(11) < 9,
    )
    out, levels = jax.jit(lambda p: (prior.posterior(p), prior.posterior_weights(p)))(padded)
    np.testing.assert_allclose(out.mean, weights @ [mean for _, mean in found], atol=1e-10)
    np.testing.assert_allclose(levels, weights.reshape(2, 3).sum(1), atol=1e-10)
    assert out.ok.all()


def test_the_mixture_oracle_is_calibrated_and_knows_its_own_weights():
    prior = priors.Mixture([priors.Besov(1, 0.5, alpha, 3) for alpha in (0.5, 3.0)], [3, 1])
    tasks = draws(prior, 4000, 12)
    out = jax.jit(jax.vmap(prior.posterior))(tasks.prompt)
    assert np.mean((tasks.target - out.mean) ** 2 / out.variance) == pytest.approx(1, abs=0.07)
    assert out.weights[:, 0, 0].mean() == pytest.approx(0.75, abs=0.02)


def test_sampled_frames_agree_with_a_fine_list_until_they_collapse():
    link, angles = priors.Besov(1, 0, 2, 2), np.linspace(0, 2 * np.pi, 400, endpoint=False)
    prior = priors.MultiIndex(2, 1.0, link)
    listed = prior.replace(frames=np.stack([np.cos(angles), np.sin(angles)], 1)[..., None])
    prompt = jax.tree.map(lambda a: a[0], draws(prior, 1, 10, 2).prompt)
    assert np.linalg.norm(prompt.x, axis=1).max() < 1
    sampled = jax.jit(lambda prior: prior.sampled_posterior(KEY, prompt, 4000))
    out = sampled(prior)
    np.testing.assert_allclose(out.mean, jax.jit(listed.posterior)(prompt).mean, atol=0.03)
    assert out.diagnostics.sample_size[0] == pytest.approx(1 / np.sum(out.weights[0] ** 2))
    assert out.ok.all()
    sharp = sampled(prior.replace(noise=1e-3))
    assert sharp.diagnostics.collapsed.all()
    assert not sharp.ok.any()


def test_sampled_functions_and_a_large_pool_approach_the_exact_posterior():
    prior, prompt = priors.Linear(1, 1.0), icl.Prompt([1.0, 0.5], [1.0, 2.0], [2.0])
    exact = prior.posterior(prompt).mean
    drawn = priors.SparseLinear(1, 1.0, nonzero=1).sampled_posterior(KEY, prompt, 8000)
    pooled = priors.Pool(KEY, prior, 8000).posterior(prompt)
    np.testing.assert_allclose([drawn.mean, pooled.mean], [exact, exact], atol=0.06)
    pool = priors.Pool(KEY, priors.Linear(2, 1e-3), 4)
    task = pool.sample(jax.random.key(1), 2, 3)
    np.testing.assert_allclose(pool.posterior(task.prompt).mean, task.truth, atol=1e-9)


def test_chi_square_agrees_with_monte_carlo():
    rng, shift, spread = np.random.default_rng(0), [0.3, -0.2], [0.8, 1.1]
    link = priors.Besov(1, 1.0, 2, 2)
    xi = rng.normal(size=(10**6, 2))
    ratio = np.prod(stats.norm.pdf(xi, shift, spread) / stats.norm.pdf(xi), axis=1)
    moved = link.replace(shift=shift, spread=spread)
    assert priors.chi_square(moved, link) == pytest.approx(ratio.var(), rel=0.02)

    p, q = np.array([0.2, 0.3, 0.5]), np.array([0.5, 0.5, 0])
    train = priors.MultiIndex(3, 1.0, link, "coordinates", p)
    test, joint = train.replace(link=moved, weights=q), ratio * (q / p)[rng.choice(3, len(xi), p=p)]
    assert priors.chi_square(test, train) == pytest.approx(joint.var(), rel=0.02)
    mixture = priors.Mixture([train.replace(link=link.replace(smoothness=0.1)), train], [3, 1])
    level = np.where(rng.random(len(xi)) < 0.25, 4, 0)
    assert priors.chi_square(test, mixture) == pytest.approx((joint * level).var(), rel=0.02)

    flat, u = priors.Besov(1, 0, 2, 2, "db6"), rng.uniform(-1, 1, xi.shape)
    ratio = np.prod((np.abs(u - shift) < [0.5, 0.8]) / np.array([0.5, 0.8]), axis=1)
    found = priors.chi_square(flat.replace(shift=shift, spread=[0.5, 0.8]), flat)
    assert found == pytest.approx(ratio.var(), rel=0.02)


@pytest.mark.parametrize("wavelet", ["meyer", "db6"])
def test_a_shift_has_the_size_that_was_asked_for(wavelet):
    link = priors.Besov(1, 1.0, 2, 2, wavelet)
    mixture = priors.Mixture(
        [priors.MultiIndex(2, 1.0, link.replace(smoothness=a)) for a in (1, 2)]
    )
    for prior in (priors.shifted(link, 3), mixture):
        sizes = jnp.array([0.0, 10, 1000])
        found = jax.jit(jax.vmap(lambda k, p=prior: priors.chi_square(priors.shifted(p, k), p)))(
            sizes
        )
        np.testing.assert_allclose(found, sizes, atol=1e-9)


def test_the_papers_shift_and_some_infinite_ones():
    flat, normal = priors.Besov(1, 0, 2, 2, "db6"), priors.Besov(1, 0, 2, 2)
    theirs = priors.shifted(flat, 2**11 - 1, 11)
    np.testing.assert_allclose([theirs.shift, theirs.spread], np.full((2, 11), 0.5))
    index = priors.MultiIndex(2, 0, normal)
    for test, train in [
        (flat.replace(shift=[0.1]), flat),
        (normal.replace(spread=[1.5]), normal),
        (normal.replace(spread=[0]), normal),
        (normal.replace(levels=3), normal),
        (index.replace(frames="coordinates"), index),
        (index.replace(frames="coordinates"), index.replace(frames=[[[1], [0]]])),
    ]:
        assert priors.chi_square(test, train) == np.inf


def test_the_decomposition_adds_up_and_its_bounds_hold():
    train = priors.Besov(1, 1.0, 1, 2)
    test = priors.shifted(train, 10)

    def shrunk(prompt):
        return 0.5 * train.posterior(prompt).mean

    found = icl.analysis.risk_decomposition(
        KEY, shrunk, train=train, test=test, tasks=2000, context=8, queries=4
    )
    tasks = draws(test, 8000, 8)
    direct = np.mean((jax.jit(jax.vmap(shrunk))(tasks.prompt) - tasks.truth) ** 2)
    assert found.risk.mean == pytest.approx(float(direct), rel=0.07)
    assert found.bayes_risk.mean < found.posterior_risk.mean < found.risk.mean
    assert found.distance.mean < found.distance_bound.mean < found.risk_bound.mean
    assert found.risk.mean < found.risk_bound.mean
    assert 0 < found.distance_bound.stderr < 0.1 * found.distance_bound.mean
    assert found.chi_square == pytest.approx(10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: priors.Besov(3, levels=10), "too many"),
        (lambda: priors.Besov(1, wavelet="haar"), "meyer"),
        (lambda: priors.Besov(1, levels=1, shift=[0, 0, 0]), "there are 2"),
        (lambda: priors.MultiIndex(1, 0, priors.Besov(2)), "exceeds"),
        (lambda: priors.MultiIndex(2, 0, priors.Besov(1), [[[1], [1]]]), "orthonormal"),
        (lambda: priors.MultiIndex(2, 0, priors.Besov(1), weights=[1]), "list of frames"),
        (lambda: priors.Besov(1, 1, wavelet="db6").posterior(icl.Prompt([0], [0], [0])), "sampled"),
        (lambda: priors.Besov(2, 1).posterior(icl.Prompt([0], [0], [0])), "dim=2"),
        (lambda: priors.Fourier(1, 0).sampled_posterior(KEY, icl.Prompt([0], [0], [0])), "noise"),
        (lambda: priors.chi_square(priors.Besov(1, 1), priors.Besov(1, 2)), "same noise"),
        (lambda: priors.chi_square(priors.Linear(1), priors.Linear(1)), "closed form"),
        (lambda: priors.shifted(priors.Besov(1), np.inf), "finite"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.fixture(scope="module")
def by_hand():
    """With no context each posterior is its prior, and this model's distance from it is x²."""

    def model(prompt):
        return icl.Point(prompt.query[:, 0], icl.Diagnostics(empty=prompt.query[:, 0] > 0.75))

    with jax.enable_x64(True):
        train = priors.Besov(1, 1.0, 1, 1)
        test = train.replace(shift=[np.log(5) ** 0.5])  # χ² = 4, and f gains a constant
        found = icl.analysis.risk_decomposition(
            KEY, model, train=train, test=test, tasks=4000, context=0, queries=1
        )
        return {
            n: (float(e.mean), float(e.stderr))
            for n, e in found._asdict().items()
            if n != "chi_square"
        }


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("distance", 1 / 3),
        ("bayes_risk", 1),
        ("posterior_risk", 1 + np.log(5) / 2),
        ("risk", 1 + 1 / 12 + (0.5 - (np.log(5) / 2) ** 0.5) ** 2),
        ("distance_bound", BOUND := 1 / 3 + 2 * (4 / 45) ** 0.5),
        ("risk_bound", (BOUND**0.5 + (1 + np.log(5) / 2) ** 0.5) ** 2),
        ("ok", 0.75),
    ],
)
def test_each_term_of_the_decomposition(by_hand, term, expected):
    mean, stderr = by_hand[term]
    assert mean == pytest.approx(expected, abs=4 * stderr)


def test_the_bounds_error_is_its_spread_over_repeats(by_hand):
    distances = np.random.default_rng(0).random((1000, 4000)) ** 2
    bounds = distances.mean(axis=1) + 2 * distances.std(axis=1)
    assert by_hand["distance_bound"][1] == pytest.approx(bounds.std(), rel=0.1)


def test_a_variance_that_the_noise_drowns_is_flagged():
    prior = priors.Besov(1, 1e8, 1, 1)
    found = icl.analysis.risk_decomposition(
        KEY, prior.posterior, train=prior, test=prior, tasks=2, context=1, queries=1
    )
    assert found.ok.mean == 0


def test_chi_square_between_the_weights_of_two_mixtures():
    parts = [priors.Besov(1, 1.0, alpha, 1) for alpha in (1, 2)]
    found = priors.chi_square(priors.Mixture(parts, [3, 1]), priors.Mixture(parts))
    assert found == pytest.approx(0.25)
