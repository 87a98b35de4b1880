"""The layers of `single_index`: they standardise, search for the directions, and predict.

A register holds the heads side by side. Within a head come the directions, and within a direction
the inputs. A register is cleared in an earlier layer than the one that writes it again, or the old
value's rounding would stay in the new.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from icljax._core import checks, depths, schedules
from icljax._core.numerics import epsilon
from icljax._core.types import PyTree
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
    width,
)
from icljax.reference import index

Weights = dict[str, PyTree]
# Each head's registers. `share` is a query's variance as a share of the link's `amplitude`.
_NUMBERS = ("a_y", "damping", "trace", "amplitude", "share", "widened", "mean", "variance", "logit")
_INDICES = ("index", "slope", "length")  # a column for each direction
_FRAMES = ("frame", "moved", "jacobian", "damped", "coefficients")  # for each of its inputs
_ROWS = ("row", "z", "past")  # for each point


class Layers:
    """For contexts of up to `size` points. `rest` is the part of x that the directions miss."""

    def __init__(self, search: index.Search, size: int):
        self.search, self.size = search, size
        self.heads, self.rank, self.dim = heads, rank, dim = search.starts.shape
        widths = dict.fromkeys(_NUMBERS, 1) | {"rest": dim} | dict.fromkeys(_INDICES, rank)
        widths |= dict.fromkeys(_FRAMES, rank * dim) | dict.fromkeys(_ROWS, size)
        each = {name: heads * columns for name, columns in widths.items()}
        each |= {"spread": dim, "scaled": dim, "n": 1, "spare": 1, "widening": 1}
        each |= {"doubt": 1, "y_variance": 1}
        self.r = r = Registers(x=dim, y=1, one=1, position=size, **each)
        e, y = r.position.tile(heads), r.y.tile(heads)
        self.system = System(e, r.row, r.z, y, r.a_y, r.mean, r.share)

    def all(self) -> tuple[list[Part], Weights]:
        (search, of_search), (fit, of_fit) = self._search(), self._fit()
        tied = {"kernel": self.search.kernel, "starts": self.search.starts.ravel()}
        return [*self._standardise(), search, *fit], tied | of_search | of_fit

    def readout(self) -> Map:
        """Centring has left minus the labels' mean in a query's y."""
        return concat(self.r.mean - self.r.y, self.r.variance, self.r.logit, self.r.coefficients)

    def _standardise(self) -> list[Block]:
        r, both = self.r, concat(self.r.x, self.r.y)
        unit = FeedForward(r.spread, r.scaled, "rsqrt", gate=r.x)
        p, unscaled = self.rank * self.dim, (2 - r.n).tile(self.heads)
        counts = FeedForward(
            concat(r.n - (p + index.SPARE + 1), index.SURE * p - r.n, unscaled),
            concat(r.spare, r.doubt.times(1 / (index.SURE * p)), r.variance),
        )
        squares = _means(both, both, concat(r.spread, r.y_variance))
        return [
            Block(
                [Attention(1, 1, both, -both, mean=True), Attention(1, 1, 1, r.n)],
                feed_forward=counts,
            ),
            Block(squares, Skip(Tied("starts"), r.frame), unit),
            Block(feed_forward=self._indices()),
        ]

    def _search(self) -> tuple[Loop, Weights]:
        """The Gauss–Newton steps. J·Jᵀ/λ adds at most n to the trace of the matrix."""
        r, s, (scales, noises) = self.r, self.system, self.search.schedule()
        top = schedules.MARGIN * (self._top(noises).max() + self.size)
        floor, scale = self.search.noises.min() ** 2 / top, Tied("search_scale")
        accuracy = min(1e-3, epsilon(floor) / _known(floor))  # about what rounding leaves
        count = depths.newton(schedules.newton_step, 1, _known(floor), accuracy)
        z, into = PerLayer("inverse_lengthscales") * r.index, scale * r.z
        rows = [
            self._scored(z, z, s.e, into, PerLayer("noise_variances") * s.e),
            Attention(r.damped, r.jacobian, s.e, into, heads=self.heads),
        ]
        solve = (
            Block(rows, Skip(scale * s.labels, r.a_y)),
            Loop(Block(*s.step(PerLayer("gain"))), count),
        )
        tied = {
            "search_scale": 1 / top,
            "gain": schedules.gains(schedules.newton_step, floor, count)[0],
            "inverse_lengthscales": 1 / scales[..., None],
            "noise_variances": noises[..., None] ** 2,
        }
        return Loop([*solve, *self._turn(z), *self._linearise()], self.search.steps), tied

    def _turn(self, z: Map) -> list[Block]:
        """Finds the link's slopes, moves the directions, and makes them orthonormal again."""
        r, heads = self.r, self.heads
        found = [Attention(r.one.tile(heads), r.a_y, r.damped, r.moved, heads=heads)]
        for k, sign in np.ndindex(self.rank, 2):
            shift = concat(*((-1) ** sign * index.SECANT * (j == k) for j in range(self.rank)))
            slope = PerLayer("inverse_lengthscales") * self._along(r.slope, k)
            slope = slope.times((-1) ** sign / (2 * index.SECANT))
            found.append(self._scored(z + shift.tile(heads), z, r.a_y, slope))
        blocks, skips = [], [Skip(r.frame, r.moved - r.frame)]
        for k in range(self.rank):
            moved, length, unit = (self._along(a, k) for a in (r.moved, r.length, r.frame))
            blocks += [
                Block(found, skips, dot_products([(moved, moved, length)])),
                Block(feed_forward=FeedForward(length.repeat(self.dim), unit, "rsqrt", gate=moved)),
            ]
            later = (self._along(r.moved, j) for j in range(k + 1, self.rank))
            found, skips = [self._less_projection(row, k, row) for row in later], []
        return blocks

    def _linearise(self) -> list[Block]:
        """Writes the new indices, J and J/λ, and clears what the next step will write."""
        r, x = self.r, self.r.scaled.tile(self.heads)
        rest = [self._less_projection(x, k, r.rest) for k in range(self.rank)]
        old = r.z, r.a_y, r.moved, r.length, r.index, r.jacobian, r.damped, r.damping
        products = [
            (self._along(r.slope, k).repeat(self.dim), r.rest, self._along(r.jacobian, k))
            for k in range(self.rank)
        ]
        damping = r.damping.repeat(self.rank * self.dim)
        return [
            Block(rest, [Skip(x, r.rest), *map(cleared, old)], self._indices()),
            Block(feed_forward=dot_products(products)),
            Block(
                [
                    _means(r.jacobian, r.jacobian, damping),
                    Attention(1, r.y, r.y, r.damping, mean=True),
                ],
                [cleared(r.slope), cleared(r.rest)],
                FeedForward(damping, r.damped, "reciprocal", gate=r.jacobian),
            ),
        ]

    def _fit(self) -> tuple[list[Part], Weights]:
        """Each head's GP and its evidence, by the steps of `gp_mixture`."""
        r, s, noises, scale = self.r, self.system, self.search.noises, Tied("scale")
        top, z = 2 * self._top(noises), Tied("inverse_lengthscale") * r.index
        count = math.ceil(math.log2(-math.log(epsilon(top)) / _known((noises**2 / top).min())))
        traces = _logarithm.Traces(s.e, r.z, r.past, r.trace)
        one, noise = r.one.tile(self.heads), Tied("noise_variance")
        rows = self._scored(z, z, s.e, r.row + scale * r.z, noise * s.e)
        own = self._scored(z, z, one, r.share).replace(keys="self")
        (heads, skips), (past, terms) = s.step(), traces.step()
        step = Block(heads, [*skips, past], dot_products(terms))
        heads, skips, products = s.read_out(noise * one)
        heads.append(_means(s.labels, r.a_y, r.amplitude))
        units = r.spread.tile(self.heads * self.rank)
        squared = Attention(r.doubt, r.doubt - 1, 1, r.doubt, keys="self")
        ratios = FeedForward(  # adding to y_variance multiplies it by (n + MORE)/(n − FEWER)
            concat(r.spare + 1, r.n - index.FEWER),
            concat(r.widening, r.y_variance),
            "reciprocal",
            gate=concat(r.n, r.y_variance.times(index.MORE + index.FEWER)),
        )
        doubt = r.doubt.tile(self.heads)
        wider = [
            Attention(r.widening, r.widening, r.share, r.widened, keys="self"),
            Attention(r.y_variance, 1, doubt, r.variance, keys="self"),
            Attention(r.mean, r.mean, doubt, r.variance, keys="self", heads=self.heads),
        ]
        blocks: list[Part] = [
            Block([rows, own], Skip(scale * s.labels, r.a_y), dot_products(traces.first())),
            Loop(step, count),
            Block(heads, skips, dot_products(products)),
            Block(squared, feed_forward=ratios),
            Block(wider, feed_forward=FeedForward(r.amplitude, r.trace, "log")),
            Block(
                Attention(1, 1, r.trace + Tied("constant") * one, r.logit.times(-0.5)),
                feed_forward=dot_products([(r.amplitude, r.widened, r.variance)]),
            ),
            Block(feed_forward=FeedForward(units, r.coefficients, "rsqrt", gate=r.frame)),
        ]
        numbers = {
            "scale": 1 / top,
            "inverse_lengthscale": 1 / self.search.lengthscales,
            "noise_variance": noises**2,
            "constant": jnp.log(top) + (_logarithm.constant() + math.log(2 * math.pi * math.e)),
        }
        tied = {name: each[:, None] for name, each in numbers.items()}
        return blocks, tied | _logarithm.tied(count)

    def _top(self, noises: Array) -> Array:
        """A bound on the eigenvalues of K + σ²I."""
        return self.size * jnp.asarray(self.search.kernel.peak(self.rank), noises.dtype) + noises**2

    def _indices(self) -> FeedForward:
        x = self.r.scaled.tile(self.heads * self.rank)
        return dot_products([(self.r.frame, x, self.r.index)])

    def _scored(self, q: Map, k: Map, value: Map, output: Map, own: Map | None = None) -> Attention:
        return Attention(q, k, value, output, "kernel", "context", self.heads, Tied("kernel"), own)

    def _less_projection(self, vector: Map, k: int, output: Map) -> Attention:
        """Subtracts (vector·u)·u from the output, where u is each head's direction k."""
        u = self._along(self.r.frame, k)
        return Attention(vector, u, u, -output, keys="self", heads=self.heads)

    def _along(self, register: Map, k: int) -> Map:
        """The columns that belong to direction k of each head."""
        columns = np.arange(width(register)).reshape(self.heads, self.rank, -1)[:, k]
        return register if self.rank == 1 else register[columns.ravel().tolist()]


def _means(a: Map, b: Map, output: Map) -> Attention:
    """Writes the context's mean of a·b, column by column."""
    return Attention(concat(1).tile(width(a)), a, b, output, heads=width(a), mean=True)


def _known(ratio: Array) -> float:
    """The ratio of two eigenvalues, or the least that can be resolved if it is traced."""
    known = checks.known(ratio)
    return max(epsilon(ratio), 0 if known is None else float(known))
