import functools

import chains
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close

import icljax as icl
from icljax.reference import markov

pytestmark = pytest.mark.usefixtures("strict")


def test_the_worked_example(x64):
    prompt, orders = icl.Prompt.sequence([0, 1, 1] * 4), (0, 1, 2, (0, 1, 2))
    found = [markov(2, each, 1.0, prompt).probabilities[0, 0] for each in orders]
    close(found, [0.357143, 0.444444, 0.8, 0.746171], 1e-6)


def test_every_prefix_with_padding_and_orders_longer_than_the_sequence(x64):
    y, orders = chains.sequence(24, 3), (2, 0, 30, 5)
    labels, mask = chains.padded(y)
    prompt, expected = icl.Prompt.sequence(labels, mask=mask), chains.prefixes(y, 3, orders, 0.3)
    out = icl.predict_prefixes(functools.partial(markov, 3, orders, 0.3), prompt)
    close(out.probabilities[mask], expected[:-1], 1e-12)
    assert (out.ok == mask).all()


def test_an_empty_sequence_gets_the_prior():
    out = markov(4, 1, 2.0, icl.Prompt.sequence([]))
    close(out.probabilities, 0.25, 1e-7)
    assert out.ok.tolist() == [True]
    assert markov(4, 1, 2.0, icl.Prompt.sequence([]), prefixes=True).logits.shape == (0, 4)


def test_the_bound_holds_on_a_long_sequence_in_float32():
    """The two orders have about the same evidence, so that its rounding matters."""
    rng, orders = np.random.default_rng(0), (0, 1)
    y = (np.cumsum(rng.random(20_000) < 0.5115) % 2).astype(np.float32)
    out = markov(2, orders, 1.0, icl.Prompt.sequence(y))
    assert 0.01 < chains.weights(y, 2, orders, 1.0)[0] < 0.99
    error = np.abs(out.probabilities[0] - chains.posterior(y, 2, orders, 1.0)).max()
    assert error < 1e-5
    assert error <= out.diagnostics.error_bound[0] < 1e-3


def test_an_unknown_symbol_spoils_only_what_follows_it():
    @jax.jit
    def run(y):
        def first(alpha):
            out = markov(2, (0, 1), alpha, icl.Prompt.sequence(y), prefixes=True)
            return out.logits[:4, 0].sum(), out

        return jax.grad(first, has_aux=True)(1.0)

    y = jnp.array([0.0, 0, 1, 1, 0, 1])
    slope, clean = run(y)
    assert slope != 0
    for value in (2, -1, 0.5, np.nan):
        found, out = run(y.at[3].set(value))
        close((found, out.logits[:4]), (slope, clean.logits[:4]), 0)
        assert out.diagnostics.out_of_range.tolist() == [0, 0, 0, 0, 1, 1]
        assert np.isnan(out.logits[4:]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"symbols": 1}, "symbols must be"),
        ({"symbols": 10**9}, "1,000,000,000 symbols"),
        ({"orders": ()}, "one order, or several"),
        ({"orders": (1, 1)}, "different"),
        ({"orders": -1}, "An order must be"),
        ({"orders": 1.5}, "An order must be"),
        ({"orders": 10**9}, "Lower the order"),
        ({"concentration": 0}, "concentration must be positive"),
        ({"prompt": icl.Prompt.sequence([0, 2])}, "not one of the classes"),
        ({"prompt": icl.Prompt([0, 1], [0, 1], [2])}, "no inputs"),
        ({"prompt": icl.Prompt.sequence([[0, 1]])}, "one symbol at each step"),
        ({"symbols": 10**6, "prompt": icl.Prompt.sequence(np.zeros(10**6))}, "Use fewer"),
    ],
)
def test_bad_arguments_are_named(change, message):
    usual = {"symbols": 2, "orders": 1, "concentration": 1, "prompt": icl.Prompt.sequence([0])}
    with pytest.raises(ValueError, match=message):
        markov(**usual | change)
