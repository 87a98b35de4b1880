"""Logistic regression at the level of templates: what it would do if no strings collided."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from icljax.symbols import _logistic
from icljax.symbols._data import Data
from icljax.symbols._kernel import evaluate


class Templates(NamedTuple):
    """The kernel between fresh copies of the templates that have training strings.

    Attributes:
        colors: Each string's template, numbered among those that have strings.
        counts, labels: Each template's number of strings, and its label.
        between: N, the kernel between two strings that share no wildcard's value.
        excess: δ, by which the kernel between a string and itself exceeds N.
        test: N between the test's template and each of the others.
    """

    colors: np.ndarray
    counts: np.ndarray
    labels: np.ndarray
    between: np.ndarray
    excess: np.ndarray
    test: np.ndarray


class Solution(NamedTuple):
    """The fit when no strings collide, in the letters of the manual's page on fresh symbols.

    `score` is S₀, `c` and `v` have an entry for each template, and `residual` is the fit's error.
    """

    score: float
    c: np.ndarray
    v: np.ndarray
    u: float
    residual: float


def templates(kernel: Callable, train: Data, test: Data) -> Templates:
    _, first, colors, counts = np.unique(train.colors, True, True, True)
    one, other = (train.rows(first).fresh_copies(copy) for copy in (0, 1))
    between = evaluate(kernel, one, other)[0]
    excess = np.diag(evaluate(kernel, one, one)[0] - between)
    row = evaluate(kernel, test.fresh_copies(1), one)[0][0]
    return Templates(colors, counts, train.labels[first], between, excess, row)


def solve(level: Templates, ridge: float) -> Solution:
    n, mu = level.counts, ridge * level.counts.sum()
    gram = level.between + np.diag(level.excess / n)
    c, dual, _, residual, _ = map(np.asarray, logistic(gram, level.labels, ridge, n))
    w = np.maximum(dual * (1 - dual), np.finfo(float).tiny)
    scaled = np.linalg.solve(mu * np.eye(len(n)) + gram * n * w, level.test)  # v/w
    return Solution(float(level.test @ c), c / n, w * scaled, np.abs(scaled).max(), float(residual))


def ideal_score(level: Templates, ridge: float) -> float:
    return float(level.test @ logistic(level.between, level.labels, ridge, level.counts)[0])


def logistic(
    gram: np.ndarray, y: np.ndarray, ridge: float, weights: np.ndarray
) -> _logistic.Logistic:
    """Fits in float64, whatever JAX's mode. It pads, so that only a few sizes are ever compiled."""
    n = len(y)
    pad = (max(16, 1 << (n - 1).bit_length()) if n <= 256 else n + -n % 128) - n
    arrays = np.pad(gram, (0, pad)), np.append(y, np.ones(pad)), np.float64(ridge)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        found = jax.device_get(_logistic.fit(*arrays, np.append(weights, np.zeros(pad))))
    if not found.ok:
        raise ValueError(
            f"The logistic fit stopped with a residual of {found.residual:.1g}. Either the kernel "
            f"is not positive semi-definite, or ridge={ridge} is too small for float64."
        )
    return jax.tree.map(lambda a: a[:n] if a.ndim else a, found)
