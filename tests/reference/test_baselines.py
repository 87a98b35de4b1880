import helpers
import jax
import numpy as np
import oracles
import pytest
from sklearn.linear_model import Lasso
from sklearn.neighbors import KNeighborsRegressor

import icljax as icl
from icljax import analysis, reference

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


@jax.jit
def slopes(prompt):
    return analysis.equivalent_kernel(lambda p: reference.lasso(0.04, p), prompt)


@pytest.mark.parametrize("n", [4, 30])
def test_the_baselines_equal_scikit_learns(n):
    x, y, query = oracles.arrays(helpers.prompt(n=n, dim=6))
    padded = helpers.padded(icl.Prompt(x, y, query), extra=33 - n)  # so that both have one shape
    peer = Lasso(0.02, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(x, y)
    assert reference.lasso(0.04, padded).ok.all()
    helpers.close(reference.lasso(0.04, padded).mean, peer.predict(query), 1e-8)
    active = np.flatnonzero(peer.coef_)
    helpers.close(
        slopes(padded)[:, 1 : n + 1], query[:, active] @ np.linalg.pinv(x[:, active]), 1e-8
    )
    assert not reference.lasso(0.04, padded.replace(y=padded.y.at[1].set(np.nan))).ok.any()
    peer = KNeighborsRegressor(min(5, n)).fit(x, y)
    helpers.close(reference.nearest_neighbors(5, padded).mean, peer.predict(query), 1e-12)
    weights = np.exp(-np.sum((query[:, None] - x[None]) ** 2, axis=2) / 2)
    helpers.close(reference.nadaraya_watson(1, padded).mean, weights @ y / weights.sum(1), 1e-12)
