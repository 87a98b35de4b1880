import helpers
import jax
import numpy as np
import pytest

import icljax as icl

pytestmark = pytest.mark.usefixtures("x64", "strict")


@pytest.mark.parametrize("options", [{}, {"attention": "linear", "causal": True, "loop": True}])
def test_cached_and_uncached_contexts_agree(options):
    model = helpers.perturbed(helpers.standard(head=icl.heads.Gaussian(), **options), 0.2)
    prompt, query = helpers.padded(helpers.prompt()), helpers.prompt(m=5, seed=1).query
    expected = icl.predict(model, prompt.replace(query=query))
    helpers.close(icl.encode(model, prompt).predict(query), expected, 1e-12)


@pytest.mark.parametrize("attention", ["softmax", "linear", "kernel"])
def test_every_prefix_equals_a_shorter_prompt(attention):
    model = helpers.perturbed(helpers.standard(attention=attention, causal=True), 0.2)
    prompt = helpers.padded(helpers.prompt(n=5))

    def shorter(n):
        mask = prompt.mask & (np.arange(8) < n)
        return icl.predict(model, prompt.replace(query=prompt.x[n][None], mask=mask)).mean[0]

    out = icl.predict_prefixes(model, prompt)
    helpers.close(out.mean[1:6], jax.vmap(shorter)(np.arange(1, 6)), 1e-12)
    assert np.flatnonzero(out.ok).tolist() == [2, 3, 4, 5]


def test_models_that_cannot_reuse_a_context_say_so():
    with pytest.raises(ValueError, match="causal=True"):
        icl.predict_prefixes(helpers.standard(), helpers.prompt())
    with pytest.raises(ValueError, match="sequence of its own"):
        icl.encode(helpers.CONSTRUCTIONS["gd"](), helpers.prompt())
