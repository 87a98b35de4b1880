"""What a model is asked: labelled context points and unlabelled queries."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.numerics import common_float, where_rows
from icljax._core.pytree import Converted, Pytree, field, static
from icljax._core.rounding import is_blurred
from icljax._core.types import Numbers

__all__ = ["Prompt", "Task"]


class Prompt(Pytree):
    """A context of `n` labelled points and `m` queries, all in `d` dimensions.

    Lists and integers are converted. A flat `x` is `n` points on a line, and a flat `query` is
    `m` such points if `d` is 1 and a single point otherwise. `query=[]` gives no queries. Leading
    batch axes are allowed, for `jax.vmap` to remove.

    Attributes:
        x: The context's inputs.
        y: The context's labels: a number for each point, or a vector of k ≥ 2 numbers. With
            vectors, a prediction's means and variances have shape (m, k). A single column counts
            as numbers.
        query: Where to predict.
        mask: False on padding, which may hold anything, NaN included. None keeps every point.
        ordered: Whether the points are the steps of a sequence, and the query is its next step.
            `Prompt.sequence` sets it.

    >>> prompt = icl.Prompt([0, 1, 2], [1.0, 0.5, 0.0], query=[0.5, 1.5])
    >>> prompt.x.shape, prompt.query.shape
    ((3, 1), (2, 1))
    """

    # These are converted together, so that a warning can compare them with what was given.
    x: Converted[Numbers, Float[Array, "*batch n d"]]
    y: Converted[Numbers, Float[Array, "*batch n"] | Float[Array, "*batch n k"]]
    query: Converted[Numbers, Float[Array, "*batch m d"]]
    mask: Converted[Numbers | None, Bool[Array, "*batch n"] | None] = field(
        converter=checks.boolean, default=None
    )
    ordered: bool = static(default=False, kw_only=True)

    def __post_init__(self) -> None:
        x, query = checks.real("x", self.x), checks.real("query", self.query)
        if x.ndim == 0:
            raise ValueError("x must have shape (n, d), but it is a single number.")
        x_is = f"x has shape {x.shape}"
        x = x[:, None] if x.ndim == 1 else x
        batch, dim = x.shape[:-2], x.shape[-1]
        if query.ndim < 2 and not batch and (dim == 1 or query.size in (0, dim)):
            query = query.reshape(query.size // dim if dim else 1, dim)
        if query.ndim != x.ndim or query.shape[:-2] != batch or query.shape[-1] != dim:
            wanted = ", ".join(map(str, (*batch, "m", dim)))
            raise ValueError(
                f"query has shape {query.shape}, but {x_is}, so it must be ({wanted})."
            )
        y = checks.labels("y", self.y, x.shape[:-1], x_is)
        dtype = common_float(x, y, query)
        given = self.x, self.y, self.query
        self._set(x=x.astype(dtype), y=y.astype(dtype), query=query.astype(dtype))
        if self.mask is not None:
            self._set(mask=checks.column("mask", self.mask, x.shape[:-1], x_is))
        _warn_if_blurred(self, *given)

    @classmethod
    def sequence(
        cls,
        y: Numbers,
        x: Numbers | None = None,
        query: Numbers | None = None,
        mask: Numbers | None = None,
    ) -> "Prompt":
        """The n steps of one sequence, whose next label is to be predicted.

        For a batch of sequences, use `jax.vmap(Prompt.sequence)`.

        Args:
            y: Symbols numbered from 0, or numbers, with shape (n,); or vectors, with shape (n, k).
            x: The input at each step, if there is one. It may have one more row than `y`, which is
                then the query. With no inputs, `dim` is 0.
            query: The next step's input. `predict_prefixes` does not need it.
            mask: False on padding. The steps on either side of it become neighbours.

        >>> prompt = icl.Prompt.sequence([0, 1, 1, 0])
        >>> prompt.x.shape, prompt.query.shape
        ((4, 0), (1, 0))
        """
        labels = checks.real("y", y)
        if labels.ndim not in (1, 2):
            raise ValueError(
                f"y must have shape (n,) or (n, k); got {labels.shape}. For a batch of sequences, "
                "use jax.vmap."
            )
        n = len(labels)
        if x is None and query is not None:
            raise ValueError("query is the next step's input, so the other steps need theirs as x.")
        if x is None:
            x, query = np.zeros((n, 0), bool), np.zeros((1, 0), bool)
        elif query is None:
            rows = checks.real("x", x)
            exact = rows if checks.is_traced(x) else np.asarray(x)  # so that blurring is noticed
            x, query = (exact[:n], exact[n:]) if rows.shape[:1] in ((n,), (n + 1,)) else (x, x)
        prompt = cls(x, y, query, mask, ordered=True)
        _refuse_gaps(prompt)
        return prompt

    @property
    def outputs(self) -> int:
        """How many numbers each label has."""
        return self.y.shape[-1] if self.y.ndim == self.x.ndim else 1

    @property
    def dim(self) -> int:
        return self.x.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype

    @property
    def size(self) -> Array:
        """The number of context points, without padding."""
        if self.mask is None:
            return jnp.full(self.x.shape[:-2], self.x.shape[-2], int)
        return jnp.sum(self.mask, axis=-1)


class Task(Pytree):
    """A prompt with its answers.

    Attributes:
        prompt: What the model sees.
        target: Noisy labels at the queries.
        truth: Noise-free values at the queries, or None if they are unknown. For classes it may be
            their true probabilities, with shape (m, classes).
        context_truth: The same at the context's points. It lets "risk" score every position.
    """

    prompt: Prompt
    target: Converted[Numbers, Float[Array, "*batch m"] | Float[Array, "*batch m k"]]
    truth: Converted[Numbers | None, Float[Array, "..."] | None] = None  # type: ignore[assignment]
    context_truth: Converted[Numbers | None, Float[Array, "..."] | None] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        checks.instance("prompt", prompt := self.prompt, Prompt, "an icljax.Prompt")
        for name, of in (("target", "query"), ("truth", "query"), ("context_truth", "x")):
            if (given := getattr(self, name)) is None and name != "target":
                continue
            shape = getattr(prompt, of).shape
            labels = checks.labels(name, given, shape[:-1], f"{of} is {shape}")
            each, wanted = labels.shape[len(shape) - 1 :], label_shape(prompt)
            if each != wanted and (wanted or name == "target"):
                raise ValueError(
                    f"{name} has shape {labels.shape}, but y has shape {prompt.y.shape} and {of} "
                    f"{shape}, so it must be {shape[:-1] + wanted}."
                )
            self._set(**{name: labels.astype(prompt.dtype)})

    @classmethod
    def sequence(
        cls,
        y: Numbers,
        x: Numbers | None = None,
        truth: Numbers | None = None,
        mask: Numbers | None = None,
    ) -> "Task":
        """One sequence as a task: its last step is the target, and the others are the prompt.

        Each argument has a row for every step. They are as in `Prompt.sequence` and `Task`.

        >>> task = icl.Task.sequence([0, 1, 1, 0])
        >>> print(task.prompt.y, task.target)
        [0. 1. 1.] [0.]
        """
        steps = Prompt.sequence(y, x, mask=mask)
        if len(steps.x) == 0:
            raise ValueError("The sequence has no steps, so there is nothing to predict.")
        if steps.dim and len(steps.query):
            raise ValueError(
                "x has one more row than y, but here the last step needs its label too."
            )
        steps = steps.replace(query=steps.x)
        return _last_as_target(cls(steps, steps.y, truth))


def along(task: Task) -> Task:
    """The task at every position: its points are the context and then the first query.

    They are the queries too, and padding has the answers of the last.
    """
    prompt = task.prompt
    mask = None if prompt.mask is None else jnp.append(prompt.mask, True)

    def joined(context: Array, queries: Array) -> Array:
        rows = jnp.concatenate([context, queries[:1]])
        return rows if mask is None else where_rows(mask, rows, queries[:1])

    x, y = joined(prompt.x, prompt.query), joined(prompt.y, task.target)
    truths = task.context_truth, task.truth
    truth = None if truths[0] is None or truths[1] is None else joined(truths[0], truths[1])
    return Task(prompt.replace(x=x, y=y, query=x, mask=mask), y, truth)


def shortened(task: Task, length: Array) -> Task:
    """With at most `length` points, and zeros for padding. A sequence's query is still next."""
    if task.prompt.ordered:
        steps = along(task)
        kept = keep(steps.prompt)
        mask = kept & (jnp.cumsum(kept) <= length + 1)
        task = _last_as_target(steps.replace(prompt=steps.prompt.replace(mask=mask)))
    else:
        mask = keep(task.prompt) & (jnp.arange(len(task.prompt.x)) < length)
        task = task.replace(prompt=task.prompt.replace(mask=mask))
    return task.replace(prompt=cleared(task.prompt))


