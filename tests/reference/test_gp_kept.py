"""The exact GP's derivatives, and its factor kept for later queries."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest

import icljax as icl
from icljax import reference
from icljax.kernels import RBF, Linear, Matern

pytestmark = pytest.mark.usefixtures("strict")

# Each is a function of one number, and gives a kernel and its oracle.
KERNELS = {
    "own": (
        lambda s: parts.Cauchy(s),
        lambda s: lambda a, b: 1 / (1 + ((a[:, None] - b[None]) ** 2).sum(2) / s**2),
    ),
    "terms": (
        lambda s: Matern(2.5, s) + Linear(s) + s,
        lambda s: lambda a, b: oracles.matern(2.5, s)(a, b) + s * a @ b.T + s,
    ),
}


def moved(t):
    """A kernel's number, a noise for each point and the data, which all change with t."""
    rng = np.random.default_rng(0)
    data = (rng.normal(size=(2, *shape)) for shape in ((6, 2), (6,), (2, 2)))
    return 0.8 + t, (0.3 - t) * np.linspace(1, 2, 6), *(a + t * b for a, b in data)


def ours(kernel, t):
    s, noise, *data = moved(t)
    prompt, noise = helpers.padded(icl.Prompt(*data)), jnp.pad(noise, (1, 2))
    out = reference.gp_encode(kernel(s), noise, prompt).predict(prompt.query)
    evidence = reference.gp_log_marginal_likelihood(kernel(s), noise, prompt)
    return jnp.hstack([out.mean, out.variance, evidence])


def differences(kernel):
    """The oracle's first and second derivatives."""

    def exact(t):
        s, noise, x, y, query = moved(t)
        matrix, k = kernel(s)(x, x) + np.diag(noise**2), kernel(s)(x, query)
        w, a = np.linalg.solve(matrix, k), np.linalg.solve(matrix, y)
        evidence = -(y @ a + np.linalg.slogdet(matrix)[1]) / 2
        return np.hstack([y @ w, np.diag(kernel(s)(query, query) - k.T @ w), evidence])

    before, at, after = map(exact, (-1e-4, 0, 1e-4))
    return (after - before) / 2e-4, (after - 2 * at + before) / 1e-8


@pytest.mark.parametrize("name", ["own", pytest.param("terms", marks=pytest.mark.slow)])
def test_the_gradient_in_the_kernel_the_noise_and_the_data(name, x64):
    kernel, oracle = KERNELS[name]
    found = jax.jit(jax.jacrev(lambda t: ours(kernel, t)))(0.0)
    helpers.close(found, differences(oracle)[0], 1e-5)


@pytest.mark.slow
def test_forward_and_second_derivatives_inside_a_batched_scan(x64):
    kernel, oracle = KERNELS["own"]

    def scanned(t):
        return jax.lax.scan(lambda t, _: (t, ours(kernel, t)), t, length=1)[1][0]

    def both(t):
        return jax.jacfwd(scanned)(t), jax.jacfwd(jax.jacrev(scanned))(t)

    first, second = jax.jit(jax.vmap(both))(jnp.array([0.1, 0.0]))
    helpers.close((first[1], second[1]), differences(oracle), 1e-5)


def lapack_results(function, *arguments):
    lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    calls = [line for line in lines if "@lapack" in line]
    return sorted(line.split("-> ")[-1].split("xf32")[0].split("<")[-1] for line in calls)


def test_only_the_factorisation_takes_n_cubed_operations():
    prompt = helpers.prompt()

    def loss(kernel, prompt):
        return reference.gp(kernel, 0.2, prompt).log_prob(0.0).sum()

    assert lapack_results(jax.grad(loss, (0, 1)), RBF(), prompt).count("12x12") == 1
    encoded = jax.eval_shape(reference.gp_encode, RBF(), 0.2, prompt)
    assert set(lapack_results(reference.EncodedGP.predict, encoded, prompt.query)) == {"12x3"}


def test_an_encoded_context_answers_any_queries():
    prompt = helpers.vectors()
    encoded, (x, y, query) = reference.gp_encode(RBF(), 0.2, prompt), oracles.arrays(prompt)
    out = encoded.predict((query + 1).tolist(), query_noise=[0, 1, 2])
    mean, variance = oracles.gp(oracles.rbf(), 0.2, x, y[:, 2], query + 1)
    helpers.close((out.mean[:, 2], out.variance[:, 2]), (mean, variance - 0.04 + [0, 1, 4]), 1e-4)
    assert out.ok.all()
    with pytest.raises(ValueError, match="query has shape"):
        encoded.predict([1, 2, 3])
    with pytest.raises(ValueError, match="batch of contexts"):
        jax.tree.map(lambda a: np.asarray(a)[None], encoded).predict(query)
