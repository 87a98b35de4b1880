import itertools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest
from helpers import close, moments

import icljax as icl
from icljax import construct, priors
from icljax.construct._gp import _logarithm
from icljax.kernels import RBF, Linear, Matern


def test_the_weights_give_the_logarithm():
    left, (u, v, total) = 1 - (values := np.geomspace(1e-7, 0.5, 9973)), _logarithm.weights(30)
    past = 0
    for t in range(31):
        left = np.exp(2**t * np.log1p(-values))
        total, past = total + left * (u[t] + v[t] * past), _logarithm.DECAY * past + left
    assert np.abs(total - np.log(values)).max() < 1e-10
    assert np.abs([u, v]).max() < 1.01


def test_the_quotients_give_the_logarithm():
    (slopes, gains), x = _logarithm.quotients(), np.r_[0, np.geomspace(1e-9, 1e16, 9973)][:, None]
    assert np.abs((gains * x / (1 + slopes * x)).sum(1) - np.log1p(x[:, 0])).max() < 2e-11


def test_each_head_runs_the_plain_iteration(x64):
    x, _, query = oracles.arrays(prompt := helpers.prompt(6))
    model = construct.gp_mixture([RBF(0.5), RBF(1.0, 2.0)], [0.2, 0.3], 2, 6, depth=9)
    z = icl.trace(model, prompt)["z_0"][1:-1, 0]
    for found, scale, size, noise in zip(
        np.split(z, 2, -1), (0.5, 1), (1, 2), (0.2, 0.3), strict=True
    ):
        top = 2 * (6 * size**2 + noise**2)
        plain = oracles.inverse_iterates(oracles.rbf(scale, size), noise, x, query, top, bold=False)
        close(found, np.array(list(itertools.islice(plain, 8))), 1e-10)


def test_one_noise_serves_every_kernel():
    kernels, prompt = [RBF(0.5), RBF(2.0)], helpers.prompt(6)
    close(*(construct.gp_mixture(kernels, noise, 2, 6) for noise in (0.2, [0.2, 0.2])), 0)
    close(*(icl.reference.gp_mixture(kernels, noise, prompt) for noise in (0.2, [0.2, 0.2])), 0)


def test_the_reference_evidence(x64):
    model = construct.gp_log_marginal_likelihood(RBF(), 0.2, 1, 3)
    out = icl.predict(model, icl.Prompt([0, 0.5, 1.5], [1, 2, -1], [1, 7]))
    close(out.mean, -10.7399933, 1e-8)
    assert out.ok.all()


@pytest.mark.parametrize("lengthscale", [0.8, 1e-3], ids=["smooth", "white"])
def test_the_evidence_of_a_long_context(lengthscale, x64):
    """Nearly all the eigenvalues are equal, so any error in their logarithm adds up."""
    x, y, _ = oracles.arrays(prompt := helpers.prompt(512, 1))
    out = icl.predict(construct.gp_log_marginal_likelihood(RBF(lengthscale), 0.2, 2, 512), prompt)
    error = abs(out.mean[0] - oracles.gp_evidence(oracles.rbf(lengthscale), 0.2, x, y))
    assert error <= out.diagnostics.error_bound[0] < 1e-6


def test_the_evidence_has_the_exact_gradient(x64):
    prompt = helpers.padded(helpers.prompt())

    def built(kernel, noise):
        return icl.predict(construct.gp_log_marginal_likelihood(kernel, noise, 2, 20), prompt).mean[
            0
        ]

    def exact(kernel, noise):
        return icl.reference.gp_log_marginal_likelihood(kernel, noise, prompt)

    slopes = (jax.jit(jax.value_and_grad(f, (0, 1))) for f in (built, exact))
    close(*(slope(Matern(2.5, [0.7, 1.4], 1.2), 0.1) for slope in slopes), 1e-7)


@pytest.mark.slow
def test_kinds_keep_their_order_in_raw_units(x64):
    """Timestamps with a gap, prices with an outlier, and a component of no weight."""
    rng = np.random.default_rng(0)
    t = 1.7e9 + 3600 * np.r_[0:12, 500:508][:, None]
    y = 3e5 * np.sin(t[:, 0] / 2e4) + 4e4 * rng.normal(size=20) + 3e5 * (np.arange(20) == 4)
    prompt, noises = icl.Prompt(t, y, t[[3, 19]] + 900), [7e4, 6e4, 9e4, 7e4, 7e4]
    ours = [
        RBF(3e4, 3e5),
        Matern(1.5, 4e4, 3e5),
        RBF(2e4, 2e5),
        Matern(1.5, 3e4, 2e5),
        RBF(3e4, 3e5),
    ]
    theirs = [
        oracles.matern(1.5, k.lengthscale, k.amplitude)
        if i % 2
        else oracles.rbf(k.lengthscale, k.amplitude)
        for i, k in enumerate(ours[:4])
    ]
    model = construct.gp_mixture(ours, noises, 1, 24, [1, 2, 3, 4, 0])
    logits, *exact = oracles.gp_mixture(theirs, noises[:4], [1, 2, 3, 4], *oracles.arrays(prompt))
    for out in (icl.predict(model, prompt), icl.predict(model, prompt, fast=False)):
        close(out.logits[0, :4], logits, 1e-8)
        np.testing.assert_allclose(moments(out), exact, 1e-6)
        assert out.weights[0, :4].min() > 1e-3
        assert not out.weights[:, 4].any()
        assert out.ok.all()


