"""What a model is asked: labelled context points and unlabelled queries."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.numerics import common_float
from icljax._core.pytree import Converted, Pytree, field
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

    # These are converted together, so that a warning can compare them with what was given.
    x: Converted[Numbers, Float[Array, "*batch n d"]]
    y: Converted[Numbers, Float[Array, "*batch n"]]
    query: Converted[Numbers, Float[Array, "*batch m d"]]
    mask: Converted[Numbers | None, Bool[Array, "*batch n"] | None] = field(
        converter=checks.boolean, default=None
    )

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
            self._set(mask=checks.column("mask", self.mask, y.shape, x_is))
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
    target: Converted[Numbers, Float[Array, "*batch m"]]
    truth: Converted[Numbers | None, Float[Array, "*batch m"] | None] = field(
        converter=checks.real, default=None
    )

    def __post_init__(self) -> None:
        checks.instance("prompt", self.prompt, Prompt, "an icljax.Prompt")
        shape = self.prompt.query.shape
        for name in ("target",) if self.truth is None else ("target", "truth"):
            labels = checks.column(name, getattr(self, name), shape[:-1], f"query is {shape}")
            self._set(**{name: labels.astype(self.prompt.dtype)})


def _warn_if_blurred(prompt: Prompt, *given: Numbers) -> None:
    """Warns if converting `given` lost the differences between values, as with timestamps."""
    mask = checks.known(True if prompt.mask is None else prompt.mask)
    changed = [not isinstance(a, jax.Array | np.ndarray) or a.dtype != prompt.dtype for a in given]
    if mask is None or not any(changed) or not mask.any() or not prompt.y.size:
        return
    kept = np.broadcast_to(mask, prompt.y.shape).ravel()
    for name, values, differs in zip(("x", "y", "query"), given, changed, strict=True):
        if not differs or (exact := checks.known(values)) is None or not exact.size:
            continue
        rows = exact.reshape(-1, 1 if name == "y" else prompt.dim)
        if name != "query":
            blurred = _is_blurred(rows[kept], rows[kept], prompt.dtype, gaps=True)
        elif (x := checks.known(given[0])) is not None:
            blurred = _is_blurred(rows, x.reshape(-1, prompt.dim)[kept], prompt.dtype, gaps=False)
        else:
            continue
        if blurred:
            cure = ", or use float64" if prompt.dtype == np.float32 else ""
            text = f"{prompt.dtype} blurs the values of {name}. Subtract their offset{cure}."
            return warnings.warn(text, RuntimeWarning, stacklevel=5)


def _is_blurred(values: np.ndarray, context: np.ndarray, dtype: np.dtype, gaps: bool) -> bool:
    """Whether rounding to `dtype` is large beside the spread of any column that varies.

    With `gaps`, it is also true if rounding would merge most neighbouring values.
    """
    wide = np.longdouble if dtype == np.float64 else np.float64
    values, context = values.astype(wide), context.astype(wide)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(values.astype(dtype) - values), posinf=0)
        worst, ends = errors.max(axis=0), np.vstack([values, context[:1]])
        varies, spread = np.ptp(context, axis=0) > 1e-6 * worst, np.ptp(ends, axis=0)
        blurred = varies & (np.maximum(spread, np.ptp(context, axis=0)) < 1e3 * worst)
        if gaps and len(values) > 1 and worst.any():  # the first rows are enough to show them
            steps = np.diff(np.sort(values[:256], axis=0), axis=0)
            usual = np.median(errors[:256], axis=0)
            merged = (1e-6 * usual < steps) & (steps < 2 * usual)
            blurred |= 2 * merged.sum(axis=0) > (steps > 0).sum(axis=0)
    return bool(blurred.any())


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
