"""In raw units, an exact estimator is right, or it says that it may not be."""

import helpers
import jax
import numpy as np
import oracles
import pytest
from designs import DESIGNS, design, trend, unpadded
from scipy import linalg

import icljax as icl
from icljax.kernels import RBF, Linear, Matern
from icljax.reference import least_squares

YEARS = np.c_[np.ones(20), np.arange(2001, 2021)]


@pytest.mark.parametrize("penalty", [0, 1e-12])
def test_an_intercept_and_a_calendar_year(penalty):
    prompt = icl.Prompt(YEARS, 5 + 2 * np.arange(20), [[1, 2001], [1, 2020], [1, 2030]])
    out = icl.reference.ridge(penalty, prompt)
    np.testing.assert_allclose(out.mean, [5, 43, 63], atol=2e-3)
    assert out.ok.all()


def test_an_intercept_and_a_timestamp(x64):
    t = np.arange(0, 3600, 60)
    out = least_squares(icl.Prompt(np.c_[t**0, 1.7e9 + t], t / 60, [[1, 1.7e9], [1, 1.7e9 + 3600]]))
    np.testing.assert_allclose(out.mean, [0, 60], atol=1e-6)
    assert out.ok.all()


@pytest.mark.parametrize("kind", DESIGNS)
def test_ridge_is_within_its_bound_and_flags_only_nearly_dependent_columns(kind, dtype):
    relative, ok = [], []
    for seed in range(25):
        prompt, penalty = design(kind, seed, dtype), dtype.type([0, 0, 1e-12, 1e-4, 1][seed % 5])
        out, (x, y, query) = icl.reference.ridge(penalty, prompt), unpadded(prompt)
        exact = oracles.exact_ridge(penalty, x, y, query)
        error = np.abs(out.mean - exact)
        assert (error <= out.diagnostics.error_bound).all()
        relative += list(error / (np.abs(y).max() + np.abs(exact)))
        # Where columns are dependent to rounding, the shortest solution is not the exact one.
        ok += list(out.ok & (np.isfinite(out.diagnostics.error_bound) | (kind != "near")))
    assert np.mean(ok) >= (0.75 if kind in ("offset", "near", "powers") else 1)
    assert np.max(np.array(relative)[ok]) <= 2e-3


def test_digits_that_run_out_are_flagged(x64):
    i = np.arange(20.0)
    for dtype, offset, degree in [("f4", 2**22, 1), ("f4", 2001, 3), ("f8", 1.7e9, 2)]:
        x = ((offset + i)[:, None] ** np.arange(degree + 1)).astype(dtype)
        out = least_squares(icl.Prompt(x, ((i - 9.5) ** degree).astype(dtype), x[:2]))
        assert out.diagnostics.diverged.all()


@pytest.mark.parametrize(("start", "step"), [(20240102, 2), (1e7, 1), (1.7e9, 128)])
def test_a_column_that_varies_in_its_last_digits_is_flagged(start, step):
    x = np.c_[np.ones(4), start + step * np.arange(4)]
    out = least_squares(icl.Prompt(x, [2, 4, 6, 8], x[:1]))
    assert out.diagnostics.diverged[0]
    assert np.isinf(out.diagnostics.error_bound[0])


def test_dummies_beside_an_intercept_and_a_year_are_not_flagged():
    t = np.arange(62)
    x = np.c_[t**0, np.eye(3)[t % 3], 2000 + t % 4]
    y = t % 3 + 0.5 * (t % 4) + np.sin(t**2)
    out = least_squares(icl.Prompt(x[2:], y[2:], x[:2]))
    error = np.abs(out.mean - oracles.exact_ridge(0, x[2:], y[2:], x[:2]))
    assert (error <= out.diagnostics.error_bound).all()
    assert (out.diagnostics.error_bound < 0.02).all()
    assert out.ok.all()


@pytest.mark.parametrize("width", [1, 100])
@pytest.mark.parametrize(("kind", "degree"), [("float32", 8), ("float64", 20)])
def test_polynomials_are_as_accurate_as_by_a_scaled_qr(kind, degree, width, x64):
    t = np.r_[np.linspace(0, 1, 60), np.linspace(0.01, 0.99, 40)]
    x, y = ((width * t)[:, None] ** np.arange(degree + 1)).astype(kind), np.sin(6 * t).astype(kind)
    exact = np.polynomial.Chebyshev.fit(t[:60], y[:60].astype(float), degree)(t[60:])
    q, r = linalg.qr((scaled := x / x.max(0))[:60], mode="economic")
    peer = np.abs(scaled[60:] @ linalg.solve_triangular(r, y[:60] @ q) - exact).max()
    out = least_squares(icl.Prompt(x[:60], y[:60], x[60:]))
    assert np.abs(out.mean - exact).max() < 3 * max(peer, 10 * np.finfo(kind).eps)
    assert out.ok.all()


