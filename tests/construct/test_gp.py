import helpers
import jax
import numpy as np
import oracles
import pytest

import icljax as icl
from icljax.kernels import RBF, Linear, Matern

KERNELS = {
    "rbf": (lambda: RBF([0.6, 1.1], 1.3), oracles.rbf([0.6, 1.1], 1.3)),
    "matern": (lambda: Matern(1.5, 0.7), oracles.matern(1.5, 0.7)),
    "linear": (lambda: Linear([2.0, 0.5]), oracles.linear([2, 0.5])),
    "sum": (lambda: RBF() + Linear(0.5), lambda a, b: oracles.rbf()(a, b) + a @ b.T / 2),
}
# Each kind of attention runs the default solver, and the other two solvers share one kind of layer.
FORMS = [
    ("rbf", "normalized", "chebyshev"),
    ("rbf", "softmax", "chebyshev"),
    ("sum", "kernel", "chebyshev"),
    ("linear", "linear", "chebyshev"),
    ("matern", "normalized", "momentum"),
    ("rbf", "softmax", "momentum"),
    ("linear", "linear", "momentum"),
    ("rbf", "kernel", "richardson"),
]


def check_layers(name, noise, solver, schedule, weight, **options):
    (make, oracle), prompt = KERNELS[name], helpers.prompt(m=1)
    depth = len(schedule) + (3 if solver == "chebyshev" else 1)
    model = icl.construct.gp(make(), noise, 2, depth, solver=solver, **options)
    x, y, query = oracles.arrays(prompt)
    trace, letter = icl.trace(model, prompt), "a" if solver == "chebyshev" else "u"
    iterates = list(oracles.gp_iterates(oracle, noise, x, y, query, solver, schedule, weight))
    found = np.concatenate([trace[f"{letter}_y"], trace[f"{letter}_k"]], axis=-1)[:, 0]
    k = oracle(np.vstack([x, query]), query)
    helpers.close(trace["k"][1, 0], k, 1e-10)
    helpers.close(found[2 : 2 + len(schedule)], np.array(iterates), 1e-10)
    explained = iterates[-1][-1]
    if solver == "chebyshev":
        a = iterates[-1][:-1]
        r = np.column_stack([y, k[:-1]]) - oracle(x, x) @ a - noise**2 * a
        helpers.close(np.hstack([trace["r_y"][-2, 0], trace["r_k"][-2, 0]])[:-1], r, 1e-10)
        explained = k[:-1, 0] @ a + a[:, 1] @ r
    expected = explained[0], max(k[-1, 0] - explained[1], 0) + noise**2
    out = icl.predict(model, prompt)
    helpers.close((out.mean, out.variance), expected, 1e-10)


@pytest.mark.parametrize(("name", "kind", "solver"), FORMS)
def test_each_layer_is_a_step_of_the_plain_iteration(name, kind, solver, x64, strict):
    weight, (lo, hi) = (
        (0.09, (0.02, 1.01)) if kind in ("normalized", "softmax") else (None, (1, 30))
    )
    schedule = [(2 / (lo + hi), 0)] * 9
    if solver != "richardson":
        schedule = oracles.chebyshev_schedule(lo, hi, 9)
    check_layers(name, 0.3, solver, schedule, weight, attention=kind, spectrum=(lo, hi))


@pytest.mark.parametrize("kind", ["normalized", "softmax"])
def test_the_papers_normalised_form(kind, x64):
    options = {"attention": kind, "self_weight": False, "step_size": 0.7}
    check_layers("rbf", 0.3, "richardson", [(0.7, 0)] * 9, 0, **options)


