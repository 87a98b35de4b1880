import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from helpers import close, moments

import icljax as icl
from icljax._core import gram
from icljax.kernels import RBF, Linear, Matern
from icljax.model import Attention, Block, Embedding, FeedForward, InducingFeatures, Skip

build, reference = icl.construct.inducing_gp, icl.reference.inducing_gp
LONG = 300  # enough for the fast path


def data(n=LONG, dim=2, seed=0):
    """Float32 holds these exactly."""
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(n + 4, dim)))
    y = np.float32(np.sin(2 * x[:n].sum(axis=1)) + 0.2 * rng.normal(size=n))
    return tuple(a.astype(float) for a in (x[:n], y, x[n:]))


def expected(kernel, noise, z, *prompt, **options):
    return oracles.inducing_gp(kernel, noise, z, *prompt, **options)[0] + [[0], [noise**2]]


@pytest.fixture
def small_blocks(monkeypatch):
    """The long contexts here then take several blocks, of which the last is short."""
    monkeypatch.setattr(gram, "_BLOCK_NUMBERS", 1)


@pytest.mark.parametrize(
    ("kernel", "oracle"),
    [
        (RBF(0.75, 1.25), oracles.rbf(0.75, 1.25)),
        (Matern(1.5) + Linear(0.25), oracles.plus(oracles.matern(1.5), oracles.linear(0.25))),
    ],
    ids=["bounded", "unbounded"],
)
def test_the_plain_pass_and_the_reference_equal_the_oracle(kernel, oracle, x64):
    x, y, query = data(30)
    prompt, model = icl.Prompt(x, y, query), build(kernel, 0.2, x[:7], 30)
    _, missed, query_missed = oracles.inducing_gp(oracle, 0.2, x[:7], x, y, query)
    for out in (icl.predict(model, prompt, fast=False), reference(kernel, 0.2, x[:7], prompt)):
        close(moments(out), expected(oracle, 0.2, x[:7], x, y, query), 1e-9)
        close(out.diagnostics.missed, np.full(4, missed), 1e-9)
        close(out.diagnostics.query_missed, query_missed, 1e-9)
        assert out.ok.all()


@pytest.mark.parametrize("lengthscale", [0.3, 3.0])
def test_with_the_context_as_its_points_it_is_the_exact_gp(lengthscale, x64):
    x, y, query = data(100)
    x[50:60] = x[:10]  # ties
    out = icl.predict(build(RBF(lengthscale), 0.1, x, 100, depth=18), icl.Prompt(x, y, query))
    exact = np.stack(oracles.gp(oracles.rbf(lengthscale), 0.1, x, y, query))
    assert np.abs(moments(out) - exact).max() < 1e-6
    assert out.ok.all()
    assert out.diagnostics.missed.max() < 1e-10


def test_a_short_last_block_counts_no_row_twice(small_blocks):
    rows, kept = np.float32(data(23)[0]), np.arange(23) != 4
    found = jax.jit(lambda *both: gram.in_blocks(jnp.sin, *both, width=2))(rows, kept)
    close(found, np.sin(rows[kept]).T @ np.sin(rows[kept]), 1e-5)


def test_the_blocks_equal_the_plain_pass_with_every_weight_changed(x64, small_blocks):
    x, y, query = data(LONG + 1)
    model = helpers.perturbed(build(RBF(0.8), 0.5, x[:5], LONG, depth=6), zeros=0)

    @functools.partial(jax.jit, static_argnums=2)
    def differentiated(model, prompt, fast):
        def total(model, x, y):
            return moments(icl.predict(model, prompt.replace(x=x, y=y), fast=fast)).sum()

        value, (weights, x, y) = jax.value_and_grad(total, (0, 1, 2))(model, prompt.x, prompt.y)
        return value, weights, x, y

    bare = icl.Prompt(x, y, query)
    padded = helpers.padded(bare)
    value, weights, *rows = differentiated(model, padded, True)
    found = value, weights, *(a[padded.mask] for a in rows)
    close(found, differentiated(model, bare, False), 1e-9)


