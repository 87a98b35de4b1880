"""What an accelerator would be given. A CPU ignores precision, so these tests read the text."""

import re

import helpers
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import KEY

import icljax as icl
from icljax import construct, reference
from icljax.kernels import RBF, Linear, Matern


def labelled(prompt, classes):
    return prompt.replace(y=jnp.arange(len(prompt.y), dtype=prompt.dtype) % classes)


def wide(prompt):
    """Past 64 weights, the exact GP factorises by QR and not by products of its own."""
    return prompt.replace(x=jnp.tile(prompt.x, (1, 33)), query=jnp.tile(prompt.query, (1, 33)))


def long(prompt):
    """Long enough to be read in blocks."""
    return icl.Prompt(jnp.tile(prompt.x, (30, 1)), jnp.tile(prompt.y, 30), prompt.query)


def built(build):
    return lambda s, prompt: icl.predict(build(s), prompt)


# Each takes a positive number and a prompt, and gives an array or a prediction.
CONSTRUCTIONS = {name: built(build) for name, build in helpers.CONSTRUCTIONS.items()} | {
    "binned": built(
        lambda s: construct.binned(helpers.CONSTRUCTIONS["gp-normalized"](s), jnp.arange(-3.0, 4))
    ),
    "marginal": built(lambda s: construct.gp_log_marginal_likelihood(RBF(s), s, 2, 16)),
    "inducing": lambda s, p: icl.predict(construct.inducing_gp(RBF(s), s, p.x[:2]), long(p)),
    "two-classes": lambda s, p: icl.predict(construct.logistic(RBF(s), s, 2, 4), labelled(p, 2)),
    "classes": lambda s, p: icl.predict(construct.logistic(RBF(s), s, 2, 4, 3), labelled(p, 3)),
    "latent": lambda s, p: icl.predict(helpers.LATENT["poisson"](s), labelled(p, 2)),
}
REFERENCES = {
    "gp": lambda s, p: reference.gp(RBF(s), s, p),
    "gp-weights": lambda s, p: reference.gp(Linear(s), s, p),
    "gp-many-weights": lambda s, p: reference.gp(RBF(s) + Linear(s), s, wide(p)),
    "gp_joint": lambda s, p: reference.gp_joint(RBF(s), s, p).sample(KEY),
    "gp_mixture": lambda s, p: reference.gp_mixture([RBF(s), Matern(1.5, s)], s, p),
    "gp_log_marginal_likelihood": lambda s, p: reference.gp_log_marginal_likelihood(RBF(s), s, p),
    "ridge": reference.ridge,
    "ridge-many-weights": lambda s, p: reference.ridge(s, wide(p)),
    "least_squares": lambda s, p: reference.least_squares(p),
    "lasso": reference.lasso,
    "single_index": lambda s, p: reference.single_index(p, heads=2, lengthscales=s, noises=s),
    "autoregression": lambda s, p: reference.autoregression(2, s, p),
    "online_ridge": lambda s, p: reference.online_ridge(s, p, s / 2, prefixes=True),
    "online_sgd": reference.online_sgd,
    "temporal_difference": lambda s, p: reference.temporal_difference(s / 2, p),
    "logistic": lambda s, p: reference.logistic(RBF(s), s, labelled(p, 2)),
    "logistic-weights": lambda s, p: reference.logistic(Linear(s), s, labelled(p, 2)),
    "logistic-classes": lambda s, p: reference.logistic(RBF(s), s, labelled(p, 3), 3),
    "kalman": lambda s, p: reference.kalman(s, 1, s, [[1]], p, control=[[1, 2]]),
    "wavelets": lambda s, p: icl.priors.Besov(2, s, s, 2).posterior(p),
}
# "gp-causal-mixture" and "binned" have all the products of these.
del CONSTRUCTIONS["gp-causal"], CONSTRUCTIONS["gp-normalized"]
ESTIMATORS = CONSTRUCTIONS | {f"exact-{name}": f for name, f in REFERENCES.items()}
QUICK = ("binned", "exact-gp")


def products(function, *arguments):
    """The matrix products of a function, lowered for a TPU and for CUDA."""
    exported = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments)
    lines = [line for line in exported.mlir_module().splitlines() if "dot_general %" in line]
    assert lines
    return lines


def imprecise(lines):
    return [line for line in lines if "precision = [HIGHEST, HIGHEST]" not in line]