@pytest.mark.parametrize(
    ("depth", "mean", "variance"),
    [
        (4, -0.038415690, 0.524716697),
        (8, 0.727225327, 0.105198248),
        (16, 0.754341913, 0.091960762),
        (32, 0.756006397, 0.087148792),
    ],
)
def test_known_values(depth, mean, variance, x64):
    model = icl.construct.gp(RBF(), 0.2, 1, depth, max_context=3)
    out = icl.predict(model, icl.Prompt([0, 0.5, 1.5], [1, 2, -1], [1]))
    helpers.close((out.mean, out.variance), (mean, variance), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind", "solver"), [FORMS[i] for i in (0, 3, 5, 7)])
def test_the_spectrum_predicts_the_rate(name, kind, solver, x64):
    (make, oracle), prompt, noise = KERNELS[name], helpers.prompt(m=1), 0.6
    x, y, query = oracles.arrays(prompt)
    matrix = oracle(x, x) + noise**2 * np.eye(len(x))
    total = matrix.sum(1, keepdims=True) if kind in ("normalized", "softmax") else 1
    lo, *_, hi = np.sort(np.linalg.eigvals(matrix / total).real)
    root = hi / lo if solver == "richardson" else np.sqrt(hi / lo)
    log_rate = np.log((root - 1) / (root + 1))
    # Two depths, between which the residual should fall a thousandfold.
    depths = [3 + 2 * int(np.log(size) / log_rate / 2) for size in (1e-2, 1e-5)]
    residuals, errors = [], []
    for depth in depths:
        options = {"attention": kind, "solver": solver, "spectrum": (lo, hi)}
        out = icl.predict(icl.construct.gp(make(), noise, 2, depth, **options), prompt)
        residuals.append(out.diagnostics.residual[0])
        errors.append(abs(out.mean - oracles.gp(oracle, noise, x, y, query)[0])[0])
    assert np.diff(np.log(residuals)) / np.diff(depths) == pytest.approx(log_rate, rel=0.1)
    assert errors[1] < (1e-8 if solver == "chebyshev" else 1e-3)


def run_on_prior_tasks(model, tasks, n):
    prior = icl.priors.GP(RBF(0.8), 0.2, 2)
    for key in jax.random.split(helpers.KEY, tasks):
        prompt = prior.sample(key, n, 16).prompt
        out = icl.predict(model, prompt)
        assert out.ok.all()
        yield helpers.moments(out) - np.array(
            oracles.gp(oracles.rbf(0.8), 0.2, *oracles.arrays(prompt))
        )


@pytest.mark.slow
def test_accuracy_at_512_points():
    errors = np.array([*run_on_prior_tasks(icl.construct.gp(RBF(0.8), 0.2, 2, 128, 512), 8, 512)])
    assert np.sqrt(np.mean(errors**2, axis=(0, 2))).max() < 1e-3
    assert errors[:, 1].min() > -1e-4


def test_a_model_for_128_points_is_stable_at_2048():
    (errors,) = run_on_prior_tasks(icl.construct.gp(RBF(0.8), 0.2, 2, 128, 128), 1, 2048)
    assert np.abs(errors).max() < 0.03


def test_the_variance_is_never_too_small_whatever_the_steps(x64):
    rng = np.random.default_rng(0)
    for seed in range(20):
        steps = {"step_size": rng.uniform(0, 3, 4), "momentum": rng.uniform(0, 1, 4)}
        prompt = helpers.prompt(seed=seed)
        out = icl.predict(icl.construct.gp(RBF(), 0.2, 2, 7, **steps), prompt)
        assert (out.variance >= oracles.gp(oracles.rbf(), 0.2, *oracles.arrays(prompt))[1]).all()


@pytest.mark.parametrize("solver", ["chebyshev", "momentum", "richardson"])
def test_the_depth_function_is_enough(solver, x64):
    depth = icl.construct.gp_depth(RBF(0.8), 0.2, 32, 1e-4, solver=solver)
    model = icl.construct.gp(RBF(0.8), 0.2, 2, depth, 32, solver=solver)
    assert np.abs([*run_on_prior_tasks(model, 5, 32)]).max() < 1e-4


@pytest.mark.parametrize("kind", ["normalized", "softmax", "kernel"])
def test_far_queries_and_empty_contexts_get_the_prior(kind):
    model = icl.construct.gp(RBF(amplitude=2), 0.5, 1, 8, 4, attention=kind)
    for query, mask in (([50, -1e6], [1, 1]), ([0, 3], [0, 0])):
        out = icl.predict(model, icl.Prompt([0, 1], [1, 2], query, mask))
        helpers.close((out.mean, out.variance), (0, 4.25), 1e-5)
        assert out.ok.all()


@pytest.mark.parametrize("kind", ["normalized", "softmax"])
def test_inputs_far_from_the_origin(kind):
    model = icl.construct.gp(RBF(), 0.2, 1, 64, 513, attention=kind)
    x = np.linspace(0, 1, 513, dtype=np.float32)
    near, far = (
        icl.predict(model, icl.Prompt(x + s, np.sin(5 * x), x[::64] + s)) for s in (0, 500)
    )
    helpers.close(helpers.moments(far), helpers.moments(near), 1e-4)


def test_repeated_points_and_small_noise():
    prompt = icl.Prompt([0, 0], [1, 3], [0])
    out = icl.predict(icl.construct.gp(RBF(), 0.1, 1, 128, 2), prompt)
    helpers.close((out.mean, out.variance), (1.990050, 0.014975), 1e-4)
    for noise in (1e-2, 1e-4):
        out = icl.predict(icl.construct.gp(RBF(), noise, 1, 128, 2), prompt)
        assert out.variance[0] >= 0.999 * noise**2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": Matern(), "attention": "softmax"}, "needs a single RBF"),
        ({"attention": "linear"}, "needs a linear kernel"),
        ({"kernel": Linear(), "attention": "normalized"}, "signed"),
        ({"kernel": Linear()}, "Pass spectrum"),
        ({"max_context": None}, "Pass max_context"),
        ({"depth": 3}, "at least 4"),
        ({"noise": 0}, "noise must be positive"),
        ({"solver": "qr"}, "solver must be one of"),
        ({"spectrum": (2, 1)}, "lo ≤ hi"),
        ({"step_size": [1, 1]}, "each of the 5 solver layers"),
        ({"self_weight": False}, "solver='richardson'"),
        ({"solver": "richardson", "momentum": 0.5}, "no momentum"),
        ({"dtype": "float64"}, "64-bit mode"),
    ],
)
def test_refusals_give_the_reason(change, message):
    arguments = {"kernel": RBF(), "noise": 0.2, "dim": 2, "depth": 8, "max_context": 16}
    with pytest.raises(ValueError, match=message):
        icl.construct.gp(**arguments | change)
