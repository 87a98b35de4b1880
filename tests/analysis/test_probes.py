import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.sparse.linalg import cg
from sklearn.linear_model import Lasso
from sklearn.neighbors import KNeighborsRegressor

import icljax as icl
from icljax import analysis, reference

KEY, RBF = helpers.KEY, icl.kernels.RBF(0.8)
pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def path(solver, steps, prompt, **options):
    return jax.jit(lambda p: analysis.iterates(solver, steps, p, **options))(prompt)


@pytest.mark.parametrize("solver", ["gd", "richardson", "chebyshev", "newton_schulz", "cg"])
def test_every_solver_ends_at_the_exact_estimator(solver):
    prompt, short = helpers.prompt(), helpers.prompt(n=3, dim=5)
    found = path(solver, 600, helpers.padded(prompt), kernel=RBF, noise=0.7)
    helpers.close(found[-1], reference.gp(RBF, 0.7, prompt).mean, 1e-8)
    assert not found[0].any()
    if solver != "richardson":  # whose preconditioner picks another of the exact fits
        helpers.close(path(solver, 2000, short)[-1], reference.least_squares(short).mean, 1e-6)


def test_the_early_steps_are_each_solvers_own():
    prompt = helpers.prompt(dim=5)
    x, y, query = map(np.asarray, (prompt.x, prompt.y, prompt.query))
    a, b = x.T @ x / 12 + 0.1 * np.eye(5), x.T @ y / 12
    helpers.close(path("cg", 2, prompt, ridge=0.1)[2], query @ cg(a, b, maxiter=2)[0], 1e-10)
    # Three Newton–Schulz steps equal eight of gradient descent.
    newton, descent = (path(s, 8, prompt, ridge=0.1) for s in ("newton_schulz", "gd"))
    helpers.close(newton[3], descent[8], 1e-10)
    model = icl.construct.least_squares(5, 4, solver="chebyshev", ridge=0.1, spectrum=(0.1, 1))
    found = path("chebyshev", 4, prompt, ridge=0.1, spectrum=(0.1, 1))
    helpers.close(found[4], icl.predict(model, prompt).mean, 1e-10)
    model = icl.construct.least_squares(5, 4, spectrum=(0.1, 2))
    helpers.close(
        path("gd", 4, prompt, spectrum=(0.1, 2))[4], icl.predict(model, prompt).mean, 1e-10
    )


def test_probes_match_each_layer_of_a_construction_to_its_step():
    prior, model = icl.priors.Linear(4), icl.construct.least_squares(4, 4, step_size=0.4)
    probes = analysis.probe(KEY, model, prior, 512, 12)
    steps = functools.partial(analysis.iterates, "gd", 6, step_size=0.4)
    prompt = prior.sample(jax.random.key(1), 12, 50).prompt
    for fitted, step in zip(probes(prompt)[1:], steps(prompt)[1:5], strict=True):
        assert np.corrcoef(fitted, step)[0, 1] > 0.99  # a probe may rescale a step

    found = analysis.similarity(jax.random.key(1), model, steps, prior, 64, (8, 12))
    assert found.mean.argmax(axis=1).tolist() == [0, 1, 2, 3, 4]
    helpers.close(np.diag(found.mean), 1, 1e-9)
    assert icl.plot.similarity(found, Figure().subplots()).images[0].get_array().shape == (5, 7)


def test_a_probe_of_your_own_features_undoes_their_scale():
    def features(prompt):
        fit = reference.least_squares(prompt).mean
        return jnp.stack([1e9 * fit + 3, 0 * fit + 0.1], axis=1)[None]

    prior = icl.priors.Linear(2)
    task, probes = (
        prior.sample(jax.random.key(1), 8, 3),
        analysis.probe(KEY, features, prior, 16, 8),
    )
    helpers.close(probes(task.prompt)[0], task.truth, 1e-8)
    with pytest.raises(ValueError, match=r"shape \(layers, 4, width\)"):
        analysis.probe(KEY, lambda prompt: prompt.query, prior)


def test_sensitivities_are_those_of_the_gp():
    prompt, model = helpers.prompt(), icl.construct.gp(RBF, 0.5, 2, 40, 16)
    gram = np.asarray(RBF(prompt.x)) + 0.25 * np.eye(12)
    weights = np.linalg.solve(gram, RBF(prompt.x, prompt.query)).T
    found = jax.jit(analysis.equivalent_kernel)(model, helpers.padded(prompt))
    helpers.close(found, np.pad(weights, ((0, 0), (1, 2))), 1e-6)

    def opposite(prompt):
        return -3 * reference.gp(RBF, 0.5, prompt).mean

    helpers.close(
        jax.jit(lambda p: analysis.gradient_agreement(model, opposite, p))(prompt), -1, 1e-6
    )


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