def test_columns_that_are_collinear_to_rounding_give_the_shortest_solution():
    x, y, query = (a.astype("f") for a in oracles.arrays(helpers.prompt(200, dim=4)))
    x[:, 0], x[:, 3] = 1, np.float32(1.8) * x[:, 1] + np.float32(32)
    out = least_squares(icl.Prompt(x, y, query))
    helpers.close(out.mean, query @ np.linalg.lstsq(x.astype(float), y, rcond=1e-6)[0], 1e-4)
    assert out.ok.all()


def test_ridge_has_derivatives_at_any_rank(x64):
    x, y, query = oracles.arrays(helpers.prompt(9, dim=3))

    def mean(t, x, penalty, mask):
        return icl.reference.ridge(penalty, icl.Prompt(x + t * dx, y + t * dy, query, mask)).mean

    dx, dy, _ = oracles.arrays(helpers.prompt(9, dim=3, seed=1))
    slope = jax.jit(jax.jacrev(mean))
    for n, penalty, zeros in (9, 0.0, 0), (2, 0.0, 0), (9, 0.3, 1):
        at = x * (np.arange(3) >= zeros)
        low, high = (
            oracles.ridge(penalty, (at + t * dx)[:n], (y + t * dy)[:n], query)
            for t in (-1e-6, 1e-6)
        )
        helpers.close(slope(0.0, at, penalty, np.arange(9) < n), (high - low) / 2e-6, 1e-6)


def test_the_lasso_flags_a_column_whose_offset_swamps_it():
    def fit(offset):
        x = np.c_[np.ones(20), offset + np.arange(20)]
        return icl.reference.lasso(1e-12, icl.Prompt(x, 5 + 2 * np.arange(20), x[:1]))

    assert [fit(offset).ok[0] for offset in (20, 2001, 2e6)] == [True, False, False]
    assert abs(fit(20).mean[0] - 5) < 0.01


def test_the_lasso_and_the_nearest_neighbours_in_awkward_units():
    x, y, query = oracles.arrays(helpers.prompt(30))
    units = np.array([1e3, 1e-2])
    out = icl.reference.lasso(1e-4, icl.Prompt(x * units, y, query * units))
    signs = np.sign(np.linalg.lstsq(x, y)[0])
    w = np.linalg.solve(x.T @ x / 30, y @ x / 30 - 0.5e-4 * signs / units)
    helpers.close(out.mean, query @ w, 1e-5)
    assert out.ok.all()
    for unit in (1e-25, 1e25):
        prompt = icl.Prompt(unit * np.array([0, 1, 5]), [2, 4, 9], [4 * unit])
        assert icl.reference.nearest_neighbors(1, prompt).mean == 9


@pytest.mark.parametrize("offset", [0, 100, 2000])
def test_a_float32_gp_with_a_linear_term_far_from_zero(offset):
    x, y, query = oracles.arrays(prompt := trend(offset, 1, 0, "float32"))
    oracle = oracles.plus(oracles.matern(1.5), oracles.linear(0.75))
    kernel = Linear(0.25) + (Matern(1.5) + Linear(0.5))
    out = icl.reference.gp(kernel, 0.1, helpers.padded(prompt))
    np.testing.assert_allclose(
        helpers.moments(out), oracles.gp(oracle, 0.1, x, y, query), rtol=1e-3
    )
    assert out.ok.all()
    gram = oracle(x, x) + 0.01 * np.eye(24)
    evidence = -(y @ np.linalg.solve(gram, y) + np.linalg.slogdet(2 * np.pi * gram)[1]) / 2
    helpers.close(icl.reference.gp_log_marginal_likelihood(kernel, 0.1, prompt), evidence, 1e-4)


def test_a_float32_gp_on_labels_with_an_offset_is_flagged():
    x = np.linspace(0, 5, 200)
    assert icl.reference.gp(RBF(), 0.03, icl.Prompt(x, np.sin(x) + 10, [1.3])).ok[0]
    assert not icl.reference.gp(RBF(), 0.03, icl.Prompt(x, np.float32(np.sin(x) + 1e5), [1.3])).ok[
        0
    ]


def test_a_float32_linear_gp_on_one_far_point():
    x, y, query = np.array([[1000.0, 3]]), np.array([5.0]), np.array([[1000.0, 3]])
    out = icl.reference.gp(Linear(), 0.1, icl.Prompt(x, y, query))
    np.testing.assert_allclose(
        helpers.moments(out), oracles.gp(oracles.linear(), 0.1, x, y, query), 1e-3
    )


def test_a_float32_gp_is_flagged_at_small_noise_and_right_above_it():
    # The flag comes on between these two ranges.
    for seed, noise in enumerate(np.r_[np.geomspace(1e-3, 3e-3, 12), np.geomspace(6e-3, 3e-2, 20)]):
        prompt = trend(0, 1, 6 * seed, "float32")
        out = icl.reference.gp(RBF(), noise, prompt)
        assert (out.ok == (noise > 5e-3)).all()
        if noise > 5e-3:
            variance = oracles.gp(oracles.rbf(), noise, *oracles.arrays(prompt))[1]
            np.testing.assert_allclose(out.variance, variance, rtol=0.02)
