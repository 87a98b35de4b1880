"""The first blocks of a local polynomial: the weighted monomials of each point.

With u = (x − x₀)/h and s = (1 − ‖u‖₁)₊, they leave s·u^ν in the register `f`, and s·y/bound in
`r`. The query has s = 0. Each round of products makes the monomials of the next degree.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import monomials
from icljax.construct import relu
from icljax.construct._local._attention import LinearHeads
from icljax.model import Block, Loop, PerLayer, Registers, concat, width


@dataclasses.dataclass(frozen=True)
class Features:
    """Builds them. `levels` and `pieces` go to `relu.product`; None means gated products."""

    dim: int
    degree: int
    levels: int | None
    pieces: int = 4

    @property
    def count(self) -> int:
        return math.comb(self.degree + self.dim, self.dim)

    @property
    def products(self) -> int:
        """The most products that any round makes."""
        return max(self.dim + 1, math.comb(self.degree + self.dim - 1, self.dim - 1))

    def check_fits(self, max_context: int, dtype: np.dtype) -> None:
        """Refuses a size whose stream, hidden units and weights would not fit in memory."""
        columns = 3 * self.count + 3 * self.pieces * self.products
        layers = max(self.degree, 1) * ((self.levels or 0) + 1)
        rows = 2 * (max_context + 1) + 2 * (self.pieces + 1) * layers * self.products
        needed = (columns * rows + 8 * self.count**2) * dtype.itemsize
        monomials.check_fits(self.dim, self.degree, needed)

    def registers(self, **solver: int) -> Registers:
        scratch = {} if self.levels is None else {"scratch": 2 * self.products}
        embedded = {"x": self.dim, "y": 1, "one": 1, "is_query": 1}
        made = {"distance": 1, "u": self.dim, "label": 1, "f": self.count, "r": 1}
        return Registers(**embedded, **made, **scratch, **solver, out=1)

    def build(
        self, r: Registers, heads: LinearHeads, bandwidth: Array, bound: Array, marker: float | None
    ) -> tuple[list, dict]:
        """The blocks and their tied weights. The last adds `marker` to the query's first f."""
        u, window = r.x * (1 / bandwidth), r.f[0]
        distance = relu.absolute(u, concat(*[r.distance] * self.dim))
        clipped = relu.clip(concat(u, r.y * (1 / bound)), concat(r.u, r.label), r.one)
        weight = relu.Units(r.one - r.is_query - r.distance, window)
        blocks: list = [
            Block(heads.center(r), feed_forward=distance.layer()),
            Block(feed_forward=(weight + clipped).layer()),
        ]
        index = {e: i for i, e in enumerate(monomials.exponents(self.dim, self.degree))}
        tied, rounds = {}, max(self.degree, 1)
        for degree in range(1, rounds + 1):
            new = [exponent for exponent in index if sum(exponent) == degree]
            parents = [monomials.parent(exponent) for exponent in new]
            triples = [(window, r.label, r.r)] if degree == 1 else []
            if new:
                lower, axes = [index[p] for p, _ in parents], [axis for _, axis in parents]
                triples.append((r.f[lower], r.u[axes], r.f[[index[exponent] for exponent in new]]))
            a, b, out = (concat(*maps) for maps in zip(*triples, strict=True))
            if self.levels is None:
                units = [relu.gated_product(a, b, out)]
            else:
                scratch = r.scratch[: 2 * width(a)]
                units = relu.product(a, b, out, scratch, r.one, self.levels, self.pieces)
            if degree == rounds and marker is not None:
                mark = relu.Units(r.is_query, window.times(marker))
                units[-1] += mark.gated(r.one) if self.levels is None else mark
            parts: list = [Block(feed_forward=layer.layer()) for layer in units]
            if len(middle := parts[1:-1]) > 1:  # these have one shape, so they compile as a loop
                tied[f"round_{degree}"] = jax.tree.map(lambda *w: jnp.stack(w), *middle)
                parts[1:-1] = [Loop(PerLayer(f"round_{degree}"), len(middle))]
            blocks += parts
        return blocks, tied
