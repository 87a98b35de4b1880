"""A construction's error bound holds in raw units."""

import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from designs import DESIGNS, design, trend, unpadded

import icljax as icl
from icljax.kernels import RBF, Linear

SOLVERS = {
    "gd": {},
    "whitening": {"solver": "whitening"},
    "cg": {"solver": "cg"},
    "newton_schulz": {"solver": "newton_schulz", "ridge": 1e-9},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in SOLVERS), ("gd", "float64")],
    indirect=["dtype"],
)
def test_every_least_squares_bound_holds(name, dtype):
    model, finite = icl.construct.least_squares(4, 40, **SOLVERS[name], dtype=dtype), []
    for seed in range(36):
        prompt = design(DESIGNS[seed % 6], seed, dtype, orders=3)
        unit = 2 ** np.ceil(np.log2(np.abs(prompt.x).max()))  # so that the solver is stable
        prompt = prompt.replace(x=prompt.x / float(unit), query=prompt.query / float(unit))
        out = icl.predict(model, prompt)
        error = np.abs(out.mean - oracles.exact_ridge(model.target.ridge, *unpadded(prompt)))
        assert (error <= out.diagnostics.error_bound).all()
        finite += list(out.diagnostics.error_bound <= 2 * error + 1e-2 * (1 + np.abs(out.mean)))
    assert np.mean(finite) > 0.8


@pytest.mark.parametrize("solver", ["gd", "whitening"])
def test_the_bound_sees_a_small_column_with_a_large_weight(solver):
    x = np.random.default_rng(0).normal(size=(36, 3))
    y, x = x.sum(1), x * [1, 1, 1e-6]
    model = icl.construct.least_squares(3, 40, solver=solver)
    out = icl.predict(model, icl.Prompt(x[:32], y[:32], x[32:]))
    np.testing.assert_allclose(out.diagnostics.error_bound, np.abs(out.mean - y[32:]), atol=1e-4)
    assert out.diagnostics.error_bound.max() > 0.1


@pytest.mark.parametrize(
    ("solver", "attention"),
    [
        ("chebyshev", "normalized"),
        ("chebyshev", "softmax"),
        ("chebyshev", "kernel"),
        ("chebyshev", "linear"),
        ("momentum", "normalized"),
        ("richardson", "kernel"),
        ("cg", "kernel"),
        ("cg", "normalized"),
    ],
)
def test_every_gp_bound_holds(solver, attention, x64):
    """In float32, where rounding is most of the error."""
    tight = 0
    for seed in range(24):
        offset, unit, noise = (
            [0, 30, 2000][seed // 8],
            10.0 ** (seed % 7 - 3),
            [0.05, 1][seed % 4 // 2],
        )
        kernel, oracle = RBF(1.0, unit), oracles.rbf(1.0, unit)
        linear = Linear(unit**2 / (1 + offset)), oracles.linear(unit**2 / (1 + offset))
        if attention == "linear":
            kernel, oracle = linear
        elif attention == "kernel":
            kernel, oracle = kernel + linear[0], oracles.plus(oracle, linear[1])
        x, y, query = oracles.arrays(prompt := trend(offset, unit, seed, "float32"))
        spectrum = ((noise * unit) ** 2, 1.02 * (np.trace(oracle(x, x)) + (noise * unit) ** 2))
        options = {"spectrum": spectrum} if attention in ("kernel", "linear") else {}
        options = {} if solver == "cg" else options
        options |= {"solver": solver, "attention": attention, "dtype": "float32"}
        out = icl.predict(icl.construct.gp(kernel, noise * unit, 1, 300, 24, **options), prompt)
        mean, variance = oracles.gp(oracle, noise * unit, x, y, query)
        assert (np.abs(out.mean - mean) <= out.diagnostics.error_bound).all()
        assert (np.abs(out.variance - variance) <= out.diagnostics.variance_bound).all()
        tight += np.sum(out.ok & (out.diagnostics.error_bound < 0.1 * unit))
    assert tight >= 16  # of 96, so that a bound which is always huge does not pass


@pytest.mark.parametrize("solver", ["whitening", "chebyshev"])
def test_every_local_bound_holds(solver, x64):
    options = {"solver": solver, "products": "gated", "tolerance": 1e-4, "dtype": "float32"}
    checked = 0
    for seed in range(40):
        rng, width = np.random.default_rng(seed), 10.0 ** (seed % 5 - 2)
        x = 10 ** -rng.uniform(0, 2) * rng.uniform(-1, 1, 28) + 0.3 * (np.arange(28) < 24) * (
            seed % 2
        )
        x, y = width * (x + [0, 2000][seed % 4 // 2]), width * np.sin(3 * x + rng.normal(size=28))
        prompt = icl.Prompt(*(jnp.asarray(a, "float32") for a in (x[:24], y[:24], x[24:])))
        bandwidth = float(np.float32(width))
        model = icl.construct.local_polynomial(1, 2, bandwidth, 24, 100 * width, **options)
        out = icl.predict(model, prompt)
        exact = oracles.local_polynomial(2, bandwidth, *oracles.arrays(prompt))
        error = np.abs(out.mean - np.clip(exact, -100 * width, 100 * width))
        # Chebyshev's steps overflow on a window that is denser than they were built for.
        overflowed = np.isnan(out.mean) & (solver == "chebyshev")
        assert out.diagnostics.diverged[overflowed].all()
        assert (error <= out.diagnostics.error_bound)[~overflowed].all()
        checked += np.sum(out.diagnostics.error_bound < width)
    assert checked > (120 if solver == "whitening" else 40)
