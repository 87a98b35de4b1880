"""How far collisions move the score, from the mean and the variance of their total weight.

docs/papers/symbols.md has the proof.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from icljax.symbols._data import Data
from icljax.symbols._ideal import Solution, Templates
from icljax.symbols._kernel import evaluate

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
    """Of an interval about S₀. `data` has one string for each colour. It may be infinite."""
    n, c, v = level.counts, solution.c, solution.v
    total, wildcards = (
        n.sum(),
        [np.unique(row[row >= data.literals]) for row in data.fresh_copies(0)],
    )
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
    (fresh,), strings, shared = b.fresh_copies(1), [], []
    own = np.unique(fresh[fresh >= b.literals]).tolist()
    for values in itertools.product(*([symbol, *taken.tolist()] for symbol in own)):
        if len(set(values)) == len(own) and (count := len(set(values) - set(own))):
            names = dict(zip(own, values, strict=True))
            strings.append([names.get(symbol, symbol) for symbol in fresh.tolist()])
            shared.append(count)
    found = evaluate(kernel, a.fresh_copies(0), np.array(strings))[0][0] if strings else np.zeros(0)
    return found, np.array(shared)
