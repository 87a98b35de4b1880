"""A constructed GP solver, with hyperparameters by marginal likelihood."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from icljax import construct, kernels
from icljax._core import checks
from icljax.sklearn import _base
from icljax.sklearn._gp_search import search

_KERNELS: dict[str, Any] = {"rbf": kernels.RBF, "matern": functools.partial(kernels.Matern, 2.5)}
_DEEPEST = 2**14
_MARGIN = 3  # how far beyond a column's values a query may lie, in its standard deviations


class GPRegressor(_base.DistributionRegressor):
    """GP regression by `construct.gp`.

    The hyperparameters maximise the marginal likelihood, over lengthscales from below the closest
    points' distance to far beyond the data. It is exact up to 4,096 rows, and summed over patches
    of neighbours beyond. The noise is kept above 1% of the amplitude, since the solver's depth
    grows with their ratio. Predictions come from the transformer.

    Args:
        kernel: "rbf", or "matern" with ν = 5/2.
        ard: Give each column a lengthscale of its own. Otherwise there is one, in standard
            deviations of each column. Gaps and outliers are left out of those if that fits better.
        depth: The default is enough for `tolerance`, up to 16,384.
        tolerance: On the solver's error, in standard deviations of y.

    Attributes:
        model_: The transformer, which takes standardised data, with columns of zeros up to a
            multiple of four.
        lengthscale_, amplitude_, noise_: In raw units. A constant column's lengthscale is infinite.

    >>> from icljax.sklearn import GPRegressor
    >>> x = jnp.linspace(0, 600, 40)[:, None]
    >>> print(GPRegressor().fit(x, 50 * jnp.sin(x[:, 0] / 100)).predict([[157]]).round())
    [50.]
    """

    def __init__(
        self,
        kernel: str = "rbf",
        ard: bool = False,
        depth: int | None = None,
        tolerance: float = 1e-3,
    ):
        self.kernel, self.ard, self.depth, self.tolerance = kernel, ard, depth, tolerance

    def _fit(self, x: np.ndarray, y: np.ndarray) -> None:
        checks.one_of("kernel", self.kernel, _KERNELS)
        checks.positive("tolerance", self.tolerance)
        (n, columns), varying = x.shape, self._varying()
        _base.check_pairs(n)
        rows = _base.tuning_rows(x, y, n)
        found = search(_KERNELS[self.kernel](), self.ard, x[np.ix_(rows, varying)], y[rows])
        _base.warn_if_no_better(*found.left_out)
        x, scales = _base.widened(x), found.lengthscales[:1]
        if self.ard or np.ptp(found.lengthscales):
            scales = np.ones(x.shape[1])
            scales[varying] = found.lengthscales
        kernel, noise = _KERNELS[self.kernel](scales, found.amplitude), found.noise
        needed = construct.gp_depth(kernel, noise, n, self.tolerance)
        enough = min(_DEEPEST, max(64, 1 << (needed - 1).bit_length()))
        depth = enough if self.depth is None else self.depth
        self._shallow = depth < needed
        self.model_, self.context_ = construct.gp(kernel, noise, x.shape[1], depth, n), (x, y)
        self.lengthscale_ = np.asarray(kernel.lengthscale)[:columns] * self.x_scale_
        self.amplitude_, self.noise_ = (float(a) * self.y_scale_ for a in (kernel.amplitude, noise))

    def _inputs(self, x: np.ndarray) -> np.ndarray:
        x, seen = super()._inputs(x), self.context_[0]
        _base.warn_of_range((x < seen.min(axis=0) - _MARGIN) | (x > seen.max(axis=0) + _MARGIN))
        return x

    def _check(self, out: Any) -> Iterator[tuple[Any, str, type[Warning]]]:
        yield from super()._check(out)
        if self._shallow:  # otherwise the depth is enough, and the bounds are too loose to say so
            bound = np.maximum(out.diagnostics.error_bound, out.diagnostics.variance_bound)
            text = f"may not have converged in {self.model_.depth} layers. Raise depth"
            yield bound > self.tolerance, text, ConvergenceWarning
