"""The exact logistic fit on data that are not finite. Its values are tested with constructions."""

import jax
import numpy as np
import pytest

import icljax as icl
from icljax.kernels import RBF, Linear


@pytest.mark.parametrize("kernel", [Linear, RBF])
def test_a_missing_label_gives_nan(kernel):
    @jax.jit
    def fit(y):
        return icl.reference.logistic(kernel(), 0.1, icl.Prompt([1, -1, 2], y, query=[1]))

    out = fit(np.array([0, np.nan, 1], "float32"))
    assert np.isnan(out.logits[0, 1])
    assert not out.ok[0]
