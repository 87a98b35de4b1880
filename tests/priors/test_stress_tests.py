import helpers
import jax
import numpy as np
import pytest
from helpers import KEY

import icljax as icl

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def test_stress_tests_move_the_inputs_or_the_noise():
    tests = icl.priors.stress_tests(icl.priors.Mixture([icl.priors.Linear(3, 0.3)]), 2, 0.4)
    tasks = jax.jit(lambda: {name: prior.sample(KEY, 8000, 9) for name, prior in tests.items()})()
    x = {name: np.asarray(task.prompt.x) for name, task in tasks.items()}
    helpers.close(x["scaled inputs"], 2 * x["unchanged"], 1e-12)
    spectrum = np.linalg.eigvalsh(np.cov(x["skewed covariance"].T))
    np.testing.assert_allclose(spectrum, np.array([4, 9, 36]) * 3 / 49, rtol=0.06)
    for points in (x["orthants"], tasks["orthants"].prompt.query):
        assert len(np.unique(np.sign(points), axis=0)) == 1
    for name, task in tasks.items():
        w, squares, *_ = np.linalg.lstsq(x[name], task.prompt.y)
        assert (squares[0] / 8000) ** 0.5 == pytest.approx(
            0.5 if "noise" in name else 0.3, rel=0.03
        )
        np.testing.assert_allclose(task.prompt.query @ w, task.truth, atol=0.1)
