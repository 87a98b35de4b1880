import helpers
import jax
import numpy as np
import pytest
from sklearn.linear_model import Lasso
from sklearn.neighbors import KNeighborsRegressor

from icljax import analysis, reference

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


@pytest.mark.parametrize("n", [4, 30])
def test_the_baselines_equal_scikit_learns(n):
    prompt = helpers.prompt(n=n, dim=6)
    padded, x, y, query = helpers.padded(prompt), prompt.x, prompt.y, prompt.query
    peer = Lasso(0.02, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(x, y)
    assert reference.lasso(0.04, padded).ok.all()
    helpers.close(reference.lasso(0.04, padded).mean, peer.predict(query), 1e-8)
    slopes = jax.jit(lambda p: analysis.equivalent_kernel(lambda p: reference.lasso(0.04, p), p))
    active = np.flatnonzero(peer.coef_)
    helpers.close(slopes(prompt), query[:, active] @ np.linalg.pinv(x[:, active]), 1e-8)
    assert not reference.lasso(0.04, prompt.replace(y=y.at[0].set(np.nan))).ok.any()
    peer = KNeighborsRegressor(min(5, n)).fit(x, y)
    helpers.close(reference.nearest_neighbors(5, padded).mean, peer.predict(query), 1e-12)
    weights = np.exp(-np.sum((query[:, None] - x[None]) ** 2, axis=2) / 2)
    helpers.close(reference.nadaraya_watson(1, padded).mean, weights @ y / weights.sum(1), 1e-12)
