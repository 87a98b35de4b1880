"""Training models whose layers are recurrent."""

import helpers
import jax
import numpy as np
import optax
import pytest
from helpers import KEY

import icljax as icl


def test_muon_takes_neither_taps_nor_biases_for_matrices():
    model = helpers.made_up(2, 4, 2, 2, attention=["delta", "ridge"], hidden=0, loop=True)
    optimizer, zeros = icl.train.muon(10, weight_decay=0.1), jax.tree.map(np.zeros_like, model)
    updates, _ = jax.jit(lambda model: optimizer.update(zeros, optimizer.init(model), model))(model)
    layer = updates.tied["blocks"][1].attention[0]
    assert np.all(layer.key.matrix)  # only Muon's weights decay
    assert not any(map(np.any, (layer.taps, layer.rate.bias, layer.decay.bias)))


@pytest.mark.slow
def test_a_step_on_split_weights_in_bfloat16_is_close_to_a_plain_one():
    """Ridge has a while loop inside a scan, and here both are inside shard_map."""
    model, cpus = icl.init(KEY, 2, 8, 1, 2, attention="ridge", hidden=0), jax.devices("cpu")

    def change(**options):
        given = {"context": 5, "batch_size": 4, "optimizer": optax.sgd(1.0)} | options
        trained = icl.pretrain(KEY, model, icl.priors.Linear(2), 1, **given).model
        pairs = zip(*map(jax.tree.leaves, (trained.blocks, model.blocks)), strict=True)
        return np.concatenate([np.ravel(np.asarray(new) - np.asarray(old)) for new, old in pairs])

    expected = change(devices=cpus[:1])
    found = change(devices=cpus, shard=True, remat=True, bfloat16=True)
    assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
