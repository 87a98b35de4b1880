"""The solvers' derivatives, against finite differences of their exact estimators in NumPy."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from scipy import special

import icljax as icl
from icljax import construct
from icljax.kernels import RBF, Linear, Matern

ROWS, DIM, TOLERANCE = 12, 3, 1e-7


def _cases():
    """Each is x, y, the queries, and whether its noise or ridge is the small one."""
    rng = np.random.default_rng(23)
    factorial = np.array(list(itertools.product([-0.5, 0.5], repeat=DIM)))

    def draw(count):
        return rng.uniform(-1, 1, (count, DIM))

    designs = {
        "random": draw(ROWS),
        "orthogonal": factorial,
        "one-hot": np.tile(np.eye(DIM), (4, 1)),
        "duplicates": np.tile(draw(6), (2, 1)),
        "zero labels": draw(ROWS),
        "padding": draw(7),
        "two points": draw(2),
    }
    for (name, x), small in itertools.product(designs.items(), (False, True)):
        y = np.sin(2 * x).sum(1) + 0.01 * rng.normal(size=len(x))
        yield f"{name}{', small noise' * small}", (x, y * ("zero" not in name), draw(2) / 2, small)


CASES = dict(_cases())


class Family(NamedTuple):
    """`model(h, dtype)` and `exact(h, x, y, query)` take a vector of hyperparameters."""

    model: Callable
    exact: Callable
    usual: tuple
    small: tuple


def _gp(solver, attention=None, small=0.02, finish=lambda model: model):
    linear = attention == "linear"
    options = {"solver": solver, "attention": attention}
    options |= {"spectrum": (small**2, 3 * ROWS)} if linear else {}

    def kernel(h):
        return Linear(h[0] * h[1]) if linear else RBF(h[0], h[1])

    def model(h, dtype):
        with jax.ensure_compile_time_eval():
            depth = construct.gp_depth(kernel((0.8, 1.2)), small, ROWS, TOLERANCE, **options)
        depth = min(depth, 300) if solver == "cg" else depth  # its bound is far too safe
        return finish(construct.gp(kernel(h), h[2], DIM, depth, ROWS, dtype=dtype, **options))

    def exact(h, *data):
        return oracles.gp(
            oracles.linear(h[0] * h[1]) if linear else oracles.rbf(*h[:2]), h[2], *data
        )

    return Family(model, exact, (0.8, 1.2, 0.5), (0.8, 1.2, small))


def _least_squares(solver, ridge=True, **options):
    spectrum = (0.01, 3)

    def model(h, dtype):
        depth = construct.least_squares_depth(spectrum, TOLERANCE, solver=solver)
        penalty = {"ridge": h[0]} if ridge else {}
        return construct.least_squares(
            DIM, depth, solver=solver, spectrum=spectrum, dtype=dtype, **penalty, **options
        )

    return Family(model, lambda h, *data: [oracles.ridge(ridge * h[0], *data)], (0.3,), (0.01,))


def _mixture():
    def model(h, dtype):
        parts = icl.priors.GP(RBF(h[0]), h[2], DIM), icl.priors.GP(Matern(2.5, h[1]), 2 * h[2], DIM)
        return construct.from_prior(icl.priors.Mixture(parts, [h[3], 1]), ROWS, dtype=dtype)

    def exact(h, *data):
        kernels = oracles.rbf(h[0]), oracles.matern(2.5, h[1])
        return oracles.gp_mixture(kernels, [h[2], 2 * h[2]], np.array([h[3], 1]), *data)[1:]

    return Family(model, exact, (0.8, 1.1, 0.3, 0.7), (0.8, 1.1, 0.02, 0.7))


def _local(solver, **options):
    options |= {} if solver == "whitening" else {"spectrum": (1e-4, 1), "density": 1 / 125}

    def model(h, dtype):
        return construct.local_polynomial(
            DIM, 1, h[0], ROWS, h[1], solver=solver, dtype=dtype, **options
        )

    def exact(h, *data):
        return [oracles.local_polynomial(1, h[0], *data)]

    return Family(model, exact, (5.0, 4.0), (4.0, 4.0))


def _logistic():
    def model(h, dtype):
        with jax.ensure_compile_time_eval():
            depth = construct.logistic_depth(RBF(), 1e-3, DIM, TOLERANCE)
        return construct.logistic(RBF(h[0]), h[1], DIM, depth, dtype=dtype)

    def exact(h, x, y, query):
        kernel, c = oracles.rbf(h[0]), np.zeros(len(x))
        gram, penalty = kernel(x, x), len(x) * h[1]
        for _ in range(20):
            p = special.expit(gram @ c)
            curvature = (p * (1 - p))[:, None] * gram + penalty * np.eye(len(x))
            c += np.linalg.solve(curvature, y - p - penalty * c)
        return [special.expit(kernel(query, x) @ c)]

    return Family(model, exact, (0.8, 0.05), (0.8, 1e-3))


FAMILIES = {
    "gp-richardson": _gp("richardson", small=0.2),
    "gp-momentum": _gp("momentum"),
    "gp-chebyshev": _gp("chebyshev"),
    "gp-chebyshev-linear": _gp("chebyshev", "linear"),
    "gp-cg": _gp("cg"),
    "gp-cg-softmax": _gp("cg", "softmax"),
    "gp-newton_schulz": _gp("newton_schulz"),
    "binned": _gp("newton_schulz", finish=lambda m: construct.binned(m, np.linspace(-9, 9, 2000))),
    "mixture": _mixture(),
    "linear-gd": _least_squares("gd"),
    "linear-momentum": _least_squares("momentum"),
    "linear-chebyshev": _least_squares("chebyshev"),
    "linear-cg": _least_squares("cg"),
    "linear-cg-no-ridge": _least_squares("cg", ridge=False),
    "linear-whitening": _least_squares("whitening", ridge=False),
    "linear-newton_schulz": _least_squares("newton_schulz"),
    "local-whitening": _local("whitening"),
    "local-gated": _local("whitening", products="gated", attention="relu"),
    "local-chebyshev": _local("chebyshev"),
    "logistic": _logistic(),
}


def differences(function, *arguments):
    """Central ones, for each argument: the outputs, the queries, and then its entries."""

    def along(i, index):
        step = np.zeros_like(arguments[i])
        step[index] = 1e-5
        ends = (
            function(*arguments[:i], arguments[i] + s, *arguments[i + 1 :]) for s in (step, -step)
        )
        return np.subtract(*ends) / 2e-5

    return [
        np.stack([along(i, index) for index in np.ndindex(a.shape)], -1)
        for i, a in enumerate(arguments)
    ]


def slopes(family, dtype, logs, x, y, query, mask):
    out = icl.predict(family.model(jnp.exp(logs), dtype), icl.Prompt(x, y, query, mask))
    if isinstance(out, icl.Categorical):
        return out.probabilities[None, :, 1], out.ok
    return jnp.stack([out.mean] + [out.variance for _ in range(hasattr(out, "variance"))]), out.ok


def errors(name, dtype):
    """For each case: the worst relative error of any derivative, or None if it is flagged."""
    family = FAMILIES[name]
    ours = functools.partial(slopes, family, dtype)
    ours = jax.jit(jax.jacrev(ours, range(4), has_aux=True))
    for case, (x, y, query, small) in CASES.items():
        logs, spare = np.log(family.small if small else family.usual), ROWS - len(x)
        y = (y > 0).astype(float) if name == "logistic" else y
        padded = (np.pad(a, [(0, spare), (0, 0)][: a.ndim], constant_values=np.nan) for a in (x, y))
        given = (jnp.asarray(a, dtype) for a in (logs, *padded, query))
        found, ok = ours(*given, np.arange(ROWS) < len(x))
        if not ok.all():
            yield case, None
            continue
        exact = differences(lambda h, *data: family.exact(np.exp(h), *data), logs, x, y, query)
        found = [np.reshape(a, (*a.shape[:2], -1)) for a in found]
        assert not any(a[..., b.shape[-1] :].any() for a, b in zip(found, exact, strict=True))
        found = [a[..., : b.shape[-1]] for a, b in zip(found, exact, strict=True)]
        parts = [
            (*np.moveaxis(h[..., None], 2, 0), x, *[y] * (name != "logistic"), query)
            for h, x, y, query in (found, exact)
        ]
        sizes = np.array([abs(b).max(axis=(1, 2)) for b in parts[1]])
        gaps = np.array([abs(a - b).max(axis=(1, 2)) for a, b in zip(*parts, strict=True)])
        # A derivative that all but vanishes is judged beside that output's largest.
        yield case, (gaps / np.maximum(sizes, 0.01 * sizes.max(axis=0) + 1e-6)).max()


# These run only in float32, which is the harder type for them, and those in BOTH run in either.
SINGLE = ("gp-cg-softmax", "linear-cg", "linear-whitening")
BOTH = ("gp-newton_schulz", "gp-chebyshev", "mixture")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[pytest.mark.slow] * (name != "gp-newton_schulz"))
        for name in FAMILIES
        for dtype in ["float64"] * (name not in SINGLE) + ["float32"] * (name in SINGLE + BOTH)
    ],
    indirect=["dtype"],
)
def test_derivatives_at_a_converged_depth_are_the_exact_estimators(name, dtype):
    found = dict(errors(name, dtype))
    # Neither design determines a plane, so a local fit to it is `thin`.
    thin = {case for case in CASES if name.startswith("local") and case[:3] in ("one", "two")}
    assert {case for case, error in found.items() if error is None} == thin
    most = 1e-4 if dtype == np.float64 else 0.02
    assert not {case: error for case, error in found.items() if not (error or 0) <= most}


@pytest.mark.slow
def test_cg_on_a_factorial_design(x64):
    x, model = [[-1.0, -1], [-1, 1], [1, -1], [1, 1]], construct.least_squares(2, 30, solver="cg")

    def mean(x, fast):
        return icl.predict(model, icl.Prompt(x, [1, 2, 4, 3.5], [0.5, -0.25]), fast=fast).mean[0]

    for fast in (True, False):
        slope = jax.jit(jax.grad(mean), static_argnums=1)(jnp.array(x), fast)
        np.testing.assert_allclose(slope[0], [0.3515625, -0.1328125], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "noise", "n", "depth"),
    [("cg", 0.05, 128, 300), ("newton_schulz", 0.2, 64, None), ("momentum", 0.2, 64, None)],
)
def test_the_slope_in_the_lengthscale_in_float32(solver, noise, n, depth):
    depth = depth or construct.gp_depth(RBF(0.8), noise, n, 1e-3, solver=solver)

    def mean(scale, prompt):
        return icl.predict(construct.gp(RBF(scale), noise, 2, depth, n, solver=solver), prompt).mean

    def exact(prompt, scale):
        return oracles.gp(oracles.rbf(scale), noise, *oracles.arrays(prompt))[0]

    slope, prior = jax.jit(jax.jacfwd(mean)), icl.priors.GP(RBF(0.8), noise, 2)
    for key in jax.random.split(jax.random.key(5), 8):
        prompt = prior.sample(key, n, 4).prompt
        (expected,) = differences(functools.partial(exact, prompt), np.array(0.8))
        np.testing.assert_allclose(slope(0.8, prompt), expected[:, 0], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gp-cg", "cg"])
def test_cg_that_has_not_converged_keeps_its_own_derivative(name, x64):
    @jax.jit
    def mean(y, model):
        return icl.predict(model, prompt.replace(y=y)).mean

    prompt, model = helpers.prompt(), helpers.CONSTRUCTIONS[name]()
    (expected,) = differences(functools.partial(mean, model=model), np.asarray(prompt.y))
    helpers.close(jax.jit(jax.jacrev(mean))(prompt.y, model), expected, 1e-7)


@pytest.mark.slow
def test_a_variance_below_the_floor_trains_back_up():
    prior = icl.priors.GP(RBF(), 0.3, 1)
    model = construct.learnable(construct.gp(prior.kernel, 0.3, 1, 40, 4, solver="momentum"))
    model = model.replace(readout=model.readout * jnp.array([1.0, 0.02]))
    prompt = prior.sample(helpers.KEY, 4, 8).prompt
    helpers.close(icl.predict(model, prompt).variance, 0.09, 1e-6)
    options = {"context": 4, "loss": "kl", "trainable": "readout.weight"}
    run = icl.pretrain(helpers.KEY, model, prior, 200, 8, optimizer=optax.adam(0.02), **options)
    helpers.close(icl.predict(run.model, prompt).variance, prior.posterior(prompt).variance, 0.05)
