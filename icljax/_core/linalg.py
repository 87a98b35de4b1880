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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from icljax._core.hardware import by_platform
from icljax._core.numerics import matmul
from icljax._core.types import PyTree

_thin_svd = functools.partial(jnp.linalg.svd, full_matrices=False)


def is_jaxs(primitive: Primitive) -> bool:
    """Whether it is one of JAX's own factorisations or solves, which take a batch whole."""
    return primitive is getattr(jax.lax.linalg, f"{primitive.name}_p", None)


@functools.partial(jax.jit, static_argnums=0)
def one_at_a_time(function: Callable, matrix: Array) -> PyTree:
    """`function(matrix)` with no derivative, for a factorisation such as `jnp.linalg.eigvalsh`."""
    matrix, singly = jax.lax.stop_gradient(matrix), sequential_vmap(lambda a: function(a))
    return by_platform(lambda: singly(matrix), lambda: function(matrix))


def svd(matrix: Float[Array, "n d"]) -> tuple[Array, Array, Array]:
    """The thin U, s and Vᵀ, with no derivative."""
    return one_at_a_time(_thin_svd, matrix)


def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower triangle L with L·Lᵀ = `matrix`, or NaN if that is not positive definite."""
    return _CHOLESKY.bind(matrix)[0]


def _cholesky_change(change: Array, factor: Array) -> list[Array]:
    """L⁻¹·dA·L⁻ᵀ is the sum of the triangle L⁻¹·dL and its transpose."""
    both = solve_lower(factor, solve_lower(factor, (change + change.T) / 2).T)
    return [matmul(factor, jnp.tril(both) - jnp.diag(jnp.diag(both)) / 2)]


def qr(tall: Float[Array, "n d"]) -> tuple[Float[Array, "n d"], Float[Array, "d d"]]:
    """Orthonormal columns Q and an upper triangle R, with Q·R = `tall`."""
    return tuple(_QR.bind(tall))


def _qr_change(change: Array, q: Array, r: Array) -> list[Array]:
    """Qᵀ·dA·R⁻¹ is the sum of Qᵀ·dQ, which is antisymmetric, and the upper triangle dR·R⁻¹."""
    change = solve_lower(r.T, change.T).T
    both = matmul(q.T, change)
    upper = jnp.triu(both) + jnp.tril(both, -1).T
    return [change - matmul(q, upper), matmul(upper, r)]


def _factorisation(function: Callable, change: Callable) -> Primitive:
    """A primitive for `function`, whose derivative is `change(tangent, *factors)`.

    A `custom_jvp` would not do. JAX drops its rule from a scan that it has differentiated once, so
    a second derivative through the scan would be 0.
    """
    primitive = Primitive(function.__name__)
    primitive.multiple_results = True

    def each(one: Callable, *arrays: Array) -> list[Array]:
        for _ in arrays[0].shape[2:]:
            one = jax.vmap(one)
        return jax.tree.leaves(one(*arrays))

    def shapes(matrix: jax.core.ShapedArray) -> list:
        found = jax.eval_shape(function, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype))
        return [matrix.update(shape=a.shape, weak_type=False) for a in jax.tree.leaves(found)]

    def jvp(primals: tuple, tangents: tuple) -> tuple[list, list]:
        factors = primitive.bind(*primals)
        return factors, each(change, *tangents, *factors)

    def batch(arrays: tuple, axes: tuple) -> tuple[list, list]:
        factors = primitive.bind(jnp.moveaxis(arrays[0], axes[0], 0))
        return factors, [0] * len(factors)

    run = functools.partial(each, functools.partial(one_at_a_time, function))
    primitive.def_impl(run)
    primitive.def_abstract_eval(shapes)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch
    return primitive


_CHOLESKY = _factorisation(jnp.linalg.cholesky, _cholesky_change)
_QR = _factorisation(jnp.linalg.qr, _qr_change)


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


@jax.custom_jvp
def up_to_rotation(white: PyTree, factor: Array, matrix: Array, sides: PyTree) -> PyTree:
    """`white`, which is L⁻¹·`sides`, with a derivative that takes n² operations for each column.

    L is the Cholesky `factor` of `matrix`, and its own derivative takes n³. Most of that only turns
    the columns, all by the same rotation, and is left out here. So the result may be used only
    through inner products, and only between columns that were passed to one call.

    Higher derivatives come from those of `white` and `factor`, so those must not be stopped.
    """
    return white


@up_to_rotation.defjvp
def _up_to_rotation_jvp(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    (white, factor, *_), (*_, d_matrix, d_sides) = primals, tangents

    def change(white: Array, d_sides: Array) -> Array:
        solved = solve_lower(factor, white, transpose=True)
        return solve_lower(factor, d_sides - matmul(d_matrix, solved / 2))

    return white, jax.tree.map(change, white, d_sides)


@jax.custom_jvp
def log_determinant(factor: Float[Array, "n n"], matrix: Float[Array, "n n"]) -> Float[Array, ""]:
    """Of `matrix`, given its Cholesky factor. The derivative is the trace of A⁻¹·dA."""
    return 2 * jnp.log(jnp.diag(factor)).sum()


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = cholesky_solve(primals[0], jnp.eye(len(primals[0]), dtype=primals[0].dtype))
    return log_determinant(*primals), jnp.sum(inverse.T * tangents[1])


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
