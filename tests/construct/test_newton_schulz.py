import itertools
import re

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import close, moments

import icljax as icl
from icljax.kernels import RBF, Linear, Matern

THREE = ([0, 0.5, 1.5], [1, 2, -1], [1.0])


def build(kernel, noise, dim, depth, size, **options):
    return icl.construct.gp(kernel, noise, dim, depth, size, solver="newton_schulz", **options)


def drawn(n, dim, noise, seed=0, dtype=np.float64):
    """From the GP itself, at points that float32 holds exactly."""
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(n + 16, dim)) / np.sqrt(dim)).astype(float)
    factor = np.linalg.cholesky(oracles.rbf(0.8)(x[:n], x[:n]) + noise**2 * np.eye(n))
    y = np.float32(factor @ rng.normal(size=n))
    return icl.Prompt(*(np.asarray(a, dtype) for a in (x[:n], y, x[n:])))


def errors(out, noise, prompt, kernel=None):
    return np.abs(
        np.asarray(moments(out))
        - oracles.gp(kernel or oracles.rbf(0.8), noise, *oracles.arrays(prompt))
    )


@pytest.mark.parametrize("attention", [None, "softmax"])
def test_each_layer_is_the_plain_iteration(attention, x64):
    x, _, query = oracles.arrays(prompt := helpers.prompt(10))
    z = icl.trace(build(RBF(0.8, 1.3), 0.2, 2, 9, 12, attention=attention), prompt)["z"][1:-1, 0]
    top = 1.01 * (12 * 1.3**2 + 0.2**2)
    plain = oracles.inverse_iterates(oracles.rbf(0.8, 1.3), 0.2, x, query, top, bold=True)
    close(z[..., :10], np.array(list(itertools.islice(plain, 8))), 1e-10)
    assert not z[..., 10:].any()


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(2, [0.13630712, 0.19922276]), (4, [0.66016748, 0.09725791]), (6, [0.75601163, 0.08714407])],
)
def test_reference_values(steps, expected, x64):
    out = icl.predict(build(RBF(), 0.2, 1, steps + 2, 3), icl.Prompt(*THREE))
    close(moments(out)[:, 0], np.array(expected), 1e-8)
    assert out.ok[0]


@pytest.mark.parametrize(("n", "dim", "noise", "depth"), [(960, 16, 0.2, 14), (512, 2, 0.001, 22)])
def test_a_long_context_in_few_layers(n, dim, noise, depth, x64):
    needed = icl.construct.gp_depth(
        RBF(0.8), noise, n, 1e-6, solver="newton_schulz", derivatives=False
    )
    out = icl.predict(build(RBF(0.8), noise, dim, needed, n), prompt := drawn(n, dim, noise))
    bounds = np.stack([out.diagnostics.error_bound, out.diagnostics.variance_bound])
    assert needed <= depth
    assert out.ok.all()
    assert (errors(out, noise, prompt) <= bounds + 1e-9).all()  # the oracle rounds too
    assert bounds.max() < 1e-6


def test_depth_is_a_line_in_log_n():
    sizes = 4 ** np.arange(2, 9)
    depths = [
        icl.construct.gp_depth(RBF(), 0.2, n, 1e-6, solver="newton_schulz", derivatives=False)
        for n in sizes
    ]
    assert set(np.diff(depths)) <= {1, 2}
    assert depths[-1] <= 17


@pytest.mark.parametrize("noise", [0.2, 0.01])
def test_float32_is_as_accurate_as_a_cholesky_solve(noise):
    model, ours, theirs = build(RBF(0.8), noise, 2, 18, 256), [], []
    for seed in range(4):
        prompt = drawn(256, 2, noise, seed, np.float32)
        ours.append(errors(out := icl.predict(model, prompt), noise, prompt))
        theirs.append(errors(icl.reference.gp(RBF(0.8), noise, prompt), noise, prompt))
        assert out.ok.all()
    assert (np.max(ours, axis=(0, 2)) < 3 * np.max(theirs, axis=(0, 2))).all()


def test_the_bound_is_tight(x64):
    prompt = drawn(128, 2, 0.05)
    for depth in (10, 12, 14):
        out = icl.predict(build(RBF(0.8), 0.05, 2, depth, 128), prompt)
        error, bound = errors(out, 0.05, prompt)[0], out.diagnostics.error_bound
        assert (error <= bound).all()
    assert 1e-12 < error.max() < bound.max() < 3 * error.max()


@pytest.mark.slow
def test_float32_is_flagged_at_small_noise_and_right_above_it():
    """Its digits run out between noises of 0.001 and 0.02, at any offset."""
    noises = np.geomspace(1e-4, 0.1, 10)
    for noise, (depth, offset) in itertools.product(noises, [(19, 1e3), (26, 0)]):
        prompt = drawn(128, 2, noise, dtype=np.float32)
        prompt = prompt.replace(y=prompt.y + np.float32(offset))
        out = icl.predict(build(RBF(0.8), noise, 2, depth, 128), prompt)
        (mean, variance), ok = errors(out, noise, prompt), np.asarray(out.ok)
        if noise < 9e-4:
            assert not ok.any()
        elif noise > 0.02:
            assert ok.all()
        elif noise > 0.004:
            assert ok.mean() > 0.5
        assert (mean <= out.diagnostics.error_bound)[ok].all()
        assert (mean < 0.05 * (np.ptp(prompt.y) + out.variance**0.5))[ok].all()
        assert (variance < 0.05 * out.variance)[ok].all()


