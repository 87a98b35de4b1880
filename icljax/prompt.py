"""What a model is asked: labelled context points and unlabelled queries."""

import warnings
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.numerics import common_float
from icljax._core.pytree import Pytree
from icljax._core.types import Numbers

__all__ = ["Prompt", "Task"]


class Prompt(Pytree):
    """A context of `n` labelled points and `m` queries, all in `d` dimensions.

    Lists and integers are converted. A flat `x` is `n` points on a line, and a flat `query` is
    `m` such points if `d` is 1 and a single point otherwise. Leading batch axes are allowed,
    for `jax.vmap` to remove.

    Attributes:
        x: The context's inputs.
        y: The context's labels.
        query: Where to predict.
        mask: False on padding, which may hold anything, NaN included. None keeps every point.

    >>> prompt = icl.Prompt([0, 1, 2], [1.0, 0.5, 0.0], query=[0.5, 1.5])
    >>> prompt.x.shape, prompt.query.shape
    ((3, 1), (2, 1))
    """

    x: Float[Array, "*batch n d"]
    y: Float[Array, "*batch n"]
    query: Float[Array, "*batch m d"]
    mask: Bool[Array, "*batch n"] | None = None

    if TYPE_CHECKING:

        def __init__(self, x: Numbers, y: Numbers, query: Numbers, mask: Numbers | None = None): ...

    def __post_init__(self) -> None:
        x, query = checks.real("x", self.x), checks.real("query", self.query)
        if x.ndim == 0:
            raise ValueError("x must have shape (n, d), but it is a single number.")
        x_is = f"x has shape {x.shape}"
        x = x[:, None] if x.ndim == 1 else x
        batch, dim = x.shape[:-2], x.shape[-1]
        if query.ndim < 2 and not batch and (dim == 1 or query.size == dim):
            query = query.reshape(query.size // dim, dim)
        if query.ndim != x.ndim or query.shape[:-2] != batch or query.shape[-1] != dim:
            wanted = ", ".join(map(str, (*batch, "m", dim)))
            raise ValueError(
                f"query has shape {query.shape}, but {x_is}, so it must be ({wanted})."
            )
        y = checks.column("y", self.y, x.shape[:-1], x_is)
        dtype = common_float(x, y, query)
        given = self.x, self.y, self.query
        self._set(x=x.astype(dtype), y=y.astype(dtype), query=query.astype(dtype))
        if self.mask is not None:
            self._set(mask=checks.column("mask", checks.boolean("mask", self.mask), y.shape, x_is))
        _warn_if_blurred(self, *given)

    @property
    def dim(self) -> int:
        return self.x.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype

    @property
    def size(self) -> Array:
        """The number of context points, without padding."""
        return jnp.sum(keep(self), axis=-1)


class Task(Pytree):
    """A prompt with its answers.

    Attributes:
        prompt: What the model sees.
        target: Noisy labels at the queries.
        truth: Noise-free values at the queries, or None if they are unknown.
    """

    prompt: Prompt
    target: Float[Array, "*batch m"]
    truth: Float[Array, "*batch m"] | None = None

    if TYPE_CHECKING:

        def __init__(self, prompt: Prompt, target: Numbers, truth: Numbers | None = None): ...

    def __post_init__(self) -> None:
        checks.instance("prompt", self.prompt, Prompt, "an icljax.Prompt")
        shape = self.prompt.query.shape
        for name in ("target",) if self.truth is None else ("target", "truth"):
            labels = checks.column(name, getattr(self, name), shape[:-1], f"query is {shape}")
            self._set(**{name: labels.astype(self.prompt.dtype)})


def _warn_if_blurred(prompt: Prompt, *given: Numbers) -> None:
    """Data with a large offset, such as timestamps, lose their differences in rounding."""

    def exactly(given: Numbers, shape: tuple[int, ...]) -> np.ndarray | None:
        unchanged = isinstance(given, jax.Array | np.ndarray) and given.dtype == prompt.dtype
        exact = None if unchanged else checks.known(given)
        return None if exact is None else exact.astype(np.longdouble).reshape(shape)

    mask = checks.known(True if prompt.mask is None else prompt.mask)
    if mask is None:
        return
    kept = np.broadcast_to(mask, prompt.y.shape)
    x, y, query = map(exactly, given, (prompt.x.shape, (*kept.shape, 1), prompt.query.shape))
    x, y = (None if values is None else values[kept] for values in (x, y))
    if query is not None:  # a query's rounding counts against the context's spread too
        query = np.vstack([query.reshape(-1, prompt.dim), *([] if x is None else [x])])
    for name, values in {"x": x, "y": y, "query": query}.items():
        if values is not None and any(_is_blurred(c, prompt.dtype) for c in values.T):
            cure = ", or use float64" if prompt.dtype == np.float32 else ""
            text = f"{prompt.dtype} blurs the values of {name}. Subtract their offset{cure}."
            return warnings.warn(text, RuntimeWarning, stacklevel=4)


def _is_blurred(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether rounding is large beside their spread or their usual gap, if they vary at all."""
    values = values[np.isfinite(values)]
    with np.errstate(over="ignore"):
        errors = np.abs(values.astype(dtype) - values)
    if not errors.any():
        return False
    spread, gap = np.ptp(values), np.median(np.diff(np.unique(values), append=values.max()))
    worst, usual = errors.max(), np.median(errors)
    return bool(1e-6 * worst < spread < 1e3 * worst or 1e-6 * usual < gap < 2 * usual)


def keep(prompt: Prompt) -> Bool[Array, "*batch n"]:
    """The prompt's mask, as an array even if it has none."""
    return jnp.ones(prompt.y.shape, bool) if prompt.mask is None else prompt.mask


def sanitize(prompt: Prompt) -> tuple[Prompt, Bool[Array, " m"]]:
    """Makes one prompt safe to compute with, and says which of its queries were finite.

    Padding becomes copies of a real point, so it stays finite wherever the context does.
    Non-finite queries do too, or they would reach the gradients of the others.
    """
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    x, y, query, mask = prompt.x, prompt.y, prompt.query, prompt.mask
    if x.ndim != 2:
        raise ValueError(
            f"Expected one prompt, but x has shape {x.shape}. Use jax.vmap for a batch of prompts."
        )
    if len(x) == 0:
        x, y, mask = jnp.zeros((1, prompt.dim), x.dtype), jnp.zeros(1, x.dtype), jnp.zeros(1, bool)
    if mask is not None:
        first = jnp.argmax(mask)
        x = jnp.where(mask[:, None], x, jnp.where(mask[first], x[first], 0)[None])
        y = jnp.where(mask, y, jnp.where(mask[first], y[first], 0))
    finite = jnp.isfinite(query).all(axis=1)
    return Prompt(x, y, jnp.where(finite[:, None], query, x[:1]), mask), finite
