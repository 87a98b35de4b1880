"""No batch of matrices reaches LAPACK, where two such calls side by side can deadlock."""

import os
import re
import subprocess
import sys
from pathlib import Path

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import solve_triangular

import icljax as icl
from icljax._core import linalg, numerics
from icljax.kernels import RBF, Linear, Matern

SIDE_BY_SIDE = """
import os
if hasattr(os, "sched_setaffinity"):  # two calls fill two threads, but not many
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, icljax as icl

kernels = icl.kernels.RBF(0.8), icl.kernels.Matern(1.5)

def both(key, noise):
    prompts = [icl.priors.GP(k, noise, 2).sample(key, 256, 4).prompt for k in kernels]
    return sum(icl.reference.gp(k, noise, p).mean.sum() for k, p in zip(kernels, prompts))

keys = jax.random.split(jax.random.key(0), 16)
run = jax.jit(jax.vmap(jax.value_and_grad(both, 1), (0, None)))
for _ in range(5):
    assert jax.numpy.isfinite(jax.numpy.stack(run(keys, 0.2))).all()
"""


@pytest.mark.slow
def test_exact_gps_side_by_side_finish():
    env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    subprocess.run([sys.executable, "-c", SIDE_BY_SIDE], env=env, check=True, timeout=240)


def _predicts(model):
    return lambda p: icl.predict(model(), p)


FACTORISERS = {
    "gp": lambda p: icl.reference.gp(RBF() + Linear(), 0.1, p),
    "wide": lambda p: icl.reference.gp(Linear(), 0.1, jax.tree.map(_widened, p)),
    "draw": lambda p: icl.priors.GP(Matern(1.5, p.y[0] ** 2), 0.1, 2).sample(helpers.KEY, 5, 2),
    "joint": lambda p: _drawn_and_scored(icl.reference.gp_joint(RBF(), 0.1, p)),
    "ridge": lambda p: icl.reference.ridge(0.1, p),
    "logistic": lambda p: icl.reference.logistic(RBF(), 0.1, p, 3),
    "mixture": _predicts(helpers.CONSTRUCTIONS["gp-mixture"]),
    "whitening": _predicts(helpers.CONSTRUCTIONS["whitening"]),
    "iterates": lambda p: icl.analysis.iterates("cg", 3, p),
}


def _widened(array):
    return jnp.tile(array, (1, 33)) if array.ndim == 2 else array


def _drawn_and_scored(out):
    return out.log_prob(out.sample(helpers.KEY))


@pytest.mark.parametrize("name", FACTORISERS)
def test_lapack_sees_one_matrix_at_a_time(name):
    def total(prompt):
        leaves = jax.tree.leaves(FACTORISERS[name](prompt))
        return sum(leaf.sum().astype(float) for leaf in leaves)

    prompts = jax.tree.map(lambda a: jnp.broadcast_to(a, (3, 7, *a.shape)), helpers.prompt())
    traced = jax.jit(jax.vmap(jax.vmap(jax.value_and_grad(total)))).trace(prompts)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    matrices = re.findall(r"custom_call @lapack.*: \(tensor<([\dx]+)x", text)
    assert {shape.count("x") for shape in matrices} == {1}


def test_an_accelerator_gets_the_whole_batch():
    traced = jax.jit(jax.vmap(linalg.cholesky)).trace(jnp.ones((7, 3, 3)))
    assert "while" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "while" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_nothing_else_calls_a_factorisation():
    package = Path(icl.__file__).parent
    call = re.compile(r"jnp\.linalg\.(?!norm)\w+\(|jax\.(scipy|lax)\.linalg")
    found = {path.name for path in package.rglob("*.py") if call.search(path.read_text("utf-8"))}
    assert found == {"linalg.py"}


def _definite(a):
    return a.T @ a + jnp.eye(3)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda a, b: linalg.qr(a + b), lambda a, b: tuple(jnp.linalg.qr(a + b))),
        (
            lambda a, b: linalg.cholesky_solve(linalg.cholesky(_definite(a)), b.T),
            lambda a, b: jnp.linalg.solve(_definite(a), b.T),
        ),
        (
            lambda a, b: linalg.solve_lower(_definite(a), b.T),
            lambda a, b: solve_triangular(_definite(a), b.T, lower=True),
        ),
    ],
    ids=["qr", "cholesky", "triangle"],
)
def test_values_and_two_orders_of_derivatives_are_those_of_jax(ours, theirs, x64):
    a, b = np.random.default_rng(0).normal(size=(2, 2, 5, 3))

    def derivatives(function):
        def total(a, b):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(function(a, b)))

        def each(a, b):
            return function(a, b), jax.grad(total, (0, 1))(a, b), jax.hessian(total)(a, b)

        return jax.jit(jax.vmap(jax.vmap(each, (None, 0)), (0, None)))(a, b)

    helpers.close(derivatives(ours), derivatives(theirs), 1e-9)


@pytest.mark.parametrize("units", [[1, 1, 1], [1e20, 1, 1e-20]])
def test_gram_schmidt_is_the_qr_factorisation(units):
    rows = (np.random.default_rng(0).normal(size=(50, 3)) + 3).T
    q, r = np.linalg.qr(rows.T)
    signs, units = np.sign(r.diagonal())[:, None], np.array(units)[:, None]
    unit, triangle = numerics.gram_schmidt(jnp.asarray(units * rows, "float32"))
    helpers.close((unit, triangle / units), (signs * q.T, (signs * r).T), 1e-5)


@pytest.mark.parametrize("name", ["cholesky", "qr"])
def test_second_derivatives_survive_a_scan(name, x64):
    rows = np.random.default_rng(0).normal(size=(2, 4, 4))

    def curvatures(factorise):
        def one(shift, a):
            return jnp.sin(jax.tree.leaves(factorise(a @ a.T + shift * jnp.eye(4)))[-1]).sum()

        def total(shift):
            return jax.lax.map(lambda a: one(shift, a), rows).sum()

        return jax.jit(lambda s: [jax.hessian(total)(s), jax.grad(jax.grad(total))(s)])(1.0)

    found, right = (curvatures(getattr(module, name)) for module in (linalg, jnp.linalg))
    np.testing.assert_allclose(found, right, rtol=1e-10)
