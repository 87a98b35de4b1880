"""The causal GP, and the fast paths that it brought."""

import functools
import itertools

import helpers
import jax
import numpy as np
import oracles
import pytest
from helpers import close, moments
from scipy.linalg import solve_triangular

import icljax as icl
from icljax import construct
from icljax.kernels import RBF, Linear, Matern
from icljax.model import Attention, Block, Embedding, Skip

N = 12  # most tests share the programs for this many points
PROMPT = functools.partial(helpers.prompt, N)


def build(kernel=None, noise=0.2, steps=N, size=16, dim=2, **options):
    kernel = RBF(0.8) if kernel is None else kernel
    return construct.gp(kernel, noise, dim, 2 + 4 * steps, size, solver="gram_schmidt", **options)


def exact(kernel, noise, prompt):
    """Each point's mean and variance given those before it, from one Cholesky factor."""
    x, y, _ = oracles.arrays(prompt)
    factor = np.linalg.cholesky(kernel(x, x) + noise**2 * np.eye(len(x)))
    deviations = np.diag(factor)
    return np.array([y - deviations * solve_triangular(factor, y, lower=True), deviations**2])


def iterates(matrix):
    """The rows Z and their variances after each step, with nothing carried but Z."""
    z = np.eye(len(matrix))
    while True:
        w = np.tril(z @ matrix)
        yield z, (d := (z * w).sum(1))
        p = np.tril(w @ z.T, -1) @ (z / d[:, None])
        z = z - ((p * w).sum(1) / np.maximum((p @ matrix * p).sum(1), 1e-300))[:, None] * p


def bounds(out):
    return np.stack([out.diagnostics.error_bound, out.diagnostics.variance_bound])


@pytest.mark.parametrize(
    ("steps", "means", "variances"),
    [
        (1, (0.866639, 0.676279), (0.773265, 0.165495)),
        (2, (1.621376, 0.608704), (0.562251, 0.090021)),
        (3, (1.621376, 0.756013), (0.562251, 0.087144)),
    ],
)
def test_the_reference_values(steps, means, variances, x64):
    prompt = icl.Prompt([0, 0.5, 1.5, 1], [1, 2, -1, 0], [])
    out = icl.predict_prefixes(build(RBF(), steps=steps, size=4, dim=1), prompt)
    expected = np.array([(0, 0.848555, *means), (1.04, 0.291153, *variances)])
    assert abs(moments(out) - expected).max() < 1e-6


def test_every_step_is_the_numpy_iteration(x64):
    x, _, query = oracles.arrays(prompt := helpers.prompt(7, 1))
    trace, points = icl.trace(build(steps=4, size=8), prompt), np.vstack([x, query])
    matrix = oracles.rbf(0.8)(points, points) + 0.04 * np.eye(8)
    for step, (z, d) in enumerate(itertools.islice(iterates(matrix), 5)):
        close(trace["a"][1 + 4 * step, 0], np.eye(8) - z, 1e-7)
        close(0.04 * trace["d"][1 + 4 * step, 0, :, 0], d, 1e-10)


def test_thirteen_steps_are_enough_for_512_points(x64):
    model = build(steps=13, size=512)
    for seed in range(2):
        prompt = helpers.prompt(512, seed=seed)
        out = icl.predict_prefixes(model, prompt)
        assert (abs(moments(out) - exact(oracles.rbf(0.8), 0.2, prompt)) <= bounds(out)).all()
        assert bounds(out).max() < 1e-6
        assert out.ok.all()


