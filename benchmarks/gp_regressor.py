"""GPRegressor's fit and intervals, beside scikit-learn's at the same likelihood."""

import warnings

import _measure
import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from icljax.sklearn import GPRegressor

ROWS, RESTARTS, NATS = 1000, (0, 1, 2, 4, 8), 0.1
# The columns, the noise, and whether each column has a lengthscale.
CASES = ((4, 0.1, False), (4, 0.001, False), (1, 0.1, False), (4, 0.1, True))


def table(rows: int, queries: int, columns: int, noise: float) -> tuple[np.ndarray, ...]:
    """Standardised x and y, and queries. The last of four columns is idle."""
    rng = np.random.default_rng(2026)
    u = rng.random((rows + queries, columns))
    a, b, c = (u[:, j % columns] for j in range(3))
    y = (np.sin(6 * a) * b + c**2 + noise * rng.normal(size=len(u)))[:rows]
    x = (u - u[:rows].mean(axis=0)) / u[:rows].std(axis=0)
    return x[:rows], (y - y.mean()) / y.std(), x[rows:]


def family(amplitude: float, lengthscale: np.ndarray, noise: float) -> kernels.Kernel:
    return amplitude**2 * kernels.RBF(lengthscale) + kernels.WhiteKernel(noise**2, (1e-10, 1e5))


def exact(fitted: GPRegressor, x: np.ndarray, y: np.ndarray) -> GaussianProcessRegressor:
    """scikit-learn's GP with our hyperparameters."""
    kernel = family(fitted.amplitude_, fitted.lengthscale_, fitted.noise_)
    return GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x, y)


def compare(columns: int, noise: float, ard: bool) -> dict:
    x, y, query = table(ROWS, ROWS, columns, noise)
    fitted = GPRegressor(ard=ard).fit(x, y)
    check = exact(fitted, x, y)
    for restarts in RESTARTS:
        start = family(1.0, np.ones(columns if ard else 1), 1.0)
        peer = GaussianProcessRegressor(start, n_restarts_optimizer=restarts, random_state=0)
        lead = check.log_marginal_likelihood_value_ - peer.fit(x, y).log_marginal_likelihood_value_
        if lead < NATS:
            break
    jax.clear_caches()
    contestants = {"icljax": fitted, "scikit-learn": peer}
    times = _measure.race(
        {k: lambda m=m: m.fit(x, y).predict(query, True) for k, m in contestants.items()}, rounds=2
    )
    error = np.abs(np.subtract(fitted.predict(query, True), check.predict(query, True))).max()
    assert error < fitted.tolerance
    found = {"solver": fitted.solver_, "depth": fitted.model_.depth, "error": error}
    case = {"columns": columns, "noise": noise, "ard": ard, "restarts": restarts, "lead": lead}
    return case | found | {"times": times}


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)  # the idle column's lengthscale has no peak
    _measure.report("gp_regressor", {"cases": [compare(*case) for case in CASES]})


if __name__ == "__main__":
    main()
