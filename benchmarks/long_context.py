"""Time and peak memory of depth-16 constructions on long contexts, with 100 queries.

The peer is the plain iteration in NumPy and float64, which also checks the answers.
"""

import json
import sys
import time

import _measure
import jax
import numpy as np

import icljax as icl

DEPTH, QUERIES, NOISE, LENGTHSCALE = 16, 100, 0.2, 0.8
CASES = {"least_squares": (100_000, 8), "gp_linear": (100_000, 8), "gp_kernel": (20_000, 2)}


def build(case: str) -> icl.Transformer:
    n, dim = CASES[case]
    if case == "least_squares":
        return icl.construct.least_squares(dim, DEPTH, step_size=0.5)
    if case == "gp_linear":
        kernel = icl.kernels.Linear()
        return icl.construct.gp(kernel, NOISE, dim, DEPTH, spectrum=(0.5 * n, 1.5 * n))
    return icl.construct.gp(icl.kernels.RBF(LENGTHSCALE), NOISE, dim, DEPTH, n)


def rbf(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a / LENGTHSCALE, b / LENGTHSCALE
    return np.exp(a @ b.T - (a**2).sum(1)[:, None] / 2 - (b**2).sum(1) / 2)


def plain(case: str, tied: dict, x: np.ndarray, y: np.ndarray, query: np.ndarray) -> np.ndarray:
    if case == "least_squares":
        w = np.zeros(x.shape[1])
        for step_size in tied["step_size"]:
            w += step_size * x.T @ (y - x @ w) / len(x)
        return query @ w

    def times_a(v: np.ndarray) -> np.ndarray:
        if case == "gp_linear":
            return x @ (x.T @ v) + NOISE**2 * v
        return np.vstack([rbf(rows, x) @ v for rows in np.array_split(x, 400)]) + NOISE**2 * v

    t = np.column_stack([y, x @ query.T if case == "gp_linear" else rbf(x, query)])
    total = 1 if case == "gp_linear" else times_a(np.ones((len(x), 1)))
    a = v = np.zeros_like(t)
    for step_size, momentum in zip(tied["step_size"], tied["momentum"], strict=True):
        v = momentum * v + step_size * (t - times_a(a)) / total
        a = a + v
    return t[:, 1:].T @ a[:, 0] + a[:, 1:].T @ (y - times_a(a[:, :1])[:, 0])


def measure(case: str) -> dict:
    (n, dim), rng = CASES[case], np.random.default_rng(0)
    x, query = (rng.normal(size=(size, dim)).astype(np.float32) for size in (n, QUERIES))
    y = (np.sin(x).sum(axis=1) + NOISE * rng.normal(size=n)).astype(np.float32)
    model, prompt = build(case), icl.Prompt(x, y, query)
    start = time.perf_counter()
    predict = jax.jit(icl.predict).lower(model, prompt).compile()
    compiled = time.perf_counter()
    out = jax.block_until_ready(predict(model, prompt))
    finished, memory = time.perf_counter(), _measure.peak_megabytes()
    expected = plain(case, *jax.tree.map(np.float64, (model.tied, x, y, query)))
    numpy_seconds = time.perf_counter() - finished
    np.testing.assert_allclose(out.mean, expected, atol=1e-3)
    return {
        "n": n,
        "seconds": round(finished - compiled, 3),
        "compile_s": round(compiled - start, 1),
        "numpy_seconds": round(numpy_seconds, 3),
        "peak_mb": memory,
        "all_ok": bool(out.ok.all()),
        "largest_difference": float(f"{np.abs(np.asarray(out.mean) - expected).max():.1e}"),
    }


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1])))
    else:
        _measure.report("long_context", {c: _measure.in_fresh_process(__file__, c) for c in CASES})
