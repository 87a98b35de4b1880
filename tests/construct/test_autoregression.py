import functools

import dynamics
import helpers
import jax
import numpy as np
import pytest
from helpers import close

import icljax as icl
from icljax import construct, reference

pytestmark = pytest.mark.usefixtures("strict")


def both(order, penalty, **options):
    exact = functools.partial(reference.autoregression, order, penalty)
    return construct.autoregression(order, penalty, **options), exact


def test_the_worked_example(x64):
    prompt = icl.Prompt.sequence([1, 2, 1, -1, -2, -1])
    expected = [0, 0, 3.636364, -2.111801, -2.475182, -1.244535, 1.01654]
    for model in construct.autoregression(), both(2, 0.1)[1]:
        outs = icl.predict_prefixes(model, prompt), icl.predict(model, prompt)
        np.testing.assert_allclose(np.hstack([o.mean for o in outs]), expected, rtol=0, atol=1e-6)
        assert np.hstack([o.ok for o in outs]).tolist() == [False] + [True] * 6


@pytest.mark.parametrize("which", [0, 1], ids=["construction", "reference"])
def test_vectors_inputs_padding_derivatives_and_causality(which, x64):
    rng, mask = np.random.default_rng(0), np.arange(14) % 5 > 0
    y, x = (np.where(mask[:, None], rng.normal(size=(14, k)), np.nan) for k in (2, 1))

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def run(penalty, y, x):
        model = both(3, penalty, outputs=2, dim=1)[which]
        out = icl.predict_prefixes(model, icl.Prompt.sequence(y, x, mask=mask))
        return out.mean[11].sum(), out

    def exact(penalty=0.3, change=0):
        return dynamics.autoregression(3, penalty, (y + change)[mask], x[mask])

    slopes, out = run(0.3, y, x)
    close(out.mean[mask], exact(), 1e-10)
    assert (out.ok[2:] == mask[2:, None]).all()
    assert out.diagnostics.error_bound[out.ok].max() < 1e-12
    step = 1e-6 * rng.normal(size=y.shape)
    change = (exact(0.3 + 1e-6, step) - exact(0.3 - 1e-6, -step))[8].sum() / 2e-6
    close(slopes[0] + np.sum(slopes[1] * step) / 1e-6, change, 1e-6)
    assert not slopes[1][11:].any()

    y[11], x[12] = np.nan, np.inf
    after, spoilt = run(0.3, y, x)
    close((after, spoilt.mean[mask][:9]), (slopes, out.mean[mask][:9]), 1e-14)
    assert not spoilt.ok[12:].any()


@pytest.mark.parametrize("series", dynamics.RAW)
def test_raw_series_are_right_in_float32(series):
    y = dynamics.RAW[series].astype(np.float32)
    exact = dynamics.autoregression(2, 0.1, y)
    for model in both(2, 0.1):
        out = icl.predict_prefixes(model, icl.Prompt.sequence(y))
        error = np.abs(out.mean - exact)[1:]
        assert out.ok[1:].all()
        assert (error <= out.diagnostics.error_bound[1:] + 1e-40).all()
        assert (error <= 2e-6 * (np.abs(exact[1:]) + np.abs(y).mean())).all()


def test_a_series_that_overflows_or_swamps_the_penalty_is_flagged():
    for y in 1e18 * (2 + np.sin(np.arange(48))), 1.5 ** np.arange(48):
        for model in both(2, 0.1):
            assert not icl.predict_prefixes(model, icl.Prompt.sequence(y)).ok[-8:].any()


def test_the_bound_does_not_trust_the_weights():
    y = dynamics.RAW["trend"].astype(np.float32) / 1000
    model = construct.autoregression().with_tied(penalty=np.float32(3))
    out = icl.predict_prefixes(model, icl.Prompt.sequence(y))
    error = np.abs(out.mean - dynamics.autoregression(2, 0.1, y))[2:]
    assert error.min() > 1e-4
    close(out.diagnostics.error_bound[2:], error, 3e-5)


@pytest.mark.slow
def test_it_continues_a_sequence_after_saving_and_from_its_memory(x64):
    icl.save("model", construct.autoregression(max_context=8))
    model, prompt = icl.load("model"), icl.Prompt.sequence(y := [1, 2, 1, -1, -2, -1])
    more = icl.generate(helpers.KEY, model, prompt, 3)
    close(more, dynamics.autoregression(2, 0.1, [*y, *more])[6:], 1e-10)
    close(icl.encode(model, prompt).predict(prompt.query).mean, more[:1], 1e-10)
    close(icl.trace(model, prompt)["fit"][-1, 0, -1], more[:1], 1e-10)


def test_a_long_context_is_refused_or_flagged():
    model, y = construct.autoregression(1, max_context=3), np.ones(6, np.float32)
    with pytest.raises(ValueError, match="room for 3"):
        icl.predict(model, icl.Prompt.sequence(y))
    out = jax.jit(icl.predict_prefixes)(model, icl.Prompt.sequence(y, mask=y > 0))
    assert out.diagnostics.out_of_range.tolist() == [False] * 4 + [True] * 2
    close(out.mean, dynamics.autoregression(1, 0.1, y), 1e-6)


@pytest.mark.parametrize(
    ("order", "penalty", "message"),
    [(0, 1, "order must"), (2, 0, "penalty must"), (10**6, 1, "Lower order")],
)
def test_bad_arguments_are_named(order, penalty, message):
    with pytest.raises(ValueError, match=message):
        construct.autoregression(order, penalty)
    with pytest.raises(ValueError, match=message):
        reference.autoregression(order, penalty, icl.Prompt.sequence([1, 2]))


def test_a_penalty_that_the_layers_would_take_for_zero_is_refused():
    with pytest.raises(ValueError, match="Rescale"):
        construct.autoregression(penalty=1e-25)
