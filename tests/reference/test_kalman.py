import functools

import dynamics
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, moments

import icljax as icl
from icljax.reference import kalman

pytestmark = pytest.mark.usefixtures("strict")
TREND = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0]])


def test_the_worked_example(x64):
    prompt = icl.Prompt.sequence([1, 2, 2.5, 4])
    model = functools.partial(kalman, [[1, 1], [0, 1]], [1, 0], 0.01, 0.25)
    found = np.hstack([moments(f(model, prompt)) for f in (icl.predict_prefixes, icl.predict)])
    means, variances = (
        [0, 0.8, 2.616438, 3.296644, 4.750859],
        [1.25, 1.46, 1.134726, 0.791607, 0.63735],
    )
    np.testing.assert_allclose(found, [means, variances], rtol=0, atol=1e-6)


def test_vectors_inputs_singular_covariances_padding_and_derivatives(x64):
    rng = np.random.default_rng(0)
    shapes = (3, 3), (2, 3), (3, 1), (3, 2), (2, 2), (3,), (8, 2), (8, 1)
    a, c, b, q, r, mean, y, x = (rng.normal(size=shape) for shape in shapes)
    q, r, mask = q @ q.T, r @ r.T, np.array([0, 1, 1, 0, 1, 1, 1, 1], bool)

    @jax.jit
    def filtered(s, y, x):
        options = {"control": s * b, "initial_mean": mean, "initial_covariance": [2, 0, 1]}
        prompt = icl.Prompt.sequence(y, x, mask=mask)

        def run(s):
            out = kalman(s * a, c, s * q, s * r, prompt, prefixes=True, **options)
            return moments(out)[:, 2].sum(), (moments(out), out.ok)

        last = kalman(
            s * a, c, s * q, s * r, icl.Prompt.sequence(y[:7], x, mask=mask[:7]), **options
        )
        return *jax.grad(run, has_aux=True)(s), moments(last)

    def exact(s):
        start = mean, np.diag([2, 0, 1])
        return dynamics.kalman(s * a, c, s * q, s * r, y[mask], x[mask] @ b.T, *start)

    y[~mask] = x[~mask] = np.nan
    slope, (found, ok), last = filtered(1.0, y, x)
    close((found[:, mask], last), (exact(1), exact(1)[:, -1:]), 1e-9)
    close(slope, (exact(1 + 1e-5) - exact(1 - 1e-5))[:, 1].sum() / 2e-5, 1e-6)
    assert (ok == mask[:, None]).all()

    y[5] = np.nan
    after, (spoilt, ok), last = filtered(1.0, y, x)
    close((after, spoilt[:, :6]), (slope, found[:, :6]), 0)
    assert not ok[6:].any()
    assert np.isnan(last).all()


@pytest.mark.parametrize(
    ("series", "q", "r", "vague", "ok"),
    [
        ("years", 0, 0.25, 1e8, True),  # subtracting covariances would leave no digits
        ("trend", 0.01, 0.25, 1, True),
        ("constant", 0, 0.25, 1e8, True),
        ("prices", 1e6, 1e6, 1e12, True),
        ("tiny", 1e-20, 1e-20, 1e-18, True),
        ("prices", 0.01, 0.25, 1, False),  # float32 holds these only to a tenth of the noise
        ("timestamps", 0.01, 0.25, 1, False),
    ],
)
def test_raw_units_in_float32_are_right_or_flagged(series, q, r, vague, ok):
    y, eye = dynamics.RAW[series].astype(np.float32), np.eye(2)
    mean, variance = dynamics.kalman(*TREND, q * eye, [[r]], y, covariance=vague * eye)
    options = {"initial_covariance": float(vague), "prefixes": True}
    out = kalman(*TREND, float(q), float(r), icl.Prompt.sequence(y), **options)
    errors = np.maximum(abs(out.mean - mean) / variance**0.5, abs(out.variance / variance - 1))
    assert (out.ok[2:] == ok).all()
    assert errors.max() < 0.01 if ok else errors.max() > 0.03


def test_with_no_steps_it_gives_the_prior():
    empty = icl.Prompt.sequence(jnp.zeros(0))
    out = kalman(0.5, 2, 1, 3, empty, initial_mean=4)
    assert (out.mean, out.variance, out.ok) == (8, pytest.approx(7), True)
    assert kalman(0.5, 2, 1, 3, empty, prefixes=True).mean.shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": [[1, 0]]}, "square"),
        ({"observation": [1, 0, 0]}, "observation needs a column"),
        ({"observation": np.eye(2)}, "2 row.*y has shape"),
        ({"control": [1, 0]}, "1 column.*x has shape"),
        ({"initial_mean": [0, 0, 0]}, "initial_mean needs a number"),
        ({"noise_covariance": -1}, "at least 0"),
        ({"noise_covariance": [1, 1]}, r"shape \(1,\)"),
        ({"process_covariance": [[1e-9, 2], [2, 1e9]]}, "no negative eigenvalue"),
        ({"process_covariance": [[1, 0], [0.5, 1]]}, "symmetric"),
    ],
)
def test_bad_arguments_are_named(change, message):
    system = {"transition": TREND[0], "observation": TREND[1]}
    system |= {"process_covariance": 1, "noise_covariance": 1}
    with pytest.raises(ValueError, match=message):
        kalman(prompt=icl.Prompt.sequence([1, 2]), **system | change)
