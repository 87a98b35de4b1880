"""Online SGD, online ridge and the long autoregression, with their references."""

import functools
import itertools

import dynamics
import helpers
import jax
import numpy as np
import oracles
import pytest
from helpers import close

import icljax as icl
from icljax import construct, reference

pytestmark = pytest.mark.usefixtures("strict")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
each_point = jax.jit(icl.predict_prefixes)
STEPS = 1e-6 * np.eye(2)  # for differences on one side, since a decay cannot be negative


def lagged(number, decay, x, y):
    labels = np.reshape(y, (len(y), -1))
    lags = (np.vstack([0 * labels[:lag], labels[:-lag]]) for lag in (1, 2, 3))
    return oracles.online_ridge(number, decay, np.hstack([x, *lags]), y)


# The construction, the reference at every prefix, and the oracle.
KINDS = {
    "sgd": (
        construct.online_sgd,
        lambda number, decay, prompt: reference.online_sgd(number, prompt, decay, prefixes=True),
        oracles.online_sgd,
    ),
    "ridge": (
        construct.online_ridge,
        lambda number, decay, prompt: reference.online_ridge(number, prompt, decay, prefixes=True),
        oracles.online_ridge,
    ),
    "lags": (
        lambda dim, number, decay, **options: construct.autoregression(
            3, number, None, decay=decay, dim=dim, **options
        ),
        lambda number, decay, prompt: reference.autoregression(
            3, number, prompt, decay, prefixes=True
        ),
        lagged,
    ),
}


def points(n, d=2, seed=0):
    x = (rng := np.random.default_rng(seed)).normal(size=(n, d))
    return x, x @ rng.normal(size=d) + 0.3 * rng.normal(size=n)


@pytest.mark.parametrize("kind", ["sgd", slow("ridge"), slow("lags")])
def test_values_and_derivatives_with_vectors_and_padding_at_every_decay(kind, x64):
    (build, exact, oracle), mask = KINDS[kind], np.arange(21) % 5 > 0
    x, y = (np.where(mask[:, None], points(21, seed=seed)[0], np.nan) for seed in (0, 1))
    prompt = icl.Prompt.sequence(y, x, mask=mask)

    @jax.jit
    def with_slope(numbers, step):
        return jax.jvp(run, (numbers,), (step / 1e-6,), has_aux=True)[1:]

    def run(numbers):
        model = build(2, *numbers, outputs=2)
        outs = icl.predict_prefixes(model, prompt), exact(*numbers, prompt)
        return [out.mean[mask] for out in outs], outs

    for decay, step in itertools.product((0, 0.4, 0.9, 1), STEPS):
        slopes, outs = with_slope(numbers := np.array([0.2, decay]), step)
        a, b, c = (oracle(*(numbers + i * step), x[mask], y[mask]) for i in range(3))
        for slope, out in zip(slopes, outs, strict=True):
            close(out.mean[mask], a, 1e-10)
            close(slope, (4 * b - 3 * a - c) / 2e-6, 1e-6)
            assert (out.ok == (mask & (np.arange(21) > 1))[:, None]).all()
            assert out.diagnostics.error_bound[out.ok].max() < 1e-11


def _awkward(n=600):
    (x, y), t, one = points(n, 3), np.arange(n), np.ones(n)
    years, times = 1970 + t % 53, 1.7e9 + 3600 * t
    repeated = np.where(t[:, None] < 512, x[0], x)
    prices = 100 + np.cumsum(0.1 * x[:, :1], axis=0) + x
    # The inputs, the labels, the penalty, and whether float32 is enough for the layer.
    return {
        "plain": (x, y, 0.1, True),
        "collinear": (np.c_[x[:, 0], 2 * x[:, 0], x[:, 0] + 1e-3 * x[:, 1]], y, 1e-6, False),
        "repeated": (repeated, repeated @ [1, 2, 3.3], 0.1, True),
        "years": (np.c_[years, one, x[:, 0]], 0.05 * years + y, 0.1, True),
        "timestamps": (np.c_[times, times + 1e5 * x[:, 0], 0 * one], y, 0.1, False),
        "prices": (prices, prices.mean(axis=1) + 0.1 * y, 0.1, True),
        "one-hot": (np.c_[t % 2, 1 - t % 2, one], y + t % 2, 0.01, True),
        "noise-free": (x, x @ [1, 2, 3], 1e-6, True),
        "outlier": (np.where(t[:, None] == 200, 1e5 * x, x), y, 0.1, False),
    }


