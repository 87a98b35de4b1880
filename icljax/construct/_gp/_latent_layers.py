"""The layers of a latent GP: Newton's method for the mode, and then the Gaussian around it.

Each token holds aᵢ, fᵢ = mean + (K·a)ᵢ, and the point ηᵢ at which its likelihood is expanded. With
the likelihood's slope g and curvature W at η, a Newton step is

    a ← a + (I + W·K)⁻¹·(g − W·(f − η) − a),    η ← f.

The inverse is by Newton–Schulz, and acts on a residual, so each step mends the rounding of the
last. In place of a line search, each token limits the move of its own η. A logit moves by at most
4. The log of a rate starts at ln(y + ½) and rises by at most 2, or as far as 0 if that is higher.

One more Newton–Schulz iteration, on B = I + √W·K·√W, gives the variances and ln det B.
"""

import math
from collections.abc import Sequence

from icljax._core import schedules
from icljax.construct._gp import _logarithm
from icljax.construct._gp._newton_schulz import System, cleared, dot_products
from icljax.model import (
    Attention,
    Block,
    FeedForward,
    Loop,
    Map,
    Part,
    PerLayer,
    Registers,
    Skip,
    Tied,
    concat,
)

_LOGIT_MOVE, _RISE = 4.0, 2.0
# `partition` is the b(η) of a log likelihood y·η − b(η), and `rate` is its derivative.
_EXPANSION = ("partition", "log_rate", "rate", "w", "root", "top", "scale", "residual", "step")
_NARROW = ("k", "a", "f", "eta", *_EXPANSION, "room", "cost", "variance", "logit")


