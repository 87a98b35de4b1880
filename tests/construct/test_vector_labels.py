"""Constructions with several outputs, against the exact estimators and against one output."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest
from helpers import close, moments

import icljax as icl
from icljax.construct import solvers
from icljax.kernels import RBF, Linear

pytestmark = pytest.mark.usefixtures("strict")
slow = pytest.mark.slow
UNITS = np.array([1, 1e-4, 1e6])


def raw(dtype=None):
    """Three outputs in very different units, with as many points and queries."""
    prompt = helpers.vectors(n=3, dtype=dtype)
    return prompt.replace(y=np.asarray(prompt.y) * UNITS[None].astype(prompt.dtype))


def gp(solver, depth, outputs=3, kernel=None, **options):
    kernel = kernel or RBF()
    return icl.construct.gp(kernel, 0.5, 2, depth, 3, solver=solver, outputs=outputs, **options)


def least_squares(solver, depth, outputs=3, **options):
    return icl.construct.least_squares(2, depth, solver=solver, outputs=outputs, **options)


@pytest.mark.parametrize(
    ("solver", "depth", "options"),
    [
        ("chebyshev", 30, {"attention": "softmax"}),
        ("richardson", 300, {}),
        ("newton_schulz", 9, {}),
        ("cg", 15, {}),
        ("damped", 200, {}),
        pytest.param("momentum", 50, {}, marks=slow),
    ],
)
def test_each_output_is_the_exact_gp_within_its_own_bound(solver, depth, options, x64):
    x, y, query = oracles.arrays(prompt := raw())
    out = icl.predict(gp(solver, depth, **options), helpers.padded(prompt))
    mean, variance = np.stack([oracles.gp(oracles.rbf(), 0.5, x, t, query) for t in y.T], -1)
    bounds = out.diagnostics
    assert out.ok.shape == (3, 3)
    assert out.ok.all()
    assert (np.abs(out.mean - mean) <= bounds.error_bound).all()
    assert (np.asarray(bounds.error_bound) < 1e-6 * UNITS).all()
    assert (np.abs(out.variance - variance) <= bounds.variance_bound).all()
    assert bounds.variance_bound.max() < 1e-6


@pytest.mark.parametrize(
    ("solver", "depth", "options"),
    [
        ("momentum", 400, {"ridge": 0.1, "preconditioner": [[1, 0.2], [0.2, 0.7]]}),
        ("newton_schulz", 14, {"ridge": 0.1}),
        ("cg", 12, {"ridge": 0.1}),
        pytest.param("whitening", 14, {}, marks=slow),
    ],
)
def test_each_output_is_the_exact_ridge_within_its_own_bound(solver, depth, options, x64):
    x, y, query = oracles.arrays(prompt := raw())
    out = icl.predict(least_squares(solver, depth, **options), helpers.padded(prompt))
    mean = query @ np.linalg.solve(x.T @ x + 3 * options.get("ridge", 0) * np.eye(2), x.T @ y)
    assert out.ok.all()
    assert (np.abs(out.mean - mean) <= out.diagnostics.error_bound).all()
    assert (np.asarray(out.diagnostics.error_bound) < 1e-6 * UNITS).all()


def test_an_unconverged_output_has_what_it_would_alone():
    """In float32. Conjugate gradients take a different step for each output."""
    prompt = raw()
    out = icl.predict(gp("cg", 6), prompt.replace(y=prompt.y.at[1, 0].set(np.nan)))
    assert out.ok.tolist() == [[False, True, True]] * 3
    for j in (1, 2):
        alone = icl.predict(gp("cg", 6, outputs=1), prompt.replace(y=prompt.y[:, j]))
        for a, b in zip(*map(jax.tree.leaves, (out, alone)), strict=True):
            np.testing.assert_allclose(a[:, j], b, rtol=1e-3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: gp("richardson", 300, step_size=2.2),
        pytest.param(lambda: least_squares("gd", 400, ridge=0.1, step_size=30), marks=slow),
    ],
)
def test_a_step_that_is_too_long_is_flagged_even_where_the_labels_are_zero(build, x64):
    prompt = raw()
    out = icl.predict(build(), helpers.padded(prompt.replace(y=prompt.y.at[:, 0].set(0))))
    assert out.diagnostics.diverged.all()


@slow
@pytest.mark.parametrize(
    ("build", "exact"),
    [
        (
            lambda: gp("cg", 12, kernel=Linear()),
            lambda prompt: icl.reference.gp(Linear(), 0.5, prompt),
        ),
        (lambda: least_squares("cg", 12, ridge=0.1), lambda p: icl.reference.ridge(0.1, p)),
    ],
    ids=["gp", "least_squares"],
)
def test_conjugate_gradients_have_the_exact_derivatives(build, exact, x64):
    """The eigenvalues repeat and one output is 0, so the steps' own derivatives would be wrong."""
    x, y = jnp.array([[1.0, 0], [0, 1], [0, 0]]), helpers.vectors(n=3).y.at[:, 1].set(0)

    def slopes(model):
        def means(x, y):
            return icl.predict(model, icl.Prompt(x, y, [0.3, 0.7])).mean

        return jax.jit(jax.jacrev(means, (0, 1)))(x, y)

    close(slopes(build()), slopes(exact), 1e-8)


@slow
def test_a_model_can_be_binned_freed_and_untied(x64):
    model, prompt = gp("newton_schulz", 9), helpers.vectors(n=3)
    wanted = moments(icl.predict(model, prompt))
    for changed in (icl.construct.learnable(model), icl.untie(model)):
        close(moments(icl.predict(changed, prompt, fast=False)), wanted, 1e-9)
    out = icl.predict(icl.construct.binned(model, np.linspace(-9, 9, 400)), prompt)
    close(moments(out), wanted, 1e-3)
    assert out.ok.all()


class Narrow(solvers.GPSolver):
    """Its iterate for the labels has one column, however many outputs there are."""

    def build(self, problem, depth):
        r = problem.registers("a", "variance")
        step = icl.model.Block(problem.summed(r, r.y, None, r.a))
        return problem.model(r, [step], icl.model.concat(r.a, r.variance))


class Scalar(solvers.LinearSolver):
    def build(self, problem, depth):
        return parts.descent(0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gp(Narrow(), 4), "Narrow does not take outputs=3"),
        (lambda: least_squares(Scalar(), 4), "Scalar does not take outputs=3"),
        (lambda: least_squares("gd", 4, outputs=0), "outputs must be an integer"),
        (lambda: icl.predict(gp("cg", 6, outputs=1), raw()), "built with outputs=1"),
        (lambda: icl.predict(gp("cg", 6), helpers.prompt(n=3)), "built with outputs=3"),
        (lambda: icl.construct.from_prior(icl.priors.Linear(2, 0.1, outputs=3), 8), "one output"),
    ],
)
def test_what_cannot_take_the_outputs_says_so(make, message):
    with pytest.raises(ValueError, match=message):
        make()
