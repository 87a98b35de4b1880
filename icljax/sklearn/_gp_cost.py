"""Estimates of a GP's memory, and of its seconds on two CPU cores, from its sizes alone."""

import math
from typing import NamedTuple

import jax
from sklearn.exceptions import EfficiencyWarning

from icljax._core import limits
from icljax._core.scores import MAX_SCORES
from icljax.sklearn._base import QUERIES, padded_size
from icljax.sklearn._warnings import warn

_MULTIPLY_ADD = 2e-11  # in a large product
_READ = 2e-9  # one entry of a matrix that is kept from call to call
_KERNEL, _COLUMN = 2e-9, 3e-10  # one entry of a kernel matrix, and what each column adds
_MATRICES = 8  # of n × n, that Newton–Schulz holds as it runs
_CHUNKS = tuple(QUERIES * 4**k for k in range(5))
_BRIEF, _LONG, _LONGEST = 0.3, 120, 1800


class Job(NamedTuple):
    """A solver's layers on a padded context."""

    solver: str
    depth: int
    size: int
    dim: int

    @property
    def kept_bytes(self) -> int:
        """What `encode` keeps: a matrix for each layer, and three for the diagnostics."""
        return 8 * (self.depth + 3) * self.size**2

    @property
    def fits(self) -> bool:
        return self.solver != "newton_schulz" or 8 * _MATRICES * self.size**2 <= budget()

    @property
    def encodes(self) -> bool:
        return self.solver == "newton_schulz" and self.kept_bytes <= budget()

    def chunk(self, queries: int) -> int:
        """The number of queries in each call. A brief job is not worth compiling a larger one."""
        if self._answers(queries, QUERIES) < _BRIEF:
            return QUERIES
        allowed = (chunk for chunk in _CHUNKS if chunk <= self.size)
        return min(allowed, key=lambda chunk: self._answers(queries, chunk))

    def seconds(self, queries: int, encoded: bool = False) -> float:
        """For one call of `predict`, which may find the context `encoded` already."""
        once = self._context() if self.encodes and not encoded else 0
        return once + self._answers(queries, self.chunk(queries))

    def _context(self) -> float:
        return (self.depth - 1) * self.size**3 * _MULTIPLY_ADD

    def _answers(self, queries: int, chunk: int) -> float:
        pairs, kernel = self.size**2, _KERNEL + self.dim * _COLUMN
        products = self.depth / (3 if self.solver == "cg" else 1)
        if self.solver == "newton_schulz":
            fixed = products * pairs * _READ if self.encodes else self._context()
        else:  # scores that are too many to hold are formed for each product
            fixed = products * pairs * kernel * (pairs > MAX_SCORES)
        call = fixed + pairs * (kernel + products * chunk * _MULTIPLY_ADD)
        return math.ceil(queries / chunk) * call


def budget() -> int:
    """The bytes that a solver may use as it runs, and that all encoded contexts may hold."""
    return limits._memory() // 3


def climb_seconds(blocks: list[int], dim: int, numbers: int) -> float:
    """The time to maximise a likelihood in so many hyperparameters, on blocks of these sizes."""
    step = sum(n**3 * _MULTIPLY_ADD + n**2 * 4 * (_KERNEL + dim * _COLUMN) for n in blocks)
    return (4 * numbers + 4) * step


def check_rows(rows: int, dim: int) -> None:
    """Refuses a table that is too large even for the 16 steps that a solver takes at the least."""
    seconds = Job("chebyshev", 16, padded_size(rows), dim).seconds(1000)
    job = f"Even the shortest solve for 1,000 queries from {rows:,} rows"
    check_seconds(job, seconds, "Fit a sample of the rows, or use LocalPolynomialRegressor.")


def check_seconds(job: str, seconds: float, advice: str) -> None:
    most = _LONGEST * (64 if jax.default_backend() == "gpu" else 1)  # a TPU's host does float64
    limits.check_count(job, seconds // 60, "minutes on two CPU cores", most // 60, advice)


def warn_if_long(job: str, seconds: float, advice: str) -> bool:
    """Warns of a job of minutes, and refuses one of hours."""
    check_seconds(job, seconds, advice)
    if seconds > _LONG:
        text = f"{job} may take about {seconds / 60:,.0f} minutes on two CPU cores. {advice}"
        warn(text, EfficiencyWarning)
    return seconds > _LONG
