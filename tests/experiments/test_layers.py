"""The setting and the claim of `sequences-layers`."""

import functools

import jax
import numpy as np
import pytest
from helpers import KEY

from icljax.experiments._report import size
from icljax.experiments._sequences import _layers

CONFIG = _layers.PRESETS["cpu"]


@pytest.mark.parametrize("name", ["regression", "recall"])
def test_the_kinds_are_of_one_size(name):
    makers = (functools.partial(_layers.untrained, KEY, name, k, CONFIG) for k in CONFIG.kinds)
    counts = [size(jax.eval_shape(make), 0)["parameters"] for make in makers]
    assert max(counts) < 1.1 * min(counts)


@pytest.mark.slow
def test_softmax_starts_by_forgetting_at_every_distance_that_is_scored():
    for block in _layers.untrained(KEY, "drift", "softmax", CONFIG).blocks:
        assert block.attention[0].bias.shape[1] > 8 * CONFIG.context
        assert (np.diff(block.attention[0].bias) < 0).all()