def test_a_table_pairs_its_estimators_on_shared_tasks():
    prior = icl.priors.Linear(2, 0.5)
    models = {"zero": lambda prompt: 0 * prompt.query[:, 0], "bayes": prior.posterior}
    table = icl.evaluate(KEY, models, {"linear": prior}, 32, contexts=[2, 8], baseline="bayes")
    frame = pd.DataFrame(table).set_index(["context", "model", "metric"])
    alone = [icl.evaluate(KEY, model, prior, 32, 8)["risk"] for model in models.values()]
    gap, cell = alone[0] - alone[1], frame.loc[8, "zero", "risk"]
    found = cell[["mean", "difference", "difference_stderr"]].to_numpy(float)
    helpers.close(found, np.array([alone[0].mean, gap.mean, gap.stderr]), 1e-12)
    assert len(frame) == 2 * (3 + 5) == len(str(table).splitlines()) - 1
    with pytest.raises(ValueError, match="baseline must be one of 'zero', 'bayes'"):
        icl.evaluate(KEY, models, prior, baseline="ridge")


def test_plots_show_the_numbers_that_they_are_given():
    trace = icl.trace(icl.construct.least_squares(2, 3), helpers.prompt())
    registers, attention, calibration = Figure().subplots(1, 3)
    (line,) = icl.plot.registers(trace, "fit", ax=registers).lines
    helpers.close(line.get_ydata(), trace["fit"][:, -1, -1, 0], 0)
    (image,) = icl.plot.attention(trace, 1, ax=attention).images
    helpers.close(np.asarray(image.get_array()), trace.attention[0][-1, 0], 0)
    icl.plot.calibration(icl.Gaussian([0, 0, 0, 0], 1), [-1, 1, 2, 3], ax=calibration)
    assert calibration.lines[1].get_ydata()[50] == 0.25


@pytest.mark.parametrize(("built", "solver"), [("richardson", "gd"), ("momentum", "chebyshev")])
def test_the_iterates_of_a_gp_construction(built, solver):
    prompt, spectrum = helpers.prompt(), (0.25, 13)
    model = icl.construct.gp(RBF, 0.5, 2, 6, attention="kernel", solver=built, spectrum=spectrum)
    found = path(solver, 5, prompt, kernel=RBF, noise=0.5, spectrum=spectrum)
    helpers.close(found[5], icl.predict(model, prompt).mean, 1e-10)


def test_tiny_gradients_keep_their_direction_and_zero_has_none():
    prompt = helpers.prompt(dtype="float32")

    def line(slope):
        return lambda prompt: slope * prompt.query.sum(axis=1)

    helpers.close(analysis.gradient_agreement(line(1e-25), line(-1e-25), prompt), -1, 1e-6)
    assert np.isnan(analysis.gradient_agreement(line(0), line(0), prompt)).all()


def test_a_function_gains_nothing_from_ignoring_the_mask():
    models = {
        "masked": functools.partial(reference.ridge, ridge=0.0),
        "careless": lambda prompt: prompt.query @ jnp.linalg.lstsq(prompt.x, prompt.y)[0],
    }
    metrics = {"": lambda model, task: (icl.predict(model, task.prompt).mean - task.truth) ** 2}
    rows = icl.evaluate(KEY, models, icl.priors.Linear(3), 32, (1, 4), metrics=metrics)
    assert abs(rows[1]["difference"]) < 1e-8 < 0.1 < rows[1]["mean"]


def test_numpy_is_refused_where_it_would_be_traced():
    def sampler(key, n, m):
        x = np.random.default_rng().normal(size=n + m)
        return icl.Task(icl.Prompt(x[:n], x[:n], x[n:]), x[n:])

    def partly(key, n, m):
        x, slope = jax.random.normal(key, n + m), np.random.default_rng().normal()
        return icl.Task(icl.Prompt(x[:n], slope * x[:n], x[n:]), x[n:])

    for given in (sampler, partly):
        with pytest.raises(ValueError, match="different tasks for one key"):
            icl.evaluate(KEY, reference.least_squares, given)
    with pytest.raises(ValueError, match=r"of 'mine'.*pure_callback"):
        icl.evaluate(KEY, {"mine": lambda p: np.asarray(p.query)[:, 0]}, icl.priors.Linear(1))
    with pytest.raises(ValueError, match=r"contexts=\[4, 8\] to score each"):
        icl.evaluate(KEY, reference.least_squares, icl.priors.Linear(1), context=[4, 8])


