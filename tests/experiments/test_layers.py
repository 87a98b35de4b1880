"""The setting and the claim of `sequences-layers`."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import KEY

import icljax as icl
from icljax.analysis import Estimate
from icljax.experiments._report import size, where
from icljax.experiments._sequences import _layers
from icljax.experiments._tasks import sample
from icljax.model import predict_along
from icljax.prompt import along

CONFIG = _layers.PRESETS["cpu"]
RESULT = Path(__file__).parents[2] / "benchmarks/results/sequences-layers/result.json"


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


@jax.jit
def risks(model, prior, tasks):
    """The model's and the Kalman filter's, at each position."""

    def both(task):
        truth = along(task).truth
        return [(predict_along(each, task).mean - truth) ** 2 for each in (model, prior.posterior)]

    return jax.lax.map(both, tasks, batch_size=32)


@pytest.mark.slow
@pytest.mark.parametrize("rate", CONFIG.forgetting.rates)
def test_online_ridge_is_within_a_tenth_of_the_kalman_filter(rate):
    """With the recorded settings, on other tasks than those of the recorded run."""
    rows = json.loads(RESULT.read_text())["tables"]["constructed"]
    (row,), prior = where(rows, rate=rate, method="online ridge"), icl.priors.Drift(8, 0.3, rate)
    model = icl.construct.online_ridge(8, row["value"], row["decay"])
    found = jax.device_get(risks(model, prior, sample(prior, jax.random.split(KEY, 256), 256)))
    overall, settled = (
        Estimate(found[0][:, first:].mean(axis=1)) / Estimate(found[1][:, first:].mean(axis=1))
        for first in (0, 129)
    )
    assert 1 < overall.mean < 1.1 - 3 * overall.stderr
    # At a rate of 0.1 the second half is too near to a tenth for any test to tell them apart.
    assert settled.mean == pytest.approx(row["ratio"]["mean"], abs=4 * float(settled.stderr))
    assert row["ratio"]["mean"] < 1.1
