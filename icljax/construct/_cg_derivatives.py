"""Derivatives through conjugate gradients.

Differentiating the steps one by one goes wrong in two cases. When eigenvalues repeat, the steps
reach the solution early, though they would not on any problem nearby. And once rounding has spoilt
the orthogonality of the residuals, the values recover but the derivative grows without limit.

In both cases these loops differentiate the exact solution instead. Before that point they
differentiate the steps as usual, which is correct, and is what training a shallow model needs.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from icljax._core.numerics import divide, epsilon, matmul, norm, power_of_two, with_derivative_of
from icljax.model import ImplicitLoop, Loop, RunParts, Sides, State
from icljax.prompt import Prompt
from icljax.reference import each_output, solve

_CONVERGED = 0.01  # the residual, as a share of the first


class GPSteps(ImplicitLoop, tag="loop.gp_conjugate_gradients"):
    """The solution of A·a = t changes by A⁻¹·(dt − dA·a), and the same steps solve for that.

    Attributes:
        unit: The factor by which `a_y` is written.
    """

    unit: Array

    def _differentiable(self, run: RunParts, rows: Sides, kept: Bool[Array, " n"]) -> Sides:
        after = run([self], rows)
        # With no trace of the query, the labels' system is solved once for all the queries.
        blank = {
            name: a if name in ("x", "square", "one") else jnp.zeros(a.shape, a.dtype)
            for name, a in rows["context"].items()
        }

        def unpadded(column: Array) -> Array:
            return jnp.where(kept[:, None], column, 0)

        def result(loop: Loop, vector: Array, register: str) -> Array:
            context = blank | {"residual_k": unpadded(vector), "direction_k": unpadded(vector)}
            query = {name: a[:1] for name, a in blank.items()}
            return unpadded(run([loop], {"context": context, "query": query})["context"][register])

        @jax.jit
        def multiply(vector: Array) -> Array:
            return result(Loop(self.block[0], 1), vector, "product_k")  # type: ignore[index]

        @jax.jit
        def inverse(vector: Array) -> Array:
            size = power_of_two(jnp.abs(vector).max())  # so that the steps' products stay in range
            return size * result(self, vector / size, "a_k")

        def implicit(t: Array, found: Array) -> Array:
            return jax.lax.custom_root(
                lambda a: multiply(a) - t,
                jax.lax.stop_gradient(found),
                lambda _, found: found,
                lambda _, b: jax.lax.custom_linear_solve(
                    multiply, b, lambda _, b: inverse(b), symmetric=True
                ),
            )

        def column(t: Array, a: Array, residual: Array) -> Array:
            settled = _settled(*map(unpadded, (t, a, residual)))
            return _switched(settled, a, implicit(unpadded(t), unpadded(a)))

        context = dict(after["context"])
        for name, unit in (("y", self.unit), ("k", 1)):
            t, a = unit * rows["context"][f"residual_{name}"], context[f"a_{name}"]
            context[f"a_{name}"] = _by_columns(column, t, a, unit * context[f"residual_{name}"])
        return after | {"context": context}


class LinearSteps(ImplicitLoop, tag="loop.linear_conjugate_gradients"):
    """Takes the derivative of w from `reference.ridge`.

    The steps cannot solve for it as a GP's do. With fewer points than columns, or with dependent
    columns, part of it lies where H is singular.
    """

    ridge: Array

    def _differentiable(self, run: RunParts, rows: Sides, kept: Bool[Array, " n"]) -> Sides:
        after, x = run([self], rows), rows["context"]["x"]
        first, last = (state["query"] for state in (rows, after))  # every token carries the same
        prompt = Prompt(x, rows["context"]["y"], x[:0], kept)
        vectors = first["residual"], last["a"], last["residual"]
        settled = jax.vmap(_settled)(*(v[:1].reshape(prompt.outputs, -1) for v in vectors))
        w = each_output(lambda one: solve(self.ridge, one).weights, prompt)
        change = (w - jax.lax.stop_gradient(w)).reshape(prompt.dim, prompt.outputs)

        def redirected(state: State) -> State:
            """Moves the derivative to `fit`, since a `gain` of 0 would pass on none from `a`."""
            wanted = {name: jax.lax.stop_gradient(state[name]) for name in ("a", "gain")}
            wanted["fit"] = state["fit"] + matmul(state["x"], change)
            return state | {name: _switched(settled, state[name], wanted[name]) for name in wanted}

        return {kind: redirected(state) for kind, state in after.items()}


def _by_columns(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a function of arrays that have one column to each column."""
    if arrays[0].shape[1] == 1:
        return function(*arrays)
    return jax.vmap(function, 1, 1)(*(a[..., None] for a in arrays))[..., 0]


def _settled(t: Array, a: Array, residual: Array) -> Bool[Array, ""]:
    """Whether the residual is small, or has lost the orthogonality that exact steps would keep."""
    t, a, residual = (jax.lax.stop_gradient(vector).ravel() for vector in (t, a, residual))
    cosines = [matmul(divide(residual, norm(residual)), divide(v, norm(v))) for v in (t, a)]
    spoilt = jnp.abs(jnp.stack(cosines)).max() > math.sqrt(epsilon(t))
    return spoilt | (norm(residual) <= _CONVERGED * norm(t))


def _switched(settled: Array, value: Array, solution: Array) -> Array:
    """`value`, with the derivative of `solution` in each run of columns that has settled."""
    settled = jnp.repeat(settled, value.shape[1] // settled.size)[None]
    return with_derivative_of(value, jnp.where(settled, solution, value))
