"""The core as users run it, with XLA's optimiser on and none of the settings in conftest.py.

XLA reads its flags once, so each check runs this file as a script in a process of its own.
"""

import os
import subprocess
import sys

import helpers
import jax
import numpy as np
import optax
import oracles
import pytest

import icljax as icl


def gp_construction():
    """Its values, and their slopes in the lengthscale, are those of the exact GP."""
    prompt = helpers.prompt(32)

    def moments(lengthscale):
        model = icl.construct.gp(icl.kernels.RBF(lengthscale), 0.3, 2, 128, 32)
        out = icl.predict(model, helpers.padded(prompt))
        return helpers.moments(out), out

    def exact(lengthscale):
        return np.array(oracles.gp(oracles.rbf(lengthscale), 0.3, *oracles.arrays(prompt)))

    slopes, out = jax.jit(jax.jacrev(moments, has_aux=True))(0.8)
    assert out.ok.all()
    helpers.close(helpers.moments(out), exact(0.8), 1e-4)
    helpers.close(slopes, (exact(0.8 + 1e-5) - exact(0.8 - 1e-5)) / 2e-5, 1e-3)


def training_step():
    """One step of `pretrain` moves a standard model by the gradient of the plain forward pass."""
    x = np.random.default_rng(0).normal(size=(4, 11, 2))
    y = np.sin(x.sum(axis=2))
    prompts, labels = icl.Prompt(x[:, :8], y[:, :8], x[:, 8:]), y[:, 8:]

    def train(model, steps):
        batches = [icl.Task(prompts, labels)]
        return icl.pretrain(helpers.KEY, model, batches, steps, optimizer=optax.sgd(1.0))

    def loss(model):
        out = jax.vmap(lambda prompt: icl.predict(model, prompt, fast=False))(prompts)
        return -out.log_prob(labels).mean()

    model = helpers.standard(head=icl.heads.Gaussian())
    run = train(model, 1)
    model = model.replace(embedding=train(model, 0).model.embedding)  # with the data's scales
    value, gradient = jax.jit(jax.value_and_grad(loss))(model)
    helpers.close(run.losses[0], value, 1e-5)
    helpers.close(jax.tree.map(np.subtract, model.blocks, run.model.blocks), gradient.blocks, 1e-4)


@pytest.mark.parametrize("check", [gp_construction, training_step])
def test_with_the_default_flags(check):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, __file__, check.__name__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
