import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import icljax as icl
from icljax.priors import Linear


def test_evaluate_gives_standard_errors_and_warns_of_flags():
    def zero(prompt):
        return icl.Point(jnp.zeros(len(prompt.query)))

    error = icl.evaluate(KEY, zero, Linear(1, 2.0, variance=0), 4000, 1, 1)["squared_error"]
    assert error.mean == pytest.approx(4, abs=4 * float(error.stderr))
    assert error.stderr == pytest.approx(4 * np.sqrt(2 / 4000), rel=0.15)
    with pytest.warns(RuntimeWarning, match="not ok") as caught:
        icl.evaluate(KEY, icl.construct.least_squares(2, 4, step_size=5), Linear(2), 8)
    assert caught[0].filename == __file__


def test_evaluate_sees_a_variable_that_has_changed():
    def constant(prompt):
        return icl.Point(jnp.full(len(prompt.query), value))

    for value in (1.0, 3.0):
        assert icl.evaluate(KEY, constant, Linear(1, variance=0), 2)["risk"].mean == value**2
