import functools
from pathlib import Path

import dynamics
import helpers
import jax
import numpy as np
import pytest
from helpers import close

import icljax as icl
from icljax import construct, reference

pytestmark = pytest.mark.usefixtures("strict")
STATES, REWARDS = [[1, 0], [0, 1], [1, 1], [1, 0]], [1, 0, 2]
WEIGHTS = {1: [0.5, 0.333333], 2: [0.847222, 0.583333], None: [1.555556, 1.333333]}


def test_the_worked_example(x64):
    prompt = icl.Prompt.sequence(REWARDS, STATES)
    model = construct.temporal_difference(2, 120, discount=0.5)
    layers = icl.trace(model, prompt)["w"][:, 0, -1]
    for steps, w in WEIGHTS.items():
        out = reference.temporal_difference(0.5, prompt, steps=steps)
        found = [*out.weights[0], *layers[1 + (steps or 120)], *out.mean]
        np.testing.assert_allclose(found, [*w, *w, w[0]], rtol=0, atol=1e-6)
        assert out.ok.all()
    out = icl.encode(model, prompt).predict(prompt.query)
    assert out.ok.all()
    assert abs(out.mean[0] - 14 / 9) <= out.diagnostics.error_bound[0] < 1e-6


@pytest.mark.parametrize("kind", ["construction", "steps", "limit"])
def test_prefixes_padding_derivatives_and_causality(kind, x64):
    rng, mask = np.random.default_rng(0), np.arange(14) % 5 > 0
    x, y, sizes = rng.uniform(-1, 1, (14, 2)), rng.normal(size=14), np.array([0.9, 0.4, 0.6])
    x[~mask] = y[~mask] = np.nan

    def build(discount, size):
        if kind == "construction":
            return construct.temporal_difference(2, 3, discount, size * sizes)
        options = {"steps": 3, "step_size": size * sizes} if kind == "steps" else {}
        return functools.partial(reference.temporal_difference, discount, **options)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def run(numbers, y, x):
        out = icl.predict_prefixes(build(*numbers), icl.Prompt.sequence(y, x, mask=mask))
        return out.mean[11], out

    def exact(t, discount=0.8, size=1, kind=kind):
        given = None if kind == "limit" else size * sizes
        w = dynamics.temporal_difference(discount, x[mask][: t + 1], y[mask][:t], given)
        return np.atleast_2d(w)[-1] @ x[mask][t]

    slopes, out = run(np.array([0.8, 1]), y, x)
    close(out.mean[mask][2:], np.array([exact(t) for t in range(2, 11)]), 1e-10)
    steps = 1e-6 * np.eye(2)
    changes = [(exact(8, 0.8 + a, 1 + b) - exact(8, 0.8 - a, 1 - b)) / 2e-6 for a, b in steps]
    close(slopes, np.array(changes), 1e-6)
    # One transition does not determine two weights.
    assert out.ok[:3].tolist() == [False, False, kind != "limit"]
    assert (out.ok[6:] == mask[6:]).all()
    if kind == "construction":
        gaps = np.abs([exact(t) - exact(t, kind="limit") for t in range(2, 11)])
        close(out.diagnostics.error_bound[mask][2:], gaps, 1e-10)
        assert np.isinf(out.diagnostics.error_bound[2])

    y[11], x[12] = np.nan, np.inf
    after, spoilt = run(np.array([0.8, 1]), y, x)
    close((after, spoilt.mean[mask][:9]), (slopes, out.mean[mask][:9]), 1e-14)
    assert not spoilt.ok[12:].any()


def test_the_error_falls_by_the_spectral_radius_in_each_layer(x64):
    x = np.array(STATES, float)
    matrix = x[:-1].T @ (x[:-1] - 0.25 * x[1:]) / 3
    radius = np.abs(np.linalg.eigvals(np.eye(2) - 0.5 * matrix)).max()
    model = construct.temporal_difference(2, 120, discount=0.25)
    w = icl.trace(model, icl.Prompt.sequence(REWARDS, STATES))["w"][1:, 0, -1]
    errors = np.linalg.norm(w - dynamics.temporal_difference(0.25, x, REWARDS)[None], axis=1)
    assert np.log(errors[80] / errors[50]) / 30 == pytest.approx(np.log(radius), rel=1e-3)


def test_a_state_that_was_never_left_gets_no_weight():
    prompt = icl.Prompt.sequence([1, 3], np.eye(3))
    out = reference.temporal_difference(0.5, prompt)
    close(out.weights, np.array([[2.5, 3, 0]]), 1e-6)
    assert out.ok.all()


@pytest.mark.parametrize(("series", "ok"), [("prices", True), ("tiny", True), ("years", False)])
def test_raw_features_in_float32(series, ok):
    """Beside a constant, years differ too little for the fixed point to keep any digits."""
    x = np.column_stack([np.ones(48), dynamics.RAW[series]]).astype(np.float32)
    y = dynamics.RAW["trend"][:47].astype(np.float32)
    prompt, exact = icl.Prompt.sequence(y, x), dynamics.temporal_difference(0.875, x, y) @ x[-1]
    out = reference.temporal_difference(0.875, prompt)
    assert out.ok[0] == ok
    assert abs(out.mean[0] - exact) <= out.diagnostics.error_bound[0]
    assert not ok or out.mean[0] == pytest.approx(exact, rel=1e-3)
    steps = reference.temporal_difference(0.875, prompt, steps=2)
    for out in steps, icl.predict(construct.temporal_difference(2, 2, 0.875), prompt):
        assert out.diagnostics.diverged[0] == (series != "tiny")


def test_a_stored_model_predicts_what_it_did():
    model = icl.load(Path(__file__).parents[1] / "samples/sequences-v1-td.safetensors")
    out = icl.predict(model, icl.Prompt.sequence(REWARDS, STATES))
    close((out.mean, out.diagnostics.error_bound), (0.847222, 0.708333), 1e-4)
    with pytest.raises(ValueError, match="room for 8"):
        icl.predict(model, helpers.prompt())


@pytest.mark.slow
def test_generate_reuses_the_memory(x64):
    model, x = construct.temporal_difference(2, 2, 0.5), np.array([*STATES, [0, 1]])
    found = icl.generate(helpers.KEY, model, icl.Prompt.sequence(REWARDS, x[:3]), 2, x[3:])
    w = dynamics.temporal_difference(0.5, x, [*REWARDS, found[0]], [0.5, 0.5])[-1]
    close(found, np.array([0.847222, w @ x[-1]]), 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"discount": 1.1}, "from 0 to 1"),
        ({"steps": 0}, "steps must"),
        ({"steps": 10**9}, "Lower steps"),
        ({"step_size": [1, 2, 3]}, "one for each"),
    ],
)
def test_bad_arguments_are_named(change, message):
    options = {"discount": 0.5, "steps": 2} | change
    with pytest.raises(ValueError, match=message):
        construct.temporal_difference(2, **options)
    with pytest.raises(ValueError, match=message):
        reference.temporal_difference(prompt=icl.Prompt.sequence(REWARDS, STATES), **options)


def test_rewards_without_states_are_refused():
    with pytest.raises(ValueError, match="features as x"):
        reference.temporal_difference(0.5, icl.Prompt.sequence(REWARDS))
