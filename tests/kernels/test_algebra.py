"""Periodic, rational quadratic and constant kernels, their combinations, and a user's own."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.test_util import check_grads
from sklearn.gaussian_process import kernels as theirs

import icljax as icl
from icljax.kernels import RBF, Constant, Linear, Periodic, Product, RationalQuadratic

pytestmark = pytest.mark.usefixtures("strict")


class Cauchy(icl.kernels.Kernel):
    scale: float = 1.0

    def evaluate(self, a, b):
        return 1 / (1 + jnp.sum((a - b) ** 2) / self.scale**2)


class Declared(Cauchy):
    stationary = nonnegative = True


def cauchy(scale):
    return oracles.rational_quadratic(scale / np.sqrt(2))


def cases():
    """Each kernel, its oracle, and whether it is stationary, non-negative and bounded."""
    cycle, own = oracles.periodic(1.0, 0.9), cauchy(3.0)
    return {
        "periodic": (
            Periodic([1, 2.5], [0.7, 2], 1.5),
            oracles.periodic([1, 2.5], [0.7, 2], 1.5),
            True,
        ),
        "rational": (
            RationalQuadratic([0.5, 2], 0.7, 1.5),
            oracles.rational_quadratic([0.5, 2], 0.7, 1.5),
            True,
        ),
        "constant": (Constant(2.5), oracles.constant(2.5), True),
        "numbers": (
            1 + np.float32(4) * RBF() * 0.5,
            lambda a, b: 1 + 2 * oracles.rbf()(a, b),
            True,
        ),
        "signed": (Linear() * RBF(), oracles.times(oracles.linear(), oracles.rbf()), False),
        "own": (
            Cauchy(3.0) * Periodic(period=1.0, lengthscale=0.9),
            oracles.times(own, cycle),
            False,
        ),
        "declared": (Declared(3) + Periodic(1.0, 0.9), oracles.plus(own, cycle), True),
    }


each_kernel = pytest.mark.parametrize("name", list(cases()))


@each_kernel
def test_values_and_properties(name, dtype):
    (kernel, oracle, tame), prompt = cases()[name], helpers.prompt(dtype=dtype)
    x, _, query = oracles.arrays(prompt)
    found = jax.jit(lambda k, p: (k(p.x, p.query), k.diagonal(p.x), k(p.x)))(kernel, prompt)
    expected = oracle(x, query), np.diag(oracle(x, x)), oracle(x, x)
    helpers.close(found, expected, helpers.tolerance(dtype))
    assert {a.dtype for a in found} == {dtype}
    values = np.linalg.eigvalsh(np.asarray(found[2], float))
    assert values[0] > -4 * np.finfo(dtype).eps * values[-1]
    assert (kernel.stationary, kernel.nonnegative, kernel.bounded) == (tame,) * 3
    if tame:
        helpers.close(kernel.peak(2), expected[2].max(), 1e-6)
    else:
        with pytest.raises(ValueError, match="does not define peak"):
            kernel.peak(2)


@each_kernel
def test_derivatives_even_where_points_touch(name, x64):
    x = np.array([[0.3, 0.1], [1.0, -1.0]])
    kernel = jax.tree.map(lambda leaf: np.asarray(leaf, float), cases()[name][0])
    check_grads(jax.jit(lambda k, a: k(a, x)), (kernel, x), 1, ["rev"], 1e-6, 1e-6, 1e-6)


@pytest.mark.parametrize("name", ["numbers", "signed", "declared"])
def test_priors_references_and_attention_take_it(name, x64):
    (kernel, oracle, tame), prompt = cases()[name], helpers.prompt()
    x, y, query = oracles.arrays(prompt)
    prior, other = icl.priors.GP(kernel, 0.3, 2), icl.priors.GP(RBF(), 0.5, 2)
    exact = oracles.gp(oracle, 0.3, x, y, query)
    helpers.close(tuple(helpers.moments(prior.posterior(prompt))), exact, 1e-9)
    mixture = icl.reference.gp_mixture([kernel, RBF()], [0.3, 0.5], prompt)
    helpers.close(mixture.means[:, 0], exact[0], 1e-9)
    helpers.close(icl.priors.Mixture([prior, other]).posterior(prompt).mean, mixture.mean, 1e-9)
    steps = icl.analysis.iterates("cg", 24, prompt, kernel=kernel, noise=0.3)
    helpers.close(steps[-1], exact[0], 1e-6)
    scores, arrays = oracle(query, x), (query, x, y[:, None], kernel)
    helpers.close(icl.attention.kernel(*arrays)[:, 0], scores @ y, 1e-9)
    if tame:
        helpers.close(icl.attention.normalized(*arrays)[:, 0], scores @ y / scores.sum(1), 1e-9)
    else:
        with pytest.raises(ValueError, match="divides by the sum"):
            icl.attention.normalized(*arrays)


@each_kernel
def test_a_prior_draws_with_its_covariance(name):
    kernel, oracle, _ = cases()[name]
    points = np.array([[0.1, 0.2], [0.4, 0.1], [1.1, 0.3]], np.float32)
    prior = icl.priors.GP(kernel, 0.0, 2, inputs=lambda key, shape, dtype: jnp.asarray(points))
    tasks = jax.jit(jax.vmap(lambda key: prior.sample(key, 2, 1)))(
        jax.random.split(helpers.KEY, 8000)
    )
    draws, exact = np.hstack([tasks.prompt.y, tasks.target]), oracle(points, points)
    np.testing.assert_allclose(np.cov(draws.T), exact, atol=0.07 * exact.max())


def test_scikit_learns_kernels_and_gp_on_calendar_years(x64):
    from sklearn.gaussian_process import GaussianProcessRegressor

    x, query = 1960 + np.arange(120)[:, None] / 6, np.array([[1970.1], [1984.3]])
    y = 1.3 * (x[:, 0] - 1970) + 3 * np.sin(2 * np.pi * x[:, 0])
    ours = RBF(67, 66) + RBF(90, 2.4) * Periodic(1, 1.3) + RationalQuadratic(1.2, 0.78, 0.66) + 9
    other = 66**2 * theirs.RBF(67) + 2.4**2 * theirs.RBF(90) * theirs.ExpSineSquared(1.3, 1)
    other += 0.66**2 * theirs.RationalQuadratic(1.2, 0.78) + 9
    helpers.close(ours(x, query), other(x, query), 1e-12)
    noise = np.linspace(0.1, 0.4, 120)
    gp = GaussianProcessRegressor(other, alpha=noise**2, optimizer=None).fit(x, y)
    out = icl.reference.gp_joint(ours, noise, icl.Prompt(x, y, query))
    helpers.close((out.mean, out.covariance), gp.predict(query, return_cov=True), 1e-7)


def test_many_periods_from_the_origin(dtype):
    """Seconds since 1970, at multiples of 128 so that float32 holds them."""
    steps = 128 * np.random.default_rng(0).integers(10**6, size=(20, 1))
    x = (1_600_000_000 + steps).astype(dtype)
    exact = oracles.periodic(86400, 0.5)(steps % 86400, steps % 86400)
    helpers.close(Periodic(86400, 0.5)(x), exact, 20 * np.finfo(dtype).eps)


def test_a_rational_quadratic_at_its_extremes():
    x = np.linspace(0, 3, 7, dtype=np.float32)[:, None]
    helpers.close(RationalQuadratic(alpha=1e9)(x), oracles.rbf()(x, x), 1e-6)
    far = jax.value_and_grad(lambda k: k([0.0], [1e30])[0, 0])(RationalQuadratic(alpha=2.0))
    helpers.close(jax.tree.leaves(far), [0] * 4, 1e-20)


def test_the_builtin_sum_adds_no_constant():
    assert len(jax.tree.leaves(sum([RBF(), Linear()]))) == 3


class Vector(icl.kernels.Kernel):
    def evaluate(self, a, b):
        return a * b


class Empty(icl.kernels.Kernel):
    pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Periodic(0), "period must be positive"),
        (lambda: Periodic([1, 2, 3])(np.ones((4, 2))), "period has shape"),
        (lambda: RationalQuadratic(alpha=-1), "alpha must be positive"),
        (lambda: -2 * RBF(), "variance must be finite and at least 0"),
        (lambda: np.ones(2) * RBF(), "must be a single number"),
        (lambda: RBF() + theirs.RBF(), "only with other icljax kernels and numbers; got RBF"),
        (lambda: RBF() * Periodic, "only with other icljax kernels and numbers"),
        (lambda: Product(RBF(), 2), "second must be a kernel"),
        (lambda: Vector()(np.ones((4, 2))), "Vector.evaluate must return one number"),
        (lambda: Empty()([1.0]), "Empty must define evaluate"),
    ],
)
def test_bad_kernels(call, message):
    with pytest.raises(ValueError, match=message):
        call()
