"""Other libraries' modules, in `pretrain` and `evaluate`."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from helpers import KEY, close

import icljax as icl

pytestmark = pytest.mark.slow

eqx = pytest.importorskip("equinox")
PRIOR = icl.priors.Linear(2, 0.1)
OPTIONS = {"batch_size": 8, "context": 16, "queries": 4, "optimizer": optax.sgd(0.2)}


def features(prompt):
    """The prediction after a gradient step, by coordinate."""
    kept = None if prompt.mask is None else prompt.mask[:, None]
    return prompt.query * jnp.mean(prompt.x * prompt.y[:, None], 0, keepdims=True, where=kept)


class NNX(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.dropout, self.constant = nnx.Dropout(rate, rngs=rngs), nnx.Variable(jnp.ones(()))
        self.linear = nnx.Linear(
            2, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, prompt):
        return self.constant[...] * self.linear(self.dropout(features(prompt)))


class Linen(linen.Module):
    rate: float

    @linen.compact
    def __call__(self, prompt, train):
        kept = linen.Dropout(self.rate, deterministic=not train)(features(prompt))
        return linen.Dense(1, use_bias=False, kernel_init=linen.initializers.zeros)(kept)


class Equinox(eqx.Module):
    dropout: eqx.nn.Dropout
    kernel: jax.Array
    finish: callable

    def __init__(self, rate):
        self.dropout, self.kernel, self.finish = eqx.nn.Dropout(rate), jnp.zeros((2, 1)), jnp.ravel

    def __call__(self, prompt, *, key=None):
        return self.finish(self.dropout(features(prompt), key=key) @ self.kernel)


def plain(kernel, prompt):
    return features(prompt) @ kernel


each_library = pytest.mark.parametrize("kind", [NNX, Linen, Equinox])


def kernel_of(run):
    (kernel,) = jax.tree.leaves(run.params)
    return kernel


def test_a_module_that_heeds_the_mask_trains_on_a_range_with_dropout():
    """The best weight is 1/E[1 + 3/n] = 0.90, times the 0.9 that dropout keeps."""
    options = OPTIONS | {"batch_size": 64, "context": (8, 64), "optimizer": optax.sgd(0.02)}
    close(kernel_of(icl.pretrain(KEY, NNX(0.1), PRIOR, 150, **options)), 0.81, 0.04)


@each_library
def test_a_module_trains_as_its_function_does(kind):
    function = jax.tree_util.Partial(plain, jnp.zeros((2, 1)))
    runs = [icl.pretrain(KEY, model, PRIOR, 10, **OPTIONS) for model in (kind(0.0), function)]
    close(*((run.losses, kernel_of(run)) for run in runs), 1e-5)
    assert kernel_of(runs[0]).min() > 0.3
    assert isinstance(runs[0].model, kind) or kind is Linen


@each_library
def test_dropout_is_fresh_in_training_and_off_in_evaluation(kind):
    """Keeping a share q of the features shrinks the best weights by about q."""
    seen, options = [], OPTIONS | {"batch_size": 64, "optimizer": optax.sgd(0.02)}
    run = icl.pretrain(
        KEY,
        kind(0.5),
        PRIOR,
        100,
        **options,
        evaluate_every=100,
        callback=lambda _, m: seen.append(m),
    )
    assert 0.3 < kernel_of(run).min() < kernel_of(run).max() < 0.55
    prompt, function = helpers.prompt(), jax.tree_util.Partial(plain, kernel_of(run))
    for model in (run.model, seen[-1]):
        close(icl.predict(model, prompt).mean, function(prompt)[:, 0], 1e-6)
    if kind is NNX:
        (training := run.model).train()
    elif kind is Linen:
        training = Linen(0.5).bind(run.params)
    else:
        training = eqx.nn.inference_mode(run.model, False)
    scores = [icl.evaluate(KEY, model, PRIOR, 256, 16, 4) for model in (training, function)]
    close(scores[0]["risk"].values, scores[1]["risk"].values, 1e-5)
    close(run.evaluations[0]["risk"]["mean"], scores[1]["risk"].mean, 1e-5)


@each_library
def test_a_module_resumes_on_other_devices(kind):
    def train(steps, **options):
        return icl.pretrain(KEY, kind(0.3), PRIOR, steps, **OPTIONS, **options)

    train(3, checkpoint_dir="run", devices=jax.devices()[:1])
    resumed, whole = train(6, checkpoint_dir="run"), train(6)
    close((resumed.losses, kernel_of(resumed)), (whole.losses, kernel_of(whole)), 1e-5)


@each_library
def test_a_loss_of_your_own_gets_a_function_with_dropout(kind):
    def loss(model, task):
        return jnp.mean((model(task.prompt).ravel() - task.target) ** 2)

    runs = [icl.pretrain(KEY, kind(0.3), PRIOR, 3, **OPTIONS, loss=f) for f in (loss, None)]
    close(*map(kernel_of, runs), 1e-5)


@each_library
def test_bfloat16_reaches_every_product_of_a_module(kind):
    def products(bfloat16):
        def train(key):
            options = OPTIONS | {"bfloat16": bfloat16, "devices": jax.devices()[:1]}
            return icl.pretrain(key, kind(0.0), PRIOR, 10, **options).params

        lines = jax.jit(train).lower(KEY).as_text().splitlines()
        found = [line for line in lines if "dot_general" in line and "HIGHEST" not in line]
        return ["lhs_precision_type = bf16, rhs_precision_type = bf16" in f for f in found], train(
            KEY
        )

    (halved, weights), (whole, expected) = products(True), products(False)
    assert len(halved) >= 2  # forward and backward; the prior's own products are at full precision
    assert all(halved)
    assert not any(whole)
    close(weights, expected, 2e-2)


def test_a_distribution_trains_by_its_log_loss():
    def model(scale, prompt):
        return icl.Gaussian(jnp.zeros(len(prompt.query)), jnp.exp(scale))

    run = icl.pretrain(KEY, jax.tree_util.Partial(model, -1.0), PRIOR, 50, **OPTIONS)
    assert 1.4 < run.model(helpers.prompt()).variance[0] < 2.8


def test_what_cannot_train_is_named():
    class Normed(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))

        def __call__(self, prompt):
            return self.norm(prompt.query).sum(1)

    class LinenNormed(linen.Module):
        @linen.compact
        def __call__(self, prompt, train):
            return linen.BatchNorm(use_running_average=not train)(prompt.query).sum(1)

    for model in (Normed(), LinenNormed()):
        with pytest.raises(ValueError, match="LayerNorm in place of BatchNorm"):
            icl.pretrain(KEY, model, PRIOR, 1)
    with pytest.raises(ValueError, match="plain function"):
        icl.pretrain(KEY, lambda prompt: prompt.query[:, 0], PRIOR, 1)
    with pytest.raises(ValueError, match=r"module\.bind"):
        icl.evaluate(KEY, Linen(0.0), PRIOR)
    icl.pretrain(KEY, module := NNX(0.1), PRIOR, 1, **OPTIONS)
    assert not np.any(module.linear.kernel[...])  # the caller's own is left as it was