@pytest.mark.slow
def test_first_and_second_derivatives_are_the_oracles(x64, small_blocks):
    x, y, query = data(LONG + 2)

    def built(t):
        model = build(RBF(0.8 + t), 0.2 + t, x[:5] + t, LONG + 2)
        return moments(icl.predict(model, icl.Prompt(x * (1 + t), y, query))).sum()

    def direct(t):
        prompt = icl.Prompt(x * (1 + t), y, query)
        return moments(reference(RBF(0.8 + t), 0.2 + t, x[:5] + t, prompt)).sum()

    h = 1e-4
    low, middle, high = (
        expected(oracles.rbf(0.8 + t), 0.2 + t, x[:5] + t, x * (1 + t), y, query).sum()
        for t in (-h, 0, h)
    )
    wanted = np.array([(high - low) / (2 * h), (high - 2 * middle + low) / h**2])
    for function in (built, direct):
        found = jax.jit(lambda t, f=function: jax.jvp(jax.grad(f), (t,), (1.0,)))(0.0)
        close(np.array(found), wanted, 1e-4)


def test_memory_does_not_grow_as_the_context_times_the_points():
    n, m = 200_000, 128
    model = build(RBF(), 0.1, np.linspace(0, 1, m), n)

    def loss(model, x, y):
        return icl.predict(model, icl.Prompt(x, y, x[:8])).log_prob(y[:8]).sum()

    column = jax.ShapeDtypeStruct((n,), jnp.float32)
    program = jax.jit(jax.grad(loss)).lower(model, column, column).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * n * m / 2


def test_an_encoded_context_is_small_and_can_grow():
    x, y, query = data()
    model, whole = build(RBF(), 0.2, x[:6], outputs=2), icl.Prompt(x, np.c_[y, 100 * y], query)
    encoded = icl.encode(model, icl.Prompt(x[:-5], whole.y[:-5], query))
    assert sum(a.size for a in jax.tree.leaves(encoded.memory)) < 4 * 8 * 6
    out = encoded.extend(icl.Prompt(x[-5:], whole.y[-5:], query)).predict(query)
    mean, variance = expected(oracles.rbf(), 0.2, x[:6], x, y, query, eps=2.0**-23)
    close((out.mean, out.variance), (np.c_[mean, 100 * mean], np.c_[variance, variance]), 1e-3)
    assert out.ok.all()
    assert (out.diagnostics.error_bound[:, 0] < 1e-3).all()  # it is judged by all the points


@pytest.mark.parametrize("seed", range(6))
def test_in_float32_and_raw_units_the_bounds_hold(seed):
    """Prices against years, with ties, an outlier, and points that are nearly redundant."""
    rng = np.random.default_rng(seed)
    x, query = (np.float32(rng.integers(1950 * 4, 2020 * 4, (n, 1)) / 4) for n in (LONG, 20))
    y = np.float32(1e5 * np.sin(x[:, 0] / 5) + 1e4 * rng.normal(size=LONG))
    y[0], scales = 2e6, ([2.0, 10.0, 40.0][seed % 3], 1e5)
    model = build(RBF(*scales), 1e4, x[:24], LONG)
    out = icl.predict(model, icl.Prompt(x, y, query))
    arrays = (a.astype(float) for a in (x[:24], x, y, query))
    errors = np.abs(moments(out) - expected(oracles.rbf(*scales), 1e4, *arrays, eps=2.0**-23))
    assert out.ok.all()
    assert (errors <= np.stack([out.diagnostics.error_bound, out.diagnostics.variance_bound])).all()
    assert (out.diagnostics.error_bound < 2e4).all()


def test_in_float32_a_long_and_quiet_context_keeps_its_digits():
    """n·amplitude²/noise² is 10⁸, so the rounding of a plain ΦᵀΦ would outweigh noise²."""
    x, points, query = np.random.default_rng(0).normal(size=1000), np.linspace(-4, 4, 32), [1, 2]
    prompt = icl.Prompt(x, np.sin(x), query)
    model = build(RBF(), 3e-3, points, 1000)
    for out in (icl.predict(model, prompt), reference(RBF(), 3e-3, points, prompt)):
        close(out.mean, np.sin(query), 1e-3)
        assert ((out.variance > 9e-6) & (out.variance < 2e-5)).all()


