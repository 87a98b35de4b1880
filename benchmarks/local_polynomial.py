"""The direct local linear estimator against statsmodels' KernelReg, with equal answers."""

import _measure
import jax
import numpy as np
from statsmodels.nonparametric.kernel_regression import KernelReg

import icljax as icl

N, QUERIES, DIM, BANDWIDTH = 1000, 1000, 2, 0.2


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    x, query = (rng.uniform(-1, 1, (size, DIM)) for size in (N, QUERIES))
    y = np.sin(3 * x.sum(axis=1)) + 0.3 * rng.normal(size=N)
    peer = KernelReg(y, x, "c" * DIM, reg_type="ll", bw=[BANDWIDTH] * DIM)

    def ours(dtype: type) -> jax.Array:
        prompt = icl.Prompt(*(array.astype(dtype) for array in (x, y, query)))
        return icl.reference.local_polynomial(1, BANDWIDTH, prompt, kernel="gaussian").mean

    times = _measure.race(
        {
            "float64": lambda: ours(np.float64),
            "float32": lambda: ours(np.float32),
            "statsmodels": lambda: peer.fit(query)[0],
        }
    )
    for dtype, tolerance in ((np.float64, 1e-10), (np.float32, 1e-5)):
        np.testing.assert_allclose(ours(dtype), peer.fit(query)[0], atol=tolerance, rtol=0)
    _measure.report("local_polynomial", {"times": times})


if __name__ == "__main__":
    main()
