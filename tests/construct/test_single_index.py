"""The search for hidden directions, as weights and as a reference."""

import helpers
import jax
import numpy as np
import pytest
import scipy.stats
from helpers import close, moments

import icljax as icl

SMALL = {"heads": 3, "steps": 3, "lengthscales": [2.0, 3.0], "noises": [0.05, 0.2]}


def matern(a, b):
    r = np.sqrt(5 * ((a[:, None] - b[None]) ** 2).sum(2))
    return (1 + r + r**2 / 3) * np.exp(-r)


def oracle(x, y, query, rank, heads, steps, lengthscales, noises):
    """Gauss–Newton by its normal equations, where the library solves for the points' weights."""
    (n, d), spread = x.shape, x.std(0)
    x, query, mean = (x - x.mean(0)) / spread, (query - x.mean(0)) / spread, y.mean()
    y, lengthscales, noises = y - mean, np.resize(lengthscales, heads), np.resize(noises, heads)
    starts, found = np.random.RandomState(0).randn(heads, rank, d), []
    for start, last_scale, last_noise in zip(starts, lengthscales, noises, strict=True):
        u, jacobian = np.linalg.qr(start.T)[0], np.zeros((n, rank * d))
        scales = np.geomspace(scipy.stats.gmean(lengthscales), last_scale, steps)
        annealed = np.geomspace(max(0.1, last_noise), last_noise, steps)
        for scale, noise in zip(scales, annealed, strict=True):
            z = x @ u / scale
            inverse = np.linalg.inv(matern(z, z) + noise**2 * np.eye(n))
            damping = ((jacobian**2).sum() + y @ y) / n * np.eye(rank * d)
            move = np.linalg.solve(
                jacobian.T @ inverse @ jacobian + damping, jacobian.T @ inverse @ y
            )
            a = inverse @ (y - jacobian @ move)
            slopes = [(matern(z + h, z) - matern(z - h, z)) @ a for h in 0.05 * np.eye(rank)]
            u, triangle = np.linalg.qr(u + move.reshape(rank, d).T)
            u = u * np.sign(np.diag(triangle))
            jacobian = np.hstack([s[:, None] / (0.1 * scale) * (x - x @ u @ u.T) for s in slopes])
        z = x @ u / last_scale
        matrix, k = matern(z, z) + last_noise**2 * np.eye(n), matern(query @ u / last_scale, z)
        amplitude, w = y @ np.linalg.solve(matrix, y) / n, np.linalg.solve(matrix, k.T).T
        evidence = scipy.stats.multivariate_normal(cov=amplitude * matrix).logpdf(y)
        variance = amplitude * (1 + last_noise**2 - (w * k).sum(1))
        variance *= (n / max(1, n - rank * d - 3)) ** 2
        astray = y.var() * (n + 3) / (n - 1.9) + (w @ y) ** 2
        variance += max(0, 1 - n / (3 * rank * d)) ** 2 * astray
        found.append((evidence, mean + w @ y, variance, u.T / spread))
    return [np.array(each) for each in zip(*found, strict=True)]


def task(n=30, dim=5, rank=1, noise=0.01, seed=0, m=8):
    """A prompt, the true values at its queries, and the true directions."""
    rng = np.random.default_rng(seed)
    x, u = rng.uniform(-1.7, 1.7, (n + m, dim)), np.linalg.qr(rng.normal(size=(dim, rank)))[0]
    z = x @ u
    f = np.sin(1.5 * z[:, 0]) + 0.5 * (z[:, 1:] ** 2).sum(1)
    return (x[:n], f[:n] + noise * rng.normal(size=n), x[n:]), f[n:], u


@pytest.fixture(scope="module")
def model():
    return icl.construct.single_index(5, 30)


@pytest.mark.parametrize("rank", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_model_and_the_reference_equal_the_oracle(rank, x64, strict):
    x, y, query = task(11, 4, rank, m=3)[0]
    x, query = (points * [1, 30, 0.01, 1e4] + [0, 2000, 1, 1e6] for points in (x, query))
    logits, means, variances, rows = oracle(x, 5e3 * y + 1e5, query, rank, **SMALL)
    prompt = helpers.padded(icl.Prompt(x, 5e3 * y + 1e5, query))
    built = icl.construct.single_index(4, 20, directions=rank, **SMALL)
    exact = icl.reference.single_index(prompt, directions=rank, **SMALL)
    for out in (icl.predict(built, prompt, fast=rank > 1), exact):  # one of each pass
        close((out.logits[1], out.means.T, out.variances.T), (logits, means, variances), 1e-8)
        np.testing.assert_allclose(out.coefficients[2], rows, rtol=1e-6)
        best = rows[logits.argmax()]
        close(out.directions[0], best / np.linalg.norm(best, axis=1, keepdims=True), 1e-8)
        assert out.diagnostics.thin.all() == (rank == 3) != out.ok.all()


@pytest.mark.slow
def test_gradients_are_the_oracles(x64):
    (x, y, query), along = task(12, 3, m=2)[0], task(12, 3, seed=1, m=2)[0]

    def moved(t):
        return (a + t * b for a, b in zip((x, y, query), along, strict=True))

    def options(t):
        return SMALL | {"lengthscales": [2 + t, 3.0], "noises": [0.05, 0.2 - t]}

    def built(t):
        return icl.predict(icl.construct.single_index(3, 12, **options(t)), icl.Prompt(*moved(t)))

    def exact(t):
        return icl.reference.single_index(icl.Prompt(*moved(t)), **options(t))

    def expected(t):
        logits, means, variances, _ = oracle(*moved(t), 1, **options(t))
        return moments(icl.GaussianMixture(np.tile(logits, (2, 1)), means.T, variances.T)).sum()

    for function in (built, exact):
        slope = jax.jit(jax.grad(lambda t, function=function: moments(function(t)).sum()))(0.0)
        close(slope, (expected(1e-6) - expected(-1e-6)) / 2e-6, 1e-5)


@pytest.mark.slow
def test_the_defaults_find_the_direction_in_any_units(model):
    for seed in range(3):
        (x, y, query), truth, u = task(seed=seed)
        plain = icl.predict(model, icl.Prompt(x, y, query))
        assert abs(plain.directions[0, 0] @ u) > 0.999
        assert np.sqrt(np.mean((plain.mean - truth) ** 2)) < 0.05
        units, origins = np.array([10, 1e5, 1e-6, 3e7, 1]), np.array([2000, 4e5, 0, 1.7e9, -5])
        raw = icl.Prompt(x * units + origins, 1e4 * y + 3e5, query * units + origins)
        out = icl.predict(model, raw)
        assert out.ok.all()
        close((out.mean - 3e5) / 1e4, plain.mean, 2e-3)
        found = out.directions[0, 0] * units
        assert abs(found @ u) > 0.999 * np.linalg.norm(found)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "n"), [(5, 4), (5, 30), (20, 20)])
