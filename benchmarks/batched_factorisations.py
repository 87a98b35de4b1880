"""What it costs to factorise a batch one matrix at a time, which on a CPU rules out a deadlock."""

import _measure
import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from icljax._core import linalg

CASES = ((4096, 8), (1024, 32), (128, 128), (16, 512))  # matrices, and rows in each
SIDES = 16


def case(batch: int, n: int) -> dict:
    roots = jax.random.normal(jax.random.key(0), (batch, n, n))
    matrices, sides = roots @ roots.mT / n + jnp.eye(n), jnp.ones((batch, n, SIDES))
    ours = jax.jit(jax.vmap(lambda a, b: linalg.cholesky_solve(linalg.cholesky(a), b)))
    peer = jax.jit(jax.vmap(lambda a, b: cho_solve((jnp.linalg.cholesky(a), True), b)))
    race = {"icljax": lambda: ours(matrices, sides), "jax": lambda: peer(matrices, sides)}
    return {"batch": batch, "n": n, "times": _measure.race(race)}


if __name__ == "__main__":
    _measure.report("batched_factorisations", {"cases": [case(*each) for each in CASES]})
