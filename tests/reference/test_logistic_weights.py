"""Exact logistic regression with a linear kernel, which is solved for its weights."""

import helpers
import jax
import jax.numpy as jnp
import pytest
from helpers import close
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

import icljax as icl
from icljax.kernels import Linear


@pytest.mark.parametrize(("table", "least"), [("wine", 0.99), ("breast_cancer", 0.95)])
def test_the_reference_on_raw_tables_in_float32(table, least):
    x, y = getattr(datasets, f"load_{table}")(return_X_y=True)
    options = {"fit_intercept": False, "solver": "newton-cholesky", "tol": 1e-12}
    expected = LogisticRegression(C=1e3 / len(x), **options).fit(x, y).predict_proba(x)
    out = icl.reference.logistic(Linear(), 1e-3, icl.Prompt(x, y, x), y.max() + 1)
    close(out.probabilities, expected, 1e-4)
    assert out.ok.all()
    assert (out.mode == y).mean() > least


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_the_weights_and_the_points_give_one_fit_and_one_derivative(classes, x64):
    def fit(kind):
        def score(variance, ridge, x):
            out = icl.reference.logistic(kind(variance) + 1, ridge, prompt.replace(x=x), classes)
            return out.log_prob(1).sum()

        return jax.jit(jax.value_and_grad(score, (0, 1, 2)))(jnp.array([1.0, 0]), 0.01, prompt.x)

    class ByPoints(Linear):
        """A subclass may have another formula, so it is solved through its matrix."""

    prompt = helpers.padded(helpers.classes(classes))
    close(fit(Linear), fit(ByPoints), 1e-8)