def test_the_depth_meets_the_tolerance(x64):
    prompt, depths = helpers.prompt(30), []
    arguments = [oracles.rbf(0.5), oracles.rbf(2.0)], [0.1, 0.2], np.ones(2)
    logits, *exact = oracles.gp_mixture(*arguments, *oracles.arrays(prompt))
    for tolerance in (1e-1, 1e-8):
        model = construct.gp_mixture([RBF(0.5), RBF(2.0)], [0.1, 0.2], 2, 30, tolerance=tolerance)
        out = icl.predict(model, prompt)
        assert (
            max(abs(out.logits[0] - logits).max(), abs(moments(out) - np.array(exact)).max())
            < tolerance
        )
        depths.append(model.depth)
    assert depths[0] < depths[1] <= 20


def test_the_bounds_hold_and_lost_digits_are_flagged():
    for noise, depth in itertools.product([1e-4, 7e-4, 0.015, 0.04, 0.3], (10, 34)):
        x, _, query = oracles.arrays(helpers.prompt(64))
        y = np.sin(2 * x).sum(1) + noise * np.random.default_rng(1).normal(size=64)
        prompt, noises = icl.Prompt(x, np.float32(y), query), [noise, 1.1 * noise]
        out = icl.predict(construct.gp_mixture([RBF(), RBF()], noises, 2, 64, depth=depth), prompt)
        _, *exact = oracles.gp_mixture([oracles.rbf()] * 2, noises, [1, 1], *oracles.arrays(prompt))
        error = abs(moments(out) - np.array(exact))
        bounds = np.stack([out.diagnostics.error_bound, out.diagnostics.variance_bound])
        assert (error <= bounds).all()
        if depth == 34:
            assert (out.ok == (noise > 0.01)).all()
            if noise > 0.01:
                assert (error < 0.1 * np.array([exact[1] ** 0.5, exact[1]])).all()
    assert (bounds < 1e-3).all()


def test_an_evidence_without_digits_is_flagged():
    for noise, ok in ((0.2, True), (2e-3, False)):
        model = construct.gp_log_marginal_likelihood(RBF(), noise, 2, 64, depth=34)
        assert icl.predict(model, helpers.prompt(64)).ok[0] == ok


def test_the_bound_does_not_trust_the_weights(x64):
    model, prompt = helpers.CONSTRUCTIONS["gp-mixture"](), helpers.prompt()
    out = icl.predict(model.with_tied(own_weight=0 * model.tied["own_weight"]), prompt)
    exact = icl.reference.gp_mixture([RBF(), RBF(0.5)], [0.5, 0.4], prompt, [1, 2])
    close(out.diagnostics.error_bound, abs(out.mean - exact.mean), 1e-10)
    assert out.diagnostics.error_bound.max() > 1e-3


def test_a_context_beyond_max_variance_is_flagged():
    model = construct.gp_mixture([Linear(), parts.Cauchy()], [0.5, 0.5], 2, 12, max_variance=2)
    prompt = helpers.prompt()
    out = icl.predict(model, prompt)
    close(
        moments(out),
        moments(icl.reference.gp_mixture([Linear(), parts.Cauchy()], [0.5] * 2, prompt)),
        1e-4,
    )
    assert out.ok.all()
    assert model.depth < 16
    assert icl.predict(model, prompt.replace(x=2 * prompt.x)).diagnostics.out_of_range.all()


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_components():
    def size(count):
        model = construct.gp_mixture([RBF(1 + i) for i in range(count)], [0.2] * count, 2, 16)
        return len(jax.jit(icl.predict).lower(model, helpers.prompt()).as_text().splitlines())

    assert size(40) < 1.02 * size(4)


