"""`attention.delta`, `attention.ridge` and linear attention with decay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from icljax import attention
from icljax._core import cost, hardware
from icljax._core.recurrences import triangles

KINDS = {
    "linear": functools.partial(attention.linear, causal=True),
    "delta": attention.delta,
    "ridge": attention.ridge,
}
N, D, W = 523, 8, 3  # no multiple of a chunk


def oracle(kind, q, k, v, rate, decay, penalty=None, state=None):
    """The recurrences in float64. Ridge is a least-squares problem, with no Gram matrix."""
    q, k, v, rate, decay = (np.asarray(a, float) for a in (q, k, v, rate, decay))
    s, weights, out = np.zeros((k.shape[1], v.shape[1])) if state is None else state, [], []
    for t in range(len(q)):
        if kind == "ridge":
            weights = np.append(np.multiply(weights, decay[t]), rate[t])
            root, roots = np.linalg.cholesky(penalty).T, np.sqrt(weights)[:, None]
            rows, labels = np.vstack([roots * k[: t + 1], root]), roots * v[: t + 1]
            s = np.linalg.lstsq(rows, np.vstack([labels, 0 * s]), rcond=1e-300)[0]
        else:
            s = decay[t] * s
            s = s + rate[t] * np.outer(k[t], v[t] - (kind == "delta") * k[t] @ s)
        out.append(q[t] @ s)
    return np.array(out)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def case(name):
    rng = np.random.default_rng(0)
    q, k = unit(rng.normal(size=(2, N, D)))
    v, rate, decay = rng.normal(size=(N, W)), rng.uniform(size=N), rng.uniform(0.9, 1, N)
    penalty = 0.5
    match name:
        case "one key repeated":
            k[:512], rate, decay = k[0], np.ones(N), np.ones(N)
        case "zero keys":
            k[rng.uniform(size=N) < 0.5], k[:40], q[7] = 0, 0, 0
        case "decays of 0 and 1":
            decay = 1.0 * (rng.uniform(size=N) < 0.9)
        case "tiny decays":
            decay = np.where(rng.uniform(size=N) < 0.3, 10 ** rng.uniform(-30, -3, N), decay)
        case "collinear keys":
            k = unit(k[:, :2] @ rng.normal(size=(2, D)) + 0.01 * k)
            q, penalty = np.roll(k, 1, axis=0), 0.01
    return q, k, v, rate, decay, penalty


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_gradients(kind, fast, q, k, v, rate, decay, penalty):
    """The result and the last state, and a gradient in every argument and in the first state."""

    def run(q, k, v, rate, decay, penalty, state):
        options = {"penalty": penalty} if kind == "ridge" else {}
        options |= {"rate": rate, "decay": decay, "state": state, "fast": fast}
        out, state = KINDS[kind](q, k, v, return_state=True, **options)
        return out, state[:2] if kind == "ridge" else state

    state = jnp.zeros((D, W), q.dtype)
    state = (jnp.zeros((D, D), q.dtype), state) if kind == "ridge" else state
    found, back = jax.vjp(run, q, k, v, rate, decay, penalty, state)
    pulls = jax.tree.map(
        lambda a: jnp.cos(jnp.arange(a.size, dtype=a.dtype)).reshape(a.shape), found
    )
    return jax.tree.leaves((found, back(pulls)))


def distance(found, right):
    return float(np.abs(found - right).max() / max(np.abs(right).max(), 1e-30))


CASES = "usual, one key repeated, zero keys, decays of 0 and 1, tiny decays, collinear keys"


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_equal_the_recurrence_in_values_and_gradients(kind, dtype):
    tolerance = 1e-10 if dtype == "float64" else 1e-4
    for name in CASES.split(", "):
        given = [jnp.asarray(a, dtype) for a in case(name)]
        found, plain = (with_gradients(kind, fast, *given) for fast in (True, False))
        assert all(a.dtype == dtype for a in found)
        distances = list(map(distance, found, plain))
        if (kind, name, dtype) == ("ridge", "one key repeated", "float32"):
            # The gradient in the penalty is one number, to which large terms cancel.
            assert distances.pop(8) < 5e-3
        assert np.max(distances) < tolerance, (name, distances)
        right = oracle(kind, *given[:5], float(given[5]) * np.eye(D))
        assert distance(found[0], right) < tolerance, name


def test_reference_values():
    q, k, v = jnp.ones((3, 2)), [[1, 0], [0.6, 0.8], [0, 1]], [[1], [2], [-1]]
    gates = {"rate": [1, 0.5, 0.5], "decay": [1, 0.9, 0.8]}
    found = attention.delta(q, k, v, **gates), attention.ridge(q, k, v, penalty=0.1, **gates)
    right = [[1, 1.922, 0.804], [0.909091, 2.333333, 1.147859]]
    np.testing.assert_allclose(np.squeeze(found), right, atol=2e-6)


def test_both_platforms_triangles_are_right_when_a_key_repeats():
    below = jnp.tril(jnp.ones((64, 64)), -1) * jnp.array([1, 0.7, 1.9])[:, None, None]
    right = np.linalg.inv(np.eye(64) + np.asarray(below, float))
    for inverse in (triangles._by_blocks, triangles._by_rows):
        np.testing.assert_allclose(jax.jit(jax.vmap(inverse))(below), right, atol=2e-5)
    decay = np.where(np.arange(32) == 20, 0, np.linspace(0.5, 1, 32))
    right = [[decay[i + 1 : t + 1].prod() * (i <= t) for i in range(32)] for t in range(32)]
    for products in (triangles._by_doubling, triangles._row_by_row):
        np.testing.assert_allclose(jax.jit(products)(decay), right, rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_pieces_and_a_later_nan(kind, x64, strict):
    q, k, v, rate, decay = (a[:80] for a in case("usual")[:5])
    right, mask = oracle(kind, q, k, v, rate, decay, np.eye(D)), np.arange(120) % 3 > 0

    def padded(array):
        rows = np.full((120, *array.shape[1:]), np.nan)
        rows[mask] = array
        return rows

    def run(piece, state, v=v):
        given = [padded(a)[piece] for a in (q, k, v, rate, decay)]
        options = {"rate": given[3], "decay": given[4], "mask": mask[piece], "state": state}
        return KINDS[kind](*given[:3], return_state=True, **options)

    first, state = run(slice(60), None)
    nothing, state = run(slice(0), state)
    out = np.vstack([first, nothing, run(slice(60, 120), state)[0]])
    assert distance(out[mask], right) < 1e-12
    assert not out[~mask].any()

    out, state = run(slice(60), None, np.where(np.arange(80)[:, None] == 25, np.inf, v))
    assert distance(out[mask[:60]][:25], right[:25]) < 1e-12
    assert np.isnan(out[mask[:60]][25:]).all()
    assert np.isnan(jax.tree.leaves(state)[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["delta", "ridge"])  # both run the sums of linear attention
def test_forward_mode_and_second_derivatives_under_vmap(kind, x64):
    given = [jnp.stack([a[:40], a[40:80]]) for a in case("decays of 0 and 1")[:5]]

    def derivatives(fast):
        def loss(given):
            def head(q, k, v, rate, decay):
                return KINDS[kind](q, k, v, rate=rate, decay=decay, fast=fast)

            return jnp.sin(jax.vmap(head)(*given)).sum()

        def squares(given):
            return sum((a**2).sum() for a in jax.grad(loss)(given))

        by = [jnp.cos(3 * a) for a in given]
        forward = jax.jacfwd(
            lambda s: jax.grad(loss)([s * a + (s - 1) * b for a, b in zip(given, by, strict=True)])
        )
        return forward(1.0), jax.grad(squares)(given)

    found, plain = (jax.tree.leaves(jax.jit(derivatives, static_argnums=0)(f)) for f in (1, 0))
    assert np.max(list(map(distance, found, plain))) < 1e-10


@pytest.mark.parametrize("fast", [True, False])
def test_ridge_flags_lost_digits_and_keeps_the_rest(fast):
    rng, ones = np.random.default_rng(1), np.ones(N)
    normal, years = rng.normal(size=(N, D)), rng.integers(1990, 2025, N)
    starts = 1.7e9 + 3e7 * rng.uniform(size=N)
    designs = {  # keys, the penalty, and the least and the most rows that may be lost
        "one key, tiny penalty": (np.tile(normal[0], (N, 1)), 1e-6, 500, N),
        "few rows, tiny penalty": (normal, 1e-7, D - 1, D + 2),
        "unlike units": (normal * np.logspace(-3, 6, D), 1e-2, 0, 2 * D),
        "one-hot and an intercept": (np.c_[np.eye(D - 1)[years % (D - 1)], ones], 0.1, 0, 0),
        "years and an intercept": (np.c_[years, ones, normal[:, 2:]], 0.1, 0, N),
        "two timestamps": (np.c_[starts, starts + 1e5 * normal[:, 0], normal[:, 2:]], 0.1, 400, N),
    }
    for name, (k, penalty, least, most) in designs.items():
        k = k.astype("float32")
        q = normal if name.startswith("one key") else np.roll(k, -1, axis=0)
        v = normal[:, :W] + 0.1 * rng.normal(size=(N, W))
        out = np.asarray(attention.ridge(q, k, v, penalty, fast=fast))
        right, lost = oracle("ridge", q, k, v, ones, ones, penalty * np.eye(D)), np.isnan(out[:, 0])
        assert least <= lost.sum() <= most, name
        assert (np.abs(out - right) < 0.02 * (1 + np.abs(right)))[~lost].all(), name

    def early(k):  # the first rows are lost, and must not spoil the gradient of the others
        return attention.ridge(normal, k, normal[:, :W], 1e-7, fast=fast)[20:].sum()

    assert jnp.isfinite(jax.grad(early)(jnp.roll(normal, 1, axis=0))).all()


def test_a_large_query_in_an_unused_column_leaves_the_others_their_digits():
    q, k, v, *_ = case("usual")
    q[:, 0], k[:, 0], ones = 1e7, 0, np.ones(N)
    assert (
        distance(attention.ridge(q, k, v), oracle("ridge", q, k, v, ones, ones, np.eye(D))) < 1e-5
    )


def test_ridge_takes_a_penalty_for_each_column_or_a_matrix(x64):
    q, k, v, rate, decay = (a[:40] for a in case("usual")[:5])
    for matrix, given in ((np.diag(rate[:D]), rate[:D]), (q.T @ q, q.T @ q)):
        out = attention.ridge(q, k, v, given, rate=rate, decay=decay)
        assert distance(out, oracle("ridge", q, k, v, rate, decay, matrix)) < 1e-12


@pytest.mark.slow
def test_ridge_converges_on_widely_spread_eigenvalues(x64):
    rng, ones = np.random.default_rng(2), np.ones(200)
    mixing = np.logspace(0, -3, 64)[:, None] * np.linalg.qr(rng.normal(size=(64, 64)))[0]
    (q, k), v = rng.normal(size=(2, 200, 64)) @ mixing, rng.normal(size=(200, 1))
    right = oracle("ridge", q, k, v, ones, ones, 1e-4 * np.eye(64))
    assert distance(attention.ridge(q, k, v, 1e-4), right) < 1e-9


def test_bfloat16_keeps_its_state_in_float32():
    ones = jnp.ones((600, 1), jnp.bfloat16)
    out, state = attention.linear(ones, ones, ones, causal=True, return_state=True)
    assert (out.dtype, state.dtype, out[-1, 0], state[0, 0]) == ("bfloat16", "float32", 600, 600)


@pytest.mark.parametrize(
    ("kind", "options", "text"),
    [
        ("delta", {"decay": 1.5}, "decay must be from 0 to 1"),
        ("delta", {"decay": [-0.1, -0.1, -0.1]}, "decay must be from 0 to 1"),
        ("delta", {"rate": -1}, "rate must be finite and at least 0"),
        ("delta", {"rate": np.ones((3, 1))}, r"rate must be a number, or have shape \(3,\)"),
        ("delta", {"mask": np.ones((3, 3))}, r"mask must have shape \(3,\)"),
        ("delta", {"state": np.ones((1, 2))}, r"state must have shape \(2, 1\)"),
        ("ridge", {"state": np.ones((2, 2))}, "state must be the pair"),
        ("ridge", {"penalty": 0}, "penalty must be positive"),
        ("ridge", {"penalty": [1, 1, 1]}, r"have shape \(2,\) or \(2, 2\)"),
        ("ridge", {"penalty": [[1, 2], [2, 1]]}, "positive definite"),
        ("linear", {"decay": 0.5, "causal": False}, "Pass causal=True"),
        ("linear", {"decay": 0.5, "mean": True}, "neither mean"),
    ],
)
def test_bad_arguments_are_named(kind, options, text):
    with pytest.raises(ValueError, match=text):
        KINDS[kind](np.ones((3, 2)), np.ones((3, 2)), np.ones((3, 1)), **options)


@pytest.mark.parametrize("kind", ["delta", "ridge"])
def test_the_work_of_a_gradient_is_linear_in_the_length(kind):
    def work(n):
        def loss(k, decay):
            return KINDS[kind](k, k, k, decay=decay).sum()

        given = jax.ShapeDtypeStruct((2, n, D), "float32"), jax.ShapeDtypeStruct((2, n), "float32")
        return cost.of(jax.make_jaxpr(jax.vmap(jax.grad(loss, (0, 1))))(*given).jaxpr).operations

    assert work(10**5) < 10.1 * work(10**4)


def test_a_gradient_keeps_the_precision_of_the_model_around_it():
    @jax.jit
    def loss(k):
        with hardware.using(precision="default", devices=tuple(jax.devices("cpu")[:1])):
            return attention.delta(k, k, k).sum()

    program = jax.jit(jax.grad(loss)).lower(jnp.ones((40, D))).as_text()
    assert "DEFAULT" in program
    assert "HIGHEST" not in program


@pytest.mark.parametrize(("rate", "decay"), [(1.0, 1.0), (4.0, 0.9995)])
def test_ridge_keeps_its_digits_through_many_calls_with_one_key(rate, decay):
    q, k = unit(np.random.default_rng(1).normal(size=(2, 1, 4))).astype("float32")
    gates = {"rate": rate, "decay": decay, "return_state": True}

    def call(state, _):
        return attention.ridge(q, k, jnp.ones((1, 1)), state=state, **gates)[::-1]

    start = attention.ridge(q[:0], k[:0], jnp.ones((0, 1)), return_state=True)[1]
    out = jax.jit(lambda: jax.lax.scan(call, start, length=10_000)[1])()[:, 0, 0]
    sums = rate * np.cumsum(float(np.float32(decay)) ** np.arange(10_000))
    np.testing.assert_allclose(out, sums / (1 + sums) * (q @ k.T)[0, 0], atol=2e-3)


@pytest.mark.parametrize("kind", ["delta", "ridge"])
def test_shard_map_an_explicit_mesh_and_no_columns(kind):
    mesh, split = jax.make_mesh((2,), ("i",)), jax.P("i")
    keys, q = jnp.ones((2, 40, 3)), jnp.ones((40, 3))

    def heads(keys, decay):
        return jax.vmap(lambda k: KINDS[kind](q, k, k, decay=decay))(keys)

    mapped = jax.shard_map(heads, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
    for run in (mapped, heads):
        with jax.set_mesh(mesh):
            gradient = jax.grad(lambda *given, run=run: run(*given).sum(), (0, 1))
            found = jax.eval_shape(gradient, jax.device_put(keys, split), 0.9)
        assert [a.shape for a in found] == [keys.shape, ()]
    assert jax.eval_shape(KINDS[kind], q, q, q[:, :0]).shape == (40, 0)


@pytest.mark.parametrize("d", [4, 64])
def test_ridge_gives_nan_before_rounding_takes_over(d):
    """One key, at a rate that grows until no digit is left."""
    rng, rate = np.random.default_rng(2), np.geomspace(10, 1e6, 256)
    q, k = (unit(rng.normal(size=(rows, d))).astype("float32") for rows in (256, 1))
    out = attention.ridge(q, k.repeat(256, 0), jnp.ones((256, 1)), rate=rate)[:, 0]
    errors = np.abs(out - rate.cumsum() / (1 + rate.cumsum()) * (q @ k[0]))
    assert np.isfinite(errors[:100]).all()
    assert np.isnan(errors[-50:]).all()
    assert np.nanmax(errors) < 0.04


@pytest.mark.parametrize("fast", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ridge_is_within_a_few_percent_of_its_values_or_nan(fast):
    rng, rate, ones = np.random.default_rng(3), np.full(256, 1e3), jnp.ones((256, 1))
    for _ in range(8):
        q, k = (unit(rng.normal(size=(rows, 64))).astype("float32") for rows in (256, 1))
        out = attention.ridge(5 * q, k.repeat(256, 0), ones, rate=rate, fast=fast)[:, 0]
        errors = np.abs(out - rate.cumsum() / (1 + rate.cumsum()) * (5 * q @ k[0]))
        assert np.isfinite(errors[:12]).all()
        assert np.nanmax(errors) < 0.02
    # Keys that span the space answer a query of any length, in any units.
    k = (rng.normal(size=(256, 64)) * np.logspace(0, 6, 64)).astype("float32")
    assert np.isfinite(attention.ridge(1e8 * q, k, ones, rate=rate, fast=fast)[100:]).all()
