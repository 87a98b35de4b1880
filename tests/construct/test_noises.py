"""A noise for each point."""

import helpers
import jax
import numpy as np
import oracles
import pytest
from helpers import close, moments

import icljax as icl
from icljax.kernels import RBF

NOISES = np.array([0.3, 0.4, 1e4, 0.5, 2.0, 0.3, 0.7, 1.0, 0.35, 9.0, 0.6, 0.8])
KEPT = np.arange(12) % 5 != 1  # with gaps, so that a row's place is not its position
DEPTHS = {"chebyshev": 150, "newton_schulz": 14, "cg": 60, "gram_schmidt": 60, "momentum": 150}


def case():
    x, y, query = oracles.arrays(helpers.prompt())
    kept = NOISES[KEPT], x[KEPT], y[KEPT], query
    return icl.Prompt(x, np.where(KEPT, y, np.nan), query, KEPT), kept


def build(solver, noises=NOISES):
    return icl.construct.gp(RBF(0.8), noises, 2, DEPTHS[solver], solver=solver)


@pytest.mark.parametrize(
    "solver",
    ["chebyshev", *(pytest.param(s, marks=pytest.mark.slow) for s in list(DEPTHS)[1:])],
)
def test_every_solver_equals_the_oracle(solver, x64):
    (prompt, kept), model = case(), build(solver)
    outs = [icl.predict(model, prompt, fast=False)]
    outs += [icl.encode(model, prompt).predict(prompt.query)] if model.shared else []
    for out in outs:
        close(moments(out), oracles.noisy_gp(oracles.rbf(0.8), *kept), 1e-8)
        assert out.ok.all()
        assert max(out.diagnostics.error_bound.max(), out.diagnostics.variance_bound.max()) < 1e-6


def test_inducing_points_equal_the_oracle(x64):
    prompt, (noises, x, y, query) = case()
    wanted = oracles.inducing_gp(oracles.rbf(0.8), noises, x[:4], x, y, query)[0]
    model = icl.construct.inducing_gp(RBF(0.8), NOISES, x[:4])
    for out in (
        icl.predict(model, prompt, fast=False),
        icl.encode(model, prompt).predict(query),
        icl.reference.inducing_gp(RBF(0.8), NOISES, x[:4], prompt),
    ):
        close(moments(out), wanted, 1e-9)
        assert (out.diagnostics.error_bound < 1e-9).all()


@pytest.mark.slow
def test_a_causal_model_predicts_each_point_from_those_before(x64):
    prompt, (noises, x, y, _) = case()
    found = moments(icl.predict_prefixes(build("gram_schmidt"), prompt))[:, KEPT]
    for j in (1, 4, 8):
        wanted = oracles.noisy_gp(oracles.rbf(0.8), noises[:j], x[:j], y[:j], x[j : j + 1])
        close(found[:, j : j + 1], wanted, 1e-8)


@pytest.mark.slow
def test_the_gradient_in_each_noise(x64):
    prompt, (noises, *rest) = case()
    found = jax.jit(
        jax.grad(lambda s: moments(icl.predict(build("newton_schulz", s), prompt)).sum())
    )
    steps = 1e-6 * np.eye(len(noises))
    low, high = (
        np.array([oracles.noisy_gp(oracles.rbf(0.8), noises + s, *rest).sum() for s in each])
        for each in (-steps, steps)
    )
    close(found(NOISES)[KEPT], (high - low) / 2e-6, 1e-6)


def test_the_context_must_have_a_row_for_each_noise():
    model, (prompt, _) = icl.construct.inducing_gp(RBF(0.8), NOISES, [[0, 1]]), case()
    with pytest.raises(ValueError, match=r"12 points, so it cannot take a context of 11 rows"):
        icl.predict(model, helpers.prompt(11))
    with pytest.raises(ValueError, match="cannot take more"):
        jax.eval_shape(lambda: icl.encode(model, prompt).extend(prompt))
    with pytest.raises(ValueError, match="leave attention at its default"):
        icl.construct.gp(RBF(), NOISES, 2, 8, attention="softmax")
    with pytest.raises(ValueError, match="noise must be positive"):
        icl.construct.gp(RBF(), [0.1, 0.0], 2, 8)
