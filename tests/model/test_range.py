"""A trained model says when a prompt is far from what it was trained on."""

import math

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import icljax as icl
from icljax.experiments._adapt import _shared

PRICES = icl.priors.Linear(2, 30.0, 1e4, inputs=icl.priors.Normal([2000, 0], [10, 1e3]))


def calibrated(prior):
    recipe = icl.train.Recipe(prior, optax.sgd(0), context=16)
    return icl.train.start(helpers.KEY, helpers.standard(depth=1, causal=True), recipe).params


@pytest.mark.parametrize(
    ("model", "prior"),
    [
        (lambda: icl.pretrained("fourier-d3"), icl.priors.Fourier),
        (lambda: icl.pretrained("besov-d1"), lambda: _shared.besov_mixture(levels=5)),
        (lambda: calibrated(PRICES), lambda: PRICES),
    ],
    ids=["fourier", "besov", "own"],
)
def test_far_prompts_are_flagged_and_the_priors_own_are_not(model, prior):
    model, prior = model(), prior()
    draw = jax.jit(jax.vmap(lambda key: prior.sample(key, 16, 2).prompt))
    prompts, units = draw(jax.random.split(jax.random.key(5), 2048)), model.embedding
    flags = jax.jit(jax.vmap(lambda p: icl.predict(model, p).diagnostics.out_of_range))
    assert not flags(prompts).any()
    assert flags(prompts.replace(y=prompts.y + 20 * units.y_scale)).all()
    assert flags(prompts.replace(x=prompts.x - 8 * units.x_scale)).all()
    one = jax.tree.map(lambda a: a[0], prompts)
    one = helpers.padded(one.replace(query=one.query.at[1].add(15 * units.x_scale)), filler=1e9)
    assert icl.predict(model, one).ok.tolist() == [True, False]


def test_the_shipped_models_have_tight_limits():
    model, prompt = (
        icl.pretrained("fourier-d3"),
        icl.priors.Fourier().sample(helpers.KEY, 16, 2).prompt,
    )
    assert not icl.predict(model, prompt.replace(y=prompt.y + 1)).ok.any()
    assert not icl.predict(model, prompt.replace(y=prompt.y.at[3].add(1))).ok.any()
    query = jnp.array([[0.5, 0.5, 1.0], [0.5, 0.5, 1.3]])
    assert icl.predict(model, prompt.replace(query=query)).ok.tolist() == [True, False]


def test_every_way_of_predicting_flags_and_the_limits_can_be_lifted():
    model, prompt = calibrated(PRICES), PRICES.sample(helpers.KEY, 6, 2).prompt
    prompt = prompt.replace(y=prompt.y.at[3].add(100 * model.embedding.y_scale))
    assert icl.encode(model, prompt).predict(prompt.query).diagnostics.out_of_range.all()
    assert np.flatnonzero(icl.predict_prefixes(model, prompt).ok).tolist() == [1, 2, 3]
    lifted = model.replace(embedding=model.embedding.replace(y_limit=math.inf))
    assert icl.predict(lifted, prompt).ok.all()
    assert icl.predict(helpers.standard(depth=1, causal=True), prompt).ok.all()  # it has no range
