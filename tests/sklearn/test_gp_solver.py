"""`GPRegressor`'s exact solver, what it keeps between predictions, and when it warns."""

import gc
import pickle

import jax
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import icljax as icl
from icljax._core import limits
from icljax.sklearn import GPRegressor, _encoded, _gp_solver

pytestmark = pytest.mark.filterwarnings("error")
RNG = np.random.default_rng(0)
X, NEW = 1990 + 8 * RNG.random((60, 1)), np.linspace(1989, 1999, 70)[:, None]
CLEAN, NOISE = 5000 + 40 * np.sin(X[:, 0]), 40 * RNG.normal(size=60)
Y = CLEAN + NOISE / 5


@pytest.fixture
def memory(monkeypatch):
    """Sets the solvers' budget, in matrices of 64 × 64."""
    return lambda matrices: monkeypatch.setattr(limits, "_memory", lambda: 3 * matrices * 8 * 64**2)


@pytest.fixture
def encodings(monkeypatch):
    calls = []
    monkeypatch.setattr(_encoded, "encode", lambda *a: calls.append(a) or icl.encode(*a))
    return calls


def assert_exact(fitted, x, y, query=NEW):
    with jax.enable_x64(True):
        prompt = icl.Prompt(x, y - fitted.y_shift_, query)
        exact = jax.device_get(icl.reference.gp(fitted.kernel_, fitted.noise_, prompt))
    mean, deviation = fitted.predict(query, return_std=True)
    np.testing.assert_allclose(mean, exact.mean + fitted.y_shift_, rtol=0, atol=1e-3 * y.std())
    np.testing.assert_allclose(deviation**2, exact.variance, rtol=0.01)


@pytest.mark.parametrize(("matrices", "y", "kept"), [(1000, CLEAN, True), (10, Y, False)])
def test_the_solver_meets_the_tolerance_within_its_memory(memory, matrices, y, kept):
    memory(matrices)
    fitted = GPRegressor().fit(X, y)
    assert fitted.solver_ == fitted.model_.target.solver == "newton_schulz"
    assert_exact(fitted, X, y)
    assert _encoded.has(fitted) == kept


def test_a_context_is_read_once_and_stays_out_of_the_estimator(encodings):
    fitted = GPRegressor().fit(X, Y)
    before = pickle.dumps(fitted)
    together = fitted.predict(NEW)
    np.testing.assert_allclose([fitted.predict(row[None])[0] for row in NEW[:3]], together[:3])
    assert len(encodings) == 1
    assert len(pickle.dumps(fitted)) == len(before) < 8 * 64**2
    assert (pickle.loads(before).predict(NEW) == together).all()
    np.testing.assert_allclose(fitted.fit(X, -Y).predict(NEW), -together)
    fitted.context_ = fitted.context_[0], 0 * Y
    np.testing.assert_allclose(fitted.predict(NEW), -Y.mean())


def test_estimators_share_one_budget_and_free_their_part(memory, encodings):
    memory(40)  # for two
    fits = [GPRegressor().fit(X, Y) for _ in range(3)]
    for i in (0, 1, 0, 2):
        fits[i].predict(NEW)
    assert ([_encoded.has(fit) for fit in fits], len(encodings)) == ([True, False, True], 3)
    del fits
    gc.collect()
    assert not _encoded._KEPT


@pytest.mark.slow
def test_one_query_and_many_go_in_chunks_of_their_own():
    x, query = 1990 + 8 * np.random.default_rng(1).random((2, 300, 1))
    fitted = GPRegressor().fit(x, y := np.resize(NOISE, 300) + 200 * np.sin(x[:, 0]))
    assert (_gp_solver._chunk(1, 512), _gp_solver._chunk(300, 512)) == (1, 128)
    assert_exact(fitted, x, y, query)
    np.testing.assert_allclose(fitted.predict(query[:1]), fitted.predict(query)[:1])


def test_a_depth_is_kept_and_only_what_is_needed_of_it_works():
    fitted = GPRegressor(depth=4096).fit(X, Y)
    assert (fitted.model_.depth, fitted._solver.layers) == (4096, 16)
    assert_exact(fitted, X, Y)
    with pytest.raises(ValueError, match="depth must be an integer"):
        GPRegressor(depth=0).fit(X, Y)


def test_too_few_layers_smooth_the_fit_and_warn():
    with pytest.warns(ConvergenceWarning, match="in 12 layers"):
        mean = GPRegressor(depth=12).fit(X, CLEAN).predict(X)
    assert np.abs(mean - CLEAN).max() < 1


def test_a_tolerance_below_the_rounding_warns():
    with pytest.warns(ConvergenceWarning, match="Raise depth or tolerance"):
        GPRegressor(tolerance=1e-14).fit(X, CLEAN).predict(NEW)