def check_bounds(out, exact, y):
    error, ok = np.abs(out.mean - exact), np.asarray(out.ok)
    assert not (error > out.diagnostics.error_bound + 1e-35).any()
    assert (error <= 0.02 * (np.std(y) + np.abs(exact - np.mean(y)) + 1e-3 * np.abs(y)))[ok].all()
    assert (ok | out.diagnostics.diverged)[1:].all()


@pytest.mark.parametrize(("kind", "decay"), [("ridge", 1), slow("ridge", 0.9375), ("sgd", 1)])
def test_raw_units_are_right_or_flagged_in_float32(kind, decay):
    build, exact, oracle = KINDS[kind]
    for name, (x, y, penalty, enough) in _awkward().items():
        x, y = x.astype(np.float32), y.astype(np.float32)
        number = float(np.float32(penalty if kind == "ridge" else 1 / np.max(x**2) / 3))
        prompt, wanted = icl.Prompt.sequence(y, x), oracle(number, decay, x, y)
        layer, own = each_point(build(3, number, decay), prompt), exact(number, decay, prompt)
        for out in layer, own:
            check_bounds(out, wanted, y)
        # Four rows of prices leave a condition number of about 3e5, which is flagged.
        assert layer.ok[4 + (name == "prices") :].all() or (kind == "ridge" and not enough), name
        assert own.ok[1:].all() or (kind, name) == ("ridge", "timestamps"), name


def test_a_long_autoregression_of_raw_series_keeps_its_digits():
    model = construct.autoregression(3, 0.125, None)
    assert model.depth == construct.autoregression(max_context=2000).depth == 1
    for name, series in dynamics.RAW.items():
        y = series.astype(np.float32)
        out, exact = each_point(model, icl.Prompt.sequence(y)), dynamics.autoregression(3, 0.125, y)
        check_bounds(out, exact, y)
        assert out.ok[5:].all(), name
        if name in ("prices", "constant"):
            close(out.mean[4:] / y[4:], exact[4:] / y[4:], 3e-6)


def test_the_advice_tells_lost_digits_from_a_nan_or_other_weights():
    model, (x, y) = construct.online_ridge(2, 1e-6), points(12)
    twins = icl.Prompt(x[:, [0, 0]], y, [[1, 0], [1, 2]])
    assert icl.predict(model, twins).explain().startswith("2 of 2 predictions diverged")
    prompt = icl.Prompt(x, y, [[1, 0], [np.nan, 2]])
    for given, count in (prompt, 1), (prompt.replace(y=prompt.y.at[3].set(np.nan)), 2):
        assert icl.predict(model, given).explain().startswith(f"{count} of 2 predictions are not f")
    prompt = prompt.replace(query=x[:2])
    edited = icl.predict(model.with_tied(penalty=np.float32(3)), prompt)
    gap = np.abs(edited.mean - icl.predict(model, prompt).mean)
    assert edited.ok.all()
    assert gap.max() > 0.02
    close(edited.diagnostics.error_bound, gap, 1e-5)


def test_a_step_that_is_too_long_is_flagged():
    x, y = (a.astype(np.float32) for a in points(600, 3))
    for step_size, stable in (0.3, True), (1.0, False):
        out = each_point(construct.online_sgd(3, step_size), icl.Prompt.sequence(y, x))
        assert (out.diagnostics.diverged[100:] != stable).all()


def streamed(model, prompt, size):
    """Every point's prediction, and the encoded whole, when `size` points come at a time."""

    def read(encoded, piece):
        return encoded.extend(piece), encoded.predict_prefixes(piece)

    pieces = jax.tree.map(lambda a: a.reshape(len(prompt.x) // size, size, *a.shape[1:]), prompt)
    nothing = icl.encode(model, jax.tree.map(lambda a: a[:0], prompt))
    encoded, outs = jax.lax.scan(read, nothing, pieces)
    return jax.tree.map(lambda a: a.ravel(), outs), encoded


@pytest.mark.parametrize(("kind", "decay"), [("lags", 0.9), slow("sgd", 0.9)])
def test_a_stream_has_the_values_and_the_bounds_of_the_whole(kind, decay, x64):
    (build, _, oracle), (x, y), mask = KINDS[kind], points(13), np.arange(13) % 5 > 0
    wanted = oracle(0.2, decay, x[mask], y[mask])

    @jax.jit
    def run(model, y):
        out, encoded = streamed(model, icl.Prompt(x[:12], y[:12], x[:12], mask[:12]), 2)
        return out, encoded.predict(x[12])

    out, last = run(model := build(2, 0.2, decay), y)
    close(np.append(out.mean[mask[:12]], last.mean), wanted, 1e-10)
    assert np.append(out.ok, last.ok).tolist() == (mask & (np.arange(13) > 1)).tolist()
    assert last.diagnostics.error_bound < 1e-12

    last = run(model.with_tied(decay=np.float64(0.5)), y)[1]
    close(last.diagnostics.error_bound, np.abs(last.mean - wanted[-1]), 1e-10)
    assert "not finite" in run(model, np.where(np.arange(13) == 3, np.nan, y))[1].explain()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "most"), [("ridge", 4e-6), ("sgd", 6e-5)])