LINKS = [priors.Besov(r, smoothness=1.0, levels=2) for r in (1, 2)]
PRIORS = {
    "one": lambda: priors.Linear(2, 0.3, [1, 2]),
    "nested": lambda: priors.Mixture(
        [
            priors.Mixture([priors.GP(RBF(s), 0.3, 2) for s in (0.3, 1)], [1, 3]),
            priors.GP(RBF(), 0.2, 2),
        ]
    ),
    "frames": lambda: priors.shifted(
        priors.Mixture(
            [priors.MultiIndex(3, 0.5, link, "coordinates", [1, 2, 3]) for link in LINKS]
        ),
        9,
        2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIORS)
def test_a_priors_posterior(name, x64):
    prior = PRIORS[name]()
    prompt = prior.sample(helpers.KEY, 10, 2).prompt
    icl.save("model", construct.from_prior(prior, 12))
    out, exact = icl.predict(icl.load("model"), prompt), jax.jit(prior.posterior)(prompt)
    close(moments(out), moments(exact), 1e-6)
    close(out.logits, getattr(exact, "logits", out.logits), 1e-6)
    assert out.ok.all()
    assert out.diagnostics.error_bound.max() < 1e-6


def test_a_wavelet_kernel_stays_under_its_peak():
    x = jnp.linspace(0, 1, 257)
    for dim, smoothness in itertools.product((1, 2), (0.01, 9.0)):
        kernel = priors.Besov(dim, 0, smoothness, 4, spread=[0.5, 3])._moments()[0]
        assert 1 < jax.jit(kernel.diagonal)(jnp.tile(x[:, None], dim)).max() <= kernel.peak(dim)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: construct.gp_mixture([], [], 1, 4), "at least one kernel"),
        (lambda: construct.gp_mixture([RBF()], [0.1, 0.2], 1, 4), "one number, or 1; got shape"),
        (lambda: construct.gp_mixture([RBF()], [0.0], 1, 4), "noise must be positive"),
        (lambda: construct.gp_mixture([RBF([1, 2])], [0.1], 3, 4), "lengthscale"),
        (lambda: construct.gp_mixture([RBF()], [0.1], 1, 4, depth=2), "depth"),
        (lambda: construct.gp_mixture([RBF()], [0.1], 1, 4, solver="cg"), "solver"),
        (lambda: construct.gp_mixture([RBF()], 0.1, 1, 4, solver="gram_schmidt", depth=6), "7"),
        (lambda: construct.gp_mixture([RBF()], [0.1], 1, 4, tolerance=0), "tolerance"),
        (lambda: construct.from_prior(priors.Besov(1), 4), "noise must be positive"),
        (lambda: construct.from_prior(priors.DecisionTree(2, 0.1), 4), "not a finite mixture"),
        (lambda: construct.from_prior(priors.MultiIndex(2, 0.1, LINKS[0]), 4), "list of frames"),
        (lambda: construct.from_prior(priors.Besov(1, 0.1, wavelet="db6"), 4), "Meyer"),
        (lambda: construct.from_prior(lambda key, n, m: None, 4), "a prior from"),
        (
            lambda: construct.from_prior(
                priors.Mixture([priors.Linear(2, 0.1), priors.GP(RBF(), 0.1, 2)]), 4
            ),
            "draw x differently",
        ),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("noise", [0.003, 0.01])
def test_ok_covers_the_weights_in_float32(noise):
    scales = 0.7, 0.8, 0.9
    kernels, exact = [RBF(s) for s in scales], [oracles.rbf(s) for s in scales]
    model, prior = construct.gp_mixture(kernels, noise, 1, 32), priors.GP(kernels[1], noise, 1)
    found = []
    for key in jax.random.split(jax.random.key(3), 40):
        prompt = prior.sample(key, 32, 2).prompt
        logits = oracles.gp_mixture(exact, [noise] * 3, np.ones(3), *oracles.arrays(prompt))[0]
        out = icl.predict(model, prompt)
        found.append((abs(out.weights[0] - jax.nn.softmax(logits - logits.max())).max(), out.ok[0]))
    errors, ok = np.array(found).T
    if noise == 0.01:
        assert ok.all()
        assert errors.max() <= 0.02
    else:
        assert errors.max() > 0.02
        assert not ok[errors > 0.02].any()


def test_the_exact_mixture_flags_weights_that_rounding_decides():
    """Each GP alone has its digits, but labels this rough give evidences near −10⁶."""
    prompt = helpers.prompt(32, dim=1)
    prompt, kernels = prompt.replace(y=100 * prompt.y), [RBF(1.0), RBF(1.0 + 1e-7)]
    assert all(icl.reference.gp(kernel, 0.05, prompt).ok.all() for kernel in kernels)
    assert not icl.reference.gp_mixture(kernels, 0.05, prompt).ok.any()


