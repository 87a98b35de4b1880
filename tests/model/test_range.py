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
UNIT_GP = icl.priors.GP(icl.kernels.RBF(0.8), 0.2, 2)


def calibrated(prior, context=16, model=None):
    model = model or helpers.standard(depth=1, causal=True)
    return icl.train.start(
        helpers.KEY, model, icl.train.Recipe(prior, optax.sgd(0), 1, context)
    ).params


def fresh_tasks(prior, n, count=2048):
    keys = jax.random.split(jax.random.key(5), count)
    return jax.jit(lambda: jax.lax.map(lambda key: prior.sample(key, n, 2), keys))()


@jax.jit
def share_flagged(model, prompts):
    flags = jax.vmap(lambda prompt: icl.predict(model, prompt).diagnostics.out_of_range)(prompts)
    return flags.any(axis=1).mean()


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
    assert flags(prompts).any(axis=1).mean() < 0.01
    assert flags(prompts.replace(y=prompts.y + 20 * units.y_scale)).all()
    assert flags(prompts.replace(x=prompts.x - 8 * units.x_scale)).all()
    one = jax.tree.map(lambda a: a[0], prompts)
    one = helpers.padded(one.replace(query=one.query.at[1].add(15 * units.x_scale)), filler=1e9)
    assert icl.predict(model, one).ok.tolist() == [True, False]


def test_shifted_and_tripled_labels_are_flagged():
    model, prompts = calibrated(UNIT_GP, (8, 32)), fresh_tasks(UNIT_GP, 32).prompt
    assert share_flagged(model, prompts) < 0.01
    assert share_flagged(model, prompts.replace(y=prompts.y + 7)) > 0.99
    assert share_flagged(model, prompts.replace(y=3 * prompts.y)) > 0.7
    assert share_flagged(model, prompts.replace(y=prompts.y / 100)) > 0.99


def test_evaluate_warns_of_more_flags_than_chance_gives(recwarn):
    def ok(share):
        wide = icl.priors.Linear(2, variance=1e4)
        prior = icl.priors.Mixture([icl.priors.Linear(2), wide], [1 - share, share])
        return icl.evaluate(helpers.KEY, model, prior, 2048, 16, 1, metrics=["risk"])["ok"].mean

    model = calibrated(icl.priors.Linear(2))
    assert 0.99 < ok(0.003) < 1
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="not ok"):
        ok(0.03)


def heavy_tailed(key, n, m):
    """Lognormal inputs, and labels with no variance."""
    x_key, y_key = jax.random.split(key)
    x, y = jnp.exp(2 * jax.random.normal(x_key, (n + m, 2))), jax.random.cauchy(y_key, (n + m,))
    return icl.Task(icl.Prompt(x[:n], y[:n], x[n:]), y[n:])


def test_heavy_tails_are_not_flagged_in_shorter_or_far_longer_contexts():
    model = calibrated(prior := icl.priors.from_function(heavy_tailed))
    prompts = fresh_tasks(prior, 256).prompt
    for n in (1, 5, 16, 32, 256):
        mask = np.broadcast_to(np.arange(256) < n, prompts.y.shape)
        assert share_flagged(model, prompts.replace(mask=mask)) < 0.01


def test_further_training_widens_the_range_and_keeps_the_units():
    narrow, wide = icl.priors.Linear(2), icl.priors.Linear(2, inputs=icl.priors.Normal(20, 5))
    second = calibrated(wide, model=(first := calibrated(narrow)))
    old, new = (fresh_tasks(prior, 16).prompt for prior in (narrow, wide))
    assert share_flagged(first, new) == 1
    assert max(share_flagged(second, old), share_flagged(second, new)) < 0.01
    assert second.embedding.y_scale == first.embedding.y_scale


@pytest.mark.slow
def test_the_range_of_batches_holds_the_later_ones_too():
    tasks, narrow = fresh_tasks(UNIT_GP, 16), icl.priors.GP(icl.kernels.RBF(0.8, 0.1), 0.02, 2)
    batches = [jax.tree.map(lambda a, i=i: a[i : i + 64], tasks) for i in range(0, 1024, 64)]
    batches, unseen = (
        [fresh_tasks(narrow, 16, 64), *batches],
        jax.tree.map(lambda a: a[1024:], tasks.prompt),
    )
    start, options = helpers.standard(depth=1, causal=True), {"optimizer": optax.sgd(0)}
    model = icl.pretrain(helpers.KEY, start, batches, 17, **options).model
    assert share_flagged(model, unseen) < 0.01
    assert share_flagged(model, unseen.replace(y=unseen.y + 7)) > 0.99


def test_an_optimiser_never_sees_the_range():
    recipe = icl.train.Recipe(PRICES, optax.adam(0.1), context=2)
    state = jax.eval_shape(icl.train.start, helpers.KEY, helpers.standard(depth=1), recipe)
    assert state.params.embedding.ranges is not None
    assert state.optimizer[0].mu.embedding.ranges is None


def test_a_model_saved_without_a_range_keeps_its_wide_limits_until_it_trains():
    model, prompt = calibrated(PRICES), PRICES.sample(helpers.KEY, 16, 2).prompt
    old = model.replace(embedding=model.embedding.replace(ranges=None))
    near, far = (prompt.replace(y=prompt.y * 0 + k * model.embedding.y_scale) for k in (6, 20))
    assert icl.predict(old, near).ok.all()
    assert not icl.predict(old, far).ok.any()
    assert not icl.predict(calibrated(PRICES, model=old), near).ok.any()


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
