import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import close, moments
from matplotlib.figure import Figure

import icljax as icl
from icljax.intervene import ablate, effects, patch, run_from, up_to

MODELS = {
    "gp-normalized": lambda: icl.construct.gp(icl.kernels.RBF([0.8, 1.1]), 0.5, 2, 4, 16),
    "gp-wide": lambda: icl.construct.gp(icl.kernels.RBF(), 0.5, 2, 3, 16, solver="newton_schulz"),
    "standard": lambda: helpers.standard(head=icl.heads.Gaussian(), causal=True, loop=True),
}
PROMPT, OTHER = helpers.prompt(), helpers.prompt(seed=1)


def descent(depth):
    return icl.construct.least_squares(2, depth, step_size=0.4, ridge=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_edit_that_changes_nothing_changes_no_value_or_gradient(name, x64, strict):
    model, prompt = MODELS[name](), helpers.padded(helpers.prompt())

    def unchanged(layer, stream):
        return stream

    def run(**options):
        def total(model, x, y, query):
            out = icl.predict(model, icl.Prompt(x, y, query, prompt.mask), **options)
            return moments(out).sum(), (moments(out), out.ok, out.diagnostics.error_bound)

        gradient = jax.grad(total, (0, 1, 2, 3), has_aux=True)
        return jax.jit(gradient)(model, prompt.x, prompt.y, prompt.query)

    close(run(edit=unchanged), run(), 1e-8)
    streams = jax.jit(lambda: [icl.trace(model, prompt, edit=e).stream for e in (None, unchanged)])
    close(*streams(), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "fast"), [(4, True), (0, False)])
def test_zeroing_the_iterate_leaves_the_model_of_the_remaining_depth(k, fast):
    seen = []

    def edit(layer, stream):
        seen.append((layer, {name: a.shape for name, a in stream.items()}))
        return stream | {"fit": 0} if layer == k else stream

    found, rest = icl.predict(descent(6), PROMPT, edit=edit, fast=fast), descent(6 - k)
    assert (found.mean == icl.predict(rest, PROMPT, edit=lambda *_: {}, fast=fast).mean).all()
    close(found, icl.predict(rest, PROMPT), 1e-5)
    assert seen == [(i, {"x": (3, 13, 2), "y": (3, 13, 1), "fit": (3, 13, 1)}) for i in range(7)]


@pytest.mark.slow
def test_a_traced_layer_and_a_gradient_in_the_edit():
    def zeroed(layer):
        return icl.predict(descent(4), PROMPT, edit=patch({"fit": 0}, layer)).mean

    expected = [icl.predict(descent(4 - k), PROMPT).mean for k in range(4)]
    close(jax.jit(jax.vmap(zeroed))(jnp.arange(4)), jnp.stack(expected), 1e-6)

    def scaled(gain):
        def edit(layer, stream):
            return {"y": gain * stream["y"]} if layer == 0 else {}

        return icl.predict(descent(4), PROMPT, edit=edit).mean.sum()

    close(jax.grad(scaled)(2.0), expected[0].sum(), 1e-5)  # it is linear in the labels


@pytest.mark.parametrize("name", ["gp-normalized", "standard"])
def test_patching_and_running_from_a_layer(name):
    model = MODELS[name]()
    source, expected = icl.trace(model, OTHER), moments(icl.predict(model, OTHER))
    for layer in (0, 1, model.depth):
        close(moments(run_from(model, PROMPT, layer, source)), expected, 1e-4)
    mixed = moments(icl.predict(model, OTHER.replace(query=PROMPT.query)))
    close(moments(icl.predict(model, PROMPT, edit=patch(source, 0, tokens=slice(12)))), mixed, 1e-4)
    edited = icl.trace(model, PROMPT, edit=patch(source, 1, tokens=[2, -1])).stream
    before = icl.trace(model, PROMPT).stream
    assert (edited[1, :, [2, -1]] == source.stream[1, :, [2, -1]]).all()
    close((edited[0], edited[1, :, :2]), (before[0], before[1, :, :2]), 1e-5)


@pytest.mark.slow
def test_running_up_to_a_layer_and_ablating_a_block():
    for k in (1, 3):
        close(icl.predict(up_to(descent(5), k), PROMPT), icl.predict(descent(k), PROMPT), 1e-5)
    with pytest.warns(RuntimeWarning, match="'fit' is read, but nothing writes it"):
        assert not icl.predict(up_to(descent(5), 0), PROMPT).mean.any()
    for part in (None, "attention"):
        model = ablate(icl.construct.least_squares(2, 5), 2, part)
        assert model.depth == 5
        close(
            *(icl.predict(m, PROMPT).mean for m in (model, icl.construct.least_squares(2, 4))), 1e-5
        )


