"""The GP constructions on one accelerator, beside a batched Cholesky solve, in float32."""

import os

import _measure
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import icljax as icl

KERNEL, NOISE, DIM, QUERIES, TOLERANCE = icl.kernels.RBF(1.5), 0.3, 4, 16, 1e-3
BATCHES = ((1024, 64), (64, 512), (4, 2048))  # tasks, and points in each
if os.environ.get("ICLJAX_SMALL"):
    BATCHES = ((2, 16),)


def cholesky(prompt: icl.Prompt) -> jax.Array:
    """The means and variances, with none of the checks of `reference.gp`."""
    with jax.default_matmul_precision("highest"):
        matrix = KERNEL(prompt.x, prompt.x) + NOISE**2 * jnp.eye(len(prompt.x))
        sides = jnp.column_stack([prompt.y, KERNEL(prompt.x, prompt.query)])
        white = solve_triangular(jnp.linalg.cholesky(matrix), sides, lower=True)
        return jnp.stack([white[:, 0] @ white[:, 1:], 1 + NOISE**2 - (white[:, 1:] ** 2).sum(0)])


def build(solver: str, n: int) -> icl.Transformer:
    """CG gets 64 steps. The others have `gp_depth`'s depth, which covers the worst context."""
    if solver == "cg":
        return icl.construct.gp(KERNEL, NOISE, DIM, 3 + 3 * 64, solver=solver)
    depth = icl.construct.gp_depth(KERNEL, NOISE, n, TOLERANCE, solver=solver, derivatives=False)
    return icl.construct.gp(KERNEL, NOISE, DIM, depth, n, solver=solver)


def moments(model: icl.Transformer, prompt: icl.Prompt) -> jax.Array:
    out = icl.predict(model, prompt)
    return jnp.stack([out.mean, out.variance])


def measure(tasks: int, n: int) -> dict:
    prior, keys = icl.priors.GP(KERNEL, NOISE, DIM), jax.random.split(jax.random.key(0), tasks)
    prompts = jax.vmap(lambda key: prior.sample(key, n, QUERIES).prompt)(keys)
    with jax.enable_x64(True), jax.default_device("cpu"):
        first = jax.tree.map(lambda a: np.asarray(a[0], float), prompts)
        exact = np.asarray(cholesky(first))
    models = {solver: build(solver, n) for solver in ("newton_schulz", "chebyshev", "cg")}
    direct, ours = jax.jit(jax.vmap(cholesky)), jax.jit(jax.vmap(moments, (None, 0)))
    runs = {"cholesky": lambda: direct(prompts)}
    runs |= {name: lambda model=model: ours(model, prompts) for name, model in models.items()}
    times = _measure.race(runs, rounds=3)
    for name, time in times.items():
        time["ratio"] = round(time["ms"] / times["cholesky"]["ms"], 2)
        time["error"] = float(np.abs(np.asarray(runs[name]()[0]) - exact).max())
    return {"tasks": tasks, "n": n, "depths": {k: m.depth for k, m in models.items()}} | times


if __name__ == "__main__":
    cases = []
    for batch in BATCHES:  # reported as they come, in case time runs out
        cases.append(measure(*batch))
        _measure.report("solvers", {"cases": cases})
