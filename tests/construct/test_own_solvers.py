"""A user's solver is as good as ours."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import parts
import pytest
from parts import subclass

import icljax as icl
from icljax.construct import solvers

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


@pytest.mark.slow
def test_a_kernel_and_a_solver_train():
    model = icl.construct.gp(parts.Cauchy(3), 0.3, 1, 12, solver="cg")
    prior = icl.priors.GP(parts.Cauchy(0.5), 0.3, 1)
    run = icl.pretrain(helpers.KEY, model, prior, 20, loss="kl", trainable="scale", **SMALL)
    assert run.model.tied["kernel"].scale < 2.95
    assert run.model.target.kernel.scale == 3


def solved(**attributes):
    return icl.construct.gp(
        icl.kernels.RBF(), 0.2, 1, 4, solver=subclass(solvers.GPSolver, **attributes)()
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: solved(), "does not define build"),
        (lambda: solved(build=lambda *_: None), "must be a model"),
        (lambda: solved(name="cg"), "has a solver named 'cg'"),
        (
            lambda: icl.construct.least_squares(1, 4, solver=parts.Damped()),
            "instance of LinearSolver",
        ),
        (lambda: icl.construct.gp(parts.Cauchy(), 0.2, 1, 8, 9), "Cauchy is not `bounded`.*'cg'"),
        (lambda: subclass(solvers.GPSolver, {"name": str}, name="a"), "with no annotation"),
    ],
)
def test_mistakes_in_a_solver_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
