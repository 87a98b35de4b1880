import helpers
import jax
import pytest

import icljax as icl
from icljax._core import limits

PRIOR = icl.priors.Linear(2)
MODEL = icl.construct.least_squares(2, 2)


@pytest.mark.parametrize(
    "name", ["steps", "batch_size", "context", "queries", "evaluate_tasks", "steps_per_dispatch"]
)
@pytest.mark.parametrize("size", [10**10, 10**30])
def test_pretrain_names_a_size_past_its_limit(name, size):
    with pytest.raises(ValueError, match=f"^{name}={size} .* the limit is"):
        icl.pretrain(helpers.KEY, MODEL, PRIOR, **{name: size})


@pytest.mark.parametrize("name", ["tasks", "context", "queries"])
def test_evaluate_names_a_size_past_its_limit(name):
    with pytest.raises(ValueError, match=f"^{name}=10000000000 .* the limit is"):
        icl.evaluate(helpers.KEY, MODEL, PRIOR, **{name: 10**10})


def test_schedules_have_the_limit_of_steps():
    for make in (icl.train.muon, icl.train.relative_adam, icl.train.Curriculum):
        with pytest.raises(ValueError, match="steps=1000000000000 "):
            make(10**12)


def wasteful(key, n, m):
    """It factors a matrix of 16 MB, which only the compiled program shows."""
    x = jax.numpy.linalg.cholesky(jax.random.normal(key, (n + m, n + m)))[:, :2]
    return icl.Task(icl.Prompt(x[:n], x[:n, 0], x[n:]), x[n:, 0])


def test_what_will_not_fit_is_refused_with_the_estimate_but_still_traces(monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 10**6)
    prior = icl.priors.from_function(wasteful)
    for job in (icl.pretrain, icl.evaluate):
        with pytest.raises(ValueError, match=r"context=2000 and queries=16 needs about 0\.\d+ GB"):
            job(helpers.KEY, MODEL, prior, 2, context=2000)
        jax.eval_shape(lambda key, job=job: job(key, MODEL, prior, 2, context=2000), helpers.KEY)


def test_a_fresh_models_calibration_must_fit(monkeypatch):
    model = icl.init(helpers.KEY, 2, 2, 1, 1, attention="linear")
    monkeypatch.setattr(limits, "_memory", lambda: 10**7)
    with pytest.raises(ValueError, match="scales with context=5000"):
        icl.pretrain(helpers.KEY, model, PRIOR, 1, 1, 5000)
