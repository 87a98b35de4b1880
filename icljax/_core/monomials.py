"""The polynomials of a local fit, and the size that they can reach."""

import itertools
import math

import numpy as np

from icljax._core import limits

Exponent = tuple[int, ...]


def exponents(dim: int, degree: int) -> list[Exponent]:
    """The exponents of every monomial up to a degree, in order of degree."""
    return [
        tuple(map(factors.count, range(dim)))
        for order in range(degree + 1)
        for factors in itertools.combinations_with_replacement(range(dim), order)
    ]


def parent(exponent: Exponent) -> tuple[Exponent, int]:
    """A monomial and a coordinate whose product is this one."""
    axis = next(i for i, power in enumerate(exponent) if power)
    return (*exponent[:axis], exponent[axis] - 1, *exponent[axis + 1 :]), axis


def interior_spectrum(dim: int, degree: int) -> tuple[float, float]:
    """The least and greatest eigenvalues of ∫(1 − ‖u‖₁)₊²·u^ν·u^ν′ du."""
    powers = np.array(exponents(dim, degree))
    log_factorial = np.cumsum(np.log(np.maximum(np.arange(2 * degree + dim + 3), 1)))
    logs, even = (dim + 1) * math.log(2), np.True_
    for column in powers.T:
        total = column[:, None] + column
        logs, even = logs + log_factorial[total], even & (total % 2 == 0)
    orders = powers.sum(axis=1)
    moments = even * np.exp(logs - log_factorial[orders[:, None] + orders + dim + 2])
    values = np.linalg.eigvalsh(moments)
    return float(max(values[0], 1e-16 * values[-1])), float(values[-1])


def check_fits(dim: int, degree: int, needed: int) -> None:
    """Refuses a size that needs more bytes than the device has."""
    count = math.comb(degree + dim, dim)
    job = f"Degree {degree} in {dim} dimensions has {count:,} monomials. At this size that"
    advice = "Lower the degree, the dimension, the context or the accuracy."
    limits.check_memory(job, needed, advice)
