"""Training on vector labels whose outputs are in very different units."""

from pathlib import Path

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close

import icljax as icl

SHIFT, SCALE = np.array([[2000, 0]], "float32"), np.array([[10, 1e-3]], "float32")
SMALL = {"batch_size": 16, "context": 2, "queries": 2, "devices": jax.devices()[:1]}


def sampler(key, n, m):
    """Each output is a line of its own in x, which training can find in a few steps."""
    x, noise = jnp.split(jax.random.normal(key, (n + m, 3)), [1], axis=1)
    f = SHIFT + SCALE * x * jnp.array([[1.0, -1.0]])
    y = f + 0.2 * SCALE * noise
    return icl.Task(icl.Prompt(x[:n], y[:n], x[n:]), y[n:], f[n:])


def fresh(head, **options):
    return icl.init(KEY, 1, width=16, depth=1, heads=2, head=head, outputs=2, **options)


def errors(model):
    """Each output's root mean square error, in its own units."""
    tasks = jax.vmap(lambda key: sampler(key, 2, 2))(jax.random.split(jax.random.key(1), 64))
    out = jax.vmap(icl.predict, (None, 0))(model, tasks.prompt)
    assert out.ok.mean() > 0.9
    return np.sqrt(np.mean((out.mean - tasks.truth) ** 2, axis=(0, 1))) / SCALE[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    [lambda: icl.heads.Bins.from_prior(KEY, sampler, 16), icl.heads.Point],
    ids=["Bins", "Point"],
)
def test_every_output_is_learned_and_saved(head):
    model = icl.pretrain(KEY, fresh(head()), sampler, 400, **SMALL).model
    icl.save("model", model)
    close(loaded := icl.load("model"), model, 0)
    assert (errors(loaded) < 0.3).all()


@pytest.mark.slow
def test_a_run_on_batches_learns_and_saves():
    """The batches have as many outputs as points and as queries."""
    tasks = jax.vmap(lambda key: sampler(key, 2, 2))(jax.random.split(KEY, 512))
    data = [tuple(map(np.asarray, (*jax.tree.leaves(tasks.prompt), tasks.target)))]
    options = {"devices": SMALL["devices"], "checkpoint_dir": "run"}
    icl.pretrain(KEY, fresh(icl.heads.Gaussian()), data, 200, **options)
    assert (errors(icl.train.load_checkpoint("run")) < 0.4).all()


@pytest.mark.slow
def test_a_causal_model_is_scored_against_the_posterior_at_every_position():
    prior = icl.priors.GP(icl.kernels.RBF(), 0.3, 1, outputs=2)
    model = fresh(icl.heads.Gaussian(), causal=True)
    run = icl.pretrain(KEY, model, prior, 200, loss="kl", **SMALL)
    found = icl.evaluate(KEY, run.model, prior, 256, 2, metrics=["kl"], prefixes=True)["kl"]
    assert found.mean[0] < 0.02  # with no context, it has only to learn the prior
    assert run.losses[-20:].mean() < run.losses[:20].mean()


def test_stored_bins_give_each_output_the_edges_that_they_did():
    path = Path(__file__).parents[1] / "samples" / "vectors-v1-bins"
    out = icl.predict(icl.load(f"{path}.safetensors"), icl.Prompt([0.0], SHIFT, [1.0]))
    np.testing.assert_allclose(helpers.moments(out)[:, 0], np.loadtxt(f"{path}.txt"), rtol=1e-3)
    close((out.edges[0] - SHIFT.T) / SCALE.T, np.array([[-1, 0, 2]] * 2), 1e-4)
