"""The layers that run GPs side by side, and find the evidence for each."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from icljax._core.numerics import cast
from icljax._core.types import PyTree
from icljax.construct._gp import _logarithm
from icljax.construct._gp._newton_schulz import Products, System, dot_products
from icljax.model import Attention, Block, Loop, Map, Part, Registers, Skip, Tied
from icljax.priors import Processes

_WIDE, _NARROW = ("row", "z", "past"), ("labels", "a_y", "k", "trace", "mean", "variance", "logit")


class Kind:
    """The layers for GPs whose kernels differ only in their numbers, with a head for each GP.

    The names of their registers and weights end in `index`.
    """

    def __init__(self, r: Registers, index: int, processes: Processes):
        self.r, self.index, self.processes, self.count = r, index, processes, len(processes.noise)

    def __getitem__(self, name: str) -> Map:
        return self.r[f"{name}_{self.index}"]

    def tied(self, name: str) -> Tied:
        return Tied(f"{name}_{self.index}")

    def each(self, map_: Map) -> Map:
        return map_.tile(self.count)

    def scored(
        self, value: Map, output: Map, keys: str, own: Map | None = None, by: str = "kernel"
    ) -> Attention:
        """A head for each GP, whose scores are its kernel."""
        x, count, kernel = self.each(self.r.x), self.count, self.tied(by)
        return Attention(x, x, value, output, "kernel", keys, count, kernel, own, stacked=True)

    def prior_mean(self, output: Map) -> list[Attention]:
        """Writes each GP's mean at the token, if it has one."""
        if self.processes.mean is None:
            return []
        return [self.scored(self.each(self.r.one), output, "self", by="prior_mean")]

    def weights(self, **numbers: Array) -> dict[str, PyTree]:
        """The tied weights: those of the GPs, and any more that have a number for each."""
        kind = self.processes
        numbers |= {"noise_variance": kind.noise**2, "log_weight": kind.log_weight}
        tied: dict[str, PyTree] = {name: a[:, None] for name, a in numbers.items()}
        tied["kernel"] = kind.kernel
        if kind.mean:
            tied["prior_mean"] = kind.mean
        return {f"{name}_{self.index}": weight for name, weight in tied.items()}


def registers(
    kinds: Sequence[Processes], dim: int, size: int, wide: Sequence[str], narrow: Sequence[str]
) -> Registers:
    """Each GP has `size` columns in the `wide` registers of its kind, and one in the `narrow`."""
    widths = {
        f"{name}_{i}": len(kind.noise) * (size if name in wide else 1)
        for i, kind in enumerate(kinds)
        for name in (*wide, *narrow)
    }
    return Registers(x=dim, y=1, one=1, position=size, **widths)


class _NewtonSchulz(Kind):
    @property
    def system(self) -> System:
        return System(self.each(self.r.position), *(self[name] for name in System._fields[1:]))

    @property
    def traces(self) -> _logarithm.Traces:
        return _logarithm.Traces(self.system.e, self["z"], self["past"], self["trace"])

    def start(self) -> tuple[list[Attention], list[Skip], Products]:
        """Writes the rows of each A, κ(x, x), and the labels less the prior's mean."""
        s, scale = self.system, self.tied("scale")
        labels = s.labels + scale * s.a_y
        heads = [
            self.scored(s.e, s.row + scale * s.z, "context", self.tied("noise_variance") * s.e),
            self.scored(self.each(self.r.one), self["k"], "self"),
            *self.prior_mean(s.mean - labels),
        ]
        return heads, [Skip(self.each(self.r.y), labels)], self.traces.first()

    def step(self) -> tuple[list[Attention], list[Skip], Products]:
        (heads, skips), (past, products) = self.system.step(), self.traces.step()
        return heads, [*skips, past], products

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
    r = registers(kinds, dim, size, _WIDE, _NARROW)
    parts = [_NewtonSchulz(r, i, kind) for i, kind in enumerate(kinds)]

    def block(pieces: list[tuple]) -> Block:
        heads, skips, products = (
            [a for piece in part for a in piece] for part in zip(*pieces, strict=True)
        )
        return Block(heads, skips, dot_products(products))

    blocks: list[Part] = [
        block([k.start() for k in parts]),
        Loop(block([k.step() for k in parts]), steps),
        block([k.read_out() for k in parts]),
    ]
    tied: dict[str, PyTree] = cast(_logarithm.tied(steps), tops[0].dtype)
    for part, top in zip(parts, tops, strict=True):
        constant = jnp.log(2 * top) + (_logarithm.constant() + math.log(2 * math.pi))
        tied |= part.weights(scale=1 / (2 * top), constant=constant)
    return r, blocks, tied
