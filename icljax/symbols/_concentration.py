"""How far collisions move the score, from the mean and the variance of their total weight.

docs/papers/symbols.md has the proof.
"""

import math
from collections.abc import Callable

import numpy as np

from icljax.symbols._data import Data
from icljax.symbols._ideal import Solution, Templates
from icljax.symbols._kernel import evaluate
from icljax.symbols._templates import collisions

_MOST_OVERLAPS = 10**5


def radius(
    kernel: Callable,
    data: Data,
    level: Templates,
    solution: Solution,
    ridge: float,
    diversity: float,
    failure: float,
) -> float:
    """The radius about S₀, which may be infinite. `data` has one string for each template."""
    n, c, v = level.counts, solution.c, solution.v
    total = n.sum()
    wildcards = [np.unique(row[row >= data.literals]) for row in data.fresh_copies(0)]
    failure -= total * data.literals / diversity  # the chance that any wildcard hits a literal
    most = max(map(len, wildcards))
    if failure <= 0 or len(n) ** 2 * (most + 1) ** most > _MOST_OVERLAPS:
        return math.inf

    q = np.abs(c).max() * (np.abs(v).max() / (ridge * total) + solution.u * np.abs(c).max()) / 4
    limits, largest = np.zeros((3, len(n), len(n))), 0.0
    for a, b in np.ndindex(len(n), len(n)):
        values, shared = _overlaps(kernel, data.rows([a]), data.rows([b]), wildcards[a])
        sizes = np.abs(values - level.between[a, b])
        weights = sizes * abs(v[a] * c[b] + v[b] * c[a]) + 2 * q * sizes**2
        worst = (np.array([sizes, weights, weights**2]) / shared).max(axis=1, initial=0)
        limits[:, a, b] = worst * len(wildcards[a]) / (diversity - data.literals)
        largest = max(largest, sizes.max(initial=0))

    degree, weight, square = limits @ n  # each for one string of a colour, over all the others
    x = degree.max()
    mean = n @ weight / 2 + q * total * x**2
    edges = math.sqrt(n @ square / 2 + n @ weight**2)
    wedges = q * x * math.sqrt(total * (6 * largest**2 + 18 * x * largest + 9 * x**2))
    return mean + math.sqrt(1 / failure - 1) * (edges + wedges)


def _overlaps(kernel: Callable, a: Data, b: Data, taken: np.ndarray) -> tuple[np.ndarray, ...]:
    """The kernel for each way in which b's wildcards can take some of a's values, and how many."""
    fresh = b.fresh_copies(1)[0].tolist()
    own = sorted({symbol for symbol in fresh if symbol >= b.literals})
    _, *ways = collisions(own, taken.tolist())
    strings = np.array([[names.get(symbol, symbol) for symbol in fresh] for names in ways])
    found = evaluate(kernel, a.fresh_copies(0), strings)[0][0] if ways else np.zeros(0)
    return found, np.array([sum(old != new for old, new in names.items()) for names in ways])
