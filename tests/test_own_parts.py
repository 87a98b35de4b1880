"""A user's kernel, head, solver and target are as good as ours."""

import functools
import subprocess
import sys

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest
from sklearn.linear_model import Lasso

import icljax as icl
from icljax.construct import solvers
from icljax.model import Attention, Block, Embedding, Loop, Tied

SMALL = {"batch_size": 4, "context": 8, "queries": 4, "devices": jax.devices()[:1]}


def test_a_solver_gets_bounds_and_flags(x64):
    x, y, query = oracles.arrays(prompt := helpers.prompt())
    exact = oracles.gp(oracles.rbf(), 0.5, x, y, query)[0]

    def run(depth, solver):
        return icl.predict(
            icl.construct.gp(icl.kernels.RBF(), 0.5, 2, depth, 12, solver=solver), prompt
        )

    for depth, most in [(5, 10), (500, 1e-8)]:
        out = run(depth, "damped")
        assert (np.abs(out.mean - exact) <= out.diagnostics.error_bound).all()
        assert out.ok.all()
        assert out.diagnostics.error_bound.max() < most
    assert run(500, parts.Damped(2.1)).diagnostics.diverged.all()


def test_solvers_for_least_squares_and_local_fits():
    class Halved(solvers.LinearDescent):
        def schedule(self, problem, steps):
            return {"step_size": 0.5 ** jnp.arange(steps)}

    class Hasty(solvers.LocalDescent):
        count: int = icl.static(default=3)

        def steps(self, lo, hi, tolerance):
            return self.count

    out = icl.predict(
        icl.construct.least_squares(1, 2, solver=Halved()), icl.Prompt([0.5], [1], [1])
    )
    helpers.close((out.mean, out.diagnostics.error_bound), (0.6875, 2 - 0.6875), 1e-4)
    depths = [
        icl.construct.local_polynomial(1, 0, 1.0, 8, 1.0, solver=Hasty(c)).depth for c in (3, 9)
    ]
    assert depths[1] - depths[0] == 6


def test_a_function_as_the_target_gives_bounds_and_flags(x64):
    x, y, query = oracles.arrays(prompt := helpers.prompt(20, dim=4))
    exact = Lasso(0.05, fit_intercept=False, tol=1e-14).fit(x, y).predict(query)
    for steps, least, most in [(3, 1e-2, 2), (600, 0, 1e-8)]:
        out = icl.predict(parts.lasso(0.1, 4, steps), helpers.padded(prompt))
        error = np.abs(out.mean - exact)
        np.testing.assert_allclose(out.diagnostics.error_bound, error, atol=1e-10)
        assert least <= error.max() < most
        assert out.ok.all()
    wild = parts.lasso(0.1, 4, 20, step_size=20.0)
    assert icl.predict(wild, prompt).diagnostics.diverged.all()
    assert not icl.predict(wild.replace(target=None), prompt).ok.any()
    unsure = wild.replace(target=functools.partial(icl.reference.gp, icl.kernels.RBF(99.0), 0.0))
    out = icl.predict(unsure, prompt)
    assert np.isinf(out.diagnostics.error_bound).all()
    assert not out.ok.any()


def test_a_target_keeps_its_own_tied_weights():
    teacher, prompt = descent(1.0), icl.Prompt([1, -1], [2, -2], [1])
    out = icl.predict(descent(0.5, target=functools.partial(icl.predict, teacher)), prompt)
    helpers.close(out.diagnostics.error_bound, 0.25, 1e-5)


def test_the_bound_covers_what_a_head_changes():
    doubled = subclass(icl.heads.Point, predict=lambda _, z, *units: icl.Point(2 * z[:, 0]))
    model = icl.construct.least_squares(1, 30).replace(head=doubled())
    helpers.close(icl.predict(model, icl.Prompt([1], [3], [1])).diagnostics.error_bound, 3, 1e-4)


