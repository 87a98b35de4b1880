import helpers
import numpy as np
import oracles
import pytest

import icljax as icl
from icljax.construct import least_squares, least_squares_depth

pytestmark = pytest.mark.usefixtures("x64", "strict")
P = np.array([[1.0, 0.3], [0.3, 0.6]])


def conditioned(condition):
    """A prompt whose XᵀX/n has the eigenvalues 1 and 1/condition."""
    x, y, query = oracles.arrays(helpers.prompt())
    left, _, right = np.linalg.svd(x, full_matrices=False)
    return icl.Prompt(left * np.sqrt([12, 12 / condition]) @ right, y, query)


@pytest.mark.parametrize("penalty", [0, 0.2])
@pytest.mark.parametrize("matrix", [None, P], ids=["plain", "preconditioned"])
@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ({"step_size": 0.7}, [(0.7, 0)] * 6),
        ({"solver": "momentum", "step_size": 0.7, "momentum": 0.4}, [(0.7, 0.4)] * 6),
        ({"solver": "chebyshev", "spectrum": (0.1, 2)}, oracles.chebyshev_schedule(0.1, 2, 6)),
    ],
    ids=["gd", "momentum", "chebyshev"],
)
def test_each_layer_is_a_step_of_descent(options, schedule, matrix, penalty):
    x, y, query = oracles.arrays(prompt := helpers.prompt(m=1))
    model = least_squares(2, 6, ridge=penalty, preconditioner=matrix, **options)
    w = [
        *oracles.descent_iterates(x, y, penalty, np.eye(2) if matrix is None else matrix, schedule)
    ]
    helpers.close(icl.trace(model, prompt)["fit"][1:, 0, :, 0], w @ np.vstack([x, query]).T, 1e-10)


def test_each_layer_is_a_newton_schulz_step():
    x, _, query = oracles.arrays(prompt := helpers.prompt(m=1))
    trace = icl.trace(least_squares(2, 5, solver="whitening", spectrum=(0.08, 2)), prompt)
    z, floor = np.vstack([x, query]) / np.sqrt(2), 0.2
    for layer in range(1, 5):
        gain = np.sqrt(3 / (1 + floor + floor**2))
        z = 1.5 * gain * z - 0.5 * gain**3 * z @ z[:-1].T @ z[:-1] / len(x)
        floor = 1.5 * gain * floor - 0.5 * (gain * floor) ** 3
        helpers.close(trace["x"][layer, 0], z, 1e-10)


def test_each_layer_is_a_newton_step():
    x, _, query = oracles.arrays(prompt := helpers.prompt(m=1))
    trace = icl.trace(
        least_squares(2, 5, solver="newton_schulz", ridge=0.1, spectrum=(0.3, 2)), prompt
    )
    hessian, inverse, floor = (x.T @ x / len(x) + 0.1 * np.eye(2)) / 2, np.eye(2), 0.15
    for layer in range(1, 5):
        gain = 2 / (1 + floor)
        inverse = gain * inverse @ (2 * np.eye(2) - gain * hessian @ inverse)
        floor = gain * floor * (2 - gain * floor)
        expected = np.vstack([x, query]) / np.sqrt(2) @ inverse
        helpers.close((trace["x"] + trace["z"])[layer, 0], expected, 1e-10)


@pytest.mark.parametrize(
    ("solver", "rate"), [("gd", 24 / 26), ("momentum", 4 / 6), ("chebyshev", 4 / 6)]
)
def test_the_spectrum_predicts_the_rate(solver, rate):
    prompt, depths = conditioned(25), (30, 50)
    expected = oracles.ridge(0, *oracles.arrays(prompt))
    models = [least_squares(2, depth, solver=solver, spectrum=(0.04, 1)) for depth in depths]
    errors = [np.linalg.norm(icl.predict(model, prompt).mean - expected) for model in models]
    assert np.log(errors[1] / errors[0]) / 20 == pytest.approx(np.log(rate), rel=0.08)


@pytest.mark.parametrize(
    ("solver", "condition", "most"),
    [
        ("gd", 10, 100),
        ("momentum", 100, 120),
        ("chebyshev", 100, 90),
        ("whitening", 1e2, 8),
        ("whitening", 1e8, 17),
        ("newton_schulz", 1e6, 17),
    ],
)
def test_the_depth_function_is_enough_and_small(solver, condition, most):
    prompt, spectrum = conditioned(condition), (1 / condition, 1)
    depth = least_squares_depth(spectrum, 1e-7, solver=solver, derivatives=False)
    x, y, query = oracles.arrays(prompt)
    out = icl.predict(least_squares(2, depth, solver=solver, spectrum=spectrum), prompt)
    helpers.close(out.mean, query @ np.linalg.lstsq(x, y)[0], 1e-6)
    assert depth <= most


@pytest.mark.parametrize(
    ("solver", "penalty"), [("whitening", 0), ("newton_schulz", 0), ("newton_schulz", 0.05)]
)
def test_the_defaults_converge_even_when_underdetermined(solver, penalty, dtype):
    model = least_squares(2, 40, solver=solver, ridge=penalty)
    x, y, query = oracles.arrays(prompt := helpers.prompt(dtype=dtype))
    for n in (1, 12):
        out = icl.predict(model, prompt.replace(mask=np.arange(12) < n))
        expected = oracles.ridge(penalty, x[:n], y[:n], query)
        helpers.close(out.mean, expected, 1e-7 if dtype == np.float64 else 5e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "whitening", "ridge": 0.1}, "solver='newton_schulz'"),
        ({"momentum": 0.5}, "takes no momentum"),
        ({"solver": "chebyshev"}, "need spectrum"),
        ({"preconditioner": [[1, 2], [2, 1]]}, "positive definite"),
        ({"preconditioner": np.eye(3)}, r"shape \(2, 2\)"),
        ({"ridge": -1}, "ridge must be"),
    ],
)
def test_refusals_give_the_reason(options, message):
    with pytest.raises(ValueError, match=message):
        least_squares(2, 4, **options)
