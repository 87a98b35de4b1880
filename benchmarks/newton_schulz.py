"""The Newton–Schulz construction beside Cholesky solves, the bare iteration and other solvers."""

from collections.abc import Callable

import _measure
import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import cholesky, solve_triangular

import icljax as icl

DIM, LENGTHSCALE, NOISE, TOLERANCE, QUERIES = 4, 1.5, 0.1, 1e-3, 32
KERNEL, SIZES, DTYPES = icl.kernels.RBF(LENGTHSCALE), (128, 512, 2048), ("float64", "float32")


def draw(n: int, queries: int, dtype: str, noise: float = NOISE) -> icl.Prompt:
    prompt = icl.priors.GP(KERNEL, noise, DIM).sample(jax.random.key(2026), n, queries).prompt
    return jax.tree.map(lambda a: a.astype(dtype), prompt)


def build(
    n: int, dtype: str, noise: float = NOISE, solver: str = "newton_schulz", slopes: bool = False
) -> icl.Transformer:
    depth = icl.construct.gp_depth(KERNEL, noise, n, TOLERANCE, solver=solver, derivatives=slopes)
    return icl.construct.gp(KERNEL, noise, DIM, depth, n, solver=solver, dtype=dtype)


def moments(out: icl.Gaussian) -> jax.Array:
    return jnp.stack([out.mean, out.variance])


@jax.jit
def constructed(model: icl.Transformer, prompt: icl.Prompt) -> jax.Array:
    return moments(icl.predict(model, prompt))


@jax.jit
def reference(prompt: icl.Prompt, noise: float = NOISE) -> jax.Array:
    return moments(icl.reference.gp(KERNEL, noise, prompt))


def arrays(prompt: icl.Prompt) -> list[np.ndarray]:
    return [np.asarray(a) for a in (prompt.x, prompt.y, prompt.query)]


def exponents(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = (a**2).sum(-1)[..., None] + (b**2).sum(-1)[..., None, :]
    return (a @ b.swapaxes(-1, -2) - squares / 2) / LENGTHSCALE**2


def covariance(x: np.ndarray) -> np.ndarray:
    matrix, diagonal = np.exp(exponents(x, x)), np.arange(x.shape[-2])
    matrix[..., diagonal, diagonal] += NOISE**2
    return matrix


def factorised(x: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    factor = cholesky(covariance(x).T, lower=True, overwrite_a=True, check_finite=False)
    white = solve_triangular(factor, y, lower=True, check_finite=False)

    def answer(query: np.ndarray) -> np.ndarray:
        k = solve_triangular(factor, np.exp(exponents(x, query)), lower=True, check_finite=False)
        return np.array([white @ k, 1 + NOISE**2 - (k * k).sum(0)])

    return answer


def iteration(model: icl.Transformer, x: np.ndarray, y: np.ndarray, q: np.ndarray) -> np.ndarray:
    matrix, k, n = covariance(x), np.exp(exponents(q, x)), len(x)
    z = float(model.tied["scale"]) * np.vstack([matrix, k])
    for gain in np.asarray(model.tied["gain"]):
        z *= gain
        z = 2 * z - z @ z[:n]
    return np.array([z[n:] @ y, 1 + NOISE**2 - (z[n:] * (2 * k - z[n:] @ matrix)).sum(1)])


def race(contestants: dict[str, Callable], truth: np.ndarray, rounds: int = 3) -> dict:
    """Each one's time, and its largest difference from the exact answer in float64."""
    times = _measure.race(contestants, rounds)
    return {k: times[k] | {"error": float(abs(f() - truth).max())} for k, f in contestants.items()}


def value(n: int, dtype: str) -> dict:
    prompt, model = draw(n, QUERIES, dtype), build(n, dtype)
    x, y, query = arrays(prompt)
    contestants = {
        "construction": lambda: constructed(model, prompt),
        "reference": lambda: reference(prompt),
        "peer": lambda: factorised(x, y)(query),
        "iteration": lambda: iteration(model, x, y, query),
    }
    times = race(contestants, reference(draw(n, QUERIES, "float64")))
    return {"n": n, "dtype": dtype, "depth": model.depth, "times": times}


def solvers(noise: float, queries: int, n: int = 512) -> dict:
    """Conjugate gradients get the least power of two in steps that meets the tolerance."""
    prompt = draw(n, queries, "float64", noise)
    models = {name: build(n, "float64", noise, name) for name in ("newton_schulz", "chebyshev")}
    truth = reference(prompt, noise)
    for steps in (16, 32, 64, 128, 256, 512):
        models["cg"] = icl.construct.gp(KERNEL, noise, DIM, 3 + 3 * steps, solver="cg")
        if abs(constructed(models["cg"], prompt) - truth).max() < TOLERANCE:
            break
    times = race({k: lambda m=m: constructed(m, prompt) for k, m in models.items()}, truth)
    assert all(found["error"] < TOLERANCE for found in times.values())
    times = {name: found | {"depth": models[name].depth} for name, found in times.items()}
    return {"noise": noise, "queries": queries, "times": times}


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    result = {
        "values": [value(n, dtype) for dtype in DTYPES for n in SIZES],
        "solvers": [solvers(noise, queries) for noise in (0.3, 0.05) for queries in (1, 128)],
    }
    _measure.report("newton_schulz", result)


if __name__ == "__main__":
    main()