class Layers:
    """Runs GPs side by side. Each has a head, and its own columns of every register.

    Args:
        kernels: The names of their kernels among the tied weights.
        counts: Whether the likelihood is Poisson's, or else Bernoulli's.
        dim, size: The dimension of x, and the longest context.
    """

    def __init__(self, kernels: Sequence[str], counts: bool, dim: int, size: int):
        self.kernels, self.counts, self.heads = kernels, counts, len(kernels)
        grams = [f"gram_{i}" for i in range(self.heads)]
        widths = dict.fromkeys(_NARROW, self.heads) | dict.fromkeys(grams, size)
        widths |= dict.fromkeys(("row", "z", "work"), self.heads * size)
        self.r = r = Registers(x=dim, y=2, one=1, position=size, is_point=1, label=1, **widths)
        self.grams = [r[name] for name in grams]
        self.one, self.e, self.is_point, self.label = (
            map_.tile(self.heads) for map_ in (r.one, r.position, r.is_point, r.label)
        )

    def blocks(self, steps: int, inner: int, last: int) -> list[Part]:
        """`steps` Newton steps of `inner` Newton–Schulz steps each, and then `last` of those."""
        newton = Loop([*self._expand(), *self._newton(inner)], steps)
        return [self._start(), newton, *self._expand(), *self._gaussian(last)]

    def _start(self) -> Block:
        """Writes each token's row of K. `is_point` and `label` are 0 on queries and padding."""
        r, e = self.r, self.r.position
        heads = [Attention(e, e, concat(1, r.y[int(not self.counts)]), concat(r.is_point, r.label))]
        for i, (kernel, gram) in enumerate(zip(map(Tied, self.kernels), self.grams, strict=True)):
            heads += [
                Attention(r.x, r.x, e, gram, "kernel", kernel=kernel),
                Attention(r.x, r.x, r.one, r.k[i], "kernel", "self", kernel=kernel),
            ]
        guess = FeedForward(self.label + 0.5, r.eta, "log") if self.counts else None
        return Block(heads, Skip(Tied("mean") * self.one, r.f), guess)

    def _expand(self) -> list[Block]:
        """Expands the likelihood at η. No eigenvalue of I + W·K passes 1 + `top`, or 1/`scale`."""
        r = self.r
        if self.counts:
            link, log_rate, log_w = FeedForward(r.eta, r.partition, "exp"), r.eta, r.eta
        else:
            link = FeedForward(concat(r.eta, -r.eta), concat(r.partition, -r.log_rate), "softplus")
            log_rate, log_w = r.log_rate, r.log_rate - r.partition
        logs, values = concat(log_rate, log_w, log_w.times(0.5)), concat(r.rate, r.w, r.root)
        top = Attention(self.one, r.w, r.k, r.top, heads=self.heads)
        return [
            Block((), [cleared(concat(*(r[name] for name in _EXPANSION))), cleared(r.work)], link),
            Block(feed_forward=FeedForward(logs, values, "exp", self.is_point.tile(3))),
            Block(
                [top, self._product(r.w, self.one, r.eta - r.f, r.residual)],
                Skip(self.label - r.rate - r.a, r.residual),
                FeedForward(r.top + 1, r.scale, "reciprocal"),
            ),
        ]

    def _newton(self, inner: int) -> list[Part]:
        r, gram, scale = self.r, concat(*self.grams), self.r.scale.times(1 / schedules.MARGIN)
        scaled = [
            self._product(scale, self.is_point, self.e, r.work),
            self._product(scale, r.w, gram, r.work),
            self._product(scale, self.one, r.residual, r.step),
        ]
        move, room = r.f - r.eta, FeedForward(-r.eta - _RISE, r.room) if self.counts else None
        # relu(move) − relu(−move) is the whole move, and the other units take back its excess.
        units = [(move, r.eta), (-move, -r.eta)]
        if self.counts:
            units += [(move - _RISE - r.room, -r.eta)]
        else:
            units += [(move - _LOGIT_MOVE, -r.eta), (-move - _LOGIT_MOVE, r.eta)]
        return [
            Block(scaled, cleared(concat(r.f, r.room)), room),
            Loop(Block(*self._system(r.work).step(PerLayer("gain"))), inner),
            Block(
                Attention(gram, self.e, r.a + r.step, r.f, heads=self.heads),
                [Skip(r.step, r.a), Skip(Tied("mean") * self.one, r.f)],
                FeedForward(concat(*(u for u, _ in units)), concat(*(out for _, out in units))),
            ),
        ]

    def _gaussian(self, steps: int) -> list[Part]:
        """A query's `row` is √W·k. The context's `cost` adds up to −2 times the log evidence."""
        r, one, system = self.r, self.one, self._system(self.r.z)
        traces = _logarithm.Traces(self.e, r.z, r.work, r.cost)
        constant = r.y[1].times(2 * self.counts) + (_logarithm.constant() + math.log(2))
        heads = [
            Attention(r.root + one - self.is_point, r.root, self.e, r.z, heads=self.heads),
            self._product(self.is_point, one, self.e, r.row),
            self._product(self.label, one, r.eta.times(-2), r.cost),
        ]
        penalty = self._product(r.a, one, r.f - Tied("mean") * one, r.cost)
        (head, _), (skip, _) = system.step()  # of z alone
        past, terms = traces.step()
        (_, square), last_skips, products = system.read_out(r.k)
        return [
            Block(
                heads,
                Skip(r.partition.times(2) + constant, r.cost),
                FeedForward(r.z, r.row, gate=concat(*self.grams)),
            ),
            Block(penalty, cleared(r.z), FeedForward(r.top + 1, r.cost, "log")),
            Block(
                self._product(r.scale, one.times(0.5), r.row, r.z),
                feed_forward=dot_products(traces.first()),
            ),
            Loop(Block(head, [skip, past], dot_products(terms)), steps),
            Block(
                [square, Attention(1, 1, r.cost, r.logit.times(-0.5))],
                [*last_skips, Skip(Tied("log_weight") * one, r.logit)],
                dot_products(products),
            ),
        ]

    def _system(self, z: Map) -> System:
        r = self.r
        return System(self.e, r.row, z, r.residual, r.step, r.f, r.variance)

    def _product(self, first: Map, second: Map, value: Map, output: Map) -> Attention:
        """Adds first·second·value, by linear heads in which a token sees only itself."""
        return Attention(first, second, value, output, keys="self", heads=self.heads)
