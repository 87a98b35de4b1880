"""Every kind of model against every property that users rely on."""

import functools

import chains
import chex
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import parts
import pytest
from helpers import CONSTRUCTIONS, close, moments

import icljax as icl

pytestmark = pytest.mark.usefixtures("strict")


def _standard(**options):
    return lambda: helpers.standard(**options)


def _with_self_weights():
    model = helpers.standard(depth=1)
    (block,) = model.blocks
    head = block.attention[0].replace(self_weight=jnp.array(3.0))
    return model.replace(blocks=[block.replace(attention=head)])


def _own(q, k, v, mask):
    return jnp.where(mask, jnp.tanh(q @ k.T), 0) @ v


MODELS = CONSTRUCTIONS | {
    "softmax": _standard(head=icl.heads.Gaussian(), fourier_features=3),
    "causal": _standard(causal=True, gated=True, activation="relu", loop=True),
    "causal-linear": _standard(attention="linear", causal=True, activation="silu"),
    "normalized": _standard(attention="normalized", head=icl.heads.Bins([-2, -1, 0, 2])),
    "learnable": lambda: icl.construct.learnable(CONSTRUCTIONS["gp-momentum"]()),
    "self-weight": _with_self_weights,
    "own": _standard(attention=_own, head=parts.LaplaceHead(), activation="softmax"),
    "gp-vector": lambda: icl.construct.gp(icl.kernels.RBF(), 0.5, 2, 7, 16, outputs=2),
    "gp-inducing": lambda: icl.construct.inducing_gp(
        icl.kernels.RBF(), 0.5, np.eye(2), 16, depth=6
    ),
    "momentum-vector": lambda: icl.construct.least_squares(
        2, 4, solver="momentum", ridge=0.1, preconditioner=[1, 0.7], outputs=3
    ),
    "search": lambda: icl.construct.single_index(
        2, 16, heads=2, steps=2, lengthscales=[2, 3], noises=0.4
    ),
    "lasso": lambda: parts.lasso(0.1, 2, 4),
    "index": lambda: parts.nested("index", shared=True),
    "one-hot": lambda: parts.nested("one_hot"),
}
# One of each family is a quick test.
QUICK = {
    "gp-normalized",
    "gp-wide",
    "gp-vector",
    "gp-causal-mixture",
    "gd",
    "local",
    "causal-autoregression",
    "softmax",
    "causal",
    "own",
}
# "learnable", "momentum-vector" and "gp-causal-mixture" have all the layers of these.
CONTAINED = {"gp-momentum", "momentum", "gp-causal"}
each_model = pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in MODELS
        if name not in CONTAINED
    ],
)


@jax.jit
def differentiate(model, prompt):
    """The prediction, and the gradients of its first query in the weights and the prompt."""

    def first(model, x, y, query):
        out = icl.predict(model, icl.Prompt(x, y, query, prompt.mask))
        return moments(out)[:, 0].sum(), (moments(out), out.ok)

    gradient = jax.grad(first, (0, 1, 2, 3), has_aux=True)
    return gradient(model, prompt.x, prompt.y, prompt.query)[::-1]


def check_slopes(function, arguments, gradients, tolerance):
    """Checks the gradients of `function(*arguments)[0]`, and returns the function's other result.

    Forward mode compiles sooner than a gradient does. It moves each leaf alone, at random.
    """
    rng, (leaves, structure) = np.random.default_rng(0), jax.tree.flatten(arguments)
    forward = jax.jit(lambda at, by: jax.jvp(function, at, by, has_aux=True))
    zeros = [np.zeros(np.shape(leaf)) for leaf in leaves]
    for i, gradient in enumerate(structure.flatten_up_to(gradients)):
        change = np.asarray(rng.normal(size=zeros[i].shape))
        _, slope, rest = forward(
            arguments, structure.unflatten([*zeros[:i], change, *zeros[i + 1 :]])
        )
        terms = np.asarray(gradient) * change
        assert abs(float(slope) - terms.sum()) <= tolerance * (1 + np.abs(terms).sum()), i
    return rest


