"""Logistic regression on a few features, by Newton's method on their weights.

A linear kernel's matrix holds squares of the inputs, so on a raw table the small columns are lost
to rounding. The weights' own equations, in a basis that whitens the columns, keep them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.linalg import cholesky, cholesky_solve, qr, solve_lower
from icljax._core.numerics import epsilon, matmul

_MOST_STEPS, _SHORTEST_STEP = 200, 2.0**-30


def weights(
    x: Float[Array, "n d"], shares: Float[Array, " n"], errors: Callable, columns: int
) -> tuple[Float[Array, "d c"], Float[Array, "d c"]]:
    """The w that equals xᵀ·(shares·errors(x·w)), and the next step of Newton's method.

    `errors` takes `columns` columns of scores to the labels less their probabilities.
    """
    identity = jnp.eye(x.shape[1], dtype=x.dtype)
    rows = jax.lax.stop_gradient(jnp.vstack([jnp.sqrt(shares)[:, None] * x, identity]))
    basis = solve_lower(qr(rows)[1].T, identity, transpose=True)
    white = matmul(x, basis)

    def slope(u: Array) -> Array:
        found = matmul(basis.T, matmul(basis, u))
        found -= matmul(white.T, shares[:, None] * errors(matmul(white, u)))
        # Adding one number to every class's score changes no probability, and the solution has no
        # such part. This term is then 0, and gives that direction a curvature that rounding keeps.
        return found + u.mean(axis=1, keepdims=True) if columns > 1 else found

    def invert(curvature: Callable, b: Array) -> Array:
        matrix = jax.jacfwd(curvature)(jnp.zeros_like(b)).reshape(b.size, b.size)
        matrix += 4 * epsilon(x) * jnp.diag(jnp.diag(matrix))
        return cholesky_solve(cholesky(matrix), b.reshape(-1, 1)).reshape(b.shape)

    def newton(u: Array) -> Array:
        found, curvature = jax.linearize(slope, u)
        return invert(curvature, found)

    def advance(state: tuple) -> tuple:
        u, count, _ = state
        direction = newton(u)

        def rises(step: Array) -> Array:
            """The loss is convex, so it has fallen if these two slopes sum to a descent."""
            both = slope(u - step * direction) + slope(u - step / 2 * direction)
            return (step > _SHORTEST_STEP) & ~(jnp.sum(both * direction) > 0)

        step = jax.lax.while_loop(rises, lambda step: step / 2, jnp.ones((), x.dtype))
        change, size = (jnp.abs(matmul(white, a)).max() for a in (direction, u))
        going = (step > _SHORTEST_STEP) & (change > epsilon(x) ** 0.5 * (1 + size) / 64)
        return u - step * direction, count + 1, going

    def solve(_: Callable, start: Array) -> Array:
        state = (start, 0, True)
        return jax.lax.while_loop(lambda s: s[2] & (s[1] < _MOST_STEPS), advance, state)[0]

    u = jax.lax.custom_root(slope, jnp.zeros_like(x, shape=(len(basis), columns)), solve, invert)
    return matmul(basis, u), jax.lax.stop_gradient(matmul(basis, newton(u)))
