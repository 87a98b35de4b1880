import helpers
import jax
import jax.numpy as jnp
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


@pytest.mark.parametrize("name", ["construction", "bins", "baseline", "joint", "careless"])
def test_any_estimator_has_a_prefix_curve(name):
    gp = helpers.CONSTRUCTIONS["gp-normalized"]()
    model = {
        "construction": gp,
        "bins": icl.construct.binned(gp, np.linspace(-4, 4, 6)),
        "baseline": icl.reference.least_squares,
        "joint": lambda prompt: icl.reference.gp_joint(icl.kernels.RBF(), 0.2, prompt),
        "careless": lambda prompt: prompt.y.sum()[None],  # it ignores the mask
    }[name]
    bare = helpers.prompt(5)
    out = jax.jit(lambda prompt: icl.predict_prefixes(model, prompt))(helpers.padded(bare))
    expected = icl.predict(model, icl.Prompt(bare.x[:3], bare.y[:3], bare.x[3:4]))
    helpers.close(helpers.moments(out)[:, 4], helpers.moments(expected)[:, 0], 1e-10)
    assert np.flatnonzero(out.ok).tolist() == [1, 2, 3, 4, 5][name == "baseline" :]


def test_a_model_that_cannot_reuse_a_context_says_so():
    with pytest.raises(ValueError, match="sequence of its own"):
        icl.encode(helpers.CONSTRUCTIONS["gd"](), helpers.prompt())


def nearby(q, k, v, mask, positions):
    distance = positions[:, None] - np.arange(len(k))[None]
    weights = jnp.where(mask, jnp.exp(q @ k.T - 0.1 * distance.astype(q.dtype) ** 2), 0)
    return weights @ v / (1 + weights.sum(1, keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_a_function_that_reads_positions_gives_one_value_on_every_path(causal):
    model = helpers.perturbed(helpers.standard(attention=nearby, causal=causal), 0.2)
    prompt = helpers.prompt(n=5)
    last = prompt.replace(query=prompt.query[-1:])
    z = icl.trace(model, last).stream[:, 0]

    # In the plain pass, the query is the row after the context.
    block, norm = model.blocks[0], model.blocks[0].attention_norm
    bare = model.replace(blocks=[block.replace(feed_forward=None)])
    (head,), seen = block.attention, norm(z[0])
    q, k, v = (seen @ model.registers.matrix(m) for m in (head.query, head.key, head.value))
    mask = np.tri(6, 5, dtype=bool) | (not causal)
    out = [nearby(q[:, c], k[:5, c], v[:5, c], mask, np.arange(6)) for c in (slice(4), slice(4, 8))]
    expected = z[0] + jnp.hstack(out) @ head.output.matrix.T
    helpers.close(icl.trace(bare, last).stream[1, 0], expected, 1e-12)

    expected = icl.predict(model, last, fast=False).mean[0]
    found = [icl.encode(model, prompt).predict(prompt.query)]
    found += [icl.predict(model.replace(shared=False), prompt)]
    found += [icl.predict(model, helpers.padded(prompt))]
    if causal:
        longer = icl.Prompt(
            jnp.vstack([prompt.x, last.query]), jnp.append(prompt.y, 0.0), last.query
        )
        found += [icl.predict_prefixes(model, helpers.padded(longer, extra=1))]
    helpers.close([out.mean[-1] for out in found], [expected] * len(found), 1e-12)
