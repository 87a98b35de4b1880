"""Local polynomial regression, by weighted Gram–Schmidt at each query.

The normal equations would square the condition number. Gram–Schmidt is as stable as a QR
factorisation, and unlike one it vectorises over many queries.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks, monomials
from icljax._core.hardware import by_platform
from icljax._core.monomials import Exponent
from icljax._core.numerics import epsilon, where_rows
from icljax._core.pytree import Pytree, static
from icljax._core.scores import map_blocks
from icljax._core.types import Numbers
from icljax.distributions import Diagnostics, Point, gathered
from icljax.prompt import Prompt, keep, sanitize
from icljax.reference._limited import limited
from icljax.reference._shapes import check_pairs

_BLOCK_NUMBERS = 2**17  # on a CPU, a block of queries then stays in the cache
_REACH = 40.0  # bandwidths, beyond which every kernel is 0


def _radial(profile: Callable[[Array], Array]) -> Callable[[list[Array]], Array]:
    return lambda u: profile(sum(c**2 for c in u))  # type: ignore[arg-type]


# Each takes the coordinates of u = (x − query)/bandwidth.
KERNELS: dict[str, Callable[[list[Array]], Array]] = {
    "pyramid": lambda u: jnp.maximum(1 - sum(map(jnp.abs, u)), 0) ** 2,
    "gaussian": _radial(lambda r2: jnp.exp(-r2 / 2)),
    "epanechnikov": _radial(lambda r2: jnp.maximum(1 - r2, 0)),
    "tricube": _radial(lambda r2: jnp.maximum(1 - (r2 + 1e-30) ** 1.5, 0) ** 3),
    "uniform": _radial(lambda r2: (r2 <= 1).astype(r2.dtype)),
}


def local_polynomial(
    degree: int,
    bandwidth: Numbers,
    prompt: Prompt,
    *,
    kernel: str = "pyramid",
    ridge: Numbers | None = None,
    derivative: int | Sequence[int] | None = None,
) -> Point:
    """At each query, the value of the polynomial p that minimises Σ K(uᵢ)·(yᵢ − p(uᵢ))².

    Here uᵢ = (xᵢ − query)/bandwidth. A window with no points is flagged `empty`. One that does
    not determine every coefficient is flagged `thin`, and fitted without the monomials at fault.

    Args:
        degree: The total degree of p. Degree 0 is the Nadaraya–Watson estimator.
        bandwidth: One number, or one per dimension.
        prompt: The data.
        kernel: "pyramid" is (1 − ‖u‖₁)₊², as in Ching et al. (arXiv 2601.15014). "gaussian",
            "epanechnikov", "tricube" and "uniform" are radial. Each is 1 at the query.
        ridge: Adds this times the square of each coefficient of p: one number, or one for each
            monomial, in the order 1, u₁, u₂, ..., u₁², u₁u₂, ...
        derivative: Estimate a derivative of the function. Give its order in each dimension.

    >>> x = jnp.linspace(0, 1, 20)
    >>> out = icl.reference.local_polynomial(2, 0.3, icl.Prompt(x, x**2, [0.4, 9]), derivative=1)
    >>> print(f"{out.mean[0]:.3f}", out.ok)
    0.800 [ True False]
    """
    checked = smoother(degree, bandwidth, prompt, kernel, ridge, derivative)
    return limited("A local fit", _predict, prompt, checked)


_Result = TypeVar("_Result")


class Fit(NamedTuple):
    value: Float[Array, "*outputs"]
    empty: Bool[Array, ""]
    thin: Bool[Array, ""]


class Smoother(Pytree):
    """The checked arguments of `local_polynomial`."""

    bandwidth: Float[Array, " d"]
    ridge: Float[Array, " monomials"] | None
    degree: int = static()
    kernel: str = static()
    derivative: Exponent = static()

    def design(self, x: Array, query: Array) -> tuple[Float[Array, "monomials n"], Array]:
        """The monomials of u = (x − query)/bandwidth, and the kernel's weight on each point."""
        u = [
            jnp.clip((c - q) / h, -_REACH, _REACH)
            for c, q, h in zip(x.T, query, self.bandwidth, strict=True)
        ]
        first, *rest = monomials.exponents(len(u), self.degree)
        rows = {first: jnp.ones_like(u[0])}
        for exponent in rest:
            lower, axis = monomials.parent(exponent)
            rows[exponent] = rows[lower] * u[axis]
        return jnp.stack(list(rows.values())), KERNELS[self.kernel](u)

    def fit(self, x: Array, y: Array, kept: Array, query: Array) -> Fit:
        rows, weights = self.design(x, query)
        count, weights = len(rows), jnp.where(kept, weights, 0)
        heaviest = jax.lax.stop_gradient(weights).max()
        rows, empty = jnp.vstack([rows, y.T]), heaviest < 1e-12
        if self.ridge is not None:  # one more observation for each coefficient, saying 0
            rows = jnp.hstack([rows, jnp.eye(len(rows), count, dtype=y.dtype)])
            weights = jnp.append(weights, self.ridge)
            heaviest = jax.lax.stop_gradient(weights).max()
        weights /= jnp.where(heaviest > jnp.finfo(y.dtype).tiny ** 0.9, heaviest, 1)
        least = jnp.sum(rows[:count] ** 2 * weights[None], axis=1) * (1e3 * epsilon(y)) ** 2 + 1e-18

        # Each step projects the first row out of the others, the last of which are the labels.
        # `wanted` is an extra point with no weight and a label of 0, at which only the wanted
        # monomial is non-zero. So its residual ends as minus that monomial's coefficient.
        index = monomials.exponents(len(query), self.degree).index(self.derivative)
        wanted, thin = jnp.zeros(len(rows), y.dtype).at[index].set(1), jnp.array(False)
        for floor in least:
            products = jnp.sum(rows * (rows[0] * weights)[None], axis=1)
            lost = products[0] <= floor
            shares = jnp.where(lost, 0, products[1:] / jnp.where(lost, 1, products[0]))
            rows, wanted = rows[1:] - shares[:, None] * rows[:1], wanted[1:] - shares * wanted[0]
            thin |= lost
        units = (
            math.factorial(k) / h**k for k, h in zip(self.derivative, self.bandwidth, strict=True)
        )
        return Fit(-wanted.reshape(y.shape[1:]) * math.prod(units), empty, thin & ~empty)

    def each(self, function: Callable[..., _Result], n: int, *arguments: Array) -> _Result:
        """`vmap` over queries, in blocks that bound the memory of a `fit` to n points at each."""
        numbers = n * (1 + math.comb(self.degree + len(self.bandwidth), self.degree))

        def within(most: int) -> _Result:
            return map_blocks(
                jax.checkpoint(jax.vmap(function)), arguments, max(1, most // numbers)
            )

        if len(arguments[0]) * numbers <= _BLOCK_NUMBERS:
            return within(_BLOCK_NUMBERS)
        return by_platform(lambda: within(_BLOCK_NUMBERS), lambda: within(256 * _BLOCK_NUMBERS))


def smoother(
    degree: int,
    bandwidth: Numbers,
    prompt: Prompt,
    kernel: str,
    ridge: Numbers | None,
    derivative: int | Sequence[int] | None = None,
) -> Smoother:
    check_pairs("A local fit", prompt)
    checks.one_of("kernel", kernel, KERNELS)
    degree, dim = checks.integer("degree", degree, 0), prompt.dim
    count = math.comb(degree + dim, dim)
    monomials.check_fits(
        dim, degree, 3 * count * (prompt.x.shape[-2] + count) * prompt.dtype.itemsize
    )
    bandwidth = checks.per_dimension("bandwidth", checks.positive("bandwidth", bandwidth, 1), dim)
    if ridge is not None:
        ridge = checks.nonnegative("ridge", ridge, ndim=1).astype(prompt.dtype)
        if ridge.shape not in ((), (count,)):
            raise ValueError(f"ridge must be one number or {count}; got shape {ridge.shape}.")
        ridge = jnp.broadcast_to(ridge, count)
    given = (0,) * dim if derivative is None else derivative
    listed = given if isinstance(given, tuple | list) else (given,)
    orders = tuple(checks.integer("A derivative's order", order, 0) for order in listed)
    if len(orders) != dim or sum(orders) > degree:
        raise ValueError(
            f"derivative must be {dim} order(s) that sum to at most degree={degree}; got {orders}."
        )
    return Smoother(bandwidth.astype(prompt.dtype), ridge, degree, kernel, orders)


@jax.jit
def _predict(prompt: Prompt, smoother: Smoother) -> Point:
    prompt, finite = sanitize(prompt)
    one = functools.partial(smoother.fit, prompt.x, prompt.y, keep(prompt))
    value, empty, thin = smoother.each(one, len(prompt.x), prompt.query)
    finite &= jnp.isfinite(prompt.x).all()
    flags = gathered(Diagnostics(empty=empty, thin=thin), shape=value.shape)
    return Point(where_rows(finite, value, jnp.nan), flags)
