import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis, reference

pytestmark = pytest.mark.usefixtures("x64")


def test_probes_match_each_layer_of_a_construction_to_its_step():
    prior, model = icl.priors.Linear(4), icl.construct.least_squares(4, 4, step_size=0.4)
    probes = analysis.probe(KEY, model, prior, 512, 12)
    steps = functools.partial(analysis.iterates, "gd", 6, step_size=0.4)
    prompt = prior.sample(jax.random.key(1), 12, 50).prompt
    for fitted, step in zip(probes(prompt)[1:], steps(prompt)[1:5], strict=True):
        assert np.corrcoef(fitted, step)[0, 1] > 0.99  # a probe may rescale a step

    found = analysis.similarity(jax.random.key(1), model, steps, prior, 64, (8, 12))
    assert found.mean.argmax(axis=1).tolist() == [0, 1, 2, 3, 4]
    helpers.close(np.diag(found.mean), 1, 1e-9)
    assert icl.plot.similarity(found, Figure().subplots()).images[0].get_array().shape == (5, 7)


@pytest.mark.slow
def test_a_probe_of_your_own_features_undoes_their_scale():
    def features(prompt):
        fit = reference.least_squares(prompt).mean
        return jnp.stack([1e9 * fit + 3, 0 * fit + 0.1], axis=1)[None]

    prior = icl.priors.Linear(2)
    task, probes = (
        prior.sample(jax.random.key(1), 8, 3),
        analysis.probe(KEY, features, prior, 16, 8),
    )
    helpers.close(probes(task.prompt)[0], task.truth, 1e-8)
    with pytest.raises(ValueError, match=r"shape \(layers, 4, width\)"):
        analysis.probe(KEY, lambda prompt: prompt.query, prior)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "offset"), [(1e-6, 0), (1e-25, 0), (1e25, 0), (10, 2010), (1e3, 1e6)]
)
def test_a_probe_ignores_a_columns_units(unit, offset):
    def features(prompt):
        a, b = prompt.query.T
        last_digit = 1 + 1e-7 * jnp.sign(a * b)
        return jnp.stack([unit * a + offset, b, 0 * a + 1, last_digit], axis=1)[None]

    def sampler(key, n, m):
        x = jax.random.normal(key, (n + m, 2), "float32")
        y = x[:, 0] - 2 * x[:, 1] + 5
        return icl.Task(icl.Prompt(x[:n], y[:n], x[n:]), y[n:])

    probes, task = analysis.probe(KEY, features, sampler, 64, 1), sampler(jax.random.key(1), 1, 9)
    helpers.close(probes(task.prompt)[0], task.target, 1e-3)
    assert not probes.weights[0, 2:].any()


@pytest.mark.parametrize("noise", [0, 1])
def test_similarity_compares_errors_against_the_noise_free_truth(noise):
    def sampler(key, n, m):
        x = jnp.arange(1.0, 3)
        return icl.Task(icl.Prompt(x, x, x), target=x + noise, truth=x)

    def plus(errors):
        return lambda prompt: prompt.query.T + jnp.array(errors)

    steps = plus([[2, 0], [0, 3], [-3, 4], [0, 0]])
    found = analysis.similarity(KEY, plus([[1, 0]]), steps, sampler, 2, 2, 2)
    helpers.close(found.mean, np.array([[1, 0, -0.6, 0]]), 1e-12)
