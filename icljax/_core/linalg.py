"""Factorisations that cannot deadlock under `vmap`. Everything in icljax factorises through these.

On a CPU, a batched LAPACK call hands its matrices to XLA's pool of threads, and blocks one thread
of that pool while it waits. If every thread is blocked in this way, none is left to do the work. A
call on one matrix does not wait, so here a CPU loops over a batch. Other devices take it whole.

JAX cannot transpose a function with its own `vmap` rule, so the derivatives are stated here too.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, Float

from icljax._core.hardware import by_platform
from icljax._core.numerics import matmul
from icljax._core.types import PyTree

_thin_svd = functools.partial(jnp.linalg.svd, full_matrices=False)


@functools.partial(jax.jit, static_argnums=0)
def one_at_a_time(function: Callable, matrix: Array) -> PyTree:
    """`function(matrix)` with no derivative, for a factorisation such as `jnp.linalg.eigvalsh`."""
    matrix, singly = jax.lax.stop_gradient(matrix), sequential_vmap(lambda a: function(a))
    return by_platform(lambda: singly(matrix), lambda: function(matrix))


def svd(matrix: Float[Array, "n d"]) -> tuple[Array, Array, Array]:
    """The thin U, s and Vᵀ, with no derivative."""
    return one_at_a_time(_thin_svd, matrix)


@jax.custom_jvp
def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower triangle L with L·Lᵀ = `matrix`, or NaN if that is not positive definite."""
    return one_at_a_time(jnp.linalg.cholesky, matrix)


@cholesky.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """L⁻¹·dA·L⁻ᵀ is the sum of the triangle L⁻¹·dL and its transpose."""
    factor, change = cholesky(*primals), (tangents[0] + tangents[0].T) / 2
    both = solve_lower(factor, solve_lower(factor, change).T)
    return factor, matmul(factor, jnp.tril(both) - jnp.diag(jnp.diag(both)) / 2)


@jax.custom_jvp
def qr(tall: Float[Array, "n d"]) -> tuple[Float[Array, "n d"], Float[Array, "d d"]]:
    """Orthonormal columns Q and an upper triangle R, with Q·R = `tall`."""
    return tuple(one_at_a_time(jnp.linalg.qr, tall))


@qr.defjvp
def _qr_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """Qᵀ·dA·R⁻¹ is the sum of Qᵀ·dQ, which is antisymmetric, and the upper triangle dR·R⁻¹."""
    q, r = qr(*primals)
    change = solve_lower(r.T, tangents[0].T).T
    both = matmul(q.T, change)
    upper = jnp.triu(both) + jnp.tril(both, -1).T
    return (q, r), (change - matmul(q, upper), matmul(upper, r))


@functools.partial(jax.jit, static_argnames="transpose")
def solve_lower(
    factor: Float[Array, "n n"], sides: Float[Array, "n k"], transpose: bool = False
) -> Float[Array, "n k"]:
    """L⁻¹·`sides`, or L⁻ᵀ·`sides`, for a lower triangle L."""
    fixed = jax.lax.stop_gradient(factor)

    def solver(transpose: bool) -> Callable:
        return lambda _, sides: by_platform(
            lambda: _substitute_singly(transpose)(fixed, sides),
            lambda: _substitute(transpose, fixed, sides),
        )

    def multiply(columns: Array) -> Array:
        return matmul(jnp.tril(factor).T if transpose else jnp.tril(factor), columns)

    return jax.lax.custom_linear_solve(multiply, sides, solver(transpose), solver(not transpose))


def cholesky_solve(factor: Float[Array, "n n"], sides: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """A⁻¹·`sides`, given A's Cholesky factor."""
    return solve_lower(factor, solve_lower(factor, sides), transpose=True)


def _substitute(transpose: bool, factor: Array, sides: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(factor, sides, trans=int(transpose), lower=True)


@functools.cache
def _substitute_singly(transpose: bool) -> Callable[[Array, Array], Array]:
    solve = custom_vmap(functools.partial(_substitute, transpose))

    @solve.def_vmap
    def batch(size: int, batched: list[bool], factor: Array, sides: Array) -> tuple[Array, bool]:
        if batched[0]:
            sides = sides if batched[1] else jnp.broadcast_to(sides, (size, *sides.shape))
            return jax.lax.map(lambda each: solve(*each), (factor, sides)), True
        # Sides that share a factor are more columns of one solve.
        n, k = sides.shape[1:]
        solved = solve(factor, sides.swapaxes(0, 1).reshape(n, size * k))
        return solved.reshape(n, size, k).swapaxes(0, 1), True

    return solve