def _prefixes(kernels, noises, weights, prompt):
    """The oracle's logits, means and variances, for every point but the first."""
    x, y, _ = oracles.arrays(prompt)
    found = [
        oracles.gp_mixture(kernels, noises, weights, x[:t], y[:t], x[t : t + 1])
        for t in range(1, len(x))
    ]
    logits, *rest = zip(*found, strict=True)
    return np.array(logits), np.array(rest)[..., 0]


@pytest.mark.slow
def test_one_causal_pass_shows_the_weights_changing(x64, strict):
    """The labels are smooth at first, and then rough. Two kinds of kernel are out of order."""
    x = np.linspace(0, 6, 24)
    y = np.sin(x) + np.where(x < 3, 0.05, 0.7) * np.random.default_rng(0).normal(size=24)
    ours = [RBF(1.5), Matern(0.5, 1.0), RBF(0.4)]
    theirs = [oracles.rbf(1.5), oracles.matern(0.5, 1.0), oracles.rbf(0.4)]
    noises, weights, prompt = [0.1, 0.2, 0.15], np.array([1, 2, 3]), icl.Prompt(x, y, [])
    model = construct.gp_mixture(ours, noises, 1, 32, weights, solver="gram_schmidt")
    out = icl.predict_prefixes(model, padded := helpers.padded(prompt))
    logits, exact = _prefixes(theirs, noises, weights, prompt)
    close(
        (out.weights[1], out.logits[2:-2], moments(out)[:, 2:-2]),
        (weights / 6, logits, exact),
        1e-8,
    )
    assert out.weights[12, 0] > 0.99 < out.weights[24, 1]
    assert (out.ok == padded.mask).all()
    assert out.diagnostics.error_bound[1:-2].max() < 1e-7

    changed = icl.predict_prefixes(model, padded.replace(y=padded.y.at[12].set(1e200)))
    close(*(jax.tree.map(lambda a: a[1:13], each) for each in (changed, out)), 1e-14)

    # With weights for another kernel, the bounds are still for the exact mixture.
    wrong = jax.tree.map(lambda leaf: 1.01 * leaf, model.tied["kernel_0"])
    out = icl.predict_prefixes(model.with_tied(kernel_0=wrong), padded)
    errors, found = abs(moments(out)[:, 2:-2] - exact), out.diagnostics
    assert errors.max() > 1e-3
    assert (errors <= np.stack([found.error_bound, found.variance_bound])[:, 2:-2]).all()


@pytest.mark.slow
def test_the_evidence_of_every_prefix_keeps_its_digits_or_is_flagged():
    x, kept = np.float32(np.linspace(0, 4, 64))[:, None], {}
    for noise, depth in [(0.2, 15), *itertools.product([0.2, 0.05, 0.02, 0.01, 5e-3, 1e-3], [83])]:
        matrix = oracles.rbf()(*[np.float64(x)] * 2) + noise**2 * np.eye(64)
        y = np.linalg.cholesky(matrix) @ np.random.default_rng(1).normal(size=64)
        model = construct.gp_log_marginal_likelihood(
            RBF(), noise, 1, 64, solver="gram_schmidt", depth=depth
        )
        out = icl.predict_prefixes(model, prompt := icl.Prompt(x, np.float32(y), []))
        exact = np.r_[0, _prefixes([oracles.rbf()], [noise], [1], prompt)[0][:, 0]]
        errors = abs(out.mean - exact)
        assert (errors <= out.diagnostics.error_bound).all()
        assert (errors.max() > 0.5) if depth == 15 else (errors[out.ok].max() < 0.5)
        kept[noise, depth] = out.ok.mean()
    assert kept[0.2, 15] == kept[0.2, 83] == kept[0.02, 83] == 1
    assert kept[1e-3, 83] < 0.2


@pytest.mark.slow
def test_a_causal_model_of_a_prior_with_a_mean(x64):
    levels = [priors.Besov(1, 0.5, s, 2, shift=[1.0, -0.5], spread=[2.0]) for s in (0.5, 2)]
    prior = priors.Mixture(levels)
    prompt = prior.sample(helpers.KEY, 6, 2).prompt
    icl.save("model", construct.from_prior(prior, 8, solver="gram_schmidt"))
    out = icl.predict_prefixes(icl.load("model"), prompt)
    exact = jax.jit(prior.posterior)(icl.Prompt(prompt.x[:5], prompt.y[:5], prompt.x[5:]))
    close((moments(out)[:, 5:], out.logits[5:]), (moments(exact), exact.logits), 1e-6)
    assert out.ok.all()
    assert out.diagnostics.error_bound.max() < 1e-6
