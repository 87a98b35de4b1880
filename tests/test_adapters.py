import pickle

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import icljax as icl
from icljax.flax import Module
from icljax.sklearn import GPRegressor, LocalPolynomialRegressor, PretrainedRegressor, RangeWarning

each_regressor = pytest.mark.parametrize(
    "kind", [GPRegressor, LocalPolynomialRegressor, PretrainedRegressor]
)


def table(n=64, seed=0):
    """In awkward units, with a column that is constant up to rounding."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"year": 2000 + 10 * rng.random(n), "site": np.resize([0.3, 0.1 + 0.2], n)})
    truth = 5000 + 30 * np.sin(x.year.to_numpy() / 2)
    return x, truth + 3 * rng.normal(size=n), truth


@pytest.mark.parametrize(
    "regressor",
    [
        pytest.param(GPRegressor(), marks=pytest.mark.slow),
        pytest.param(LocalPolynomialRegressor(), marks=pytest.mark.slow),
        PretrainedRegressor(),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(regressor):
    results = check_estimator(regressor)
    assert sum(result["status"] == "passed" for result in results) > 40


@each_regressor
@pytest.mark.filterwarnings("error")
def test_raw_units_constants_and_bad_cells(kind):
    (x, y, _), (new, labels, truth) = table(), table(200, seed=1)
    fitted = pickle.loads(pickle.dumps(kind().fit(x, y)))
    assert np.sqrt(np.mean((fitted.predict(new) - truth) ** 2)) < 2.5
    constant = kind().fit(x, np.full(64, 5000, np.float32))
    assert (constant.predict(new) == 5000).all()
    if kind is not LocalPolynomialRegressor:
        mean, deviation = fitted.predict(new, return_std=True)
        assert np.std((labels - mean) / deviation) == pytest.approx(1, abs=0.35)
        expected = mean[:, None] + deviation[:, None] * [-1.644854, 0, 1.644854]
        np.testing.assert_allclose(fitted.predict_quantiles(new), expected, atol=1e-4)
        assert (constant.predict_quantiles(new) == 5000).all()
    with pytest.warns(RangeWarning, match="'site' was constant in training"):
        assert (fitted.predict(new.assign(site=9)) == fitted.predict(new)).all()
    with pytest.raises(ValueError, match="'site' of X contains infinity, first in row 3"):
        fitted.predict(new.assign(site=np.where(np.arange(200) < 3, 7, np.inf)))
    with pytest.raises(ValueError, match="Column 0 of X contains NaN"):
        fitted.fit([[np.nan], [1]], [0, 1])
    with pytest.raises(NotFittedError):
        fitted.predict([[1]])


@pytest.mark.parametrize("kind", [GPRegressor, LocalPolynomialRegressor])
def test_copies_of_rows_leave_the_hyperparameters_alone(kind):
    x, y, _ = table(20)
    fits = kind().fit(x, y), kind().fit(pd.concat([x, x]), np.tile(y, 2))
    once, twice = (getattr(fit, "noise_", None) or fit.bandwidth_ for fit in fits)
    assert twice == pytest.approx(once, rel=1e-3)


def test_repeated_measurements_all_count():
    x = np.repeat(np.arange(20.0), 3)[:, None]
    y = np.round(x[:, 0] // 5 + 0.33 * np.random.default_rng(0).normal(size=60))
    spread = y.reshape(20, 3).var(axis=1, ddof=1).mean() ** 0.5
    assert GPRegressor().fit(x, y).noise_ == pytest.approx(spread, rel=0.2)


def test_warnings():
    x, y, truth = table()
    far = x.assign(year=x.year + 500)
    with pytest.warns(ConvergenceWarning, match="not have converged in 4 layers"):
        GPRegressor(depth=4).fit(x, truth).predict(x)
    with pytest.warns(RangeWarning, match="64 of 64 rows have no training point"):
        assert LocalPolynomialRegressor().fit(x, y).predict(far) == pytest.approx(y.mean())
    with pytest.warns(RangeWarning, match="trained on 15 to 35 rows, and X has 64"):
        fitted = PretrainedRegressor("fourier-d3").fit(x, y)
    with pytest.warns(RangeWarning, match="outside the range"):
        fitted.predict(far)
    with pytest.warns(RangeWarning, match="outside the range"):
        PretrainedRegressor().fit(x, y).predict(far)
    with pytest.warns(RangeWarning, match="outside the range"):
        GPRegressor().fit(x, y).predict(far)
    with pytest.warns(RangeWarning, match="hardly better than the mean"):
        PretrainedRegressor().fit(x, y[::-1][np.argsort(np.arange(64) % 7)])
    with pytest.raises(ValueError, match="'year' of X holds times"):
        GPRegressor().fit(x.assign(year=pd.date_range("2020", periods=64)), y)
    with pytest.raises(ValueError, match="y contains NaN"):
        GPRegressor().fit(x, pd.Series([None, *y[1:]], dtype=object))
    with pytest.raises(ValueError, match="only a mean"):
        fitted.predict(x, return_std=True)


def test_the_gp_is_as_good_as_scikit_learns_on_diabetes():
    (x, y), folds = load_diabetes(return_X_y=True), KFold(3, shuffle=True, random_state=0)
    family = kernels.ConstantKernel() * kernels.RBF(3.0) + kernels.WhiteKernel()
    peer = make_pipeline(StandardScaler(), GaussianProcessRegressor(family, normalize_y=True))
    ours, theirs = (
        cross_val_score(model, x, y, cv=folds, scoring="neg_mean_squared_error").mean()
        for model in (GPRegressor(), peer)
    )
    assert ours == pytest.approx(theirs, rel=0.02)


def test_a_flax_module_trains_what_it_is_told_to_and_gives_the_model_back():
    model, prompt = icl.construct.least_squares(2, 3, ridge=0.1), helpers.prompt()
    layer = Module(model, trainable="step_size")
    optimizer = nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(prompt).mean.sum())(m)))(layer, optimizer)
    slope = jax.jit(jax.grad(lambda m: icl.predict(m, prompt).mean.sum()))(model).tied["step_size"]
    assert jnp.abs(slope).min() > 0
    helpers.close(layer.model, model.with_tied(step_size=model.tied["step_size"] - slope), 1e-6)
    standard = Module(helpers.standard(loop=True)).model
    assert standard.embedding.calibrated == 1
    for other in (standard, icl.symbols.init(helpers.KEY, 3, 2, 4, 1)):
        back = nnx.merge(*nnx.split(Module(other))).model
        assert jax.tree.structure(back) == jax.tree.structure(other)
        helpers.close(back, other, 0)
