"""Constructed conjugate gradients beside the same iteration in NumPy, in float64."""

import _measure
import jax
import numpy as np
from scipy.spatial.distance import cdist

import icljax as icl
from icljax.construct import solvers

CASES, TASKS, QUERIES = ((512, 0.2, 30), (2000, 0.01, 160)), 16, 16


def peer(prompt: icl.Prompt, noise: float, steps: int) -> np.ndarray:
    x, y, query = (np.asarray(a) for a in (prompt.x, prompt.y, prompt.query))
    scores = np.exp(-cdist(x, np.vstack([x, query]), "sqeuclidean") / (2 * 0.8**2))
    matrix, k = scores[:, : len(x)] + noise**2 * np.eye(len(x)), scores[:, len(x) :]
    t = r = p = np.column_stack([y, k])
    a = np.zeros_like(t)
    for _ in range(steps):
        s, square = matrix @ p, (r * r).sum(0)
        a, r = a + square / (p * s).sum(0) * p, r - square / (p * s).sum(0) * s
        p = r + (r * r).sum(0) / square * p
    r = t - matrix @ a
    explained = ((k + r[:, 1:]) * a[:, 1:]).sum(0)
    return np.array([a[:, 0] @ k + r[:, 0] @ a[:, 1:], 1 + noise**2 - explained])


def moments(out: icl.Gaussian) -> jax.Array:
    return jax.numpy.stack([out.mean, out.variance])


def convergence(n: int, noise: float, steps: int) -> dict:
    prior = icl.priors.GP(icl.kernels.RBF(0.8), noise, 2)
    model = icl.construct.gp(prior.kernel, noise, 2, 3 + 3 * steps, solver="cg")
    ours, errors = jax.jit(lambda prompt: moments(icl.predict(model, prompt))), []
    prompts = [
        prior.sample(k, n, QUERIES).prompt for k in jax.random.split(jax.random.key(2026), TASKS)
    ]
    race = {"icljax": lambda: ours(prompts[0]), "numpy": lambda: peer(prompts[0], noise, steps)}
    times = _measure.race(race, rounds=3)
    for prompt in prompts:
        found = np.array([ours(prompt), peer(prompt, noise, steps)])
        errors.append(np.mean((found - moments(prior.posterior(prompt))) ** 2, axis=(1, 2)) ** 0.5)
    logs = np.log10(errors).T
    return {"n": n, "noise": noise, "steps": steps, "times": times} | {
        name: {
            "log_error": {"mean": row.mean(), "stderr": row.std(ddof=1) / TASKS**0.5},
            "worst": 10 ** row.max(),
            "within": int((row < -3).sum()),
        }
        for name, row in zip(race, logs, strict=True)
    }


def derivatives(dtype: str, implicit: bool) -> dict:
    """The worst relative error of the slope in the lengthscale, after 800 steps on 384 points."""

    @jax.jit
    def error(key: jax.Array, noise: float) -> jax.Array:
        prompt = icl.priors.GP(icl.kernels.RBF(0.8), noise, 2).sample(key, 384, 2).prompt
        prompt = jax.tree.map(lambda a: a.astype(dtype), prompt)
        solver, wide = (
            solvers.GPConjugateGradients(implicit),
            jax.tree.map(lambda a: a.astype(float), prompt),
        )

        def ours(scale: float) -> jax.Array:
            model = icl.construct.gp(
                icl.kernels.RBF(scale), noise, 2, 2403, solver=solver, dtype=dtype
            )
            return icl.predict(model, prompt).mean

        exact = jax.jacfwd(lambda s: icl.reference.gp(icl.kernels.RBF(s), noise, wide).mean)(0.8)
        return abs(jax.jacfwd(ours)(0.8) - exact).max() / abs(exact).max()

    keys = jax.random.split(jax.random.key(2026), 4)
    errors = {str(noise): max(float(error(k, noise)) for k in keys) for noise in (0.2, 0.05, 0.01)}
    return {"dtype": dtype, "implicit": implicit, "errors": errors}


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    slopes = [derivatives(t, i) for t in ("float32", "float64") for i in (True, False)]
    result = {"convergence": [convergence(*case) for case in CASES], "derivatives": slopes}
    _measure.report("conjugate_gradients", result)


if __name__ == "__main__":
    main()
