import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.test_util import check_grads

import icljax as icl
from icljax import reference
from icljax.reference import local_polynomial

pytestmark = pytest.mark.usefixtures("strict")
ROOTS = {
    "pyramid": None,
    "gaussian": lambda r: np.exp(-(r**2) / 4),
    "epanechnikov": lambda r: np.maximum(1 - r**2, 0) ** 0.5,
    "tricube": lambda r: np.maximum(1 - r**3, 0) ** 1.5,
    "uniform": lambda r: 1.0 * (r <= 1),
}


@pytest.mark.parametrize(
    ("kernel", "degree", "ridge"),
    [
        ("pyramid", 3, None),
        ("gaussian", 2, 0.3),
        ("epanechnikov", 0, None),
        ("tricube", 1, [0, 1, 2]),
        ("uniform", 1, None),
    ],
)
def test_against_weighted_least_squares(kernel, degree, ridge, dtype):
    prompt, bandwidth = helpers.prompt(200, dtype=dtype), np.array([1.2, 1.5])
    out = local_polynomial(degree, bandwidth, helpers.padded(prompt), kernel=kernel, ridge=ridge)
    expected = oracles.local_polynomial(
        degree, bandwidth, *oracles.arrays(prompt), ROOTS[kernel], ridge or 0
    )
    helpers.close(out.mean, expected, helpers.tolerance(dtype))
    assert out.ok.all()
    assert out.mean.dtype == dtype


def test_derivatives_of_a_polynomial(x64):
    x = np.asarray(helpers.prompt(40).x)
    prompt = icl.Prompt(x, x[:, 0] ** 2 * x[:, 1] + 3 * x[:, 1], [0.5, 0.2])
    for orders, expected in [((1, 0), 0.2), ((0, 1), 3.25), ((2, 1), 2)]:
        helpers.close(local_polynomial(3, [2, 3], prompt, derivative=orders).mean, expected, 1e-9)


def test_gradients_in_the_data_the_bandwidth_and_the_ridge(x64):
    prompt = helpers.prompt()

    @jax.jit
    def fit(x, y, query, bandwidth, ridge):
        return local_polynomial(
            1, bandwidth, helpers.padded(icl.Prompt(x, y, query)), ridge=ridge
        ).mean

    check_grads(fit, (prompt.x, prompt.y, prompt.query, 2.0, 0.1), 1, eps=1e-6)


def test_empty_and_thin_windows_are_flagged_and_finite():
    prompt = icl.Prompt([0, 0.1, 0.2, 5, 5], [1, 2, 3, 4, 6], [0.15, 1e6, 5.1, np.nan])
    out = local_polynomial(1, 0.5, prompt)
    assert np.array_equal([out.ok, out.diagnostics.empty, out.diagnostics.thin], np.eye(3, 4))
    helpers.close(out.mean[::2], np.array([2.5, 5]), 1e-5)
    assert helpers.finite(jax.grad(lambda h: local_polynomial(1, h, prompt).mean[:3].sum())(0.5))


def test_memory_is_bounded_for_many_queries():
    def gradient(x, query):
        return jax.grad(lambda h: local_polynomial(2, h, icl.Prompt(x, x[:, 0], query)).mean.sum())(
            1.0
        )

    shapes = (jax.ShapeDtypeStruct((size, 2), jnp.float32) for size in (10_000, 100_000))
    assert jax.jit(gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2e9


@pytest.mark.parametrize("folds", [None, 3])
def test_cross_validation(folds, x64):
    x, y, _ = oracles.arrays(prompt := helpers.prompt())
    fold, candidates = np.arange(12) % (folds or 12), [0.3, 0.6, 5.0]

    def error(h):
        fits = [
            oracles.local_polynomial(1, h, x[fold != k], y[fold != k], [p], ROOTS["gaussian"])[0]
            for p, k in zip(x, fold, strict=True)
        ]
        return np.mean((fits - y) ** 2)

    given = {"prompt": helpers.padded(prompt), "kernel": "gaussian", "folds": folds}
    helpers.close(reference.cross_validation_error(1, 0.6, **given), error(0.6), 1e-10)
    assert reference.cross_validated_bandwidth(1, candidates, **given) == min(candidates, key=error)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": "rbf"}, "kernel must be one of"),
        ({"derivative": (1, 1)}, "sum to at most degree=1"),
        ({"ridge": [1, 2]}, "one number or 3"),
        ({"bandwidth": [1, 2, 3]}, "one per dimension"),
        ({"degree": 10**4}, "needs about"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        local_polynomial(**{"degree": 1, "bandwidth": 1, "prompt": helpers.prompt()} | change)