@each_model
def test_paths_padding_and_queries(name, x64):
    """One test, so that the checks share a compiled gradient."""
    # One's marker is 2⁻⁴⁰, and its read-out 2⁴⁰. The others' scales must stay positive.
    zeros = {"local": 1e-14, "gp-wide": 1e-3, "gp-mixture": 1e-3}.get(name, 1)
    zeros = 1e-3 if name.startswith("gp-causal") else zeros
    model = helpers.perturbed(built := MODELS[name](), zeros=zeros)
    bare = helpers.prompt() if model.outputs == 1 else helpers.vectors(model.outputs)
    prompt = helpers.padded(bare)
    (values, _), gradients = differentiate(model, prompt)

    # The fast path with NaN padding equals the plain path without any.
    def plain(model, x, y, query):
        found = moments(icl.predict(helpers.unjudged(model), icl.Prompt(x, y, query), fast=False))
        return found[:, 0].sum(), found

    (weights, x, y, query), real = jax.device_get(gradients), np.asarray(prompt.mask)
    given, slopes = (model, bare.x, bare.y, bare.query), (weights, x[real], y[real], query)
    tolerance = 1e-8 if name == "local" else 1e-9  # whose gradients reach 1e9
    close(values, check_slopes(plain, given, slopes, tolerance), tolerance)
    close((x[~real], y[~real]), (0, 0), 0)

    # Queries never affect each other.
    assert not gradients[3][1:].any()
    (found, ok), after = differentiate(model, prompt.replace(query=prompt.query.at[1].set(np.nan)))
    close((found[:, ::2], after), (values[:, ::2], gradients), 1e-12)
    assert not ok[1].any()
    (found, _), _ = differentiate(model, prompt.replace(query=prompt.query.at[1].set(1e6)))
    close(found[:, ::2], values[:, ::2], 1e-12)

    # The context is a set.
    if "causal" not in name and name not in ("index", "one-hot"):
        x, y, mask = (a[::-1] for a in (prompt.x, prompt.y, prompt.mask))
        close(differentiate(model, icl.Prompt(x, y, prompt.query, mask))[0][0], values, 1e-10)

    # One point, a constant feature and no points all stay finite.
    model = helpers.perturbed(built, 0)  # with no weak types, which would compile it again
    assert helpers.finite(differentiate(model, prompt.replace(mask=jnp.arange(15) == 1)))
    assert helpers.finite(differentiate(model, prompt.replace(x=prompt.x.at[:, 0].set(0.5))))
    empty = differentiate(model, prompt.replace(mask=jnp.zeros(15, bool)))
    assert helpers.finite(empty)
    assert (empty[0][1] == name.startswith(("gp", "learnable"))).all()

    # A NaN among the real points is never passed off as a prediction.
    assert not differentiate(model, prompt.replace(y=prompt.y.at[2].set(np.nan)))[0][1].any()


