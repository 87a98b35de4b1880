"""The layers that run GPs side by side, and find the evidence for each."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import cast
from icljax._core.types import PyTree
from icljax.construct._gp import _logarithm
from icljax.construct._gp._newton_schulz import Products, System, dot_products
from icljax.model import Attention, Block, Loop, Map, Part, PerLayer, Registers, Skip, Tied
from icljax.priors import Processes

_WIDE, _NARROW = ("row", "z", "past"), ("labels", "a_y", "k", "trace", "mean", "variance", "logit")


class _Kind:
    """The layers for GPs whose kernels differ only in their numbers, with a head for each GP.

    The names of their registers and weights end in `index`.
    """

    def __init__(self, r: Registers, index: int, processes: Processes):
        self.r, self.index, self.processes, self.count = r, index, processes, len(processes.noise)
        names = (self[name] for name in System._fields[1:])
        self.system = System(r.position.tile(self.count), *names)

    def __getitem__(self, name: str) -> Map:
        return self.r[f"{name}_{self.index}"]

    def tied(self, name: str) -> Tied:
        return Tied(f"{name}_{self.index}")

    def each(self, map_: Map) -> Map:
        return map_.tile(self.count)

    def start(self) -> tuple[list[Attention], list[Skip]]:
        """Writes the rows of each A, κ(x, x), and the labels less the prior's mean."""
        s, x, scale = self.system, self.each(self.r.x), self.tied("scale")
        one, labels = self.each(self.r.one), s.labels + scale * s.a_y
        head = functools.partial(Attention, x, x, kind="kernel", heads=self.count, stacked=True)
        kernel, noise = self.tied("kernel"), self.tied("noise_variance")
        heads = [
            head(s.e, s.row + scale * s.z, kernel=kernel, self_value=noise * s.e),
            head(one, self["k"], keys="self", kernel=kernel),
        ]
        if self.processes.mean is not None:
            heads += [head(one, s.mean - labels, keys="self", kernel=self.tied("prior_mean"))]
        return heads, [Skip(self.each(self.r.y), labels)]

    def step(self) -> tuple[list[Attention], list[Skip]]:
        """A Newton–Schulz step, which also keeps the Pₜ of `_logarithm` in `past`."""
        s, past = self.system, self["past"]
        heads, skips = s.step()
        return heads, [*skips, Skip(past.times(_logarithm.DECAY - 1) + s.e - s.z, past)]

    def traces(self, weights: Map) -> Products:
        """Adds each token's diagonal entry of (I − M)·`weights` to its `trace`."""
        return [(weights, self.system.e - self.system.z, self["trace"])]

    def read_out(self) -> tuple[list[Attention], list[Skip], Products]:
        """The logit is ln weight − ½·Σᵢ (yᵢ·(A⁻¹y)ᵢ + traceᵢ + constant)."""
        s, one, half = self.system, self.each(self.r.one), self["logit"].times(-0.5)
        heads, skips, products = s.read_out(self["k"] + self.tied("noise_variance") * one)
        heads += [
            Attention(one, s.labels, s.a_y, half, heads=self.count),
            Attention(1, 1, self["trace"] + self.tied("constant") * one, half),
        ]
        return heads, [*skips, Skip(self.tied("log_weight") * one, self["logit"])], products


def layers(
    kinds: Sequence[Processes], tops: Sequence[Array], dim: int, size: int, steps: int
) -> tuple[Registers, list[Part], dict[str, PyTree]]:
    """The registers, blocks and tied weights. `tops` bound each GP's largest eigenvalue."""
    widths = {
        f"{name}_{i}": len(kind.noise) * (size if name in _WIDE else 1)
        for i, kind in enumerate(kinds)
        for name in _WIDE + _NARROW
    }
    r = Registers(x=dim, y=1, one=1, position=size, **widths)
    parts = [_Kind(r, i, kind) for i, kind in enumerate(kinds)]
    u, v, c = _logarithm.weights(steps)

    def block(pieces: list[tuple]) -> Block:
        heads, skips, products = (
            [a for piece in part for a in piece] for part in zip(*pieces, strict=True)
        )
        return Block(heads, skips, dot_products(products))

    def later(kind: _Kind) -> Map:
        return PerLayer("own_weight") * kind.system.e + PerLayer("past_weight") * kind["past"]

    blocks: list[Part] = [
        block([(*k.start(), k.traces(k.system.e.times(u[0]))) for k in parts]),
        Loop(block([(*k.step(), k.traces(later(k))) for k in parts]), steps),
        block([k.read_out() for k in parts]),
    ]
    tied: dict[str, PyTree] = cast({"own_weight": u[1:], "past_weight": v[1:]}, tops[0].dtype)
    for i, (kind, top) in enumerate(zip(kinds, tops, strict=True)):
        numbers = {
            "noise_variance": kind.noise**2,
            "scale": 1 / (2 * top),
            "constant": jnp.log(2 * top) + (c + math.log(2 * math.pi)),
            "log_weight": kind.log_weight,
        }
        tied |= {f"{name}_{i}": a[:, None] for name, a in numbers.items()}
        tied |= {f"kernel_{i}": kind.kernel} | ({f"prior_mean_{i}": kind.mean} if kind.mean else {})
    return r, blocks, tied
