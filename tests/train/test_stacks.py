"""On stacked layers, any optimiser takes the steps that it takes on separate ones."""

import functools

import helpers
import jax
import numpy as np
import optax
import pytest

import icljax as icl
from icljax.model import rolling
from icljax.train._stacks import on_stacks
from icljax.train._step import floats


def by_layer(function):
    """Labels a tree: with `function(index)` in each block, and `function(-1)` elsewhere."""

    def one(path, _):
        return function(path[1].idx if path[0].name == "blocks" else -1)

    return lambda tree: jax.tree.map_with_path(one, tree)


def slower_below():
    rates = by_layer(lambda index: 0.8 ** (9 - index))
    return optax.stateless(lambda g, _: jax.tree.map(lambda g, rate: g * rate, g, rates(g)))


OPTIMIZERS = {
    "adamw": lambda: optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1)),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "lamb": lambda: optax.lamb(0.1, weight_decay=0.1, mask=by_layer(lambda index: index % 2 == 0)),
    "muon": lambda: optax.contrib.muon(0.1),
    "frozen": lambda: optax.partition(
        {False: optax.set_to_zero(), True: optax.adam(0.1)}, by_layer(lambda index: index > 1)
    ),
    "rates": lambda: optax.chain(optax.sgd(0.1, momentum=0.5), slower_below()),
    "accumulating": lambda: optax.MultiSteps(optax.sgd(0.1, momentum=0.5), 2),
}
# These do other work in each layer, which cannot be merged.
UNEVEN = {"flat": lambda: optax.flatten(optax.adam(0.1))}


@functools.cache
def shapes(depth):
    model = jax.eval_shape(lambda: icl.init(helpers.KEY, 1, 2, depth, 1, hidden=0, norm=False))
    vectors = jax.eval_shape(lambda: icl.init(helpers.KEY, 1, 2, 1, 1)).blocks[0].attention_norm
    blocks = [block.replace(attention_norm=vectors) for block in model.blocks]
    return floats(model.replace(blocks=blocks))


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "adamw")) for n in OPTIMIZERS | UNEVEN],
)
def test_the_updates_and_the_state_are_those_of_separate_layers(name):
    rng, optimizer = np.random.default_rng(0), (OPTIMIZERS | UNEVEN)[name]()

    def drawn():
        return jax.tree.map(lambda a: rng.normal(size=a.shape).astype(a.dtype), like)

    like, runs = shapes(7), (rolling.Repeat(start=0, period=1, turns=6),)
    weights, stacking = drawn(), on_stacks(optimizer, runs)
    rolled = rolling.roll(weights, runs)
    expected, state = optimizer.init(weights), stacking.init(rolled)
    update = jax.jit(lambda g, state: stacking.update(g, state, rolled, value=1.0, grad=g))
    for _ in range(2):
        gradient = drawn()
        steps, expected = optimizer.update(gradient, expected, weights)
        found, state = update(rolling.roll(gradient, runs), state)
        helpers.close(rolling.unroll(found, runs), steps, 1e-4)
        helpers.close(state.apart(), expected, 1e-4)
    helpers.close(state.holding(expected).apart(), expected, 0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_deeper_model_adds_only_the_terms_of_a_global_norm(name):
    def operations(depth):
        runs = rolling.runs(like := shapes(depth))
        rolled = jax.eval_shape(lambda model: rolling.roll(model, runs), like)
        stacking = on_stacks(OPTIMIZERS[name](), runs)
        state = jax.eval_shape(stacking.init, rolled)
        program = jax.make_jaxpr(lambda g, s: stacking.update(g, s, g, value=1.0, grad=g))
        return len(program(rolled, state).eqns)

    terms = 4 * 6 * (name == "adamw")  # a slice, a squeeze and an addition for each
    assert operations(13) - operations(9) == 3 * terms