@pytest.mark.slow
@pytest.mark.parametrize(("n", "noise", "dim", "scale"), [(256, 0.2, 3, 0.45), (128, 1e-3, 2, 0.4)])
def test_the_depth_covers_the_slowest_kernels(n, noise, dim, scale, x64):
    """Those whose lengthscale leaves about as many large eigenvalues as small ones."""
    depth = construct.gp_depth(RBF(scale), noise, n, 1e-6, solver="gram_schmidt", derivatives=False)
    prompt = helpers.prompt(n, dim=dim)
    factor = np.linalg.cholesky(oracles.rbf(scale)(prompt.x, prompt.x) + noise**2 * np.eye(n))
    prompt = prompt.replace(y=factor @ np.random.default_rng(1).normal(size=n))
    truth, errors = exact(oracles.rbf(scale), noise, prompt), []
    for steps in (depth // 4, depth // 8):
        out = icl.predict_prefixes(build(RBF(scale), noise, steps, n, dim), prompt)
        errors.append(abs(moments(out) - truth).max())
    assert errors[0] < 1e-6 < errors[1]


def test_the_depth_grows_slowly_and_stops_where_it_is_exact():
    def steps(kernel, n):
        return (construct.gp_depth(kernel, 0.2, n, 1e-6, solver="gram_schmidt") - 2) // 4

    assert [steps(RBF(), 3), steps(Linear(), 3)] == [3, 3]
    assert steps(RBF(), 64) < steps(RBF(), 512) < 24 < steps(Linear(), 512) < 72


def test_a_state_space_kernel_gives_the_kalman_filter(x64):
    """Matérn 3/2 on uneven timestamps, with a repeat and a gap, and labels that are prices."""
    rng, rate, size, noise = np.random.default_rng(0), 3**0.5 / 9000, 3e5, 4e4
    times = 1.7e9 + np.cumsum(3600 * np.r_[rng.exponential(size=20), 0, 500, np.ones(18)])
    y = size * np.sin(times / 2e4) + noise * rng.normal(size=40)
    stationary = size**2 * np.diag([1, rate**2])
    state, spread, filtered = np.zeros(2), stationary, []
    for gap, label in zip(np.diff(times, prepend=times[0]), y, strict=True):
        move = np.exp(-rate * gap) * np.array(
            [[1 + rate * gap, gap], [-(rate**2) * gap, 1 - rate * gap]]
        )
        state, spread = move @ state, move @ (spread - stationary) @ move.T + stationary
        filtered.append((state[0], variance := spread[0, 0] + noise**2))
        gain = spread[0] / variance
        state, spread = state + gain * (label - state[0]), spread - np.outer(gain, spread[0])
    kernel = Matern(1.5, 9000, size)
    depth = construct.gp_depth(kernel, noise, 40, 1e-3, solver="gram_schmidt", derivatives=False)
    model = construct.gp(kernel, noise, 1, depth, 40, solver="gram_schmidt")
    out = icl.predict_prefixes(model, icl.Prompt(times, y, []))
    units = np.array([[size], [size**2]])
    close(moments(out) / units, np.transpose(filtered) / units, 1e-8)
    assert out.ok.all()


def test_one_pass_equals_a_prediction_from_each_prefix(x64, strict):
    """With padding in the middle, too few steps, and weights that are not the construction's."""
    model = build(steps=2)
    model, mask = model.with_tied(kernel=RBF(0.7)), np.arange(N) % 5 != 0
    prompt = PROMPT().replace(y=np.where(mask, PROMPT().y, np.nan), mask=mask)
    out, real = icl.predict_prefixes(model, prompt), np.flatnonzero(mask)
    for t in real:
        before = prompt.replace(query=prompt.x[t, None], mask=mask & (np.arange(N) < t))
        alone = icl.predict(model, before)
        close(moments(alone)[:, 0], moments(out)[:, t], 1e-12)
        assert alone.ok.all()
    assert (out.ok == mask).all()
    x, y, _ = oracles.arrays(prompt)
    truth = exact(oracles.rbf(0.8), 0.2, icl.Prompt(x[real], y[real], x[:0]))
    errors = abs(moments(out)[:, real] - truth)
    assert errors.max() > 0.01
    assert (errors <= bounds(out)[:, real] + 1e-14).all()
    assert (errors[:, -1] <= bounds(alone)[:, 0]).all()


@jax.jit
def _early(kernel, noise, x, y):
    """The first six predictions, and the gradients of their sum."""

    def total(kernel, noise, x, y):
        out = icl.predict_prefixes(build(kernel, noise), icl.Prompt(x, y, x[:0]))
        return moments(out)[:, :6].sum(), out

    return jax.grad(total, (0, 1, 2, 3), has_aux=True)(kernel, noise, x, y)


def test_a_later_point_changes_nothing_before_it(x64):
    x, y, _ = oracles.arrays(PROMPT())
    run, later = functools.partial(_early, RBF(0.8) + Linear(0.1), 0.2), np.arange(N) >= 6
    slopes, out = run(x, y)
    assert not slopes[2][6:].any()
    assert not slopes[3][5:].any()
    for value in (7.0, np.nan, np.inf, 1e200):
        changed = np.where(later[:, None], value, x), np.where(np.arange(N) >= 5, value, y)
        new_slopes, new = run(*changed)
        close(*(jax.tree.map(lambda a: a[:6], each) for each in (new, out)), 1e-14)
        assert (new.ok[6:] == (value == 7)).all()
        if value != 1e200:  # where the kernel overflows, only the values are spared
            close(new_slopes, slopes, 1e-14)


@pytest.mark.parametrize("orthogonal", [False, True])
def test_the_gradients_are_the_exact_gps(orthogonal, x64):
    """Far-apart orthogonal inputs have a residual of 0 from the start, and a derivative."""
    x, y, _ = oracles.arrays(PROMPT())
    x = np.tile([[40.0, 0], [0, 40], [0, 0]], (4, 1)) if orthogonal else x

    def total(scale, noise, x, y):
        kernel = oracles.plus(oracles.rbf(scale), oracles.linear(0.1))
        return exact(kernel, noise, icl.Prompt(x, y, x[:0]))[:, :6].sum()

    (kernel, *rest), _ = _early(RBF(0.8) + Linear(0.1), 0.2, x, y)
    point, rng = (0.8, 0.2, x, y), np.random.default_rng(0)
    for i, slope in enumerate([jax.tree.leaves(kernel)[0], *rest]):
        step = 1e-6 * rng.normal(size=np.shape(point[i]))
        up, down = (total(*point[:i], point[i] + s, *point[i + 1 :]) for s in (step, -step))
        close(np.sum(slope * step) * 1e6, (up - down) / 2e-6, 1e-5)


@pytest.mark.slow
def test_float32_keeps_its_digits_or_is_flagged():
    """On inputs in order, on random ones, and on ties."""
    rng, kept = np.random.default_rng(0), {}
    for x, noise in itertools.product(
        [np.linspace(0, 4, 160), rng.normal(size=160), rng.integers(6, size=160) / 2],
        [0.02, 5e-3, 3e-3, 1e-4],
    ):
        x = np.float32(x)[:, None]
        factor = np.linalg.cholesky(oracles.rbf(0.8)(*[np.float64(x)] * 2) + noise**2 * np.eye(160))
        prompt = icl.Prompt(x, np.float32(factor @ rng.normal(size=160)), [])
        out = icl.predict_prefixes(build(noise=noise, steps=25, size=160, dim=1), prompt)
        truth, ok = exact(oracles.rbf(0.8), noise, prompt), np.array(out.ok)
        errors = abs(moments(out) - truth)
        assert not (errors > bounds(out) + 1e-15).any()
        assert (errors[1, ok] < 0.06 * truth[1, ok]).all()
        assert errors[0, ok].max() < 0.01 * np.ptp(prompt.y)
        kept.setdefault(noise, []).append(ok.mean())
    assert min(kept[0.02]) == 1
    assert max(kept[1e-4]) < 0.1


def test_outputs_share_the_solve(x64, strict):
    prompt, model = PROMPT(), build(outputs=3)
    y = np.random.default_rng(0).normal(size=(N, 3)) * np.array([[1, 1e3, 0]])
    assert model.registers.width == build().registers.width + 4
    along, out = (f(model, prompt.replace(y=y)) for f in (icl.predict_prefixes, icl.predict))
    for j in range(3):
        one = prompt.replace(y=y[:, j])
        close(moments(along)[..., j], exact(oracles.rbf(0.8), 0.2, one), 1e-9)
        close(
            moments(out)[..., j],
            np.array(oracles.gp(oracles.rbf(0.8), 0.2, *oracles.arrays(one))),
            1e-9,
        )
    for found in (along, out):
        assert found.ok.all()
        assert found.diagnostics.error_bound[-1, 1] > 100 * found.diagnostics.error_bound[-1, 0] > 0


def test_the_tools_agree(x64):
    icl.save("model", build(Linear([1.0, 0.5]), steps=6, size=8))
    model, prompt = icl.load("model"), helpers.prompt(5, 3)
    truth = np.array(oracles.gp(oracles.linear([1, 0.5]), 0.2, *oracles.arrays(prompt)))
    out = icl.encode(model, prompt).predict(prompt.query)
    close(moments(out), truth, 1e-9)
    assert bounds(out).max() < 1e-9

    def reread(prompt):
        return icl.reference.gp(Linear([1.0, 0.5]), 0.2, prompt)

    close(*(icl.generate(helpers.KEY, m, prompt, 3, prompt.query) for m in (model, reread)), 1e-8)


@pytest.mark.slow
def test_dense_weights_give_the_same_prefixes_and_gradients(x64):
    """They hide that no step reads a label, so each point is also run as a query."""
    model, prompt = build(steps=1, size=6), helpers.prompt(5)

    def total(x, model):
        out = icl.predict_prefixes(model, prompt.replace(x=x))
        return moments(out).sum(), out

    run = jax.jit(jax.grad(total, has_aux=True))
    close(run(prompt.x, icl.untie(model)), run(prompt.x, model), 1e-9)


def test_a_long_context_is_refused_or_flagged():
    model, prompt = build(steps=1, size=3), helpers.prompt(5)
    with pytest.raises(ValueError, match="room for 3"):
        icl.predict_prefixes(model, prompt)
    run = jax.jit(lambda prompt: icl.predict_prefixes(model, prompt).ok)
    assert run(prompt.replace(mask=np.ones(5, bool))).tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": None}, "Pass max_context"),
        ({"steps": 0}, "depth of a gram_schmidt model"),
        ({"attention": "softmax"}, "cannot be causal"),
        ({"step_size": 0.1}, "takes no step_size"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


@pytest.mark.parametrize("wide", [1, 40], ids=["sums", "scores"])
def test_causal_linear_attention_in_either_order(wide, x64):
    q, k, v = np.random.default_rng(0).normal(size=(3, 40, wide))
    mask = np.arange(40) % 7 != 0
    seen = np.tri(40) * mask
    expected = (q @ k.T * seen) @ v / np.maximum(seen.sum(1, keepdims=True), 1)
    v[30] = np.inf
    attend = functools.partial(icl.attention.linear, mask=mask, causal=True, mean=True)
    found = jax.jit(attend)(q, k, v)
    close(found[:30], expected[:30], 1e-12)
    assert not np.isfinite(found[30:]).any()
    assert ("cumsum" in str(jax.make_jaxpr(attend)(q, k, v))) == (wide == 1)


@pytest.mark.parametrize("source", ["y", "is_query", "position", "causal"])
def test_a_point_stands_for_a_query_only_if_nothing_tells_them_apart(source):
    r = icl.Registers(x=1, y=1, one=1, is_query=1, position=3, fit=1)
    if source == "causal":
        block = Block(Attention(1, 1, r.y, r.fit, keys="causal"))
    else:
        block = Block(skips=Skip(r[source][0], r.fit))
    model = icl.Transformer(r, Embedding(1, position="one_hot"), block, r.fit, shared=True)
    out = icl.predict_prefixes(model, icl.Prompt([1, 2, 3], [5, 7, 6], []))
    assert out.mean.tolist() == {"is_query": [1, 1, 1], "causal": [0, 5, 12]}.get(source, [0, 0, 0])


@pytest.mark.parametrize("tokens", ["shifted", "alternate"])
def test_narrowing_keeps_a_column_for_a_query_that_is_the_next_token(tokens):
    r = icl.Registers(x=1, y=1, one=1, position=12, seen=12, fit=1)
    count = Block(Attention(1, 1, r.position, r.seen, keys="causal"))
    total = Block(Attention(r.seen, r.position, r.x + r.y, r.fit, keys="causal"))
    embedding = Embedding(1, position="one_hot", tokens=tokens)
    model = icl.Transformer(r, embedding, [count, total], r.fit, shared=True)
    out = icl.predict(model, icl.Prompt([1, 2, 3], [10, 20, 30], [100]))
    assert (out.mean[0], out.ok[0]) == (166, True)