def test_a_changed_formula_inherits_no_shortcut():
    class Squared(icl.kernels.Linear):
        def matrix(self, a, b):
            return (1 + super().matrix(a, b)) ** 2

    class Growing(icl.kernels.RBF):
        def evaluate(self, a, b):
            return super().evaluate(a, b) * jnp.sum(a * b)

    class Turned(icl.kernels.Periodic):
        def matrix(self, a, b):
            return super().matrix(a, b) * (a @ b.T)

    x = np.array([[1.0], [3.0]])
    helpers.close(Growing()(x), oracles.rbf()(x, x) * (x @ x.T), 1e-6)
    found = [kernel().diagonal(x) for kernel in (Squared, Growing, Turned)]
    helpers.close(found, [np.array(a) for a in ([4, 100], [1, 9], [1, 9])], 1e-6)
    assert not Growing().bounded
    assert parts.Cauchy([1, 2]).scale.shape == (2,)


def test_a_partial_must_be_passed_again_as_it_was():
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.5)
    icl.save("model", helpers.standard(activation=leaky))
    with pytest.raises(ValueError, match=r"partial\(leaky_relu, negative_slope=0.5\)"):
        icl.load("model", functions=jax.nn.leaky_relu)
    assert icl.load("model", functions=leaky).blocks[0].feed_forward.activation is leaky


class Residual(icl.model.Target):
    limit: float

    def diagnose(self, prompt, context, query, readout):
        residual = jnp.abs(prompt.y - context["fit"][:, 0]).max()
        return icl.Diagnostics(residual=residual, out_of_range=readout[0] > self.limit)

    def unstable(self, prompt, run):
        return jnp.abs(run(prompt.x[:, 0])["fit"]).max() > 2 * jnp.abs(prompt.x).max()


def descent(step_size, **options):
    r = icl.Registers(x=1, y=1, fit=1)
    block = Block(Attention(r.x, r.x, r.y - r.fit, Tied("eta") * r.fit, mean=True))
    return icl.Transformer(
        r, Embedding(1), [Loop(block, 3)], r.fit, tied={"eta": step_size}, **options
    )


@pytest.mark.parametrize("shared", [False, True])
def test_a_target_of_ones_own_sees_inside(shared):
    model, prompt = (
        descent(0.5, target=Residual(3.0), shared=shared),
        icl.Prompt([1, -1], [2, -2], [1, 2]),
    )
    found = [icl.predict(model, prompt, fast=fast) for fast in (True, False)]
    for out in found + ([icl.encode(model, prompt).predict(prompt.query)] if shared else []):
        helpers.close(out.diagnostics.residual, 0.25, 1e-6)
        assert out.ok.tolist() == [True, False]
    assert icl.predict(
        model.with_tied(eta=3.0), prompt.replace(y=[0, 0])
    ).diagnostics.diverged.all()


@pytest.mark.parametrize(
    ("options", "relative"),
    [
        ({}, False),
        ({"constructed": True}, True),
        ({"target": icl.reference.least_squares}, True),
        ({"target": icl.reference.least_squares, "constructed": False}, False),
    ],
)
def test_a_construction_gets_the_optimiser_for_constructions(options, relative):
    run = icl.pretrain(helpers.KEY, descent(1e-3, **options), icl.priors.Linear(1), 1, **SMALL)
    moved = run.model.tied["eta"] / 1e-3 - 1
    assert moved == pytest.approx(3e-3, rel=0.01) if relative else moved > 1


def test_a_head_trains_by_its_own_loss_and_keeps_its_constants():
    model, prior = helpers.standard(depth=1, head=parts.LaplaceHead()), icl.priors.Linear(2, 0.1)
    run = icl.pretrain(helpers.KEY, model, prior, 5, checkpoint_dir="run", **SMALL)
    assert (model.head.default_loss, run.model.head.least) == ("log_loss", model.head.least)
    assert run.model.head.gain != model.head.gain
    assert icl.train.load_checkpoint("run").head.powers == (1, 2)
    scores = icl.evaluate(helpers.KEY, run.model, prior, 8, 8)
    assert sorted(scores) == ["log_loss", "ok", "risk", "squared_error"]


def test_a_heads_width_may_be_a_field():
    head = subclass(icl.heads.Head, {"width": int}, width=icl.static(default=1))(5)
    assert helpers.standard(head=head).readout.matrix.shape == (8, 5)


def test_a_kernel_and_a_solver_train():
    model = icl.construct.gp(parts.Cauchy(3), 0.3, 1, 12, solver="cg")
    prior = icl.priors.GP(parts.Cauchy(0.5), 0.3, 1)
    run = icl.pretrain(helpers.KEY, model, prior, 20, loss="kl", trainable="scale", **SMALL)
    assert run.model.tied["kernel"].scale < 2.95
    assert run.model.target.kernel.scale == 3


