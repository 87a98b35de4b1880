"""Gradient descent on least squares, with or without a preconditioner and momentum.

Each token holds its own prediction fitⱼ = xⱼ·w. A step of w by −η·P·∇ is then

    fitⱼ ← fitⱼ + η·(meanᵢ (xⱼᵀP·xᵢ)(yᵢ − fitᵢ) − ridge·xⱼᵀP·w).

Without a preconditioner the last term is ridge·fitⱼ. With one, every token also carries w.
"""

import functools
from typing import ClassVar

from jax import Array

from icljax._core import depths, schedules
from icljax._core.types import Numbers
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.model import (
    Attention,
    Block,
    Loop,
    Map,
    PerLayer,
    Registers,
    Skip,
    Tied,
    Transformer,
    concat,
)


class LinearDescent(LinearSolver):
    """Gradient descent, w ← w − step_size·P·(H·w − Xᵀy/n), at one step a layer.

    Subclass it and define `schedule` to try other step sizes and momenta.
    """

    name = "gd"
    options: ClassVar[tuple[str, ...]] = ("spectrum", "step_size", "preconditioner")

    def build(self, problem: LinearProblem, depth: int) -> Transformer:
        per_layer = functools.partial(schedules.given, depth, problem.ridge.dtype)
        weights = per_layer(**self.schedule(problem, depth))
        weights |= per_layer(step_size=problem.step_size, momentum=problem.momentum)
        if problem.preconditioner is not None:
            weights["preconditioner"] = problem.preconditioner
        if problem.penalized or problem.preconditioner is None:
            weights["ridge"] = problem.ridge
        return _layers(problem, depth, weights)

    def schedule(self, problem: LinearProblem, steps: int) -> dict[str, Numbers]:
        """The default `step_size`, and `momentum` if there is one: one number, or one a step."""
        return {"step_size": 2 / sum(problem.spectrum) if problem.spectrum else 0.5}

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return depths.descent(lo, hi, tolerance)


class LinearMomentum(LinearDescent):
    """Polyak's heavy ball."""

    name, options = "momentum", ("spectrum", "step_size", "momentum", "preconditioner")

    def schedule(self, problem: LinearProblem, steps: int) -> dict[str, Numbers]:
        eta, beta = schedules.heavy_ball(*problem.spectrum) if problem.spectrum else (0.5, 0.5)
        return {"step_size": eta, "momentum": beta}

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return depths.heavy_ball(lo, hi, tolerance)


class LinearChebyshev(LinearDescent):
    """The step sizes and momenta whose error is the least over the whole `spectrum`."""

    name, options = "chebyshev", ("spectrum", "preconditioner")

    def schedule(self, problem: LinearProblem, steps: int) -> dict[str, Numbers]:
        if problem.spectrum is None:
            raise ValueError(
                "Chebyshev steps need spectrum=(lo, hi), bounds on the eigenvalues of "
                "XᵀX/n + ridge·I."
            )
        eta, beta = schedules.chebyshev(*problem.spectrum, steps)
        return {"step_size": eta, "momentum": beta}

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        return depths.chebyshev(lo, hi, tolerance)


def _layers(problem: LinearProblem, steps: int, weights: dict[str, Array]) -> Transformer:
    dim, count, copies = problem.dim, problem.outputs, problem.copies
    preconditioned, accelerated = "preconditioner" in weights, "momentum" in weights
    carries_w = preconditioned and "ridge" in weights
    iterates = {"fit": count} | ({"w": count * dim} if carries_w else {})
    velocities = {f"{name}_velocity": w for name, w in iterates.items()} if accelerated else {}
    r = Registers(x=dim, y=count, **({"one": 1} if carries_w else {}), **iterates, **velocities)
    eta, beta, ridge = PerLayer("step_size"), PerLayer("momentum"), Tied("ridge")

    def moves(name: str) -> Map:
        """Where a step of an iterate is written."""
        return r[name] + r[f"{name}_velocity"] if accelerated else r[name]

    def preconditioned_(map_: Map) -> Map:
        return map_ @ Tied("preconditioner") if preconditioned else map_

    x_p, error = preconditioned_(r.x), r.y - r.fit
    heads, skips = [Attention(x_p, r.x, error, eta * moves("fit"), mean=True)], []
    if carries_w:  # as an output, `w @ P` writes P times the result into w
        step = eta * moves("w")
        each = (preconditioned_(step[j * dim : (j + 1) * dim]) for j in range(count))
        to_w = preconditioned_(step) if count == 1 else concat(*each)
        head = functools.partial(Attention, heads=count, mean=True)
        heads += [
            head(copies(x_p), r.w, -(ridge * r.one), eta * moves("fit")),
            head(copies(r.one), error, copies(r.x), to_w),
        ]
        skips += [Skip(-(ridge * r.w), to_w)]
    elif "ridge" in weights:
        skips += [Skip(-(ridge * r.fit), eta * moves("fit"))]
    for name in iterates if accelerated else ():
        velocity = r[f"{name}_velocity"]
        skips += [Skip(velocity, -velocity), Skip(beta * velocity, moves(name))]
    blocks = (Loop(Block(heads, skips), steps),)
    return Transformer(r, problem.embedding(), blocks, r.fit, tied=weights)
