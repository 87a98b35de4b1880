"""The real fused kernels and precisions. These need a GPU or a TPU."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import icljax as icl
from icljax._core import hardware

pytestmark = pytest.mark.skipif(
    hardware.kernel_for(jax.devices()[0]) is None, reason="needs an accelerator with a kernel"
)
MASKS = {"none": None, "gaps": np.arange(200) % 3 > 0, "empty": np.zeros(200, bool)}


def distance(a, b):
    a, b = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(t)]) for t in (a, b))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_fused_attention_is_as_accurate_as_the_plain_sums(mask, causal):
    model = icl.init(KEY, 2, width=128, depth=2, heads=2, causal=causal)
    prompt = icl.priors.Linear(2).sample(KEY, 200, 16).prompt.replace(mask=MASKS[mask])

    def results(**options):
        def means(model):
            return icl.predict(model.replace(**options), prompt).mean

        both = jax.jit(lambda m: (means(m), jax.grad(lambda m: jnp.sum(means(m) ** 2))(m)))
        with hardware.using(devices=(jax.devices()[0],)):  # a TPU host has several
            return both(model), both.lower(model).as_text()

    exact, (plain, _) = results()[0], results(bfloat16=True, fused=False)
    fused, text = results(bfloat16=True, fused=True)
    assert "__cudnn$fmha" in text or "tpu_custom_call" in text
    for ours, theirs, truth in zip(fused, plain, exact, strict=True):
        assert distance(ours, truth) < max(2 * distance(theirs, truth), 0.01)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("width", [128, 512])
def test_an_equivalent_kernel_is_as_accurate_fused(width, wide):
    model = icl.init(KEY, 2, width=width, depth=2, heads=1)
    prompt = icl.priors.Linear(2).sample(KEY, 512, 4).prompt
    models = [model, *(model.replace(bfloat16=True, fused=fused) for fused in (True, False))]
    with hardware.using(devices=(jax.devices()[0],)), jax.enable_x64(wide):
        exact, fused, plain = (icl.analysis.equivalent_kernel(m, prompt) for m in models)
    assert distance(fused, exact) < max(2 * distance(plain, exact), 0.01)


def test_a_construction_keeps_its_digits_where_a_standard_model_may_lose_them():
    prompt, model = helpers.prompt(), icl.init(KEY, 2, width=256, depth=2)
    solver = icl.construct.gp(icl.kernels.RBF(), 0.2, 2, 14, 16, solver="newton_schulz")
    exact, full = icl.reference.gp(icl.kernels.RBF(), 0.2, prompt), icl.predict(model, prompt)
    with jax.default_matmul_precision("default"):
        assert distance(icl.predict(solver, prompt).mean, exact.mean) < 1e-4
        assert 1e-6 < distance(icl.predict(model, prompt).mean, full.mean) < 0.05


def test_training_in_bfloat16_with_sharding_learns():
    model, prior = icl.init(KEY, 2, width=128, depth=2), icl.priors.Linear(2, noise=0.1)
    options = {"bfloat16": True, "remat": True, "shard": True}
    run = icl.pretrain(KEY, model, prior, 300, context=(64, 256), **options)
    assert icl.evaluate(jax.random.key(1), run.model, prior, context=256)["risk"].mean < 0.2
