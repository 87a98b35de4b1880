"""Five intervals that hold the score of kernel logistic regression on a test string."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from icljax._core import checks
from icljax.symbols import _graph, _ideal
from icljax.symbols._data import Data, numbered
from icljax.symbols._kernel import FrozenKernel, check_pairs, evaluate, or_default

NAMES = ("CS", "DEG", "BD", "ANOVA", "BF")


@dataclasses.dataclass(frozen=True)
class Certificate:
    """A classifier's score on a test string, and five bounds on it that do not use the fit.

    Attributes:
        score: f̂(x), from the fit to all the strings.
        ideal: The score of a fit to the templates themselves.
        collision_free: S₀, which `score` would be if no two strings shared a wildcard's value.
        label: The test string's true label.
        intervals: (low, high) for "CS", "DEG", "BD", "ANOVA" and "BF", with room for rounding.
    """

    score: float
    ideal: float
    collision_free: float
    label: int
    intervals: dict[str, tuple[float, float]]

    @property
    def interval(self) -> tuple[float, float]:
        """The intersection of all five."""
        lows, highs = zip(*self.intervals.values(), strict=True)
        return max(lows), min(highs)

    @property
    def verdict(self) -> str:
        """Whether `interval` proves the prediction "right" or "wrong", or leaves it "undecided"."""
        low, high = sorted(self.label * end for end in self.interval)
        return "right" if low > 0 else "wrong" if high < 0 else "undecided"

    @property
    def margin(self) -> float:
        """Γ, the label times `ideal`. It can be negative."""
        return self.label * self.ideal

    @property
    def costs(self) -> dict[str, float]:
        """B: each interval's bound on |score − ideal|."""
        return {n: max(abs(end - self.ideal) for end in ends) for n, ends in self.intervals.items()}

    @property
    def guaranteed_margin(self) -> float:
        """Γ − min B, the margin that transfers from the templates to the test string."""
        return self.margin - min(self.costs.values())


def certify(
    labels: Mapping, train: Mapping, test: tuple, ridge: float, kernel: Callable | None = None
) -> Certificate:
    """Fits kernel logistic regression, and bounds its score on one string in five ways.

    It computes in float64, whatever JAX's mode. The intervals widen with the precision of the
    kernel's result, and are infinite if that is too low for the ridge.

    Args:
        labels: +1 or −1 for each template, such as {"ABA": 1, "ABB": -1}.
        train: A list of strings for each template.
        test: (template, string). The string need not be fresh.
        ridge: λ, as in `logistic_regression`.
        kernel: The default is `FrozenKernel()`. Your own maps integer arrays of shapes (m, T) and
            (n, T) to a matrix. It must be positive semi-definite and blind to the symbols' names.

    >>> train = {"ABA": ["aca", "ada", "bcb", "bdb"], "ABB": ["egg", "ehh", "fgg", "fhh"]}
    >>> found = icl.symbols.certify({"ABA": 1, "ABB": -1}, train, ("ABA", "xyx"), ridge=1.0)
    >>> print(f"{found.score:.6f} {found.ideal:.6f}", found.verdict)
    0.001385 0.001442 right
    """
    checks.positive("ridge", ridge)
    checks.instance("test", test, tuple | list, "(template, string)")
    data, ridge = numbered(labels, train, test), float(ridge)
    n = len(data.symbols) - 1
    check_pairs(f"Certifying {n:,} strings", n**2, 10)
    kernel = or_default(kernel, data.symbols)
    full, eps = evaluate(kernel, data.symbols, data.symbols)
    gram, k = full[:-1, :-1], full[-1, :-1]
    error = entry_error(kernel, full, eps, n)

    def collisions(data: Data) -> _Collisions:
        level = _ideal.templates(kernel, data.rows(slice(n)), data.rows([n]))
        return _Collisions(gram, k, level, ridge)

    plain = collisions(data)
    hits_a_literal = (data.symbols[data.wild] < data.literals).any()
    refined = collisions(data.refined()) if hits_a_literal else plain
    found = plain.spectral(), plain.degree(), plain.block_density(), plain.anova(), refined.anova()
    residual = max(plain.solution.residual, refined.solution.residual)
    intervals = {
        name: widened(*ends, error, residual, ridge, full[-1, -1])
        for name, ends in zip(NAMES, found, strict=True)
    }
    fit = _ideal.logistic(gram, data.labels[:n], ridge, np.ones(n))
    ideal, label = _ideal.ideal_score(plain.level, ridge), int(data.labels[n])
    return Certificate(float(k @ fit.coefficients), ideal, plain.solution.score, label, intervals)