# `test_derivatives.py` traces the arguments of these.
_SOLVERS = {"gp-linear", "gp-momentum", "cg", "gd", "chebyshev", "newton_schulz"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CONSTRUCTIONS.keys() - _SOLVERS - {"gp-causal"}))
def test_jit_vmap_and_grad_reach_the_arguments(name, x64):

    def total(s, prompt):
        model = helpers.unjudged(CONSTRUCTIONS[name](s, prompt.dtype))
        return moments(icl.predict(model, prompt)).sum()

    dtype = jnp.dtype("float64" if "causal" in name else "float32")
    first, second = (helpers.prompt(seed=seed, dtype=dtype) for seed in (0, 1))
    step, tolerance = (1e-5, 1e-6) if dtype == np.float64 else (1e-2, 5e-3)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(
        jnp.array([1 - step, 1, 1 + step, 2], dtype),
        jax.tree.map(lambda *a: jnp.stack(a), second, second, second, first),
    )
    assert values.dtype == slopes.dtype == dtype
    assert np.abs(slopes[1]) > 1e-4
    close(slopes[1], (values[2] - values[0]) / (2 * step), tolerance)
    # Built from a plain number, it gives the same in float32, with its diagnostics too.
    out = icl.predict(CONSTRUCTIONS[name](1.0, "float32"), helpers.prompt(seed=1, dtype="float32"))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(out)} <= {"float32", "bool"}
    close(moments(out).sum(), values[1], 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gp-normalized", "softmax", "one-hot"])
def test_forward_mode_and_second_derivatives(name, x64):
    model, prompt = MODELS[name](), helpers.prompt()

    def total(s, fast=True):
        scaled = jax.tree.map(lambda leaf: leaf * s, model if fast else helpers.unjudged(model))
        return icl.predict(scaled, prompt, fast=fast).mean.sum()

    def plain(s):
        return jax.jvp(lambda s: total(s, False), (s,), (1.0,))[1]

    found = jax.jit(lambda s: (jax.jacfwd(total)(s), jax.hessian(total)(s)))(1.0)
    close(found, jax.jit(lambda s: jax.jvp(plain, (s,), (1.0,)))(1.0), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gp-softmax", "causal", "one-hot", "gp-inducing"])
def test_untie(name, x64):
    model, prompt = MODELS[name](), helpers.prompt()
    dense = icl.untie(model)
    assert (len(dense.blocks), dense.tied) == (model.depth, {})
    run = jax.jit(lambda model: moments(icl.predict(model, prompt)))
    close(run(dense), run(model), 1e-10)


@pytest.mark.slow
def test_one_trace_serves_every_context_length():
    model, prompt = CONSTRUCTIONS["gd"](), helpers.prompt()
    run = jax.jit(chex.assert_max_traces(lambda prompt: icl.predict(model, prompt).mean, n=1))
    for n in (3, 7, 12):
        shorter = icl.Prompt(prompt.x[:n], prompt.y[:n], prompt.query)
        close(run(prompt.replace(mask=np.arange(12) < n)), icl.predict(model, shorter).mean, 1e-5)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_a_gradient_is_shaped_like_its_model(self):
        model, prompt = helpers.perturbed(MODELS["lasso"]()), helpers.prompt()
        slope = self.variant(jax.grad(lambda m, p: icl.predict(m, p).mean.sum()))(model, prompt)
        chex.assert_trees_all_equal_shapes_and_dtypes(slope, model)
        expected = jax.grad(lambda m: icl.predict(m, prompt, fast=False).mean.sum())(model)
        chex.assert_trees_all_close(slope, expected, atol=1e-5)


@pytest.mark.slow
def test_predict_runs_inside_a_users_shard_map():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("tasks",))
    prompts = jax.tree.map(lambda *a: jnp.stack(a), *(helpers.prompt(seed=s) for s in range(4)))

    def loss(model, prompts):
        return jax.vmap(icl.predict, (None, 0))(model, prompts).mean.mean()

    spread = jax.shard_map(
        lambda *arguments: jax.lax.pmean(loss(*arguments), "tasks"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("tasks")),
        out_specs=jax.P(),
    )
    for model in (MODELS["gp-normalized"](), MODELS["softmax"]()):
        close(*(jax.jit(jax.grad(f))(model, prompts) for f in (spread, loss)), 1e-4)


@pytest.mark.parametrize("name", helpers.OF_SYMBOLS)
def test_paths_and_padding_with_symbols(name, x64):
    @functools.partial(jax.jit, static_argnames="fast")
    def run(model, prompt, fast=True):
        def first(model):
            out = icl.predict(model, prompt, fast=fast)
            return out.probabilities[0, 0], (out.probabilities, out.ok)

        return jax.grad(first, has_aux=True)(model)

    model, y = helpers.perturbed(helpers.OF_SYMBOLS[name]()), chains.sequence(20, 3)
    labels, mask = chains.padded(y)
    prompt = icl.Prompt.sequence(labels, mask=mask)
    found = run(model, prompt)
    close(found, run(model, icl.Prompt.sequence(y), fast=False), 1e-9)
    assert any(leaf.any() for leaf in jax.tree.leaves(found[0]))

    # One symbol and none stay finite, and a NaN is never passed off as a prediction.
    for kept in (np.arange(23) == 1, np.zeros(23, bool)):
        slopes, (values, ok) = run(model, prompt.replace(mask=kept))
        assert helpers.finite((slopes, values))
        assert ok.all()
    assert not run(model, prompt.replace(y=prompt.y.at[2].set(np.nan)))[1][1].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", helpers.OF_SYMBOLS)
def test_jit_vmap_and_grad_reach_the_arguments_with_symbols(name, dtype):
    def first(s, y):
        model = helpers.OF_SYMBOLS[name](s, dtype)
        return icl.predict(model, icl.Prompt.sequence(y)).logits[0, 0]

    y = np.array([chains.sequence(20, 3, seed) for seed in (0, 1)], dtype)
    step, tolerance = (1e-5, 1e-6) if dtype == np.float64 else (1e-2, 1e-3)
    over_both = jax.vmap(jax.vmap(jax.value_and_grad(first), (None, 0)), (0, None))
    values, slopes = jax.jit(over_both)(jnp.array([1 - step, 1, 1 + step], dtype), y)
    assert values.dtype == slopes.dtype == dtype
    assert np.abs(slopes).min() > 5e-3
    close(slopes[1], (values[2] - values[0]) / (2 * step), tolerance)


@pytest.mark.slow
def test_paths_padding_and_queries_with_a_latent_gp(x64):
    def first(model, prompt, fast=True):
        out = icl.predict(model, prompt, fast=fast)
        return out.mean[0] + out.log_evidence[0], moments(out.latent)

    run = jax.jit(jax.grad(first, has_aux=True))
    model, bare = helpers.perturbed(helpers.LATENT["bernoulli"](), zeros=1e-3), helpers.classes()
    found = run(model, prompt := helpers.padded(bare))
    plain = functools.partial(first, prompt=bare, fast=False)
    close(found[1], check_slopes(plain, (model,), found[:1], 1e-9), 1e-9)

    # Queries never affect each other, and the context is a set.
    slopes, values = run(model, prompt.replace(query=prompt.query.at[1].set(np.nan)))
    close((slopes, values[:, ::2]), (found[0], found[1][:, ::2]), 1e-12)
    assert np.isnan(values[:, 1]).all()
    x, y, mask = (a[::-1] for a in (prompt.x, prompt.y, prompt.mask))
    close(run(model, icl.Prompt(x, y, prompt.query, mask)), found, 1e-9)

    for kept in (np.arange(15) == 1, np.zeros(15, bool)):
        assert helpers.finite(run(model, prompt.replace(mask=kept)))
