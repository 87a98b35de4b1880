"""Least squares by whitening the inputs with Newton–Schulz steps.

    xⱼ ← 1.5a·xⱼ − 0.5a³·meanᵢ (xⱼ·xᵢ)·xᵢ

drives every singular value of X/√n in [√(lo/hi), 1] to 1. The least-squares prediction does not
change under a linear map of x, and for white inputs it is one step of gradient descent.
"""

import jax.numpy as jnp
from jax import Array

from icljax._core import schedules
from icljax.model import Attention, Block, Embedding, Loop, PerLayer, Registers, Skip, Transformer


def default_ratio(steps: int) -> float:
    return schedules.reachable(schedules.whitening_step, steps, least=1e-7**0.5) ** 2


def build(dim: int, steps: int, lo: Array, hi: Array, ridge: Array) -> Transformer:
    del ridge  # it is 0
    gain, needed = schedules.gains(schedules.whitening_step, jnp.sqrt(lo / hi), steps)
    weights = {
        "linear_gain": jnp.where(needed, 1.5 * gain - 1, 0),
        "cubic_gain": jnp.where(needed, 0.5 * gain**3, 0),
    }
    r = Registers(x=dim, y=1, fit=1)
    whiten = Block(
        Attention(r.x, r.x, -r.x, PerLayer("cubic_gain") * r.x, mean=True),
        Skip(r.x, PerLayer("linear_gain") * r.x),
    )
    predict = Block(Attention(r.x, r.x, r.y, r.fit, mean=True))
    embedding = Embedding(dim, x_scale=jnp.sqrt(hi))
    return Transformer(r, embedding, (Loop(whiten, steps), predict), r.fit, tied=weights)
