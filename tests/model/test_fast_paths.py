"""Each fast path, alone, changes the program and leaves its values and gradients as they were."""

import functools
import re

import helpers
import jax
import jax.numpy as jnp
import optax
import parts
import pytest

import icljax as icl
from icljax.model._optimise import NAMES

pytestmark = pytest.mark.usefixtures("x64", "strict")
MODELS = {
    "solver": lambda: helpers.CONSTRUCTIONS["gp-normalized"](),
    "wide": lambda: icl.construct.gp(icl.kernels.RBF(), 0.5, 2, 5, 9, solver="newton_schulz"),
    "deep": lambda: helpers.standard(depth=9),
    "softmax": lambda: helpers.standard(head=icl.heads.Gaussian(), causal=True, gated=True),
    "linear": lambda: helpers.standard(attention="linear", causal=True, loop=True),
    "nested": parts.nested,
}
PLAIN = dict.fromkeys(NAMES, False)


def gradient(name, fast):
    model = helpers.perturbed(MODELS[name](), zeros=1e-3)
    prompt = helpers.padded(helpers.prompt(4, 2))

    def total(model):
        return jnp.sum(helpers.moments(icl.predict(model, prompt, fast=fast)) ** 2)

    return jax.jit(jax.value_and_grad(total)).lower(model), model


@functools.cache
def plain(name):
    program, model = gradient(name, False)
    return program.as_text(), program.compile()(model)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("registers", "solver"),
        ("liveness", "solver"),
        ("scores", "solver"),
        ("positions", "wide"),
        ("columns", "softmax"),
        pytest.param("columns", "linear", marks=pytest.mark.slow),
        pytest.param("loops", "deep", marks=pytest.mark.slow),
        pytest.param("scores", "nested", marks=pytest.mark.slow),
    ],
)
def test_a_path_alone(path, name):
    (program, model), (text, expected) = gradient(name, PLAIN | {path: True}), plain(name)
    assert program.as_text() != text
    helpers.close(program.compile()(model), expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["registers", "liveness", "scores"])
def test_the_other_paths_without_it(path):
    program, model = gradient("nested", {path: False})
    helpers.close(program.compile()(model), plain("nested")[1], 1e-9)


def test_only_the_trainer_asks_for_columns():
    def by_columns(function, *arguments):
        program = str(jax.make_jaxpr(function)(*arguments))
        return re.search(r"f\d+\[[\d,]+\] = optimization_barrier", program)

    model, recipe = helpers.standard(), icl.train.Recipe(icl.priors.Linear(2), optax.sgd(0.1))
    state = jax.eval_shape(icl.train.start, helpers.KEY, model, recipe)
    assert by_columns(icl.train.step, helpers.KEY, state, recipe)
    assert not by_columns(icl.predict, model, helpers.prompt())


def test_an_unknown_path_is_named():
    with pytest.raises(ValueError, match="fast path must be one of 'registers'"):
        icl.predict(helpers.standard(), helpers.prompt(), fast={"score": False})
