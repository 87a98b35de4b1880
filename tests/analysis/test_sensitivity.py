import helpers
import jax
import numpy as np
import pytest

import icljax as icl
from icljax import analysis, reference

RBF = icl.kernels.RBF(0.8)
pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def test_sensitivities_are_those_of_the_gp():
    prompt, model = helpers.prompt(), icl.construct.gp(RBF, 0.5, 2, 40, 16)
    gram = np.asarray(RBF(prompt.x)) + 0.25 * np.eye(12)
    weights = np.linalg.solve(gram, RBF(prompt.x, prompt.query)).T
    found = jax.jit(analysis.equivalent_kernel)(model, helpers.padded(prompt))
    helpers.close(found, np.pad(weights, ((0, 0), (1, 2))), 1e-6)

    def opposite(prompt):
        return -3 * reference.gp(RBF, 0.5, prompt).mean

    helpers.close(
        jax.jit(lambda p: analysis.gradient_agreement(model, opposite, p))(prompt), -1, 1e-6
    )


def test_tiny_gradients_keep_their_direction_and_zero_has_none():
    prompt = helpers.prompt(dtype="float32")

    def line(slope):
        return lambda prompt: slope * prompt.query.sum(axis=1)

    helpers.close(analysis.gradient_agreement(line(1e-25), line(-1e-25), prompt), -1, 1e-6)
    assert np.isnan(analysis.gradient_agreement(line(0), line(0), prompt)).all()


def test_a_flagged_prediction_has_no_gradient():
    def model(prompt):
        return icl.Point(prompt.query[:, 0], icl.Diagnostics(empty=prompt.query[:, 0] > 0))

    found = analysis.query_gradient(model, icl.Prompt([0], [0], [-1, 1]))
    np.testing.assert_array_equal(found, [[1], [np.nan]])