@pytest.mark.parametrize("depth", [3, 5])
def test_a_spectrum_that_is_too_narrow_is_flagged(depth):
    prompt = drawn(64, 2, 0.2, dtype=np.float32)
    assert not icl.predict(build(RBF(0.8), 0.2, 2, depth, 64, spectrum=(0.04, 20)), prompt).ok.any()
    assert icl.predict(build(RBF(0.8), 0.2, 2, depth, 64), prompt).ok.all()


@pytest.mark.parametrize("linear", [False, True])
def test_a_kernel_that_is_not_bounded_needs_no_spectrum(linear, x64):
    """Prices against calendar years."""
    years = np.arange(1990.0, 2020)
    prices = 90 * years + 4e3 * np.sin(years / 3)
    prompt = icl.Prompt(years, prices, [2000.5, 2024])
    kernel = Linear(1e4) if linear else Linear(1e4) + Matern(2.5, 5.0, 4e3)
    depth = icl.construct.gp_depth(kernel, 500.0, 30, 1e-6, solver="newton_schulz")
    out = icl.predict(build(kernel, 500.0, 1, depth, 30), prompt)

    def oracle(a, b):
        return oracles.linear(1e4)(a, b) + (not linear) * oracles.matern(2.5, 5.0, 4e3)(a, b)

    np.testing.assert_allclose(moments(out), oracles.gp(oracle, 500, *oracles.arrays(prompt)), 1e-7)
    assert out.ok.all()
    assert depth < 40


def test_an_encoded_context_answers_later_queries(x64):
    model, prompt = build(RBF(0.8), 0.2, 2, 7, 40), helpers.padded(helpers.prompt())
    close(icl.encode(model, prompt).predict(prompt.query), icl.predict(model, prompt), 1e-9)


def large_products(model, n, mask):
    """The compiled products that give about n × n numbers, in the loop and outside it."""
    prompt = helpers.prompt(n).replace(mask=np.ones(n, bool) if mask else None)
    compiled = jax.jit(lambda m, p: moments(icl.predict(m, p))).lower(model, prompt).compile()
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* dot\(", compiled.as_text())
    sizes = [np.prod(list(map(int, shape.split(",")))) for shape in shapes]
    return [size for size in sizes if size >= n * n], compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it reads the CPU's program")
@pytest.mark.parametrize("mask", [False, True])
def test_a_short_context_costs_its_own_size_and_a_layer_one_product(mask):
    sizes, memory = large_products(build(RBF(), 0.2, 2, 20, 10**6), 50, mask)
    assert sizes == [50 * 50] * 2  # one writes A, and one is the loop's
    assert memory < 10**5
    mixture = icl.construct.gp_mixture([RBF(), RBF(2.0), RBF(3.0)], [0.2] * 3, 2, 10**6)
    sizes, memory = large_products(mixture, 50, mask)
    assert sizes == [3 * 50 * 50] * 2
    assert memory < 10**6


def test_a_context_that_is_too_long_is_refused():
    model, prompt = build(RBF(), 0.5, 2, 10, 12), helpers.prompt(13)
    for run in (icl.predict, jax.jit(icl.predict), icl.encode, icl.trace):
        with pytest.raises(ValueError, match=r"13 points.*12\. Build it with a larger max_context"):
            run(model, prompt)
    masked = jax.jit(lambda mask: icl.predict(model, prompt.replace(mask=mask)))
    assert masked(np.ones(13, bool)).diagnostics.out_of_range.all()
    out, shorter = masked(np.arange(13) > 0), icl.Prompt(prompt.x[1:], prompt.y[1:], prompt.query)
    close(moments(out), moments(icl.reference.gp(RBF(), 0.5, shorter)), 1e-4)
    assert out.ok.all()


def test_a_size_beyond_the_limits_is_refused(monkeypatch):
    model = build(RBF(), 0.2, 1, 20, 10**6)
    long = icl.Prompt(jnp.zeros(200_000), jnp.zeros(200_000), [0.0])
    with pytest.raises(ValueError, match=r"200,000 points.* needs about [\d,]+ GB.*'cg'"):
        icl.predict(model, long)
    with pytest.raises(ValueError, match="dense matrix for a stream 3,000,007 wide"):
        icl.untie(model)
    monkeypatch.setattr(icl._core.limits, "_memory", lambda: 2**60)
    with pytest.raises(ValueError, match="operations, and the limit is"):
        icl.predict(model, long)
    with pytest.raises(ValueError, match="Pass max_context"):
        build(RBF(), 0.2, 1, 20, None)
