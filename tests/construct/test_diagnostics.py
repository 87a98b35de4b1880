import helpers
import jax
import numpy as np
import oracles
import pytest

import icljax as icl
from icljax.construct import gp, least_squares
from icljax.kernels import RBF


@pytest.mark.parametrize(
    ("depth", "options", "dtype"),
    [
        (8, {}, "float64"),
        (400, {}, "float32"),
        (400, {"attention": "softmax"}, "float64"),
        (600, {"solver": "richardson"}, "float32"),
    ],
    indirect=["dtype"],
)
def test_the_bounds_hold_before_and_after_convergence(depth, options, dtype):
    for seed, noise in enumerate([0.02, 0.1, 0.3, 1.0] * 3):
        prompt = helpers.prompt(24, 8, seed=seed, dtype=dtype)
        out = icl.predict(gp(RBF(0.8), noise, 2, depth, 24, **options), prompt)
        mean, variance = oracles.gp(oracles.rbf(0.8), noise, *oracles.arrays(prompt))
        assert out.ok.all()
        assert (np.abs(out.mean - mean) <= out.diagnostics.error_bound).all()
        assert (np.abs(out.variance - variance) <= out.diagnostics.variance_bound).all()
    if depth > 8:
        assert out.diagnostics.error_bound.max() < 1000 * np.finfo(dtype).eps


def test_editing_the_weights_cannot_leave_the_bound_stale(x64):
    prompt, model = helpers.prompt(), gp(RBF(0.8), 0.3, 2, 100, 12)
    out = icl.predict(model.with_tied(kernel=RBF(0.4)), prompt)
    error = np.abs(out.mean - oracles.gp(oracles.rbf(0.8), 0.3, *oracles.arrays(prompt))[0])
    assert (error > 1e-3).all()
    assert (error <= out.diagnostics.error_bound).all()


@pytest.mark.parametrize("name", ["gd", "whitening"])
def test_the_least_squares_bound(name):
    prompt, model = helpers.prompt(), helpers.CONSTRUCTIONS[name]()
    out = icl.predict(model, prompt)
    error = np.abs(out.mean - oracles.ridge(float(model.target.ridge), *oracles.arrays(prompt)))
    assert (error <= out.diagnostics.error_bound).all()
    assert (out.diagnostics.error_bound <= error + 1e-4).all()


@pytest.mark.parametrize("kind", ["gd", "kernel", "normalized"])
def test_a_step_just_above_the_limit_is_flagged(kind):
    x, _, _ = oracles.arrays(prompt := helpers.prompt())
    matrix = x.T @ x / len(x) if kind == "gd" else oracles.rbf()(x, x) + 0.04 * np.eye(len(x))
    limit = 2 if kind == "normalized" else 2 / np.linalg.eigvalsh(matrix)[-1]

    @jax.jit
    def run(step_size):
        if kind == "gd":
            return icl.predict(least_squares(2, 8, step_size=step_size), prompt)
        options = {"attention": kind, "solver": "richardson", "step_size": step_size}
        return icl.predict(gp(RBF(), 0.2, 2, 8, **options), prompt)

    assert run(0.98 * limit).ok.all()
    for factor in (1.02, 1e6):
        assert run(factor * limit).diagnostics.diverged.all()
        assert not run(factor * limit).ok.any()


def test_unnormalised_attention_is_flagged_beyond_its_context():
    model = gp(RBF(), 0.2, 2, 16, 12, attention="kernel")
    assert icl.predict(model, helpers.prompt(12)).ok.all()
    assert icl.predict(model, helpers.prompt(40)).diagnostics.diverged.all()


def test_the_papers_form_is_flagged_at_a_far_query_alone():
    model = gp(RBF(), 0.2, 1, 16, solver="richardson", self_weight=False)
    assert icl.predict(model, icl.Prompt([0, 1], [1, 2], [0.5, 5])).ok.tolist() == [True, False]


def test_the_variances_floor_follows_an_edited_noise():
    out = icl.predict(
        gp(RBF(), 0.5, 1, 64, 2).with_tied(noise_variance=0.01), icl.Prompt([0], [1], [0])
    )
    helpers.close(out.variance, 0.01 + 0.01 / 1.01, 1e-4)


def test_hard_limits():
    model = gp(RBF(), 0.2, 1, 8, 2, attention="softmax")
    assert icl.predict(model, icl.Prompt([0, 58], [1, 2], [0])).ok[0]
    assert icl.predict(model, icl.Prompt([0, 62], [1, 2], [0])).diagnostics.out_of_range[0]
    model = least_squares(1, 8, solver="whitening", spectrum=(0.1, 4))
    assert icl.predict(model, icl.Prompt([1.9], [1], [1])).ok[0]
    assert icl.predict(model, icl.Prompt([2.1], [1], [1])).diagnostics.out_of_range[0]


def _descent(eta, **options):
    r = icl.Registers(x=1, y=1, fit=1)
    head = icl.model.Attention(r.x, r.x, r.y - r.fit, eta * r.fit, mean=True, **options)
    blocks = [icl.model.Loop(icl.model.Block(head), 10)]
    return icl.Transformer(r, icl.model.Embedding(1), blocks, r.fit, shared=bool(options))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_construction_with_no_target_is_flagged_when_it_runs_away(unit):
    prompt = icl.Prompt([1, -1], [2 * unit, -2 * unit], query=[1, 1e5])
    assert icl.predict(_descent(0.5), prompt).ok.all()  # a line may be followed far
    assert icl.predict(_descent(9.0), prompt).diagnostics.diverged.all()


def test_prefixes_are_judged_as_predictions_are():
    prompt = icl.Prompt([1, -1, 1], [2, -2, 2], query=[])
    good, bad = (_descent(eta, keys="causal") for eta in (0.5, 9.0))
    for target in (None, icl.reference.least_squares):
        assert icl.predict_prefixes(good.replace(target=target), prompt).ok[1:].all()
        assert not icl.predict_prefixes(bad.replace(target=target), prompt).ok.any()
    out = icl.predict_prefixes(good.replace(target=target), prompt)
    helpers.close(out.diagnostics.error_bound[1:], abs(out.mean - prompt.y)[1:], 1e-4)


@pytest.mark.parametrize(
    ("solver", "depth"), [("cg", 600), ("chebyshev", 9000), ("momentum", 9000)]
)
def test_every_solver_flags_a_prediction_that_rounding_decides(solver, depth, dtype):
    prompt = helpers.prompt(48, dim=1, dtype=dtype)
    prompt = prompt.replace(y=np.sin(prompt.x[:, 0]), query=prompt.x[:3] + 0.01)
    out = icl.predict(gp(RBF(0.8), 0.002, 1, depth, 48, solver=solver, dtype=dtype), prompt)
    assert (out.ok == (dtype == np.float64)).all()