def test_what_goes_wrong_is_flagged():
    x, y, query = data()
    prompt = icl.Prompt(x, y, query)
    too_long = icl.predict(build(RBF(3.0), 0.2, x[:6], 10, depth=14), prompt)
    too_quiet = icl.predict(
        build(RBF(3.0), 1e-5, x[:6], LONG, depth=14), prompt.replace(query=x[:4])
    )
    assert not too_long.ok.any()
    assert not too_quiet.ok.any()
    nothing = icl.predict(
        build(RBF(3.0), 0.2, x[:6], LONG, depth=14), prompt.replace(mask=x[:, 0] > 9)
    )
    close(moments(nothing), np.array([[0] * 4, [1.04] * 4]), 1e-6)
    assert nothing.ok.all()


@pytest.mark.slow
def test_the_points_train():
    prior = icl.priors.GP(RBF(0.5), 0.1, dim=1)
    model = build(RBF(0.5), 0.1, np.linspace(0.5, 2.5, 4), 32)  # the inputs lie about 0
    run = icl.pretrain(
        helpers.KEY, model, prior, steps=60, context=32, batch_size=8, loss="squared_error",
        trainable="tied.points", optimizer=optax.adam(0.05),
    )  # fmt: skip
    task = prior.sample(jax.random.key(1), 200, 1)
    before, after = (
        reference(RBF(0.5), 0.1, each.tied["points"], task.prompt).diagnostics.missed[0]
        for each in (model, run.model)
    )
    assert after < before / 2


@pytest.mark.parametrize("change", [None, "bend", "key"])
def test_the_fast_path_takes_only_what_is_linear_and_keyed_by_features(change, x64):
    """A feed-forward step between two heads makes the second depend on more than SᵀS."""
    r = icl.Registers(x=2, y=1, one=1, features=2, fit=1)
    first = Block(feed_forward=InducingFeatures(r.x, np.eye(2), RBF(), r.features))
    key = r.features + r.x if change == "key" else r.features
    head, bend = Attention(r.x, key, r.y - r.fit, 0.01 * r.fit), FeedForward(r.fit, r.fit)
    second = Block(head, Skip(0.3, r.fit), bend if change == "bend" else None)
    blocks, prompt = (first, second, Block(head, feed_forward=bend)), icl.Prompt(*data())
    model = icl.Transformer(r, Embedding(2), blocks, r.fit, shared=True)
    on, off = (
        str(jax.make_jaxpr(functools.partial(icl.predict, fast={"gram": gram}))(model, prompt))
        for gram in (True, False)
    )
    assert (on.count("cholesky") > off.count("cholesky")) == (change is None)
    close(icl.predict(model, prompt).mean, icl.predict(model, prompt, fast=False).mean, 1e-12)


def test_heads_that_centre_timestamps_keep_their_digits():
    """In float32, the timestamps' own products would round away their spread."""
    r, u = icl.Registers(x=1, y=1, one=1, fit=1), data(dim=1)[0][:, 0]
    centred = 1e-6 * r.x - 1700 * r.one
    step = Block(Attention(centred, centred, r.y - r.fit, 0.5 / LONG * r.fit))
    model = icl.Transformer(r, Embedding(1), [icl.model.Loop(step, 16)], r.fit, shared=True)
    out = icl.predict(model, icl.Prompt(1.7e9 + 1e6 * u, u, [1.701e9]))
    close(out.mean, np.ones(1), 1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build(RBF(), 0.1, 64), "reference.inducing_points"),
        (lambda: build(RBF(), 0.1, [0, np.nan]), "points must be finite"),
        (lambda: build(RBF(), 0.0, [0, 1]), "noise must be positive"),
        (lambda: build(RBF([1, 1, 1]), 0.1, [[0, 1]]), "lengthscale"),
        (lambda: build(RBF(), 0.1, [0, 1], depth=2), "depth"),
        (lambda: reference(RBF(), 0.0, [[0, 1]], helpers.prompt()), "noise must be positive"),
        (lambda: reference(RBF(), 0.1, [0, 1], helpers.prompt()), "dim=2"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
