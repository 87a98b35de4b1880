"""Local polynomial fits that also say how well each window supports its fit.

This is NumPy since each choice of columns and each size of window is a new shape, which JAX would
compile.
"""

import math

import numpy as np
from scipy.spatial.distance import cdist

from icljax._core import monomials
from icljax.sklearn import _base

MOST_NEIGHBOURS = 2048  # of a larger window, only the first so many rows are used
_CHUNK = 2**16  # a chunk's numbers stay in the cache
_RESOLVED = 1e-11  # the least eigenvalue of a window's moments, per row, that the solver resolves


def windows(
    z: np.ndarray, y: np.ndarray, degree: int, query: np.ndarray, leave_out: bool = False
) -> np.ndarray:
    """Fits a polynomial around each query. The inputs are in units of the bandwidths.

    With `leave_out`, the queries are the first rows of z, and each is left out of its own window.

    Returns:
        Four rows: the fit, the factor by which it multiplies the noise's variance, whether the
        window fails to determine the polynomial, and the number of points in the window.
    """
    count = math.comb(z.shape[1] + degree, degree)
    numbers = max(len(z), count * max(count, min(len(z), MOST_NEIGHBOURS)))
    chunks = min(len(query), 1 + len(query) * numbers // _CHUNK)
    found = []
    for rows in np.array_split(np.arange(len(query)), chunks):
        distance = cdist(query[rows], z, "cityblock")
        if leave_out:
            distance[np.arange(len(rows)), rows] = 1
        found.append(_fit(z, y, degree, query[rows], distance))
    return np.hstack(found)


def _fit(
    z: np.ndarray, y: np.ndarray, degree: int, query: np.ndarray, distance: np.ndarray
) -> np.ndarray:
    outside = distance >= 1
    sizes = len(z) - outside.sum(axis=1)
    near = np.argsort(outside, axis=1, kind="stable")[:, : min(sizes.max(), MOST_NEIGHBOURS)]
    root = np.maximum(1 - np.take_along_axis(distance, near, axis=1), 0)
    u = [a[near] - b[:, None] for a, b in zip(z.T, query.T, strict=True) if degree]
    first, *rest = monomials.exponents(z.shape[1], degree)
    terms = {first: root}
    for exponent in rest:
        lower, axis = monomials.parent(exponent)
        terms[exponent] = terms[lower] * u[axis]
    design = np.stack(list(terms.values()), axis=1)
    values, vectors = np.linalg.eigh(design @ design.mT)
    floor = _RESOLVED * _base.padded_size(len(z))
    lost = values * np.maximum(1, sizes / MOST_NEIGHBOURS)[:, None] < floor
    shares = vectors[:, :1] / np.where(lost, np.inf, values)[:, None]
    weights = (shares @ vectors.mT @ design)[:, 0] * root
    fits, gains = np.vecdot(weights, y[near]), np.vecdot(weights, weights)
    return np.array([fits, gains, lost.any(axis=1), sizes])
