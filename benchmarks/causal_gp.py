"""The GP at every prefix: one causal pass, beside a Newton–Schulz model run once for each."""

import _measure
import jax
import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist

import icljax as icl

DIM, LENGTHSCALE, NOISE, TOLERANCE, SIZES = 2, 0.8, 0.2, 1e-6, (64, 256)


def factorised(x: np.ndarray, y: np.ndarray, noise: float, scale: float) -> np.ndarray:
    """The means and the variances at every prefix, from one Cholesky factor."""
    matrix = np.exp(-cdist(x, x, "sqeuclidean") / (2 * scale**2)) + noise**2 * np.eye(len(x))
    factor = cholesky(matrix, lower=True, check_finite=False)
    deviations, white = np.diag(factor), solve_triangular(factor, y, lower=True)
    return np.array([y - deviations * white, deviations**2])


def moments(model: icl.Transformer, prompt: icl.Prompt) -> np.ndarray:
    """The diagnostics are computed too, since this is not under `jit`."""
    out = jax.block_until_ready(icl.predict_prefixes(model, prompt))
    return np.array([out.mean, out.variance])


def race(n: int) -> dict:
    """Each model has the depth that `gp_depth` gives for the same tolerance."""
    kernel = icl.kernels.RBF(LENGTHSCALE)
    prompt = icl.priors.GP(kernel, NOISE, DIM).sample(jax.random.key(2026), n, 1).prompt
    x, y, models = np.asarray(prompt.x), np.asarray(prompt.y), {}
    for solver in ("gram_schmidt", "newton_schulz"):
        depth = icl.construct.gp_depth(
            kernel, NOISE, n, TOLERANCE, solver=solver, derivatives=False
        )
        models[solver] = icl.construct.gp(kernel, NOISE, DIM, depth, n, solver=solver)
    contestants = {name: lambda m=m: moments(m, prompt) for name, m in models.items()}
    contestants["peer"] = lambda: factorised(x, y, NOISE, LENGTHSCALE)
    times, truth = _measure.race(contestants, rounds=3), contestants["peer"]()
    for name, model in models.items():
        times[name] |= {"depth": model.depth, "error": abs(contestants[name]() - truth).max()}
        assert times[name]["error"] < TOLERANCE
    return {"n": n, "times": times}


def steps(n: int, dim: int, scale: float, noise: float) -> dict:
    """The fewest steps after which three tasks are all within the tolerance at every prefix."""
    kernel, keys = icl.kernels.RBF(scale), jax.random.split(jax.random.key(2026), 3)
    prompts = [icl.priors.GP(kernel, noise, dim).sample(key, n, 1).prompt for key in keys]
    truths = [factorised(np.asarray(p.x), np.asarray(p.y), noise, scale) for p in prompts]

    def enough(count: int) -> bool:
        model = icl.construct.gp(kernel, noise, dim, 2 + 4 * count, n, solver="gram_schmidt")
        pairs = zip(prompts, truths, strict=True)
        return all(abs(moments(model, p) - truth).max() < TOLERANCE for p, truth in pairs)

    depth = icl.construct.gp_depth(
        kernel, noise, n, TOLERANCE, solver="gram_schmidt", derivatives=False
    )
    low, high = 0, (rule := (depth - 2) // 4)
    assert enough(rule)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return {"n": n, "dim": dim, "lengthscale": scale, "noise": noise, "steps": high, "rule": rule}


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    problems = [(2, 0.8, 0.2), (2, 0.8, 0.01), (3, 0.45, 0.2), (3, 0.45, 0.01)]
    result = {
        "races": [race(n) for n in SIZES],
        "steps": [[steps(n, *problem) for n in (32, 128, 512)] for problem in problems],
    }
    _measure.report("causal_gp", result)


if __name__ == "__main__":
    main()
