"""Newton–Schulz iteration (Schulz, 1933) in a stream as wide as the context is long.

Context token i has the one-hot register eᵢ, and a query's is 0. The first layer writes each token's
row of A, or k on a query, to `row`, and divided by hi ≥ λ₁(A) to z. Then every token takes

    zⱼ ← 2a·zⱼ − a²·Σᵢ (zⱼ·eᵢ)·zᵢ.

The context's rows of z form a matrix M, which becomes aM·(2 − aM) and tends to I. A query's z is
multiplied by the same factors, so it tends to w = A⁻¹k. Likewise `a_y` tends to A⁻¹y.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from icljax._core import depths, schedules
from icljax._core.numerics import epsilon, matmul
from icljax.construct._gp._bounds import rounding_decides
from icljax.construct._gp._problem import GPProblem
from icljax.construct._gp._solver import GPSolver
from icljax.model import (
    Attention,
    Block,
    FeedForward,
    Loop,
    Map,
    PerLayer,
    Skip,
    State,
    Tied,
    Transformer,
    concat,
    width,
)
from icljax.prompt import Prompt, keep


class GPNewtonSchulz(GPSolver):
    """Inverts A in about log₄(n·amplitude²/noise²) layers, of width 3·max_context.

    Each step is a layer of linear attention and skips. The first layer writes A and the last reads
    out, so there are depth − 2 steps. All the queries share one sequence.

    For a kernel that is not `bounded`, the default `spectrum` is the widest that the depth covers.
    """

    name, options, least_depth = "newton_schulz", ("spectrum",), 3

    def build(self, problem: GPProblem, depth: int) -> Transformer:
        if (size := problem.max_context) is None:
            raise ValueError("Newton–Schulz has a column for each point. Pass max_context.")
        r = problem.registers("a_y", "mean", "variance", position=size, row=size, z=size)
        system = System(r.position, r.row, r.z, r.y, r.a_y, r.mean, r.variance)
        e, scale = r.position, Tied("scale")
        rows = problem.summed(r, e, Tied("noise_variance") * e, r.row + scale * r.z)
        start = Block([rows, problem.diagonal(r, r.k)], Skip(scale * r.y, r.a_y))
        step = Block(*system.step(PerLayer("gain")))
        heads, skips, products = system.read_out(problem.prior_variance(r))
        blocks = (start, Loop(step, depth - 2), Block(heads, skips, dot_products(products)))
        lo, hi = _spectrum(problem, depth - 2)
        gain = schedules.gains(schedules.newton_step, lo / hi, depth - 2)[0]
        model = problem.model(r, blocks, concat(r.mean, r.variance), scale=1 / hi, gain=gain)
        return model.replace(embedding=model.embedding.replace(position="one_hot"), shared=True)

    def depth(self, problem: GPProblem, tolerance: float) -> int:
        lo, hi = depths.interval(_spectrum(problem, steps=100))
        return 2 + depths.newton(schedules.newton_step, 1, lo / hi, problem.shrinkage(tolerance))

    def solution(
        self, problem: GPProblem, prompt: Prompt, context: State, query: State
    ) -> tuple[Array, Array]:
        return context["a_y"][:, 0], matmul(context["position"], query["z"])

    def diverged(
        self, problem: GPProblem, prompt: Prompt, context: State, query: State, moments: Array
    ) -> Array:
        """Whether I − M amplifies y or k, or rounding could move a moment by a few percent."""
        norm, stable, kept = jnp.linalg.norm, jnp.array(True), keep(prompt)
        for t in (prompt.y, problem.kernel(prompt.x, prompt.query)[:, 0]):
            t = jnp.where(kept, t, 0)
            left = t - matmul(context["z"], matmul(t, context["position"]))
            stable &= norm(left) <= 1.01 * norm(t) + jnp.finfo(t.dtype).tiny ** 0.5
        solution = self.solution(problem, prompt, context, query)
        return ~stable | rounding_decides(
            problem.kernel, problem.noise, prompt, solution, moments[1]
        )


def _spectrum(problem: GPProblem, steps: int) -> tuple[Array, Array]:
    if problem.spectrum or problem.kernel.bounded:
        lo, hi = problem.spectrum or problem.bounds(preconditioned=False)
        return lo, schedules.MARGIN * hi
    lo = problem.noise**2
    return lo, lo / schedules.reachable(schedules.newton_step, steps, epsilon(lo))


class System(NamedTuple):
    """The registers of one or more GPs, side by side. Each has a head of its own."""

    e: Map
    row: Map
    z: Map
    labels: Map
    a_y: Map
    mean: Map
    variance: Map

    def looked_up(self, value: Map, output: Map) -> Attention:
        """Writes Σᵢ (zⱼ·eᵢ)·valueᵢ on token j."""
        return Attention(self.z, self.e, value, output, heads=width(self.variance))

    def step(self, gain: PerLayer | None = None) -> tuple[list[Attention], list[Skip]]:
        """The heads and skips of one Newton–Schulz step, whose gain a is 1 by default."""
        heads, skips = [], []
        for v in (self.z, self.a_y):
            heads += [self.looked_up(v, -v if gain is None else -(gain * (gain * v)))]
            skips += [Skip(v if gain is None else (gain * v).times(2) - v, v)]
        return heads, skips

    def read_out(self, prior: Map) -> tuple[list[Attention], list[Skip], "Products"]:
        """Adds w·y to the mean, and `prior` − w·(2k − A·w) to the variance.

        That form is of second order in w's error, where `prior` − w·k would lose many digits.
        """
        heads = [self.looked_up(self.labels, self.mean), self.looked_up(self.row, -self.row)]
        skips = [Skip(self.row, self.row), Skip(prior, self.variance)]
        return heads, skips, [(self.z, -self.row, self.variance)]


# For each (a, b, output): cut a and b into one run for each column of the output.
Products = list[tuple[Map, Map, Map]]


def dot_products(products: Products) -> FeedForward:
    """Adds the dot product of each pair of runs, by gated ReLUs: a·b = (relu(a) − relu(−a))·b."""
    hidden, gate, output = zip(*products, strict=True)
    sums = concat(*(c.repeat(width(a) // width(c)) for a, c in zip(hidden, output, strict=True)))
    a, b = concat(*hidden), concat(*gate)
    return FeedForward(concat(a, -a), concat(sums, sums), gate=concat(b, -b))


def cleared(register: Map) -> Skip:
    """Sets a register to exactly 0."""
    return Skip(-register, register)
