import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse.linalg import cg

import icljax as icl
from icljax import analysis, reference

RBF = icl.kernels.RBF(0.8)
pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def path(solver, steps, prompt, **options):
    return jax.jit(lambda p: analysis.iterates(solver, steps, p, **options))(prompt)


@pytest.mark.parametrize("solver", ["gd", "richardson", "chebyshev", "newton_schulz", "cg"])
def test_every_solver_ends_at_the_exact_estimator(solver):
    prompt, short = helpers.prompt(), helpers.prompt(n=3, dim=5)
    found = path(solver, 600, helpers.padded(prompt), kernel=RBF, noise=0.7)
    helpers.close(found[-1], reference.gp(RBF, 0.7, prompt).mean, 1e-8)
    assert not found[0].any()
    if solver != "richardson":  # whose preconditioner picks another of the exact fits
        helpers.close(path(solver, 2000, short)[-1], reference.least_squares(short).mean, 1e-6)


def test_the_early_steps_are_each_solvers_own():
    prompt = helpers.prompt(dim=5)
    x, y, query = map(np.asarray, (prompt.x, prompt.y, prompt.query))
    a, b = x.T @ x / 12 + 0.1 * np.eye(5), x.T @ y / 12
    helpers.close(path("cg", 2, prompt, ridge=0.1)[2], query @ cg(a, b, maxiter=2)[0], 1e-10)
    # Three Newton–Schulz steps equal eight of gradient descent.
    newton, descent = (path(s, 8, prompt, ridge=0.1) for s in ("newton_schulz", "gd"))
    helpers.close(newton[3], descent[8], 1e-10)
    model = icl.construct.least_squares(5, 4, solver="chebyshev", ridge=0.1, spectrum=(0.1, 1))
    found = path("chebyshev", 4, prompt, ridge=0.1, spectrum=(0.1, 1))
    helpers.close(found[4], icl.predict(model, prompt).mean, 1e-10)
    model = icl.construct.least_squares(5, 4, spectrum=(0.1, 2))
    helpers.close(
        path("gd", 4, prompt, spectrum=(0.1, 2))[4], icl.predict(model, prompt).mean, 1e-10
    )


@pytest.mark.parametrize(("built", "solver"), [("richardson", "gd"), ("momentum", "chebyshev")])
def test_the_iterates_of_a_gp_construction(built, solver):
    prompt, spectrum = helpers.prompt(), (0.25, 13)
    model = icl.construct.gp(RBF, 0.5, 2, 6, attention="kernel", solver=built, spectrum=spectrum)
    found = path(solver, 5, prompt, kernel=RBF, noise=0.5, spectrum=spectrum)
    helpers.close(found[5], icl.predict(model, prompt).mean, 1e-10)


def raw_designs():
    rng, year, t = np.random.default_rng(0), np.arange(2001.0, 2021), np.arange(0.0, 3600, 60)
    x, small = rng.normal(size=(23, 3)), np.array([1, 1, 1e-6])

    def line(x, y, query):
        return *(np.column_stack([0 * a + 1, a]) for a in (x, np.array(query))), y

    return {
        "year": ("float32", *line(year, 5 + 2 * (year - 2001), [2001, 2020, 2030]), [5, 43, 63]),
        "time": ("float64", *line(1.7e9 + t, t / 60, [1.7e9, 1.7e9 + 3600]), [0, 60]),
        "small": ("float32", x[3:] * small, x[:3] * small, x[3:].sum(1), x[:3].sum(1)),
        "tiny": ("float32", 1e-12 * x[3:], 1e-12 * x[:3], x[3:].sum(1), x[:3].sum(1)),
    }


@pytest.mark.parametrize("solver", ["newton_schulz", "cg"])
@pytest.mark.parametrize("name", raw_designs())
def test_no_solver_stops_early_because_of_units(name, solver):
    dtype, x, query, y, expected = raw_designs()[name]
    prompt = icl.Prompt(*(jnp.asarray(a, dtype) for a in (x, y, query)))
    helpers.close(path(solver, 150, prompt)[-1], np.array(expected), 2e-3)


@pytest.mark.parametrize("solver", ["newton_schulz", "cg"])
def test_a_solver_that_runs_out_of_digits_gives_nan(solver):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 12, 6))
    y = np.float32(x.sum(axis=2) + rng.normal(size=(60, 12)))
    x[..., 0], x[..., 1] = 1, x[..., 1] + np.geomspace(1, 2e4, 60)[:, None]
    x = np.float32(x)
    found = jax.vmap(lambda x, y: path(solver, 100, icl.Prompt(x, y, x))[-1])(x, y)
    basis = np.linalg.qr(np.float64(x))[0]
    errors = np.abs(found - np.einsum("tnd,tkd,tk->tn", basis, basis, y)).max(axis=1)
    assert (errors[:25] < 1e-2).all()
    assert np.isnan(errors).any()
    assert np.nanmax(errors) < 0.1


def test_richardsons_first_step_divides_by_the_rows_absolute_sums():
    prompt = helpers.prompt(dim=5)
    x, y, query = map(np.asarray, (prompt.x, prompt.y, prompt.query))
    expected = query @ (x.T @ y / np.abs(x.T @ x).sum(axis=1))
    helpers.close(path("richardson", 1, prompt)[1], expected, 1e-10)