def test_the_intervals_cover_noisy_labels(dim, n):
    levels, rng = [], np.random.default_rng(1)
    for seed in range(40):
        (x, y, query), truth, _ = task(dim=dim, noise=0.25, seed=seed)
        out = icl.reference.single_index(icl.Prompt(x, y, query, np.arange(30) < n))
        levels.append(out.cdf(truth + 0.25 * rng.normal(size=8)))
    assert 0.86 < np.mean(abs(np.array(levels) - 0.5) < 0.45) < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("built", [True, False])
def test_one_label_or_none_gives_a_finite_loss_and_gradient(built):
    def loss(data, n):
        prompt = icl.Prompt(*data, np.arange(3) < n)
        if built:
            out = icl.predict(icl.construct.single_index(2, 3, **SMALL), prompt)
        else:
            out = icl.reference.single_index(prompt, **SMALL)
        return -out.log_prob(0.5).sum()

    data, both = task(3, 2, m=1)[0], jax.jit(jax.value_and_grad(loss))
    for n, mean in enumerate((0, data[1][0])):
        value, slopes = both(data, n)
        close(value, -scipy.stats.norm(mean, np.sqrt(2 - n)).logpdf(0.5), 1e-5)
        close(
            slopes, (np.zeros((3, 2)), np.array([n * (mean - 0.5), 0, 0]), np.zeros((1, 2))), 1e-5
        )


@pytest.mark.slow
def test_degenerate_contexts(model):
    (x, y, query), _, _ = task()

    def both(x, y, query):
        prompt = icl.Prompt(x, y, query)
        return icl.predict(model, prompt), icl.reference.single_index(prompt)

    for out in both(x, np.full(30, 2019.1), query):
        assert out.ok.all()
        np.testing.assert_allclose(out.mean, 2019.1, rtol=1e-7)
    for constant in (0.1, 2019.1, 1.7e9 + 1):
        flat, at = (np.column_stack([a[:, :4], np.full(len(a), constant)]) for a in (x, query))
        for out in both(flat, np.sin(x[:, 0]), at):
            assert out.ok.all()
            assert out.directions[0, 0, 4] == 0
            close(out.mean, np.sin(query[:, 0]), 0.02)
    for out in both(np.round(x), np.round(x[:, 1]) ** 2, np.round(query)):  # ties
        close(out.mean, np.round(query[:, 1]) ** 2, 0.02)
    # The model's squares underflow, and the reference rescales first.
    out, exact = both(x, 1e-15 * y, query)
    assert exact.ok.all()
    assert out.diagnostics.diverged.any()
    assert not icl.predict(
        model.with_tied(gain=0 * model.tied["gain"]), icl.Prompt(x, y, query)
    ).ok.any()


@pytest.mark.slow
def test_two_directions():
    data, truth, u = task(60, 4, rank=2)
    out = icl.predict(icl.construct.single_index(4, 60, directions=2, heads=12), icl.Prompt(*data))
    assert out.ok.all()
    assert np.linalg.norm(out.directions[0] @ u, axis=1).min() > 0.999
    assert np.median(abs(out.mean - truth)) < 0.05 * truth.std()


def test_the_program_does_not_grow_with_the_heads_or_the_steps():
    def lines(heads, steps):
        def predict():
            built = icl.construct.single_index(2, 12, heads=heads, steps=steps)
            return icl.predict(built, helpers.prompt()).mean

        return str(jax.make_jaxpr(predict)()).count(" = ")

    assert lines(60, 50) <= lines(7, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"directions": 3}, "no room for 3 directions"),
        ({"heads": 0}, "heads"),
        ({"heads": 10**7}, "Lower heads"),
        ({"kernel": icl.kernels.Linear()}, "must be bounded"),
        ({"lengthscales": [1, 2]}, "one noise for each"),
        ({"noises": 0.0}, "noises"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        icl.construct.single_index(2, 12, **options)
    with pytest.raises(ValueError, match=message):
        icl.reference.single_index(helpers.prompt(), **options)


def test_vector_labels_are_refused():
    with pytest.raises(ValueError, match="one number for each label"):
        icl.reference.single_index(helpers.vectors())
