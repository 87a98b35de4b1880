"""Which solver `GPRegressor` picks, what it keeps between predictions, and when it warns."""

import gc
import pickle

import jax
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning, EfficiencyWarning

import icljax as icl
from icljax._core import limits
from icljax.kernels import RBF, Linear
from icljax.sklearn import GPRegressor, _encoded, _gp_cost
from icljax.sklearn._gp_solver import Chooser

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


@pytest.mark.parametrize(
    ("matrices", "y", "solver", "kept"),
    [
        (1000, CLEAN, "newton_schulz", True),
        (10, Y, "newton_schulz", False),
        (4, CLEAN + NOISE, "chebyshev", False),
        (4, CLEAN + NOISE / 1000, "cg", False),
    ],
)
def test_each_solver_meets_the_tolerance_within_its_memory(memory, matrices, y, solver, kept):
    memory(matrices)
    fitted = GPRegressor().fit(X, y)
    assert fitted.solver_ == fitted.model_.target.solver == solver
    assert_exact(fitted, X, y)
    assert _encoded.has(fitted) == kept


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("kernel", "rows", "noise", "solver"),
    [
        (RBF(), 1000, 0.1, "newton_schulz"),
        (RBF(), 1000, 1e-4, "newton_schulz"),
        (RBF(), 2000, 30.0, "chebyshev"),
        (Linear(), 3000, 1e-3, "cg"),  # its rank is 1
    ],
)
def test_the_cheapest_solver_wins(monkeypatch, kernel, rows, noise, solver):
    monkeypatch.setattr(limits, "_memory", lambda: 2**34)
    x = np.linspace(-2, 2, rows)[:, None]
    assert Chooser(kernel, noise, (x, x[:, 0]), 1e-3, None).choose()[1].solver == solver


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


@pytest.mark.parametrize("matrices", [10**5, 200])
def test_many_queries_go_in_large_chunks(monkeypatch, memory, matrices):
    memory(matrices)
    monkeypatch.setattr(_gp_cost, "_BRIEF", 0)
    x, query = 1990 + 8 * np.random.default_rng(1).random((2, 250, 1))
    fitted = GPRegressor().fit(x, y := np.resize(NOISE, 250) + 200 * np.sin(x[:, 0]))
    assert (fitted._job.chunk(1), fitted._job.chunk(250)) == (32, 128)
    assert_exact(fitted, x, y, query)
    assert _encoded.has(fitted) == (matrices > 200)


def test_a_depth_is_kept_and_only_what_is_needed_of_it_works():
    fitted = GPRegressor(depth=4096).fit(X, Y)
    assert (fitted.model_.depth, fitted._job.depth) == (4096, 16)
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


def test_a_long_job_warns_before_it_starts(monkeypatch, memory, encodings):
    fitted = GPRegressor().fit(X, Y)
    monkeypatch.setattr(_gp_cost, "_MULTIPLY_ADD", 3e-5)
    with pytest.raises(EfficiencyWarning, match="Predicting 1 rows from 60 may take about 3 min"):
        fitted.predict(NEW[:1])
    assert not encodings
    with pytest.warns(EfficiencyWarning) as predicting:
        fitted.predict(NEW[:1])
    fitted.predict(NEW[:1])  # which is quick, as the context has been read
    monkeypatch.setattr(_gp_cost, "_MULTIPLY_ADD", 1e-3)
    with pytest.raises(ValueError, match="minutes on two CPU cores, and the limit is 30"):
        fitted.predict(np.tile(NEW, (10, 1)))
    monkeypatch.setenv("ICLJAX_NO_LIMITS", "1")
    memory(4)
    with pytest.warns(EfficiencyWarning) as fitting:
        fitted.fit(X, CLEAN + NOISE / 1000)
    assert [str(warning.message)[:7] for warning in fitting] == ["Fitting", "Finding"]
    assert {warning.filename for warning in [*predicting, *fitting]} == {__file__}
