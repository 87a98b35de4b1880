"""What an accelerator would be given. A CPU ignores precision, so these tests read the text."""

import itertools
import re

import helpers
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import KEY

import icljax as icl
from icljax.kernels import RBF
from icljax.model._run import _cpu_columns

ESTIMATORS = {
    name: lambda s, prompt, build=build: icl.predict(build(s), prompt).mean
    for name, build in helpers.CONSTRUCTIONS.items()
} | {
    "exact-gp": lambda s, prompt: icl.reference.gp(RBF(s), s, prompt).mean,
    "evidence": lambda s, prompt: icl.reference.gp_log_marginal_likelihood(RBF(s), s, prompt),
    "exact-ridge": lambda s, prompt: icl.reference.ridge(s, prompt).mean,
    "exact-lasso": lambda s, prompt: icl.reference.lasso(s, prompt).mean,
    "exact-wavelets": lambda s, prompt: icl.priors.Besov(2, s, s, 2).posterior(prompt).mean,
}


def products(function, *arguments):
    """The matrix products of a function, lowered for a TPU and for CUDA."""
    lines = []
    for platform in ("tpu", "cuda"):
        exported = jax.export.export(jax.jit(function), platforms=[platform])(*arguments)
        lines += [line for line in exported.mlir_module().splitlines() if "dot_general %" in line]
    assert lines
    return lines


def imprecise(lines):
    return [line for line in lines if "precision = [HIGHEST, HIGHEST]" not in line]


def test_a_default_product_is_noticed():
    assert imprecise(products(lambda a: a @ a, jnp.ones((2, 2))))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_and_their_gradients_use_full_precision(name):
    def both(s, prompt):
        out, backward = jax.vjp(ESTIMATORS[name], s, prompt)
        return out, backward(out)

    assert not imprecise(products(both, 1.0, helpers.prompt()))


@pytest.mark.parametrize("model", [helpers.CONSTRUCTIONS["gp-normalized"], helpers.standard])
def test_the_training_step_lowers(model, monkeypatch):
    monkeypatch.setattr(_cpu_columns, "applies", lambda model: False)
    recipe = icl.train.Recipe(icl.priors.GP(RBF(), 0.2, 2), optax.adamw(1e-3), 8, (4, 9))
    state = icl.train.start(KEY, model(), recipe)
    leaves, structure = jax.tree.flatten(state)

    def step(key, leaves):
        return jax.tree.leaves(icl.train.step(key, structure.unflatten(leaves), recipe))

    assert not imprecise(products(step, KEY, leaves))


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


@pytest.mark.parametrize(
    "estimator",
    [
        lambda p: icl.reference.gp(RBF() + icl.kernels.Linear(), 0.1, p),
        lambda p: icl.reference.gp(icl.kernels.Linear(), 0.1, p),
        icl.reference.least_squares,
    ],
)
def test_no_two_factorisations_could_run_side_by_side(estimator):
    """Batched ones that do can deadlock on a CPU. Each must be computed from the one before."""
    text = jax.jit(estimator).lower(helpers.prompt()).compile().as_text()
    calls, sources = [], {}
    for line in text[text.index("\nENTRY") :].splitlines()[2:]:
        name, *operands = re.findall(r"%[\w.-]+", line) or [""]
        sources[name] = {name}.union(*(sources.get(operand, ()) for operand in operands))
        calls += [name] * ("lapack" in line.partition("metadata")[0])
    assert len(calls) > 2 or jax.default_backend() != "cpu"
    assert all(before in sources[after] for before, after in itertools.pairwise(calls))