def _last_as_target(steps: Task) -> Task:
    """The inverse of `along`, for a sequence."""
    prompt, n = steps.prompt, len(steps.prompt.x) - 1
    last = n if prompt.mask is None else n - jnp.argmax(prompt.mask[::-1])
    mask = None if prompt.mask is None else prompt.mask[:n] & (jnp.arange(n) < last)
    first = prompt.replace(x=prompt.x[:n], y=prompt.y[:n], query=prompt.x[last][None], mask=mask)
    truths = () if steps.truth is None else (steps.truth[last][None], steps.truth[:n])
    return Task(first, steps.target[last][None], *truths)


def _refuse_gaps(prompt: Prompt) -> None:
    kept = checks.known(True if prompt.mask is None else prompt.mask)
    for name in ("y", "x"):
        if kept is not None and (values := checks.known(getattr(prompt, name))) is not None:
            sound = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
            for step in np.flatnonzero(kept & ~sound)[:1]:
                raise ValueError(
                    f"{name} is {values[step]} at step {step}, and every later prediction would "
                    "depend on it. Fill it in, or leave the step out with mask=."
                )


def _warn_if_blurred(prompt: Prompt, *given: Numbers) -> None:
    """Warns if converting `given` lost the differences between values, as with timestamps."""
    mask = checks.known(True if prompt.mask is None else prompt.mask)
    changed = [not isinstance(a, jax.Array | np.ndarray) or a.dtype != prompt.dtype for a in given]
    if mask is None or not any(changed) or not mask.any() or not prompt.y.size:
        return
    kept = np.broadcast_to(mask, prompt.x.shape[:-1]).ravel()
    for name, values, differs in zip(("x", "y", "query"), given, changed, strict=True):
        if not differs or (exact := checks.known(values)) is None or not exact.size:
            continue
        rows = exact.reshape(-1, prompt.outputs if name == "y" else prompt.dim)
        if name != "query":
            blurred = is_blurred(rows[kept], rows[kept], prompt.dtype, gaps=True)
        elif (x := checks.known(given[0])) is not None:
            blurred = is_blurred(rows, x.reshape(-1, prompt.dim)[kept], prompt.dtype, gaps=False)
        else:
            continue
        if blurred:
            cure = ", or use float64" if prompt.dtype == np.float32 else ""
            text = f"{prompt.dtype} blurs the values of {name}. Subtract their offset{cure}."
            return warnings.warn(text, RuntimeWarning, stacklevel=5)


