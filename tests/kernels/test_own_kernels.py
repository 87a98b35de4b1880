"""A user's kernel is as good as ours."""

import functools

import helpers
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest
from parts import subclass

import icljax as icl


def test_a_changed_formula_inherits_no_shortcut():
    class Squared(icl.kernels.Linear):
        def matrix(self, a, b):
            return (1 + super().matrix(a, b)) ** 2

    class Growing(icl.kernels.RBF):
        def evaluate(self, a, b):
            return super().evaluate(a, b) * jnp.sum(a * b)

    class Turned(icl.kernels.Periodic):
        def matrix(self, a, b):
            return super().matrix(a, b) * (a @ b.T)

    x = np.array([[1.0], [3.0]])
    helpers.close(Growing()(x), oracles.rbf()(x, x) * (x @ x.T), 1e-6)
    found = [kernel().diagonal(x) for kernel in (Squared, Growing, Turned)]
    helpers.close(found, [np.array(a) for a in ([4, 100], [1, 9], [1, 9])], 1e-6)
    assert not Growing().bounded
    assert parts.Cauchy([1, 2]).scale.shape == (2,)


def test_a_joint_prediction_is_scored_query_by_query():
    prior = icl.priors.GP(parts.Cauchy(), 0.3, 1)
    joint, alone = (
        icl.evaluate(helpers.KEY, functools.partial(f, prior.kernel, 0.3), prior, 4, 8, 5)
        for f in (icl.reference.gp_joint, icl.reference.gp)
    )
    helpers.close(joint, alone, 1e-5)


def test_an_annotated_kernel_property_is_refused():
    with pytest.raises(ValueError, match="with no annotation"):
        subclass(icl.kernels.Kernel, {"stationary": bool})
