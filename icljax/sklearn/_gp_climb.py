"""Fitting a user's kernel, by climbing the likelihood from the hyperparameters that it came with.

The optimiser's vector holds the log of the prior's standard deviation on the data, the log of the
noise divided by that, and then how far each of the kernel's numbers has moved.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from icljax._core.numerics import cast
from icljax._core.pytree import leaf_name
from icljax.kernels import Constant, Kernel, Linear, Product
from icljax.sklearn import _base
from icljax.sklearn._gp_plans import Plan
from icljax.sklearn._gp_search import RATIOS, scan
from icljax.sklearn._likelihood import Likelihood, Peak, Rows

_AMPLITUDES = (0.01, 1e5)
_REACH = math.log(1e5)  # how far the log of a positive number may move


class Fitted(NamedTuple):
    loss: float
    kernel: Product
    noise: float
    floored: bool  # the noise is the least allowed
    left_out: tuple[np.ndarray, np.ndarray]


def climb(kernel: Kernel, data: Rows, plan: Plan) -> Fitted:
    """Fits a multiple of the kernel to x in raw units, and y with a standard deviation of 1."""
    kernel, sample = cast(kernel, float), data.x[np.resize(_base.spread_rows(len(data.y), 64), 64)]
    in_logs = _in_logs(kernel)
    build = Partial(_build, kernel, in_logs, sample)
    peak = Peak(math.inf, _start(kernel, plan.views(build, data)[-1], len(in_logs)))
    reach = np.where(in_logs, _REACH, np.inf)
    bounds = np.vstack([np.log(_AMPLITUDES), np.log(RATIOS[[0, -1]]), np.c_[-reach, reach]])
    for stage in plan.stages(build, data):
        if not math.isfinite((peak := stage.climb(peak.logs, bounds, careful=True)).loss):
            raise _indefinite(kernel)
    fitted, noise = build(peak.logs)
    floored = peak.logs[1] < bounds[1, 0] + 0.01
    return Fitted(peak.loss, fitted, float(noise), floored, stage.left_out(peak.logs))


def _in_logs(kernel: Kernel) -> np.ndarray:
    """Which of the kernel's numbers are fitted in logs: the positive ones, and any variance."""
    parts = jax.tree.leaves(kernel, is_leaf=lambda part: type(part) in (Linear, Constant))
    flags = [
        isinstance(part, Kernel) or (part > 0).all()
        for part in parts
        for leaf in jax.tree.leaves(part)
        for _ in range(leaf.size)
    ]
    return np.array(flags, bool)


def _build(start: Kernel, in_logs: Array, sample: Array, logs: Array) -> tuple[Product, Array]:
    (values, rebuild), moves = ravel_pytree(start), logs[2:]
    factors = jnp.exp(jnp.where(in_logs, moves, 0))
    kernel = rebuild(values * factors + jnp.where(in_logs, 0, moves))
    variance = jnp.exp(2 * logs[0]) / kernel.diagonal(sample).mean()
    return Product(Constant(variance), kernel), jnp.exp(logs[0] + logs[1])


def _start(kernel: Kernel, view: Likelihood, count: int) -> np.ndarray:
    """The kernel as given, with the best overall scale and noise."""
    name = type(kernel).__name__
    matrix, _ = next(view.covariances(np.r_[0, math.log(RATIOS[0]), np.zeros(count)]))
    if not np.isfinite(matrix).all():
        raise ValueError(f"On X, the kernel {name} is not finite, or is 0 everywhere.")
    if np.linalg.eigvalsh(matrix)[0] <= 0 or (np.diag(matrix) <= 0).any():
        raise _indefinite(kernel)
    peaks = scan(view, np.zeros((1, count)), _AMPLITUDES)
    start = min(peaks, key=lambda peak: peak.loss).logs
    slope = view.with_slope(start, np.log(_AMPLITUDES))[1][2:]
    names = [
        leaf_name(path) for path, a in jax.tree.leaves_with_path(kernel) for _ in range(a.size)
    ]
    for leaf in np.array(names)[~np.isfinite(slope)][:1]:
        raise ValueError(
            f"The kernel {name} has no finite derivative in {leaf}, so it cannot be fitted. Check "
            "evaluate where a = b. A field that is not to be fitted is declared with icljax.static."
        )
    return start


def _indefinite(kernel: Kernel) -> ValueError:
    return ValueError(f"On X, the kernel {type(kernel).__name__} is not positive semi-definite.")
