"""Gradients, small prompts and later queries: the exact GP beside Newton–Schulz and SciPy."""

import _measure
import jax
import numpy as np
from newton_schulz import (
    DIM,
    KERNEL,
    LENGTHSCALE,
    NOISE,
    QUERIES,
    arrays,
    build,
    constructed,
    covariance,
    draw,
    exponents,
    factorised,
    moments,
    race,
    reference,
)
from scipy.linalg import cho_solve, cholesky

import icljax as icl

ROUNDS = 9


def gradient(n: int = 512) -> dict:
    """Of the means' sum, in the lengthscale."""
    prompt, model = draw(n, QUERIES, "float64"), build(n, "float64", slopes=True)
    x, y, query = arrays(prompt)

    @jax.jit
    @jax.grad
    def ours(scale: float, prompt: icl.Prompt) -> jax.Array:
        kernel = icl.kernels.RBF(scale)
        built = icl.construct.gp(kernel, NOISE, DIM, model.depth, n, solver="newton_schulz")
        return icl.predict(built, prompt).mean.sum()

    direct = jax.jit(
        jax.grad(lambda s, p: icl.reference.gp(icl.kernels.RBF(s), NOISE, p).mean.sum())
    )

    def by_hand() -> float:
        inner, outer = exponents(x, x), exponents(query, x)
        scores, k = np.exp(inner), np.exp(outer)
        factor = cholesky(scores + NOISE**2 * np.eye(n), check_finite=False), False
        a, w = cho_solve(factor, np.c_[y, k.sum(0)], check_finite=False).T
        return 2 / LENGTHSCALE * (w @ (inner * scores) - (outer * k).sum(0)) @ a

    contestants = {
        "construction": lambda: ours(LENGTHSCALE, prompt),
        "reference": lambda: direct(LENGTHSCALE, prompt),
        "peer": by_hand,
    }
    return race(contestants, by_hand(), ROUNDS)


def evidence(n: int = 512) -> dict:
    """The gradient of the log marginal likelihood, in the lengthscale."""
    prompt = draw(n, 0, "float64")
    x, y, _ = arrays(prompt)

    @jax.jit
    @jax.grad
    def ours(scale: float, prompt: icl.Prompt) -> jax.Array:
        return icl.reference.gp_log_marginal_likelihood(icl.kernels.RBF(scale), NOISE, prompt)

    def by_hand() -> float:
        scores = np.exp(inner := exponents(x, x))
        factor = cholesky(scores + NOISE**2 * np.eye(n), check_finite=False), False
        a, inverse = (cho_solve(factor, sides, check_finite=False) for sides in (y, np.eye(n)))
        change = inner * scores
        return (np.vdot(inverse.T, change) - a @ change @ a) / LENGTHSCALE

    contestants = {"reference": lambda: ours(LENGTHSCALE, prompt), "peer": by_hand}
    return race(contestants, by_hand(), ROUNDS)


def batch(tasks: int = 1024, n: int = 32) -> dict:
    prior, keys = icl.priors.GP(KERNEL, NOISE, DIM), jax.random.split(jax.random.key(2026), tasks)
    prompts, model = jax.vmap(lambda k: prior.sample(k, n, 1).prompt)(keys), build(n, "float64")
    x, y, query = arrays(prompts)
    ours, direct = jax.jit(jax.vmap(constructed, (None, 0))), jax.jit(jax.vmap(reference))

    def stacked() -> np.ndarray:
        k = np.exp(exponents(x, query))
        w = np.linalg.solve(covariance(x), k)
        return np.stack([(w * y[..., None]).sum(1), 1 + NOISE**2 - (w * k).sum(1)], axis=1)

    contestants = {
        "construction": lambda: ours(model, prompts),
        "reference": lambda: direct(prompts),
        "peer": stacked,
    }
    return race(contestants, stacked())


def later(n: int = 1024) -> dict:
    prompt = draw(n, QUERIES, "float64")
    x, y, query = arrays(prompt)
    encoded, answer = icl.encode(build(n, "float64"), prompt), factorised(x, y)
    ours = jax.jit(lambda encoded, query: moments(encoded.predict(query)))
    kept = icl.reference.gp_encode(KERNEL, NOISE, prompt)

    def direct() -> np.ndarray:
        """With its diagnostics, and with no `jit` of ours around it."""
        out = kept.predict(prompt.query)
        return np.array([out.mean, out.variance])

    contestants = {
        "construction": lambda: ours(encoded, prompt.query),
        "reference": direct,
        "peer": lambda: answer(query),
    }
    return race(contestants, answer(query), ROUNDS)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    _measure.report("gp_jobs", {job.__name__: job() for job in (gradient, evidence, batch, later)})


if __name__ == "__main__":
    main()