@pytest.mark.parametrize(
    ("unit", "offset"), [(1e-6, 0), (1e-25, 0), (1e25, 0), (10, 2010), (1e3, 1e6)]
)
def test_a_probe_ignores_a_columns_units(unit, offset):
    def features(prompt):
        a, b = prompt.query.T
        last_digit = 1 + 1e-7 * jnp.sign(a * b)
        return jnp.stack([unit * a + offset, b, 0 * a + 1, last_digit], axis=1)[None]

    def sampler(key, n, m):
        x = jax.random.normal(key, (n + m, 2), "float32")
        y = x[:, 0] - 2 * x[:, 1] + 5
        return icl.Task(icl.Prompt(x[:n], y[:n], x[n:]), y[n:])

    probes, task = analysis.probe(KEY, features, sampler, 64, 1), sampler(jax.random.key(1), 1, 9)
    helpers.close(probes(task.prompt)[0], task.target, 1e-3)
    assert not probes.weights[0, 2:].any()


def raw_designs():
    rng, year, t = np.random.default_rng(0), np.arange(2001.0, 2021), np.arange(0.0, 3600, 60)
    x, small = rng.normal(size=(23, 3)), np.array([1, 1, 1e-6])

    def line(x, y, query):
        return *(np.column_stack([0 * a + 1, a]) for a in (x, np.array(query))), y

    return {
        "year": ("float32", *line(year, 5 + 2 * (year - 2001), [2001, 2020, 2030]), [5, 43, 63]),
        "time": ("float64", *line(1.7e9 + t, t / 60, [1.7e9, 1.7e9 + 3600]), [0, 60]),
        "small": ("float32", x[3:] * small, x[:3] * small, x[3:].sum(1), x[:3].sum(1)),
        "tiny": ("float32", 1e-12 * x[3:], 1e-12 * x[:3], x[3:].sum(1), x[:3].sum(1)),
    }


@pytest.mark.parametrize("solver", ["newton_schulz", "cg"])
@pytest.mark.parametrize("name", raw_designs())
def test_no_solver_stops_early_because_of_units(name, solver):
    dtype, x, query, y, expected = raw_designs()[name]
    prompt = icl.Prompt(*(jnp.asarray(a, dtype) for a in (x, y, query)))
    helpers.close(path(solver, 150, prompt)[-1], np.array(expected), 2e-3)


@pytest.mark.parametrize("solver", ["newton_schulz", "cg"])
def test_a_solver_that_runs_out_of_digits_gives_nan(solver):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 12, 6))
    y = np.float32(x.sum(axis=2) + rng.normal(size=(60, 12)))
    x[..., 0], x[..., 1] = 1, x[..., 1] + np.geomspace(1, 2e4, 60)[:, None]
    x = np.float32(x)
    found = jax.vmap(lambda x, y: path(solver, 100, icl.Prompt(x, y, x))[-1])(x, y)
    basis = np.linalg.qr(np.float64(x))[0]
    errors = np.abs(found - np.einsum("tnd,tkd,tk->tn", basis, basis, y)).max(axis=1)
    assert (errors[:25] < 1e-2).all()
    assert np.isnan(errors).any()
    assert np.nanmax(errors) < 0.1


def test_richardsons_first_step_divides_by_the_rows_absolute_sums():
    prompt = helpers.prompt(dim=5)
    x, y, query = map(np.asarray, (prompt.x, prompt.y, prompt.query))
    expected = query @ (x.T @ y / np.abs(x.T @ x).sum(axis=1))
    helpers.close(path("richardson", 1, prompt)[1], expected, 1e-10)


@pytest.mark.parametrize("noise", [0, 1])
def test_similarity_compares_errors_against_the_noise_free_truth(noise):
    def sampler(key, n, m):
        x = jnp.arange(1.0, 3)
        return icl.Task(icl.Prompt(x, x, x), target=x + noise, truth=x)

    def plus(errors):
        return lambda prompt: prompt.query.T + jnp.array(errors)

    steps = plus([[2, 0], [0, 3], [-3, 4], [0, 0]])
    found = analysis.similarity(KEY, plus([[1, 0]]), steps, sampler, 2, 2, 2)
    helpers.close(found.mean, np.array([[1, 0, -0.6, 0]]), 1e-12)


def test_a_flagged_prediction_has_no_gradient():
    def model(prompt):
        return icl.Point(prompt.query[:, 0], icl.Diagnostics(empty=prompt.query[:, 0] > 0))

    found = analysis.query_gradient(model, icl.Prompt([0], [0], [-1, 1]))
    np.testing.assert_array_equal(found, [[1], [np.nan]])
