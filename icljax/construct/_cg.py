"""Conjugate gradients (Hestenes and Stiefel, 1952), for a GP and for least squares.

From a = 0 and p = r = t, a step on A·a = t is

    s = A·p,    α = (r·r)/(p·s),    a ← a + α·p,    r′ = r − α·s,    p ← r′ + (r′·r′)/(r·r)·p.

A linear head multiplies a dot product into a vector, and a gated feed-forward step with the
reciprocal activation divides by another. So a step is three blocks, of constant width. Each
output of a vector label takes steps of its own length, and so has a head of its own.

Once r is rounding, each ratio would be 0/0. Every divisor therefore has a floor: a tiny share of
the sum of its earlier values. The steps then fade out, and the derivatives stay finite.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from icljax._core import depths
from icljax._core.pytree import static
from icljax.construct._cg_derivatives import GPSteps, LinearSteps
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._solver import GPSolver
from icljax.construct._linear._solver import LinearProblem, LinearSolver
from icljax.model import (
    Attention,
    Block,
    FeedForward,
    Loop,
    Map,
    Registers,
    Skip,
    Tied,
    Transformer,
    concat,
    width,
)


class GPConjugateGradients(GPSolver):
    """Conjugate gradients on a ≈ A⁻¹t, with a second-order read-out. It needs no spectrum.

    A step takes three layers, and three more start and read out. Any left over are empty.

    Attributes:
        implicit: Once the steps have converged, or rounding dominates them, differentiate the
            solution that they tend to, by running them again. False always differentiates the
            steps themselves, whose derivative can by then be wrong by any factor.
    """

    implicit: bool = static(default=True)
    name, options, least_depth = "cg", ("spectrum",), 6  # only `depth` reads the spectrum

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        names = [f"{name}_{t}" for t in "yk" for name in _System._fields]
        r = problem.registers(*names, "r_y", "r_k", "mean", "variance")
        y, k = (_System(*(r[f"{name}_{t}"] for name in _System._fields)) for t in "yk")
        # In units of a label's prior deviation, the products stay in range.
        peak = problem.kernel.peak(problem.dim) if problem.kernel.bounded else 0
        unit, p = Tied("unit"), concat(y.direction, k.direction)
        start = Block(
            problem.column(r, r.k + unit * (unit * (k.residual + k.direction))),
            Skip(unit * r.y, y.residual + y.direction),
        )
        product = unit * (unit * concat(y.product, k.product))
        step = _step(
            [y._replace(a=unit * y.a), k],
            multiply=Block(problem.summed(r, p, Tied("noise_variance") * p, product)),
            scaled=lambda vector, u, v, output, heads: Attention(vector, u, v, output, heads=heads),
            floor=float(jnp.finfo(problem.noise.dtype).eps) ** 2,
        )
        steps = functools.partial(GPSteps, unit=unit)  # type: ignore[arg-type]
        loop = steps if self.implicit else Loop
        blocks = (start, *_repeated(loop, step, depth - 3), *problem.read_out(r))
        size = jax.lax.stop_gradient(peak + problem.noise**2)
        return problem.model(r, blocks, concat(r.mean, r.variance), unit=jax.lax.rsqrt(size))

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        """Counts Chebyshev's steps on A. These never need more, and usually need far fewer."""
        if not (problem.spectrum or problem.kernel.bounded):
            raise ValueError("A depth for a kernel that is not `bounded` needs spectrum=(lo, hi).")
        lo, hi = depths.interval(problem.spectrum or problem.bounds(preconditioned=False))
        steps = depths.chebyshev(lo, hi, math.sqrt(problem.shrinkage(tolerance)))
        return 3 + 3 * steps