class _Collisions:
    """How collisions move the kernel from its values between fresh strings.

    Each public method returns the centre and the radius of one certificate's interval. The
    manual's page on fresh symbols derives them, with the same letters.
    """

    def __init__(self, gram: np.ndarray, k: np.ndarray, level: _ideal.Templates, ridge: float):
        self.gram, self.k, self.level, self.mu = gram, k, level, ridge * len(k)
        self.solution = _ideal.solve(level, ridge)
        self.delta, self.xi = _graph.deviations(gram, level), k - level.test[level.colors]
        c = self.solution.c[level.colors]
        self.r, self.s1 = self.delta @ c, self.solution.score + self.xi @ c

    def spectral(self) -> tuple[float, float]:
        """The fit's error lies in an ellipsoid of M = K + 4μ·I, the dual's least curvature."""
        from scipy.linalg import cho_factor, cho_solve

        try:
            factor = cho_factor(self.gram + 4 * self.mu * np.eye(len(self.k)))
        except np.linalg.LinAlgError:
            return self.s1, np.inf
        both = np.stack([self.k, self.r])
        (kk, kr), (_, rr) = both @ cho_solve(factor, both.T)
        return self.s1 - kr / 2, np.sqrt(kk * rr) / 2

    def degree(self) -> tuple[float, float]:
        colors, count = self.level.colors, len(self.level.counts)
        sums = np.abs(self.delta) @ np.eye(count)[colors]
        most = np.array([sums[colors == color].max(axis=0) for color in range(count)])
        return self._unsigned(most, most)

    def block_density(self) -> tuple[float, float]:
        size, square = (
            _graph.block_means(np.abs(self.delta) ** p, self.level.colors) for p in (1, 2)
        )
        return self._unsigned(size * self.level.counts, np.sqrt(square) * self.level.counts)

    def anova(self) -> tuple[float, float]:
        v = self.solution.v[self.level.colors]
        zeta = np.linalg.norm(self.xi - self.delta @ v)
        return self.s1 - v @ self.r, self._second_order(zeta, np.linalg.norm(self.r))

    def _unsigned(self, f: np.ndarray, g: np.ndarray) -> tuple[float, float]:
        n, c, v = self.level.counts, np.abs(self.solution.c), np.abs(self.solution.v)
        along_v, along_c = (np.sqrt(n @ (g @ u) ** 2) for u in (v, c))
        rest = self._second_order(np.linalg.norm(self.xi) + along_v, along_c)
        return self.s1, (n * v) @ f @ c + rest

    def _second_order(self, zeta: float | np.floating, r: float | np.floating) -> float:
        return (zeta * r / self.mu + self.solution.u * r**2) / 4


def entry_error(kernel: Callable, gram: np.ndarray, eps: float, n: int) -> float:
    """Bounds the rounding in an entry or a sum of n. Raises if a user's kernel is not valid."""
    error = (64 * eps + 4 * n * np.finfo(float).eps) * np.abs(gram).max()
    if type(kernel) is not FrozenKernel:
        if np.abs(gram - gram.T).max() > error:
            raise ValueError("The kernel must be the same both ways round: K(a, b) = K(b, a).")
        if np.linalg.eigvalsh(gram)[0] < -len(gram) * error:
            raise ValueError("The kernel is not positive semi-definite on these strings.")
    return error


def widened(
    center: float, radius: float, error: float, residual: float, ridge: float, diagonal: float
) -> tuple[float, float]:
    """An interval with room for rounding.

    An error e in the optimality condition moves the score by at most e·√(K(x, x)/16λ). Errors in
    the kernel also cost the dual up to error/4λ of its curvature.
    """
    slack = 2 * (error / ridge + residual) * (1 + np.sqrt(diagonal / (16 * ridge)))
    radius = (radius + slack) * (1 + error / ridge) if error < ridge else np.inf
    return float(center - radius), float(center + radius)
