"""Wild labels that a search on a part of the table did not see.

The solvers read every row. With a noise that was fitted to the others, one mistyped label would
bend the whole fit, and leave its intervals narrow.
"""

import numpy as np

from icljax.kernels import Kernel
from icljax.sklearn._gp_bound import matrix
from icljax.sklearn._gp_plans import FACTORISED, PATCH, units
from icljax.sklearn._likelihood import Rows

_FAR, _MOST = 5, 32  # standard deviations of y from its median, and the most rows to look at


def unseen(kernel: Kernel, noise: float, data: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The farthest labels and their held-out errors, if those outweigh all the rest. Else none."""
    sizes = data.roots * np.abs(data.y - np.median(data.y))
    rows = np.argsort(-sizes)[: min(_MOST, np.sum(sizes > _FAR)) * (len(sizes) > FACTORISED)]
    (errors, deviations), unit = np.zeros((2, len(rows))), units(kernel, data.x)
    for i, row in enumerate(rows):
        distance = np.sum(((data.x - data.x[row]) / unit) ** 2, axis=1)
        distance[row] = np.inf
        patch = data.at(np.r_[row, np.argpartition(distance, PATCH)[: PATCH - 1]])
        errors[i], deviations[i] = (each[0] for each in left_out(kernel, noise, patch))
    wild = np.full(len(rows), np.sum((errors / deviations) ** 2) > len(sizes))
    return (data.roots * data.y)[rows][wild], errors[wild]


def left_out(kernel: Kernel, noise: float, patch: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The error at each row when the others predict it, and that error's standard deviation."""
    covariance = matrix(kernel, patch.x, patch.x) + np.diag(noise**2 / patch.weights)
    precisions = np.diag(inverse := np.linalg.inv(covariance))
    return patch.roots * (inverse @ patch.y) / precisions, patch.roots / np.sqrt(precisions)
