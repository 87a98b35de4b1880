import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import KEY

import icljax as icl
from icljax import reference

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def test_a_table_pairs_its_estimators_on_shared_tasks():
    prior = icl.priors.Linear(2, 0.5)
    models = {"zero": lambda prompt: 0 * prompt.query[:, 0], "bayes": prior.posterior}
    table = icl.evaluate(KEY, models, {"linear": prior}, 32, contexts=[2, 8], baseline="bayes")
    frame = pd.DataFrame(table).set_index(["context", "model", "metric"])
    alone = [icl.evaluate(KEY, model, prior, 32, 8)["risk"] for model in models.values()]
    gap, cell = alone[0] - alone[1], frame.loc[8, "zero", "risk"]
    found = cell[["mean", "difference", "difference_stderr"]].to_numpy(float)
    helpers.close(found, np.array([alone[0].mean, gap.mean, gap.stderr]), 1e-12)
    assert len(frame) == 2 * (3 + 5) == len(str(table).splitlines()) - 1
    with pytest.raises(ValueError, match="baseline must be one of 'zero', 'bayes'"):
        icl.evaluate(KEY, models, prior, baseline="ridge")


def test_a_function_gains_nothing_from_ignoring_the_mask():
    models = {
        "masked": functools.partial(reference.ridge, ridge=0.0),
        "careless": lambda prompt: prompt.query @ jnp.linalg.lstsq(prompt.x, prompt.y)[0],
    }
    metrics = {"": lambda model, task: (icl.predict(model, task.prompt).mean - task.truth) ** 2}
    rows = icl.evaluate(KEY, models, icl.priors.Linear(3), 32, (1, 4), metrics=metrics)
    assert abs(rows[1]["difference"]) < 1e-8 < 0.1 < rows[1]["mean"]


def test_numpy_is_refused_where_it_would_be_traced():
    def sampler(key, n, m):
        x = np.random.default_rng().normal(size=n + m)
        return icl.Task(icl.Prompt(x[:n], x[:n], x[n:]), x[n:])

    def partly(key, n, m):
        x, slope = jax.random.normal(key, n + m), np.random.default_rng().normal()
        return icl.Task(icl.Prompt(x[:n], slope * x[:n], x[n:]), x[n:])

    for given in (sampler, partly):
        with pytest.raises(ValueError, match="different tasks for one key"):
            icl.evaluate(KEY, reference.least_squares, given)
    with pytest.raises(ValueError, match=r"of 'mine'.*pure_callback"):
        icl.evaluate(KEY, {"mine": lambda p: np.asarray(p.query)[:, 0]}, icl.priors.Linear(1))
    with pytest.raises(ValueError, match=r"contexts=\[4, 8\] to score each"):
        icl.evaluate(KEY, reference.least_squares, icl.priors.Linear(1), context=[4, 8])
