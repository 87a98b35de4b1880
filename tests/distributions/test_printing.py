"""How predictions print, and explain their flags."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import icljax as icl


def test_scores_and_predictions_print_briefly_even_under_transformations():
    estimate = icl.analysis.Estimate(np.array([1.0, 2.0, 3.0, 6.0]))
    assert repr({"risk": estimate}) == "{'risk': 3 ± 1.1}"
    assert (
        repr(icl.Gaussian([1, np.nan], [4, 4]))
        == "Gaussian(mean=[1 nan], variance=[4 4], ok=1 of 2)"
    )
    model, prompt = helpers.standard(head=icl.heads.Categorical(2)), helpers.classes(m=500)
    out, printed = icl.predict(model, prompt), []
    assert repr(out) == "Categorical(mode=int32[500], probabilities=float32[500,2], ok=500 of 500)"
    things = model, prompt, out, estimate, icl.trace(model, prompt), out.diagnostics
    jax.eval_shape(lambda *things: printed.extend(map(repr, things)), *things)
    for stand_in in (things, jax.tree.map(lambda _: 0, things), jax.eval_shape(lambda: things)):
        printed.extend(map(repr, stand_in))
    assert max(map(len, printed)) < 400


def test_a_prediction_explains_itself():
    model = icl.construct.least_squares(1, 8)
    assert (
        "All 2 predictions are ok, and within 0.0"
        in icl.predict(model, icl.Prompt([1], [2], [1, 2])).explain()
    )
    assert "no error bound" in icl.Point([1.0]).explain()
    assert (
        "1 of 2 predictions are not finite"
        in icl.predict(model, icl.Prompt([1], [2], [1, np.nan])).explain()
    )
    assert "have no context" in icl.predict(model, icl.Prompt([1], [2], [1], [False])).explain()
    flags = icl.Diagnostics(
        diverged=jnp.array([True, False, False]), thin=jnp.array([True, True, False])
    )
    first, second = icl.Point([np.inf, 0, 0], flags).explain().splitlines()
    assert first.startswith("1 of 3 predictions diverged")
    assert second.startswith("2 of 3 predictions have too few points")
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda out: out.explain())(icl.Point([1.0]))