def test_the_bound_sees_rounding_that_builds_up_a_point_at_a_time(kind, most):
    """One input, whose label changes once, so that rounding errors keep their sign."""
    n, (x, number) = 40_000, np.float32([0.7, 1e-3]).tolist()
    y = np.where(np.arange(n) < n // 8, 1.1, 1.3).astype(np.float32)
    prompt = icl.Prompt(inputs := np.full((n, 1), x, np.float32), y, inputs)
    out = jax.jit(streamed, static_argnums=2)(KINDS[kind][0](1, number), prompt, 1)[0]
    sums = np.cumsum(np.append(0.0, y))[:-1]
    exact = x**2 * sums / (x**2 * np.arange(n) + number)
    exact = exact if kind == "ridge" else oracles.online_sgd(number, 1, inputs, y)
    check_bounds(out, exact, y)
    assert out.ok[n // 2 :].all()
    # What the bound adds to the true error is the reference's own, which must not build up.
    assert (out.diagnostics.error_bound - np.abs(out.mean - exact))[1:].max() < most


def test_a_distance_that_rounding_explains_is_flagged():
    """A layer whose sums have drifted can give a finite answer that is far off."""
    (x, y), n = points(12), np.arange(12)
    model = construct.online_ridge(2, 1e-6)
    for inputs, flagged in (x, False), (np.c_[1e3 + n, 0 * n + 1], True):
        prompt = icl.Prompt(inputs, y, inputs[:2])
        exact = reference.online_ridge(1e-6, prompt)
        found = model.target.compare(prompt, icl.Point(exact.mean + 0.1))
        assert exact.ok.all()
        assert (found.diverged == flagged).all()


@pytest.mark.slow
def test_the_tools_take_a_model_with_a_convolution():
    (build, _, oracle), (x, y) = KINDS["lags"], points(9)
    icl.save("model", build(2, 0.2, 0.9))
    model, prompt = icl.load("model"), icl.Prompt.sequence(y[:6], x[:7])
    drawn = icl.generate(helpers.KEY, model, prompt, 3, x[6:])
    close(drawn, oracle(0.2, 0.9, x, [*y[:6], *drawn])[6:], 1e-4)
    close(icl.trace(model, prompt)["fit"][-1, 0, -1], drawn[:1], 1e-4)
    for free in icl.untie(model), construct.learnable(model):
        close(icl.predict(free.replace(target=None), prompt).mean, drawn[:1], 1e-4)


@pytest.mark.parametrize("name", ["online_sgd", "online_ridge"])
def test_bad_arguments_are_named(name):
    build, exact, prompt = getattr(construct, name), getattr(reference, name), helpers.prompt()
    for number, decay, message in (0, 1, "must be positive"), (1, 1.1, "decay must be from 0 to 1"):
        with pytest.raises(ValueError, match=message):
            build(2, number, decay)
        with pytest.raises(ValueError, match=message):
            exact(number, prompt, decay)
    with pytest.raises(ValueError, match="dim must"):
        build(0, 1)
    with pytest.raises(ValueError, match="has none"):
        exact(1, icl.Prompt.sequence([1, 2]))


def test_an_encoded_context_keeps_its_model_as_it_was():
    model = construct.online_sgd(1, 0.1)
    assert icl.encode(model, icl.Prompt([1, 2], [1, 2], query=[])).model is model


def test_more_lags_than_a_convolution_takes():
    assert construct.autoregression(365, 0.1, 2048).depth == 731
    with pytest.raises(ValueError, match="365 lags"):
        construct.autoregression(365, 0.1, None)
