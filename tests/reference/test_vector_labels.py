"""Estimators and analyses on vector labels, with as many outputs as points and as queries."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import KEY, close

import icljax as icl
from icljax import analysis, reference
from icljax.kernels import RBF, Linear

pytestmark = pytest.mark.usefixtures("strict")
slow = pytest.mark.slow
partial = functools.partial

ESTIMATORS = {
    "gp": partial(reference.gp, RBF(), [0.1, 0.2, 0.3]),
    "prefixes": partial(reference.gp, RBF(), 0.2, prefixes=True),
    "trend": partial(reference.gp, RBF() + Linear(), 0.2),
    "ridge": partial(reference.ridge, 0.1),
    "lasso": partial(reference.lasso, 0.1),
    "neighbours": partial(reference.nearest_neighbors, 2),
    "local": partial(reference.local_polynomial, 1, 2.0, kernel="gaussian", ridge=0.1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n in ("trend", "lasso"))) for n in ESTIMATORS]
)
def test_each_output_has_what_it_would_alone(name, x64):
    prompt = helpers.vectors(n=3).replace(mask=[True, False, True])
    prompt = prompt.replace(y=prompt.y.at[1].set(np.nan) * jnp.array([[1, 1e-4, 1e6]]))
    out = ESTIMATORS[name](prompt)
    assert out.ok[::2].all()
    for j in range(3):
        alone = ESTIMATORS[name](prompt.replace(y=prompt.y[:, j]))
        for a, b in zip(*map(jax.tree.leaves, (out, alone)), strict=True):
            assert a.shape == (3, 3)
            np.testing.assert_allclose(a[:, j], b, rtol=1e-7)


def test_the_outputs_share_the_factorisation_and_the_queries_solves():
    def solves(outputs):
        program = jax.jit(partial(reference.gp, RBF(), 0.2)).lower(
            icl.Prompt(np.zeros(11), np.zeros((11, outputs)), np.zeros(20))
        )
        calls = [line for line in program.as_text().splitlines() if "@lapack" in line]
        return [line.split("-> ")[-1].split("xf32")[0].split("<")[-1] for line in calls]

    assert set(solves(1)) == {"11x11", "11x20", "11x1"}
    assert set(solves(7)) == {"11x11", "11x20", "11x1", "11x7"}


def test_the_outputs_evidence_is_summed(x64):
    x, y, query = oracles.arrays(prompt := helpers.vectors(n=3))
    noises, gram = [0.3, 1.0], oracles.rbf()(x, x)
    evidence = np.array(
        [
            -np.sum(y * np.linalg.solve(a, y)) / 2 - 3 * np.linalg.slogdet(2 * np.pi * a)[1] / 2
            for a in (gram + s**2 * np.eye(3) for s in noises)
        ]
    )
    close(reference.gp_log_marginal_likelihood(RBF(), 0.3, prompt), evidence[0], 1e-10)
    weights = np.exp(evidence) * [1, 2] / (np.exp(evidence) @ [1, 2])
    means = [[oracles.gp(oracles.rbf(), s, x, t, query)[0] for t in y.T] for s in noises]
    prior = icl.priors.Mixture([icl.priors.GP(RBF(), s, 2, outputs=3) for s in noises], [1, 2])
    close(jax.jit(prior.posterior_weights)(prompt), weights, 1e-10)
    for function in (
        partial(reference.gp_mixture, [RBF()] * 2, noises, weights=[1, 2]),
        prior.posterior,
    ):
        out = jax.jit(function)(prompt)
        close(out.mean, np.einsum("c,ckm->mk", weights, means), 1e-10)
        assert out.ok.all()


@slow
def test_cross_validation_averages_the_outputs():
    prompt, error = helpers.vectors(n=3), partial(reference.cross_validation_error, 0, 9.0)
    close(error(prompt), np.mean([error(prompt.replace(y=y)) for y in prompt.y.T]), 1e-5)


@pytest.mark.parametrize(
    "function",
    [
        *ESTIMATORS.values(),
        partial(reference.gp_mixture, [RBF()], 0.1),
        partial(reference.logistic, RBF(), 0.1),
        partial(reference.cross_validation_error, 0, 1.0),
        partial(analysis.iterates, "gd", 2),
        partial(analysis.query_gradient, reference.least_squares),
    ],
)
def test_a_sequence_with_no_inputs_is_refused(function):
    with pytest.raises(ValueError, match=r"the prompt has none \(dim=0\)"):
        function(icl.Prompt.sequence([0, 1, 1]))


@pytest.mark.parametrize("function", [reference.gp_joint, reference.logistic])
def test_what_takes_only_numbers_says_so(function):
    with pytest.raises(ValueError, match=r"one number for each label, but y has shape \(3, 3\)"):
        function(RBF(), 0.1, helpers.vectors(n=3))


def test_derivatives_and_iterates_have_axes_of_outputs(x64):
    x, y, query = oracles.arrays(prompt := helpers.vectors(n=3))

    def model(prompt):
        return prompt.query @ prompt.x.T @ prompt.y / 3

    @jax.jit
    def run(prompt):
        slopes = analysis.equivalent_kernel(model, prompt), analysis.query_gradient(model, prompt)
        return *slopes, analysis.iterates("gd", 2, prompt, step_size=1.0)[1]

    kernel, slopes, first = run(prompt)
    close(kernel, np.einsum("mn,jk->mjnk", query @ x.T / 3, np.eye(3)), 1e-12)
    close(slopes, np.stack([y.T @ x / 3] * 3), 1e-12)
    close(first, query @ x.T @ y / 3, 1e-12)


@slow
def test_probes_and_similarity_find_each_outputs_gradient_steps():
    prior, sizes = icl.priors.Linear(2, outputs=3), {"tasks": 64, "context": 16, "queries": 3}
    model = icl.construct.least_squares(2, 12, outputs=3)
    steps = partial(analysis.iterates, "gd", 12, step_size=0.5)
    found = analysis.similarity(KEY, model, steps, prior, **sizes).mean
    close(np.diag(found)[:5], 1, 1e-4)
    assert found[0, 4] < 0.99
    task = prior.sample(KEY, 16, 3)
    close(analysis.probe(KEY, model, prior, **sizes)(task.prompt)[-1], task.truth, 0.1)