def test_a_default_product_is_noticed():
    assert imprecise(products(lambda a: a @ a, jnp.ones((2, 2))))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in ESTIMATORS],
)
def test_estimators_and_their_gradients_use_full_precision(name):
    def numbers(s, prompt):
        leaves = jax.tree.leaves(ESTIMATORS[name](s, prompt))
        return [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def both(s, prompt):
        out, backward = jax.vjp(numbers, s, prompt)
        return out, backward(out)

    assert not imprecise(products(both, 1.0, helpers.prompt()))


def means(model):
    return lambda prompt: icl.predict(model, prompt).mean


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["high", "default"])
def test_a_standard_model_takes_a_precision_and_a_construction_never(precision):
    prompt, solver = helpers.prompt(), helpers.CONSTRUCTIONS["gp-normalized"]()
    assert not imprecise(products(means(helpers.standard()), prompt))
    lines = products(means(helpers.standard(precision=precision)), prompt)
    assert len(imprecise(lines)) > len(lines) / 2
    with jax.default_matmul_precision(precision):
        assert len(imprecise(products(means(helpers.standard()), prompt))) == len(imprecise(lines))
        assert not imprecise(products(means(helpers.standard(precision="highest")), prompt))
        assert not imprecise(products(means(solver), prompt))
        assert not imprecise(products(lambda p: REFERENCES["gp"](1.0, p).mean, prompt))
    with pytest.raises(ValueError, match=f"cannot run at precision='{precision}'"):
        icl.pretrain(KEY, solver, icl.priors.Linear(2), 1, context=8, precision=precision)


@pytest.mark.slow
def test_recurrent_layers_lower_and_ridge_keeps_its_precision():
    def lines(kind, precision):
        def total(model, prompt):
            return icl.predict(model, prompt).mean.sum()

        model = helpers.made_up(2, 4, 1, 2, attention=kind, hidden=0, precision=precision)
        return products(lambda p: jax.tree.leaves(jax.grad(total)(model, p)), helpers.prompt(70))

    assert not imprecise(lines("delta", None))
    # Those of the rule have an axis of two heads in front.
    of_heads = [line for line in lines("ridge", "default") if "batching_dims" in line]
    assert len(of_heads) > 10
    assert not imprecise(of_heads)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda p: icl.predict(helpers.CONSTRUCTIONS["local"](), p),
        lambda p: icl.predict(helpers.CONSTRUCTIONS["gd"](), p),
        lambda p: icl.priors.MultiIndex(40, 0.1, icl.priors.Besov(2, 0.1, 1.0, 2)).sample(
            KEY, 4, 1
        ),
    ],
)
def test_nothing_tall_is_factorised(function):
    traced = jax.make_jaxpr(lambda p: jax.tree.leaves(function(p)))(helpers.prompt(40))
    shapes = re.findall(r":f32\[([\d,]+)\][^=\n]*= (?:svd|qr)\b", str(traced))
    assert not [shape for shape in shapes if max(map(int, shape.split(",")[-2:])) > 32]


@pytest.mark.parametrize("name", ["standard", pytest.param("gp", marks=pytest.mark.slow)])
def test_the_training_step_lowers(name):
    model = helpers.standard if name == "standard" else helpers.CONSTRUCTIONS["gp-normalized"]
    recipe = icl.train.Recipe(icl.priors.GP(RBF(), 0.2, 2), optax.adamw(1e-3), 8, (4, 9))
    state = icl.train.start(KEY, model(), recipe)
    leaves, structure = jax.tree.flatten(state)

    def step(key, leaves):
        return jax.tree.leaves(icl.train.step(key, structure.unflatten(leaves), recipe))

    assert not imprecise(products(step, KEY, leaves))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "batch_size", "millions"),
    [
        ({"width": 256, "depth": 12, "heads": 1, "hidden": 1024, "attention": "linear"}, 640, 9.5),
        ({"width": 1024, "depth": 24, "heads": 16, "hidden": 4096}, 576, 302),
    ],
)
def test_the_papers_models_trace_by_shape_alone(options, batch_size, millions):
    recipe = icl.train.Recipe(icl.priors.Linear(5), icl.train.muon(10), batch_size, 30, remat=True)

    def train(key):
        state = icl.train.start(key, icl.init(key, 5, loop=True, **options), recipe)
        return icl.train.step(key, state, recipe)[0].params

    size = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(train, KEY)))
    assert size / 1e6 == pytest.approx(millions, rel=0.01)
