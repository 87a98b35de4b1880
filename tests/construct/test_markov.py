import chains
import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, close

import icljax as icl
from icljax.construct import markov

pytestmark = pytest.mark.usefixtures("strict")

ORDERS, ALPHA, Y = (1, 3, 0), 0.4, chains.sequence(20, 3)


def padded(y=Y, dtype=None):
    labels, mask = chains.padded(y)
    return icl.Prompt.sequence(labels.astype(dtype), mask=mask)


def test_the_worked_example_and_the_weights_of_its_orders(x64):
    prompt = icl.Prompt.sequence([0, 1, 1] * 4)
    close(icl.predict(markov(), prompt).probabilities[0, 0], 0.746171, 1e-6)
    last = icl.trace(markov(), prompt)
    close(last["rows"][-1, 0, -1, ::2], np.array([0.357143, 0.444444, 0.8]), 1e-6)
    close(last["weights"][-1, 0, -1], np.array([0.042721, 0.098182, 0.859096]), 1e-6)


def test_every_prefix_is_the_bayes_predictor_within_its_bound(dtype):
    prompt, tolerance = padded(dtype=dtype), 1e-12 if dtype == np.float64 else 2e-6
    for alpha in (ALPHA, 1e-6, 50.0):
        out = icl.predict_prefixes(markov(3, ORDERS, alpha, dtype=dtype), prompt)
        assert out.logits.dtype == dtype
        assert (out.ok == prompt.mask).all()
        found, bound = (
            np.array(a[prompt.mask]) for a in (out.probabilities, out.diagnostics.error_bound)
        )
        errors = np.abs(found - chains.prefixes(Y, 3, ORDERS, alpha)[:-1]).max(axis=1)
        assert errors.max() < tolerance
        assert bound.max() < 200 * tolerance
        assert dtype == np.float64 or (errors <= bound).all()  # the oracle rounds too
        own = icl.reference.markov(3, ORDERS, alpha, prompt, prefixes=True).diagnostics.error_bound
        assert (bound > 0.99 * np.asarray(own)[prompt.mask]).all()


@pytest.mark.parametrize(("order", "depth"), [(0, 1), (2, 2)])
def test_a_single_order_is_an_induction_head(order, depth, x64):
    model = markov(3, order, ALPHA)
    found = icl.predict_prefixes(model, icl.Prompt.sequence(Y)).probabilities
    close(found, chains.prefixes(Y, 3, [order], ALPHA)[:-1], 1e-12)
    assert model.depth == depth


def test_an_empty_sequence_gets_the_prior():
    out = icl.predict(markov(), icl.Prompt.sequence([]))
    close(out.probabilities, 0.5, 1e-7)
    assert out.ok.all()


@pytest.mark.slow
def test_the_other_tools_agree(x64):
    model, prompt = markov(3, ORDERS, ALPHA), padded()
    expected = chains.posterior(Y, 3, ORDERS, ALPHA)[None]
    icl.save("model", model)
    loaded = icl.load("model")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    close(loaded, model, 0)
    close(icl.encode(model, prompt).predict(prompt.query).probabilities, expected, 1e-12)
    close(icl.predict(icl.untie(model), prompt).probabilities, expected, 1e-12)
    drawn = icl.generate(KEY, model, prompt, 30)
    close(drawn, icl.generate(KEY, icl.priors.Markov(3, ORDERS, ALPHA).posterior, prompt, 30), 0)
    assert len(np.unique(drawn)) == 3


def test_the_slope_in_the_concentration_ignores_the_future(x64):
    @jax.jit
    @jax.value_and_grad
    def early(alpha, y):
        out = icl.predict_prefixes(markov(3, ORDERS, alpha), icl.Prompt.sequence(y))
        return out.probabilities[:16, 0].sum()

    low, high = (chains.prefixes(Y[:15], 3, ORDERS, ALPHA + h)[:, 0].sum() for h in (-1e-6, 1e-6))
    close(found := early(ALPHA, Y), ((low + high) / 2, (high - low) / 2e-6), 1e-7)
    for value in ((Y[15] + 1) % 3, 7, np.nan):
        close(early(ALPHA, np.where(np.arange(20) == 15, value, Y)), found, 0)


def test_the_bound_sees_a_wrong_weight(dtype):
    model = markov(3, ORDERS, ALPHA, dtype=dtype)
    model = model.with_tied(total_concentration=3 * model.tied["total_concentration"])
    out = icl.predict_prefixes(model, prompt := padded(dtype=dtype))
    exact = chains.prefixes(Y, 3, ORDERS, ALPHA)[:-1]
    errors = np.abs(np.asarray(out.probabilities[prompt.mask]) - exact).max(axis=1)
    assert errors.max() > 0.05
    close(out.diagnostics.error_bound[prompt.mask], errors, helpers.tolerance(dtype))


def test_an_unknown_symbol_or_a_long_sequence_is_refused_or_flagged():
    model = markov(orders=1, max_context=3)
    with pytest.raises(ValueError, match="not one of the classes 0 to 1"):
        icl.predict(model, icl.Prompt.sequence([0, 2]))
    with pytest.raises(ValueError, match="room for 3"):
        icl.predict(model, icl.Prompt.sequence([0, 1, 1, 0]))
    run = jax.jit(lambda y, mask: icl.predict(model, icl.Prompt.sequence(y, mask=mask)))
    for first, size, flagged in ((0, 3, False), (0, 4, True), (2, 3, True), (np.nan, 3, True)):
        out = run(np.array([first, 1.0, 1, 0]), jnp.arange(4) < size)
        assert out.diagnostics.out_of_range.tolist() == [flagged]


@pytest.mark.slow
def test_a_long_sequence_keeps_its_digits_in_float32():
    y = chains.sequence(3000, 2).astype(np.float32)
    out = icl.predict(markov(2, (0, 2, 3), max_context=None), icl.Prompt.sequence(y))
    error = np.abs(out.probabilities[0] - chains.posterior(y, 2, (0, 2, 3), 1.0)).max()
    assert error < 1e-6
    assert error <= out.diagnostics.error_bound[0] < 1e-3
