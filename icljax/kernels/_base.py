"""What every kernel can do, and the algebra of sums and products."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from icljax._core import checks, limits
from icljax._core.numerics import cast, common_float
from icljax._core.pytree import Pytree, is_static
from icljax._core.scores import MAX_SCORES, map_blocks
from icljax._core.types import Numbers, Scalar


class Kernel(Pytree):
    """The base of all kernels. A subclass declares its hyperparameters, and defines `evaluate`.

    It may also declare what is true of it, as in `stationary = True`. Nothing checks that, but the
    constructions rely on it to choose their attention and their step sizes.

    >>> class Cauchy(icl.kernels.Kernel):
    ...     scale: float = 1.0
    ...     stationary = nonnegative = True
    ...     def evaluate(self, a, b):
    ...         return 1 / (1 + jnp.sum((a - b) ** 2) / self.scale**2)
    >>> print((4 * Cauchy(2.0))([0.0], [0.0, 2.0]), Cauchy().bounded)
    [[4. 2.]] True
    """

    __array_ufunc__ = None  # so that a NumPy number leaves `*` to `__rmul__`

    def __init_subclass__(cls, tag: str | None = None) -> None:
        """Resets the shortcuts and properties of a subclass that overrides its parent's formula.

        They were true of the parent's formula, and need not be true of the new one.
        """
        own = vars(cls).keys() & {"evaluate", "matrix"}
        parents = cls.__mro__[1 : cls.__mro__.index(Kernel)]
        if own and any(vars(parent).keys() & {"evaluate", "matrix"} for parent in parents):
            for name in ("matrix", "variances", "peak", "stationary", "nonnegative", "bounded"):
                if name not in vars(cls):
                    setattr(cls, name, vars(Kernel)[name])
        super().__init_subclass__(tag)

    def __post_init__(self) -> None:
        """Turns each list of numbers into an array, so that a subclass need not."""
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = None if is_static(field) else getattr(self, field.name, None)
            if isinstance(value, list) and all(isinstance(v, int | float) for v in value):
                self._set(**{field.name: checks.floats(field.name, value)})

    def evaluate(self, a: Float[Array, " d"], b: Float[Array, " d"]) -> Float[Array, ""]:
        """κ(a, b) for two points. Its derivative must be finite where a = b."""
        for kind in type(self).__mro__:
            if (matrix := vars(kind).get("matrix", Kernel.matrix)) is not Kernel.matrix:
                return matrix(self, a[None], b[None])[0, 0]
        raise ValueError(f"{type(self).__name__} must define evaluate(self, a, b).")

    def matrix(self, a: Float[Array, "m d"], b: Float[Array, "n d"]) -> Float[Array, "m n"]:
        """`evaluate` for every pair. If you have a quicker way, define this instead."""
        rows = jax.vmap(lambda point: jax.vmap(self._number, (None, 0))(point, b))
        return map_blocks(jax.checkpoint(rows), (a,), max(1, MAX_SCORES // max(1, b.size)))

    def variances(self, a: Float[Array, "m d"]) -> Float[Array, " m"]:
        """`evaluate` for each point with itself. Define it too if you have a quicker way."""
        if self.stationary:
            return jnp.broadcast_to(self.peak(a.shape[1]), len(a))
        return jax.vmap(lambda point: self.matrix(point, point)[0, 0])(a[:, None])

    @property
    def stationary(self) -> bool:
        """Whether κ(a, b) depends on a − b alone."""
        return False

    @property
    def nonnegative(self) -> bool:
        """Whether κ(a, b) ≥ 0 everywhere, so that attention may divide by a sum of scores."""
        return False

    @property
    def bounded(self) -> bool:
        """Whether κ(x, x) never passes `peak`. A stationary kernel is bounded."""
        return self.stationary

    def peak(self, dim: int) -> Scalar:
        """The largest κ(x, x). A kernel that is bounded but not stationary must define it."""
        if not self.stationary:
            raise ValueError(f"{type(self).__name__} is not stationary, and does not define peak.")
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(self)]
        origin = jnp.zeros(dim, common_float(*leaves))
        return self.matrix(origin[None], origin[None])[0, 0]

    def __call__(self, a: Numbers, b: Numbers | None = None) -> Float[Array, "m n"]:
        """The matrix κ(aᵢ, bⱼ) between points of shapes (m, d) and (n, d); `b` defaults to `a`."""
        given = a, (a if b is None else b)
        a, b = map(_points, given)
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"The points differ in dimension: shapes {a.shape} and {b.shape}.")
        dtype, job = common_float(a, b), f"A kernel matrix of {len(a):,} by {len(b):,}"
        limits.check_memory(job, len(a) * len(b) * dtype.itemsize, "Use fewer points.")
        if self.stationary and dtype == np.float32:
            a, b = _near_zero(given, a, b)
        matrix = cast(self, dtype).matrix(a.astype(dtype), b.astype(dtype))
        if matrix.shape != (len(a), len(b)):
            name = type(self).__name__
            raise ValueError(f"{name}.matrix gave shape {matrix.shape}, not {len(a), len(b)}.")
        return matrix.astype(dtype)

    def diagonal(self, a: Numbers) -> Float[Array, " m"]:
        """κ(aᵢ, aᵢ) for each point."""
        a = _points(a)
        dtype = common_float(a)
        return cast(self, dtype).variances(a.astype(dtype)).astype(dtype)

    def __add__(self, other: "Kernel | Scalar") -> "Sum":
        return Sum(self, _as_kernel(other))

    def __radd__(self, other: Scalar) -> "Kernel":
        starts_a_sum = isinstance(other, int) and other == 0
        return self if starts_a_sum else Sum(_as_kernel(other), self)

    def __mul__(self, other: "Kernel | Scalar") -> "Product":
        return Product(self, _as_kernel(other))

    def __rmul__(self, other: Scalar) -> "Product":
        return Product(_as_kernel(other), self)

    def _number(self, a: Array, b: Array) -> Array:
        value = jnp.asarray(self.evaluate(a, b), a.dtype)
        if value.size != 1:
            raise ValueError(
                f"{type(self).__name__}.evaluate must return one number for two points of shape "
                f"{a.shape}; got shape {value.shape}."
            )
        return value.reshape(())


class Constant(Kernel, tag="kernel.constant"):
    """The same number for every pair: an offset with this `variance`.

    A number in a sum or a product of kernels stands for it.
    """

    variance: Scalar = 1.0
    stationary = nonnegative = True

    def __post_init__(self) -> None:
        self._set(variance=checks.nonnegative("A constant kernel's variance", self.variance))

    def evaluate(self, a: Array, b: Array) -> Array:
        return jnp.asarray(self.variance)


class _Pair(Kernel):
    """A combination that keeps each property that both of its parts have."""

    first: Kernel
    second: Kernel

    def __post_init__(self) -> None:
        for name in ("first", "second"):
            checks.instance(name, getattr(self, name), Kernel, "a kernel")

    def matrix(self, a: Array, b: Array) -> Array:
        return self._combine(self.first.matrix(a, b), self.second.matrix(a, b))

    def variances(self, a: Array) -> Array:
        return self._combine(self.first.variances(a), self.second.variances(a))

    def peak(self, dim: int) -> Array:
        peaks = [jnp.asarray(part.peak(dim)) for part in (self.first, self.second)]
        return self._combine(*cast(peaks, common_float(*peaks)))

    @property
    def stationary(self) -> bool:
        return self.first.stationary and self.second.stationary

    @property
    def nonnegative(self) -> bool:
        return self.first.nonnegative and self.second.nonnegative

    @property
    def bounded(self) -> bool:
        return self.first.bounded and self.second.bounded

    def _combine(self, first: Scalar, second: Scalar) -> Array:
        raise NotImplementedError


class Sum(_Pair, tag="kernel.sum"):
    """The result of `first + second`."""

    def _combine(self, first: Scalar, second: Scalar) -> Array:
        return jnp.add(first, second)


class Product(_Pair, tag="kernel.product"):
    """The result of `first * second`."""

    def _combine(self, first: Scalar, second: Scalar) -> Array:
        return jnp.multiply(first, second)


def _as_kernel(value: Kernel | Scalar) -> Kernel:
    if isinstance(value, Kernel):
        return value
    if not isinstance(value, jax.Array | np.ndarray | np.number | int | float):
        raise ValueError(
            "A kernel combines only with other icljax kernels and numbers; got "
            f"{type(value).__name__}, from {type(value).__module__}."
        )
    return Constant(value)


def _points(points: Numbers) -> Array:
    array = checks.real("A kernel's input", points)
    if array.ndim not in (1, 2):
        raise ValueError(f"A kernel takes points of shape (n, d) or (n,); got {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def _near_zero(given: tuple[Numbers, Numbers], a: Array, b: Array) -> tuple[Array, Array]:
    """Moves both sets of points towards 0, before they are rounded to float32.

    A stationary kernel sees only differences, which float32 would lose in points far from 0.
    """
    rounded = all(isinstance(points, jax.Array) for points in given)
    if rounded or not a.size or any(checks.known(points) is None for points in given):
        return a, b
    rows = np.vstack([np.asarray(p).reshape(-1, a.shape[1]) for p in given])
    origin = np.clip(0, np.fmin.reduce(rows), np.fmax.reduce(rows))  # so that no value grows
    rows = rows - np.where(np.isfinite(origin), origin, 0)
    return _points(rows[: len(a)]), _points(rows[len(a) :])