@pytest.mark.parametrize(
    "build",
    [
        helpers.CONSTRUCTIONS["gp-own"],
        lambda: helpers.standard(head=parts.LaplaceHead(powers=(1, 3))),
        lambda: parts.lasso(0.1, 2, 4),
        lambda: parts.lasso(0.1, 2, 4).replace(
            target=functools.partial(icl.reference.local_polynomial, 1, 2.0, kernel="gaussian")
        ),
    ],
)
def test_a_loaded_model_predicts_and_diagnoses_as_before(build):
    icl.save("model", model := build())
    helpers.close(*(icl.predict(m, helpers.prompt()) for m in (icl.load("model"), model)), 1e-6)


def test_functions_are_passed_again():
    def zero(prompt):
        return jnp.zeros(len(prompt.query))

    icl.save("model", model := parts.nested().replace(target=zero))
    with pytest.raises(ValueError, match="uses the function shrink"):
        icl.load("model")
    with pytest.warns(RuntimeWarning, match="target needs the function zero"):
        icl.save("model", partial := icl.load("model", functions=parts.shrink))
    assert icl.predict(partial, helpers.prompt()).diagnostics.error_bound is None
    whole = icl.load("model", functions=[parts.shrink, zero])
    assert jax.tree.structure(whole) == jax.tree.structure(model)


def test_a_file_opens_where_its_class_is_defined_and_imports_nothing():
    icl.save("model", icl.construct.gp(parts.Cauchy(3.0), 0.3, 1, 6, solver="cg"))
    script = """
import sys, pytest, icljax as icl
with pytest.raises(ValueError, match="class Cauchy, from parts, which has not been defined"):
    icl.load("model")
class Cauchy(icl.kernels.Kernel, tag="parts:Cauchy"):
    width: float
with pytest.raises(ValueError, match="has the fields scale, but the class here has width"):
    icl.load("model")
class Cauchy(icl.kernels.Kernel, tag="parts:Cauchy"):
    scale: float
    def __post_init__(self):
        raise SystemExit("loading ran the class's code")
assert icl.load("model").tied["kernel"].scale == 3 and "parts" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def subclass(base, annotations=(), **attributes):
    return type("Mine", (base,), attributes | {"__annotations__": dict(annotations)})


def headed(**attributes):
    model = descent(0.5, head=subclass(icl.heads.Head, **attributes)())
    return icl.predict(model, icl.Prompt([1], [1], [1, 2]))


def solved(**attributes):
    return icl.construct.gp(
        icl.kernels.RBF(), 0.2, 1, 4, solver=subclass(solvers.GPSolver, **attributes)()
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: headed(), "Mine must set width"),
        (lambda: headed(width=1), "Mine must define predict"),
        (lambda: headed(width=1, predict=lambda _, z, *units: z), "must be an icljax.Point, or"),
        (
            lambda: headed(width=1, predict=lambda _, z, *units: icl.Point(z)),
            r"mean of shape \(2,\)",
        ),
        (lambda: headed(constants=("noise")), "must be a tuple of its fields"),
        (lambda: descent(0.5, target=Residual), "instance of icljax.model.Target"),
        (lambda: solved(), "does not define build"),
        (lambda: solved(build=lambda *_: None), "must be a model"),
        (lambda: solved(name="cg"), "has a solver named 'cg'"),
        (
            lambda: icl.construct.least_squares(1, 4, solver=parts.Damped()),
            "instance of LinearSolver",
        ),
        (lambda: icl.construct.gp(parts.Cauchy(), 0.2, 1, 8, 9), "Cauchy is not `bounded`.*'cg'"),
        (lambda: descent(0.5, target="lasso"), "target must be the function"),
        (lambda: subclass(icl.kernels.Kernel, {"stationary": bool}), "with no annotation"),
        (lambda: subclass(solvers.GPSolver, {"name": str}, name="a"), "with no annotation"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_joint_prediction_is_scored_query_by_query():
    prior = icl.priors.GP(parts.Cauchy(), 0.3, 1)
    joint, alone = (
        icl.evaluate(helpers.KEY, functools.partial(f, prior.kernel, 0.3), prior, 4, 8, 5)
        for f in (icl.reference.gp_joint, icl.reference.gp)
    )
    helpers.close(joint, alone, 1e-5)
