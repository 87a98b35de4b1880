"""Gradient descent on least squares, with or without a preconditioner and momentum.

Each token holds its own prediction fitⱼ = xⱼ·w. A step of w by −η·P·∇ is then

    fitⱼ ← fitⱼ + η·(meanᵢ (xⱼᵀP·xᵢ)(yᵢ − fitᵢ) − ridge·xⱼᵀP·w).

Without a preconditioner the last term is ridge·fitⱼ. With one, every token also carries w.
"""

from typing import Any

from icljax.model import (
    Attention,
    Block,
    Embedding,
    Loop,
    Map,
    PerLayer,
    Registers,
    Skip,
    Tied,
    Transformer,
)


def build(dim: int, steps: int, weights: dict[str, Any]) -> Transformer:
    preconditioned, accelerated = "preconditioner" in weights, "momentum" in weights
    carries_w = preconditioned and "ridge" in weights
    iterates = {"fit": 1} | ({"w": dim} if carries_w else {})
    velocities = {f"{name}_velocity": w for name, w in iterates.items()} if accelerated else {}
    r = Registers(x=dim, y=1, **({"one": 1} if carries_w else {}), **iterates, **velocities)
    eta, beta, ridge = PerLayer("step_size"), PerLayer("momentum"), Tied("ridge")

    def moves(name: str) -> Map:
        """Where a step of an iterate is written."""
        return r[name] + r[f"{name}_velocity"] if accelerated else r[name]

    def preconditioned_(map_: Map) -> Map:
        return map_ @ Tied("preconditioner") if preconditioned else map_

    x_p, error = preconditioned_(r.x), r.y - r.fit
    heads, skips = [Attention(x_p, r.x, error, eta * moves("fit"), mean=True)], []
    if carries_w:  # as an output, `w @ P` writes P times the result into w
        to_w = preconditioned_(eta * moves("w"))
        heads += [
            Attention(x_p, r.w, -(ridge * r.one), eta * moves("fit"), mean=True),
            Attention(r.one, error, r.x, to_w, mean=True),
        ]
        skips += [Skip(-(ridge * r.w), to_w)]
    elif "ridge" in weights:
        skips += [Skip(-(ridge * r.fit), eta * moves("fit"))]
    for name in iterates if accelerated else ():
        velocity = r[f"{name}_velocity"]
        skips += [Skip(velocity, -velocity), Skip(beta * velocity, moves(name))]
    return Transformer(r, Embedding(dim), (Loop(Block(heads, skips), steps),), r.fit, tied=weights)
