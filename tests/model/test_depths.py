"""`predict_depths`, against `predict` on a model for each depth."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import icljax as icl
from icljax.kernels import RBF
from icljax.model import Attention, Block, Embedding, Loop, PerLayer, Skip, Tied

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def gp(depth, solver="chebyshev", scale=0.8, **options):
    return icl.construct.gp(RBF(scale), 0.3, 2, depth, 16, solver=solver, **options)


def row(out, index):
    return jax.tree.map(lambda a: a[index], out)


def descent(blocks, **tied):
    """A model whose `blocks(step, close)` take gradient steps, and then double the fit."""
    r = icl.Registers(x=2, y=1, fit=1)
    eta = (PerLayer if jnp.ndim(tied["eta"]) else Tied)("eta")
    step = Block(Attention(r.x, r.x, r.y - r.fit, eta * r.fit, mean=True))
    parts = blocks(step, Block(skips=Skip(r.fit, r.fit)))
    return icl.Transformer(r, Embedding(2), parts, r.fit, tied=tied)


def doubled_descent(prompt, sizes):
    x, y, w, means = np.asarray(prompt.x), np.asarray(prompt.y), np.zeros(2), []
    for size in sizes:
        w = w + size * x.T @ (y - x @ w) / len(y)
        means.append(2 * np.asarray(prompt.query) @ w)
    return np.array(means)


@pytest.mark.parametrize(
    ("build", "depths"),
    [
        (functools.partial(gp, spectrum=(0.01, 1)), [4, 5, 6, 7]),
        slow(functools.partial(gp, solver="newton_schulz"), [3, 4, 5]),
    ],
)
def test_a_row_is_the_shallower_model_with_its_diagnostics(build, depths, x64):
    prompt = helpers.padded(helpers.prompt())
    found, out = icl.predict_depths(build(depths[-1]), prompt)
    assert found.tolist() == depths
    helpers.close(row(out, -2), icl.predict(build(depths[-2]), helpers.prompt()), 1e-9)


def test_a_row_is_flagged_only_once_its_own_steps_diverge():
    model = icl.construct.least_squares(2, 4, step_size=[0.5, 0.5, 50, 0.5])
    depths, out = icl.predict_depths(model, helpers.prompt(), [3, 1, 2, 3])
    assert depths.tolist() == [3, 1, 2, 3]
    assert out.ok.all(axis=1).tolist() == [False, True, True, False]


@pytest.mark.parametrize(
    ("blocks", "eta", "depths", "fast"),
    [
        (lambda step, close: [step, step, step, close], 0.4, [2, 3, 4], False),
        (
            lambda step, close: [Loop(Loop(step, 2), 3), close],
            jnp.array([0.4, 0.9]),
            [3, 5, 7],
            True,
        ),
    ],
    ids=["like blocks", "nested loops"],
)
def test_the_closing_blocks_follow_each_turn(blocks, eta, depths, fast):
    found, out = icl.predict_depths(descent(blocks, eta=eta), helpers.prompt(), fast=fast)
    assert found.tolist() == depths
    expected = doubled_descent(helpers.prompt(), np.resize(eta, 6))[np.array(depths) - 2]
    helpers.close(out.mean, expected, 1e-5)


def test_a_standard_model_is_read_out_after_each_layer():
    model = helpers.made_up(2, width=8, depth=3, heads=2)
    depths, out = icl.predict_depths(model, helpers.prompt())
    assert depths.tolist() == [1, 2, 3]
    shallow = icl.predict(model.replace(blocks=model.blocks[:2]), helpers.prompt())
    helpers.close(row(out, 1), shallow, 1e-4)


@pytest.mark.parametrize("solver", ["chebyshev", slow("gram_schmidt")])
def test_a_function_gives_the_model_that_is_built_for_each_depth(solver, x64):
    build, prompt = (
        jax.jit(functools.partial(gp, solver=solver), static_argnums=0),
        helpers.prompt(),
    )
    depths, out = icl.predict_depths(build, prompt, [11, 6])
    assert depths.tolist() == [11, 6]
    helpers.close(row(out, 1), icl.predict(build(6), prompt), 1e-9)
    if solver == "chebyshev":  # whose steps are tuned to the depth
        stopped = icl.predict_depths(build(11), prompt, [11, 6])[1]
        helpers.close(row(stopped, 0), row(out, 0), 1e-9)
        assert np.abs(stopped.mean[1] - out.mean[1]).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "shallow", "deep"), [("richardson", 3, 6), ("cg", 60, 66)])
def test_gradients_under_vmap_are_those_of_the_shallower_model(solver, shallow, deep, x64):
    """By depth 60 CG has converged, and the derivative of its steps is no longer the model's."""

    def means(scale):
        def build(depth):
            return helpers.unjudged(gp(depth, solver, scale))

        prompt = helpers.prompt(m=1)
        ways = [build(deep), build][: 1 + (solver != "cg")]
        rows = [icl.predict_depths(way, prompt, [shallow, deep])[1].mean[0] for way in ways]
        return jnp.concatenate([icl.predict(build(shallow), prompt).mean, *rows])

    slopes = jax.jit(jax.vmap(jax.jacrev(means)))(jnp.array([0.8, 2.0]))
    helpers.close(slopes[:, 1:], np.broadcast_to(slopes[:, :1], slopes[:, 1:].shape), 1e-8)


def test_bad_depths_are_refused():
    def traced(model, *depths):
        return jax.eval_shape(lambda: icl.predict_depths(model(), helpers.prompt(), *depths))

    def changing(depth):
        return icl.construct.least_squares(2, depth, solver="gd" if depth < 3 else "momentum")

    with pytest.raises(ValueError, match=r"no depth 7\. Its depths go from 6 to 12 in steps of 3"):
        traced(lambda: gp(12, "cg"), [6, 7])
    with pytest.raises(ValueError, match="differ in more than the lengths"):
        traced(lambda: changing, [2, 3])
    for depths, message in [(None, "Give the depths"), ([], "empty"), (8, "list"), ([0], "Each")]:
        with pytest.raises(ValueError, match=message):
            icl.predict_depths(gp, helpers.prompt(), depths)
