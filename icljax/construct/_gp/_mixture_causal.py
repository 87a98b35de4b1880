"""The layers that run GPs side by side by Gram–Schmidt, and find the evidence of every prefix.

Each token predicts its own label from those before it. The log of the density that it gives that
label is its term of the evidence, and a head adds up the terms of the earlier tokens.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from icljax._core.numerics import cast
from icljax._core.types import PyTree
from icljax.construct._gp import _logarithm
from icljax.construct._gp._gram_schmidt_layers import NARROW, WIDE, Piece, Rows, block, steps
from icljax.construct._gp._mixture_layers import Kind, registers
from icljax.model import Part, Registers, Skip, Tied
from icljax.priors import Processes

_MORE = ("labels", "ratio", "log_d", "mean", "variance", "logit")


class _GramSchmidt(Kind):
    @property
    def rows(self) -> Rows:
        shared = self.each(self.r.position), self.each(self.r.one)
        return Rows(*shared, *(self[name] for name in WIDE + NARROW))

    def start(self) -> list[Piece]:
        """Also writes the labels less the prior's mean."""
        centre = self.prior_mean(self["mean"] - self["labels"])
        labels = Piece(centre, [Skip(self.each(self.r.y), self["labels"])])
        return [self.rows.start(self.scored, self.tied("scale")), labels]

    def moments(self, units: int) -> Piece:
        """Then each token finds ln d, and divides the error of its own prediction by d."""
        s, error = self.rows, self.each(self.r.y) - self["mean"]
        ones, x = s.one.tile(units), (s.d - s.one).tile(units)
        logarithm = Tied("log_gain") * x, ones + Tied("log_slope") * x, self["log_d"].tile(units)
        return Piece(
            [s.earlier(s.a, s.e, self["labels"], self["mean"])],
            [Skip(self.tied("noise_variance") * s.d, self["variance"])],
            [(self.tied("scale") * error, s.d, self["ratio"]), logarithm],
        )

    def evidence(self) -> Piece:
        """The logit is ln weight − ½·Σᵢ (errorᵢ²/varianceᵢ + ln 2π·varianceᵢ)."""
        s, error, half = self.rows, self.each(self.r.y) - self["mean"], self["logit"].times(-0.5)
        heads = [
            s.earlier(s.one, error, self["ratio"], half),
            s.earlier(s.one, s.one, self["log_d"] + self.tied("constant") * s.one, half),
        ]
        return Piece(heads, [Skip(self.tied("log_weight") * s.one, self["logit"])])


def layers(
    kinds: Sequence[Processes], dim: int, size: int, depth: int
) -> tuple[Registers, list[Part], dict[str, PyTree]]:
    """The registers, blocks and tied weights."""
    r = registers(kinds, dim, size, WIDE, NARROW + _MORE)
    parts = [_GramSchmidt(r, i, kind) for i, kind in enumerate(kinds)]
    slopes, gains = _logarithm.quotients()
    blocks: list[Part] = [
        block(piece for part in parts for piece in part.start()),
        *steps([part.rows for part in parts], depth - 3),
        block(part.moments(len(gains)) for part in parts),
        block(part.evidence() for part in parts),
    ]
    tied = cast({"log_slope": slopes[:, None], "log_gain": gains[:, None]}, kinds[0].noise.dtype)
    for part in parts:
        variance = part.processes.noise**2
        tied |= part.weights(scale=1 / variance, constant=jnp.log(2 * math.pi * variance))
    return r, blocks, tied
