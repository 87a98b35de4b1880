"""A user's target gives bounds and flags, as ours do."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest
from parts import descent
from sklearn.linear_model import Lasso

import icljax as icl

SMALL = {"batch_size": 4, "context": 8, "queries": 4, "devices": jax.devices()[:1]}


def test_a_function_as_the_target_gives_bounds_and_flags(x64):
    x, y, query = oracles.arrays(prompt := helpers.prompt(20, dim=4))
    exact = Lasso(0.05, fit_intercept=False, tol=1e-14).fit(x, y).predict(query)
    for steps, least, most in [(3, 1e-2, 2), (600, 0, 1e-8)]:
        out = icl.predict(parts.lasso(0.1, 4, steps), helpers.padded(prompt))
        error = np.abs(out.mean - exact)
        np.testing.assert_allclose(out.diagnostics.error_bound, error, atol=1e-10)
        assert least <= error.max() < most
        assert out.ok.all()
    wild = parts.lasso(0.1, 4, 20, step_size=20.0)
    assert icl.predict(wild, prompt).diagnostics.diverged.all()
    assert not icl.predict(wild.replace(target=None), prompt).ok.any()
    unsure = wild.replace(target=functools.partial(icl.reference.gp, icl.kernels.RBF(99.0), 0.0))
    out = icl.predict(unsure, prompt)
    assert np.isinf(out.diagnostics.error_bound).all()
    assert not out.ok.any()


def test_a_target_keeps_its_own_tied_weights():
    teacher, prompt = descent(1.0), icl.Prompt([1, -1], [2, -2], [1])
    out = icl.predict(descent(0.5, target=functools.partial(icl.predict, teacher)), prompt)
    helpers.close(out.diagnostics.error_bound, 0.25, 1e-5)


class Residual(icl.model.Target):
    limit: float

    def diagnose(self, prompt, context, query, readout):
        residual = jnp.abs(prompt.y - context["fit"][:, 0]).max()
        return icl.Diagnostics(residual=residual, out_of_range=readout[0] > self.limit)

    def unstable(self, prompt, run):
        return jnp.abs(run(prompt.x[:, 0])["fit"]).max() > 2 * jnp.abs(prompt.x).max()


@pytest.mark.parametrize("shared", [False, True])
def test_a_target_of_ones_own_sees_inside(shared):
    model, prompt = (
        descent(0.5, target=Residual(3.0), shared=shared),
        icl.Prompt([1, -1], [2, -2], [1, 2]),
    )
    found = [icl.predict(model, prompt, fast=fast) for fast in (True, False)]
    for out in found + ([icl.encode(model, prompt).predict(prompt.query)] if shared else []):
        helpers.close(out.diagnostics.residual, 0.25, 1e-6)
        assert out.ok.tolist() == [True, False]
    assert icl.predict(
        model.with_tied(eta=3.0), prompt.replace(y=[0, 0])
    ).diagnostics.diverged.all()


@pytest.mark.parametrize(
    ("options", "relative"),
    [
        ({}, False),
        ({"constructed": True}, True),
        ({"target": icl.reference.least_squares}, True),
        ({"target": icl.reference.least_squares, "constructed": False}, False),
    ],
)
def test_a_construction_gets_the_optimiser_for_constructions(options, relative):
    run = icl.pretrain(helpers.KEY, descent(1e-3, **options), icl.priors.Linear(1), 1, **SMALL)
    moved = run.model.tied["eta"] / 1e-3 - 1
    assert moved == pytest.approx(3e-3, rel=0.01) if relative else moved > 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: descent(0.5, target=Residual), "instance of icljax.model.Target"),
        (lambda: descent(0.5, target="lasso"), "target must be the function"),
    ],
)
def test_mistakes_in_a_target_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