class LinearConjugateGradients(LinearSolver):
    """Conjugate gradients on w, which every token carries. It needs no spectrum.

    A step takes three layers, and three more start and read out. Any left over are empty. So that
    the products stay in range in any units, it divides H by its trace and Xᵀy by its size. Then w
    is the register `a` times the register `gain`.

    Attributes:
        implicit: Once the steps have converged, or rounding dominates them, differentiate the exact
            w. False always differentiates the steps themselves, whose derivative can by then be far
            from that.
    """

    implicit: bool = static(default=True)
    name, options, least_depth = "cg", ("spectrum",), 6

    def build(self, problem: LinearProblem, depth: int) -> Transformer:
        count, wide = problem.outputs, problem.outputs * problem.dim
        widths = {"y": count} | dict.fromkeys(("one", "square", "trace"), 1)
        widths |= dict.fromkeys(("size", "gain", "fit"), count) | {"b": wide, "raw": wide}
        widths |= {name: count if name in _NUMBERS else wide for name in _System._fields}
        r = Registers(x=problem.dim, **widths)
        w, x = _System(*(r[name] for name in _System._fields)), problem.copies(r.x)
        head = functools.partial(Attention, heads=count, mean=True)
        measure = Block(
            [head(_ones(count), r.y, x, r.b), Attention(1, 1, r.square, r.trace, mean=True)],
            Skip(Tied("ridge") * r.one, r.trace),
            FeedForward(concat(r.b, -r.b), r.size[_runs(count, wide) * 2]),
        )
        start = _divide((r.b, r.size, w.residual + w.direction), (r.size, r.trace, r.gain))
        multiply = Block(
            head(w.direction, x, x, r.raw),
            Skip(Tied("ridge") * w.direction, r.raw),
            _divide((r.raw, r.trace, w.product)),
        )
        first, second, third = _step(
            [w],
            multiply,
            scaled=lambda vector, u, v, output, _: head(u, v, vector, output),
            # Higher than a GP's, since rounding in the null space of H would otherwise grow.
            floor=float(8 * jnp.finfo(problem.ridge.dtype).eps) ** 2,
        )
        step = [first, second.replace(skips=[*second.skips, Skip(r.raw, -r.raw)]), third]
        fit = Block(head(x, w.a, r.gain, r.fit))
        steps = functools.partial(LinearSteps, ridge=Tied("ridge"))  # type: ignore[arg-type]
        loop = steps if self.implicit else Loop
        blocks = (measure, Block(feed_forward=start), *_repeated(loop, step, depth - 3), fit)
        return Transformer(r, problem.embedding(), blocks, r.fit, tied={"ridge": problem.ridge})

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        """Counts Chebyshev's steps, since these never need more, for the error in H's norm."""
        return 3 + 3 * depths.chebyshev(lo, hi, tolerance * math.sqrt(lo / hi))


class _System(NamedTuple):
    """The registers of one right-hand side, or of several side by side."""

    a: Map
    residual: Map
    direction: Map
    product: Map  # A·p
    advance: Map  # (r·r)·p
    retreat: Map  # (r·r)·s
    turn: Map  # (r′·r′)·p
    length: Map  # r·r
    curvature: Map  # p·s
    length_floor: Map
    curvature_floor: Map


_NUMBERS = _System._fields[-4:]


def _step(
    systems: Sequence[_System],
    multiply: Block,
    scaled: Callable[[Map | int, Map, Map, Map, int], Attention],
    floor: float,
) -> list[Block]:
    """The three blocks of a step, for each system.

    `multiply` writes A·p, and `scaled(vector, u, v, output, heads)` writes (u·v)·vector in each
    head.
    """

    def clear(*names: str) -> list[Skip]:
        stale = concat(*(getattr(s, name) for s in systems for name in names))
        return [Skip(stale, -stale)]

    sums, moves, turns, keeps, ratios = [], [], [], [], []
    for s in systems:
        r, p, curvature = s.residual, s.direction, s.curvature + s.curvature_floor
        one = _ones(heads := width(s.length))
        sums += [
            scaled(one, r, r, s.length + s.length_floor.times(floor), heads),
            scaled(one, p, s.product, s.curvature + s.curvature_floor.times(floor), heads),
            scaled(p, r, r, s.advance, heads),
            scaled(s.product, r, r, s.retreat, heads),
        ]
        moves += [(s.advance, curvature, s.a), (s.retreat, curvature, -r)]
        turns += [scaled(p, r, r, s.turn, heads)]
        keeps += [Skip(p, -p), Skip(r, p)]
        ratios += [(s.turn, s.length + s.length_floor, p)]
    return [
        multiply.replace(skips=[*multiply.skips, *clear("length", "turn")]),
        Block(sums, clear("product"), _divide(*moves)),
        Block(turns, keeps + clear("curvature", "advance", "retreat"), _divide(*ratios)),
    ]


def _divide(*ratios: tuple[Map, Map, Map]) -> FeedForward:
    """For each (a, b, output), adds a/b to the output. Each column of b divides a run of a's."""
    gate, divisors, output = zip(*ratios, strict=True)
    hidden = (h[_runs(width(h), width(g))] for g, h in zip(gate, divisors, strict=True))
    return FeedForward(concat(*hidden), concat(*output), "reciprocal", concat(*gate))


def _runs(count: int, columns: int) -> list[int]:
    """For each column, which of `count` equal runs it is in."""
    return [column * count // columns for column in range(columns)]


def _ones(count: int) -> Map | int:
    return 1 if count == 1 else concat(1).tile(count)


def _repeated(loop: Callable[..., Loop], step: list[Block], layers: int) -> list[Loop | Block]:
    """As many whole steps as fit in `layers`, then empty blocks."""
    return [loop(step, layers // len(step)), *[Block()] * (layers % len(step))]
