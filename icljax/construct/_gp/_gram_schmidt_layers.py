"""Gram–Schmidt in causal layers: every token solves the GP of the points before it.

Token t holds weights a on the earlier points, the residual r = k − A·a on those points, and the
variance d of its own label less a·y. With z = e − a, where e is its one-hot position, the sum of
zᵢ·zᵢᵀ/dᵢ over the earlier tokens tends to the inverse of their A. A step applies that sum to the
residual, and goes as far along the result as lowers d:

    p = Σᵢ (r·zᵢ)·zᵢ/dᵢ,    u = A·p,    s = (p·r)/(p·u),
    a ← a + s·p,    r ← r − s·u,    d ← d − s·(p·r).

A is held in units of noise², so that d is at least 1 whatever the units of the labels.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from icljax.model import Attention, Block, FeedForward, Loop, Map, Part, Skip, Tied, concat, width

WIDE, NARROW = ("row", "a", "r", "v", "p", "u"), ("d", "pr", "pu", "s")  # the registers
LAYERS_PER_STEP = 4
# Added to both sides of s, which then tends to 1 as r vanishes. With s = 0 there, a token whose
# residual is 0 from the start would never get its derivative.
_GUARD = 1e-16


class Piece(NamedTuple):
    """One part of a block. Each quotient is a numerator, a denominator and an output."""

    heads: Sequence[Attention] = ()
    skips: Sequence[Skip] = ()
    quotients: Sequence[tuple[Map, Map, Map]] = ()


class Rows(NamedTuple):
    """The registers of one or more GPs, side by side. Each has a head of its own.

    Attributes:
        row: The token's row of the triangle L for which A = L + Lᵀ.
        v: z/d.
        pr, pu: p·r and p·u.
    """

    e: Map
    one: Map
    row: Map
    a: Map
    r: Map
    v: Map
    p: Map
    u: Map
    d: Map
    pr: Map
    pu: Map
    s: Map

    def earlier(self, query: Map, key: Map, value: Map, output: Map) -> Attention:
        """Writes Σᵢ (query·keyᵢ)·valueᵢ, over the tokens before."""
        return Attention(query, key, value, output, keys="earlier", heads=width(self.d))

    def own(self, query: Map, key: Map, value: Map, output: Map) -> Attention:
        """Writes (query·key)·value, all of the token itself."""
        return Attention(query, key, value, output, keys="self", heads=width(self.d))

    def start(self, head: Callable[[Map, Map, str], Attention], scale: Tied) -> Piece:
        """The state for a = 0. `head(value, output, keys)` has the kernel for its scores."""
        half = self.row.times(0.5)
        heads = [
            head(self.e, scale * (self.r + self.row), "earlier"),
            head(self.e, scale * half, "self"),
            head(self.one, scale * self.d, "self"),
        ]
        return Piece(heads, [Skip(self.e, half), Skip(self.one, self.d)], [self._scaled()])

    def step(self) -> list[Piece]:
        """Four layers. The last clears the registers that the next step writes afresh."""
        e, one, row, a, r, v, p, u, d, pr, pu, s = self
        guard, scratch = one.times(_GUARD), (v, p, u, pr, pu, s)
        moves = [self.own(s, one, *pair) for pair in ((p, a), (u, -r), (pr, -d))]
        return [
            Piece([self.earlier(r, e - a, v, p)]),
            Piece([self.earlier(p, e, row, u), self.earlier(p, row, e, u)]),
            Piece(
                [self.own(p, r, one, pr), self.own(p, u, one, pu)],
                quotients=[(pr + guard, pu + guard, s)],
            ),
            Piece(moves, [Skip(-each, each) for each in scratch], [self._scaled()]),
        ]

    def _scaled(self) -> tuple[Map, Map, Map]:
        return self.e - self.a, self.d.repeat(width(self.a) // width(self.d)), self.v


def block(pieces: Iterable[Piece]) -> Block:
    """The pieces side by side. Their quotients share one gated step with the reciprocal."""
    heads, skips, quotients = (
        [a for piece in part for a in piece] for part in zip(*pieces, strict=True)
    )
    if not quotients:
        return Block(heads, skips)
    above, below, output = (concat(*maps) for maps in zip(*quotients, strict=True))
    return Block(heads, skips, FeedForward(below, output, "reciprocal", above))


def steps(rows: Sequence[Rows], layers: int) -> list[Part]:
    """As many steps as fit in `layers`, and then an empty block for each layer that is left."""
    count, left = divmod(layers, LAYERS_PER_STEP)
    step = [block(pieces) for pieces in zip(*(each.step() for each in rows), strict=True)]
    return [Loop(step, count), *[Block()] * left]
