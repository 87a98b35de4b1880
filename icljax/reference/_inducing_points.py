"""Choosing the points that stand in for a large table."""

import jax
import numpy as np

from icljax._core import checks, limits
from icljax._core.types import Numbers
from icljax.kernels import Kernel

_POOL, _EACH = 2048, 4  # the rows to choose from: at least so many, and so many for each point
_NOTHING = 1e-10  # a share of the prior variance that is too small to tell from rounding


def inducing_points(kernel: Kernel, x: Numbers, count: int) -> np.ndarray:
    """Up to `count` rows of x that say most about a GP with this kernel, in the order chosen.

    Each is the row whose variance is largest given the rows before it, as in a pivoted Cholesky
    factorisation. There are fewer than `count` if those leave no variance, as when x has few
    distinct rows. So that the cost is bounded, the choice is among a fixed sample of the distinct
    rows: 2,048, or four for each point if that is more. It runs in float64, and not under `jit`.

    Args:
        kernel: The prior's covariance.
        x: Of shape (n, d), or (n,) for one column.
        count: The most rows to return.

    >>> print(icl.reference.inducing_points(icl.kernels.RBF(), [0, 0, 0.1, 1, 2], count=3).T)
    [[0. 2. 1.]]
    """
    checks.instance("kernel", kernel, Kernel, "a kernel from icljax.kernels")
    count = checks.integer("count", count)
    with jax.enable_x64(True):
        pool = _pool(_table(x), max(_POOL, _EACH * count))
        count = min(count, len(pool))
        limits.check_memory(f"Choosing {count:,} points", 8 * count * len(pool), "Ask for fewer.")
        return pool[_pivots(kernel, pool, count)]


def _table(x: Numbers) -> np.ndarray:
    rows = np.asarray(checks.real("x", x), float)
    if rows.ndim not in (1, 2) or not rows.size:
        raise ValueError(f"x must have the shape (n, d) or (n,), with n ≥ 1; got {rows.shape}.")
    rows = rows.reshape(len(rows), -1)
    for row in np.flatnonzero(~np.isfinite(rows).all(axis=1))[:1]:
        raise ValueError(f"x must be finite, but row {row} is {rows[row]}.")
    return rows


def _pool(x: np.ndarray, most: int) -> np.ndarray:
    """A sample of the distinct rows, in the order that x has them."""
    whole_rows = np.ascontiguousarray(x + 0.0).view(f"V{8 * x.shape[1]}")  # with no negative zero
    first = np.sort(np.unique(whole_rows, return_index=True)[1])
    return x[np.sort(np.random.default_rng(0).permutation(first)[:most])]


def _pivots(kernel: Kernel, x: np.ndarray, count: int) -> list[int]:
    prior = np.asarray(kernel.diagonal(x))
    if not np.isfinite(prior).all():
        raise ValueError(f"On x, the kernel {type(kernel).__name__} is not finite.")
    left, factor, chosen = prior.copy(), np.zeros((count, len(x))), list[int]()
    arguments = jax.device_put((kernel, x))
    for k in range(count):
        chosen.append(i := int(left.argmax()))
        if left[i] > 0:
            row = np.asarray(_row(*arguments, i)) - factor[:k, i] @ factor[:k]
            factor[k] = row / np.sqrt(left[i])
        left -= factor[k] ** 2
        left[i] = 0
        if not (left > _NOTHING * prior.max()).any():
            break
    return chosen


@jax.jit
def _row(kernel: Kernel, x: jax.Array, i: int) -> jax.Array:
    return kernel(x, x[i][None])[:, 0]
