"""A constructed GP solver, with hyperparameters by marginal likelihood."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from icljax import _checks, construct, kernels, reference
from icljax.prompt import Prompt
from icljax.sklearn import _base

_KERNELS: dict[str, Any] = {"rbf": kernels.RBF, "matern": functools.partial(kernels.Matern, 2.5)}
# The amplitude, noise/amplitude and each lengthscale. The depth grows as the second shrinks.
_LIMITS = np.log([(0.01, 30), (0.01, 100), (0.02, 1000)])
_MOST_ROWS, _DEEPEST = 1024, 2**14
_MARGIN = 3  # how far beyond a column's values a query may lie, in its standard deviations


class GPRegressor(_base.DistributionRegressor):
    """GP regression by `construct.gp`.

    The hyperparameters maximise the exact marginal likelihood of up to 1,024 rows. The noise is
    kept above 1% of the amplitude. Predictions come from the transformer.

    Args:
        kernel: "rbf", or "matern" with ν = 5/2.
        ard: Give each column a lengthscale of its own.
        depth: The default is enough for `tolerance`, up to 16,384.
        tolerance: On the solver's error, in standard deviations of y.

    Attributes:
        model_: The transformer, which takes standardised data, with columns of zeros up to a
            multiple of four.
        lengthscale_, amplitude_, noise_: In raw units.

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
        _checks.one_of("kernel", self.kernel, _KERNELS)
        _checks.positive("tolerance", self.tolerance)
        n, columns = x.shape
        x = _base.widened(x, columns + -columns % 4)  # zeros change no distance
        rows = _base.tuning_rows(x, y, _MOST_ROWS)
        prompt, scales = _base.padded(x[rows], y[rows], x), x.shape[1] if self.ard else 1

        def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = _loss(logs, prompt, self.kernel)
            return float(value), np.asarray(slope)

        bounds = _LIMITS[[0, 1] + [2] * scales]
        starts = (np.log([1, 0.3] + [s * math.sqrt(columns)] * scales) for s in (1, 0.2))
        fits = [minimize(objective, s, jac=True, bounds=bounds, method="L-BFGS-B") for s in starts]
        kernel, noise = _hyperparameters(min(fits, key=lambda fit: fit.fun).x, self.kernel)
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


def _hyperparameters(logs: Any, name: str) -> tuple[Any, Array]:
    values = jnp.exp(logs)
    return _KERNELS[name](values[2:], values[0]), values[0] * values[1]


@functools.partial(jax.jit, static_argnums=2)
@jax.value_and_grad
def _loss(logs: Array, prompt: Prompt, name: str) -> Array:
    return -reference.gp_log_marginal_likelihood(*_hyperparameters(logs, name), prompt)
