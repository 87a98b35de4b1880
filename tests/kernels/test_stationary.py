import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.test_util import check_grads

from icljax import Prompt
from icljax.kernels import RBF, Linear, Matern
from icljax.reference import gp_log_marginal_likelihood, single_index

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.parametrize("dim", [2, 40])
def test_values(dim, dtype):
    prompt, scales = helpers.prompt(dim=dim, dtype=dtype), np.linspace(0.5, 2, dim)
    x, _, query = oracles.arrays(prompt)
    for kernel, oracle in [
        (RBF(scales, 1.5), oracles.rbf(scales, 1.5)),
        *((Matern(nu, scales, 1.5), oracles.matern(nu, scales, 1.5)) for nu in (0.5, 1.5, 2.5)),
        (RBF() + Linear(scales), lambda a, b: oracles.rbf()(a, b) + oracles.linear(scales)(a, b)),
    ]:
        found = jax.jit(lambda k, p: (k(p.x, p.query), k.diagonal(p.x)))(kernel, prompt)
        helpers.close(found, (oracle(x, query), np.diag(oracle(x, x))), helpers.tolerance(dtype))
        assert found[0].dtype == dtype


def test_matern_uses_the_euclidean_distance():
    assert Matern(2.5)([[1, 1]], [[2, 2]])[0, 0] == pytest.approx(0.3172834, abs=1e-6)


@pytest.mark.parametrize("nu", [1.5, 2.5])
def test_matern_is_differentiable_where_points_touch(nu, x64):
    x = jnp.array([[0.3, 0.1], [1.0, -1.0]])
    check_grads(jax.jit(lambda a, s: Matern(nu, s)(a, x)), (x, 0.7), 1, atol=1e-6, rtol=1e-6)


def test_the_many_dimensional_derivative(x64):
    prompt = helpers.prompt(dim=6)
    function = jax.jit(lambda a, b, scale: RBF(scale)(a, b))
    check_grads(function, (prompt.x, prompt.query, jnp.linspace(0.5, 2, 6)), 2)


def test_points_far_from_the_origin_keep_their_distances():
    x = np.linspace(0, 1, 513, dtype=np.float32)
    helpers.close(RBF()(x + 500), RBF()(x), 1e-6)


@pytest.mark.parametrize("origin", [1.7e9, -1.7e9, 2**60])
def test_timestamps_keep_their_distances_in_float32(origin):
    times = origin + np.array([0, 30, 60])
    helpers.close(RBF(30)(times[:1], times.tolist()), np.exp([[0, -0.5, -2]]), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBF(0), "lengthscale must be positive"),
        (lambda: RBF(amplitude=np.nan), "amplitude must be positive"),
        (lambda: Matern(2), "nu must be one of"),
        (lambda: Linear(-1), "variance must be"),
        (lambda: RBF([1, 2, 3])(np.ones((4, 2))), "have 2 dimension"),
        (lambda: RBF()(np.ones((4, 2)), np.ones((4, 3))), "differ in dimension"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_rbfs_derivatives_keep_their_digits_across_a_gap_of_many_lengthscales():
    x = np.random.default_rng(0).normal(size=(2, 10, 6)).astype("float32")
    x[1, :5, 0] += 5000

    def total(scale, x):
        return RBF(scale)(x).sum()

    found = jax.vmap(jax.grad(total), (None, 0))(np.ones(6, "float32"), x)
    squares = (x[:, :, None].astype(float) - x[:, None]) ** 2
    expected = (np.exp(-squares.sum(-1, keepdims=True) / 2) * squares).sum((1, 2))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_the_evidence_has_a_slope_in_many_dimensions(x64):
    """It takes no queries, and an RBF's derivative in over four dimensions is centred on them."""
    x, y, _ = oracles.arrays(prompt := helpers.prompt(6, dim=5))
    found = jax.grad(lambda s: gp_log_marginal_likelihood(RBF(s), 0.2, prompt))(1.5)
    high, low = (oracles.gp_evidence(oracles.rbf(1.5 + h), 0.2, x, y) for h in (1e-6, -1e-6))
    helpers.close(found, (high - low) / 2e-6, 1e-6)


@pytest.mark.slow
def test_matern_is_right_where_a_gap_of_zero_is_rounded_in_two_ways():
    """In this program XLA computes a·s − b·s twice, and rounds the product in only one of them."""
    rng = np.random.default_rng(0)
    x, y, query = (np.float32(rng.normal(size=shape)) for shape in ((4, 2), (4,), (2, 2)))

    def logits(x, y, n):
        return single_index(Prompt(x, y, query, jnp.arange(4) < n), heads=3, steps=3).logits[0]

    program = jax.jit(lambda x, y, n: jax.jvp(lambda *a: logits(*a, n), (x, y), (x, y)))
    found = program.lower(x, y, 4).compile({"xla_backend_optimization_level": 3})(x, y, 4)
    # Scaling x changes nothing, and scaling the four labels lowers their log density.
    helpers.close(found, (logits(x, y, 4), -4), 1e-3)