def keep(prompt: Prompt) -> Bool[Array, "*batch n"]:
    """The prompt's mask, as an array even if it has none."""
    return jnp.ones(prompt.x.shape[:-1], bool) if prompt.mask is None else prompt.mask


def label_shape(prompt: Prompt) -> tuple[int, ...]:
    """Of one label: () for a number, and (k,) for a vector."""
    return prompt.y.shape[prompt.x.ndim - 1 :]


def cleared(prompt: Prompt) -> Prompt:
    """With zeros for padding, so that a function which ignores the mask cannot see behind it."""
    mask = keep(prompt)
    return prompt.replace(x=where_rows(mask, prompt.x, 0), y=where_rows(mask, prompt.y, 0))


def check_single(prompt: Prompt) -> None:
    checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
    if prompt.x.ndim != 2:
        raise ValueError(
            f"Expected one prompt, but x has shape {prompt.x.shape}. Use jax.vmap for a batch of "
            "prompts."
        )


def sanitize(prompt: Prompt) -> tuple[Prompt, Bool[Array, " m"]]:
    """Makes one prompt safe to compute with, and says which of its queries were finite.

    Padding becomes copies of a real point, so it stays finite wherever the context does.
    Non-finite queries do too, or they would reach the gradients of the others.
    """
    check_single(prompt)
    x, y, query, mask = prompt.x, prompt.y, prompt.query, prompt.mask
    if len(x) == 0:
        x, y = (jnp.zeros_like(a, shape=(1, *a.shape[1:])) for a in (x, y))
        mask = jnp.zeros(1, bool)
    if mask is not None:
        first = jnp.argmax(mask)
        x, y = (where_rows(mask, a, jnp.where(mask[first], a[first], 0)[None]) for a in (x, y))
    finite = jnp.isfinite(query).all(axis=1)
    return prompt.replace(x=x, y=y, query=where_rows(finite, query, x[:1]), mask=mask), finite


def sanitize_prefixes(
    prompt: Prompt, is_label: Callable[[Array], Array] = jnp.isfinite
) -> tuple[Prompt, Bool[Array, " n"]]:
    """As `sanitize`, for predicting each point from those before it. The points become the queries.

    An input that is not finite, or a label that fails `is_label`, becomes 0, so that it cannot
    reach an earlier row. The flags are false wherever a prediction depends on one.
    """
    prompt = sanitize(prompt)[0]
    good_x = jnp.isfinite(prompt.x).all(axis=1)
    good_y = is_label(prompt.y).reshape(len(prompt.x), -1).all(axis=1)
    x, y = where_rows(good_x, prompt.x, 0), where_rows(good_y, prompt.y, 0)
    bad = (keep(prompt) & ~(good_x & good_y)).astype(int)
    return prompt.replace(x=x, y=y, query=x), good_x & (jnp.cumsum(bad) == bad)