def test_ablating_a_head_equals_zeroing_its_values():
    model = helpers.standard()
    first, second = model.blocks
    (head,), ff = second.attention, second.feed_forward
    value = model.registers.stream @ head.value.matrix.at[:, 4:].set(0)
    changes = {
        1: {"attention": head.replace(value=value)},
        "feed_forward": {"feed_forward": ff.replace(output=0 * ff.output)},
    }
    for part, change in changes.items():
        expected = icl.predict(model.replace(blocks=[first, second.replace(**change)]), PROMPT).mean
        close(icl.predict(ablate(model, 2, part), PROMPT).mean, expected, 1e-6)
        assert np.abs(expected - icl.predict(model, PROMPT).mean).max() > 1e-4


def test_the_map_of_effects_and_its_plot():
    model, source = descent(3), icl.trace(descent(3), OTHER)
    found = effects(model, PROMPT, OTHER, tokens=slice(12))
    assert list(found) == ["x", "y", "fit"]
    for name, layer in np.broadcast(np.array(list(found))[:, None], np.arange(4)):
        out = icl.predict(model, PROMPT, edit=patch(source, int(layer), str(name), slice(12)))
        close(found[name][layer], out.mean - icl.predict(model, PROMPT).mean, 1e-5)
    assert not found["x"][3].any()
    image = icl.plot.effects(found, Figure().subplots()).images[0].get_array()
    close(np.asarray(image[:, 1]), np.abs(found["y"]).mean(axis=1), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gp", "newton_schulz", "mixture", "ridge", "logistic"])
def test_the_error_bound_stays_true_whatever_is_edited(name, x64):
    kernel, prompt = icl.kernels.RBF(), helpers.classes(n=10)
    arrays, construct = oracles.arrays(prompt), icl.construct
    posterior = oracles.gp(oracles.rbf(), 0.5, *arrays)[0]
    model, exact = {
        "gp": lambda: (construct.gp(kernel, 0.5, 2, 24, 10), posterior),
        "newton_schulz": lambda: (construct.gp(kernel, 0.5, 2, 10, 10, solver=name), posterior),
        "mixture": lambda: (construct.gp_mixture([kernel], [0.5], 2, 10), posterior),
        "ridge": lambda: (descent(50), oracles.gp(oracles.linear(), 1.0, *arrays)[0]),
        "logistic": lambda: (
            construct.logistic(kernel, 0.2, 2, 20),
            oracles.logistic(oracles.rbf(), 0.2, *arrays)[:, 1],
        ),
    }[name]()
    assert icl.predict(model, prompt).diagnostics.error_bound.max() < 1e-2
    errors = []
    for register in model.registers.names:
        for at in (0, model.depth - 1, model.depth):

            def edit(layer, stream, register=register, at=at):
                return {register: 0.7 * stream[register] + 0.1} if layer == at else {}

            out = icl.predict(model, prompt, edit=edit)
            errors.append(np.abs(out.mean - exact))
            assert (errors[-1] <= out.diagnostics.error_bound + 1e-9)[out.ok].all()
    assert np.nanmax(errors) > 0.03
    broken = icl.predict(model, prompt, edit=patch(dict.fromkeys(model.registers.names, np.nan), 1))
    assert not broken.ok.any()


def test_a_query_that_is_not_finite_stays_so():
    prompt = PROMPT.replace(query=PROMPT.query.at[1].set(np.nan))
    for model in (descent(2), helpers.standard()):
        assert icl.predict(model, prompt, edit=lambda *_: {}).ok.tolist() == [True, False, True]
        stream = icl.trace(model, prompt, edit=lambda *_: {}).stream
        assert np.isnan(stream[:, *((0, -2) if model.shared else (1, -1))]).all()


def test_mistakes_are_named():
    model, source = descent(3), icl.trace(descent(3), OTHER)
    shorter = icl.trace(model, helpers.prompt(n=5))
    for edit, message in (
        (lambda layer, stream: None, "At layer 0, what edit returns must be a dict"),
        (lambda layer, stream: {"fti": 0}, "register that edit returns"),
        (lambda layer, stream: {"fit": jnp.zeros(13)}, r"shape \(13,\), which does not fit"),
        (patch({"fit": 0}, 4), "no layer 4: the last is 3"),
        (patch({"w": 0}, 1), "A patched register"),
        (patch(shorter, 1), "does not fit"),
        (patch(source, 1, tokens=13), "does not pick from the 13 tokens"),
        ("zero", "edit must be a function"),
    ):
        with pytest.raises(ValueError, match=message):
            icl.predict(model, PROMPT, edit=edit)
    for call, message in (
        (lambda: patch(source, 4), "no layer 4"),
        (lambda: patch(source, 1, "w"), "The register"),
        (lambda: up_to(model, 4), "no layer 4"),
        (lambda: ablate(model, 0), "layer"),
        (lambda: ablate(model, 1, 1), "A part of layer 1"),
        (lambda: ablate(model, 1, "feed_forward"), "A part of layer 1"),
        (lambda: run_from(model, PROMPT, 1, {"fit": 0}), r"lacks \['x', 'y'\]"),
        (lambda: effects(model, PROMPT, helpers.prompt(n=5)), "same shapes"),
        (lambda: icl.predict(icl.reference.least_squares, PROMPT, edit=dict), "no stream to edit"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
