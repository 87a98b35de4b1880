"""Whatever pads a context refuses a function that ignores the mask."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY
from jax.tree_util import Partial

import icljax as icl
from icljax import priors
from icljax.kernels import RBF
from icljax.train import Curriculum, Recipe

LINES, RANGE = priors.Linear(2, 0.1), (4, 16)
PADDED = "changes when a context of .* is padded to 16"


def start(model, prior=LINES, context=RANGE, **options):
    return icl.train.start(KEY, model, Recipe(prior, optax.sgd(0.1), 2, context, 2, **options))


def careless(weight, prompt):
    return weight * prompt.query @ (prompt.x * prompt.y[:, None]).mean(axis=0)


def careful(weight, prompt):
    pairs = prompt.x * prompt.y[:, None]
    return weight * prompt.query @ pairs.mean(axis=0, where=prompt.mask[:, None])


def left_padded(filler):
    x = np.random.default_rng(0).normal(size=(4, 18, 2))
    mask, y = np.tile(np.arange(16) >= 7, (4, 1)), x.sum(axis=2)
    context = {"x": x[:, :16], "y": np.where(mask, y[:, :16], filler), "mask": mask}
    return [context | {"query": x[:, 16:], "target": y[:, 16:]}]


def features(function):
    return lambda prompt: function(prompt)[None, :, None]


# Each pads a context for a function of a prompt.
PADDERS = {
    "start": lambda f: start(f),
    "pretrain": lambda f: icl.pretrain(KEY, f, LINES, 0, 2, RANGE),
    "pretrain under vmap": lambda f: jax.vmap(lambda key: icl.pretrain(key, f, LINES, 0, 2, RANGE))(
        jax.random.split(KEY)
    ),
    "start under jit": jax.jit(start),
    "curriculum": lambda f: start(f, context=16, curriculum=Curriculum(9, context=4)),
    "batches": lambda f: icl.pretrain(KEY, f, left_padded(0.0), 0),
    "evaluate": lambda f: icl.evaluate(KEY, f, LINES, 2, RANGE),
    "evaluate under jit": lambda f: jax.jit(lambda f: icl.evaluate(KEY, f, LINES, 2, RANGE))(f),
    "a closure under vmap": lambda f: jax.vmap(
        lambda w: icl.evaluate(KEY, lambda prompt: w * f(prompt), LINES, 2, RANGE)
    )(jnp.ones(2)),
    "probe": lambda f: icl.analysis.probe(KEY, features(f), LINES, 2, RANGE),
    "prefixes": lambda f: icl.predict_prefixes(f, helpers.prompt(16)),
}


@pytest.mark.parametrize("name", PADDERS)
def test_a_mean_over_the_padding_is_refused(name):
    with pytest.raises(ValueError, match=PADDED):
        PADDERS[name](Partial(careless, 1.0))


def test_a_read_out_of_zero_hides_nothing_unless_it_is_frozen():
    def model(weights, prompt):
        return careless(weights["careless"], prompt) + careful(weights["careful"], prompt)

    fresh = Partial(model, {"careless": 0.0, "careful": 0.0})
    with pytest.raises(ValueError, match=PADDED):
        start(fresh)
    icl.train.start(KEY, fresh, Recipe(LINES, optax.sgd(0.1), context=RANGE), trainable="careful")


def test_a_loss_a_metric_and_a_posterior_must_heed_the_mask_too():
    def loss(model, task):
        return jnp.mean((model(task.prompt) - task.prompt.y.mean()) ** 2)

    model = Partial(careful, 1.0)
    with pytest.raises(ValueError, match=f"The loss {PADDED}"):
        start(model, loss=loss)
    with pytest.raises(ValueError, match=f"The metric 'mine' {PADDED}"):
        icl.evaluate(KEY, model, LINES, 2, RANGE, metrics={"mine": loss})
    prior = priors.from_function(LINES.sample, posterior=lambda p: icl.Point(careless(1.0, p)))
    with pytest.raises(ValueError, match=f"The prior's posterior {PADDED}"):
        start(model, prior, loss="posterior_mean")


def test_the_padding_of_batches_is_tried_as_it_comes():
    def summed(weight, prompt):  # right only if the padding is zero and comes first
        return (weight * prompt.y.sum() + prompt.y[-1]) * prompt.query[:, 0]

    icl.pretrain(KEY, Partial(summed, 1.0), left_padded(0.0), 0)
    with pytest.raises(ValueError, match=PADDED):
        icl.pretrain(KEY, Partial(summed, 1.0), left_padded(np.nan), 0)


def in_bfloat16(weights, prompt):
    z = jnp.column_stack([prompt.x, prompt.y]).astype(jnp.bfloat16)
    for matrix in weights.astype(jnp.bfloat16):
        z = jnp.tanh(z @ matrix) + z.mean(axis=0, where=prompt.mask[:, None])
    return prompt.query @ z.sum(axis=0, where=prompt.mask[:, None])[:2]


def ill_conditioned(noise, prompt):
    return icl.reference.gp(RBF(3.0), noise, prompt)


def one_length_only(weights, prompt):
    return prompt.query[:, 0] * (weights @ prompt.y)


@pytest.mark.parametrize(
    "model",
    [
        lambda: Partial(in_bfloat16, np.random.default_rng(0).normal(size=(4, 3, 3))),
        lambda: Partial(ill_conditioned, 2e-3),
        lambda: Partial(one_length_only, np.ones(16)),
    ],
    ids=["bfloat16", "ill-conditioned", "one length only"],
)
def test_rounding_is_not_refused_nor_is_a_network_for_one_length(model):
    assert start(model()).step == 0


def blind(q, k, v, mask):
    return jax.nn.softmax(q @ k.T) @ v


def diluted(q, k, v, mask):
    return jnp.where(mask, q @ k.T, 0) @ v / len(k)


@pytest.mark.parametrize(
    ("attention", "options"),
    [(blind, {"context": RANGE}), (diluted, {"context": RANGE}), (blind, {"causal": True})],
)
def test_an_attention_function_must_heed_its_mask(attention, options):
    model = helpers.standard(depth=1, attention=attention, causal=options.get("causal", False))
    recipe = Recipe(LINES, optax.sgd(0.1), 4, options.get("context", 8))
    state = jax.eval_shape(icl.train.start, KEY, model, recipe)
    with pytest.raises(ValueError, match="keys that its mask hides"):
        jax.eval_shape(icl.train.step, KEY, state, recipe)  # on several devices
    if "causal" not in options:  # with no padding, nothing is hidden
        assert jax.eval_shape(icl.predict, model, helpers.prompt()).mean.shape == (3,)
