"""Associative recall: sequences of keys and their values."""

import functools
from typing import ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from icljax._core import checks, limits
from icljax._core.numerics import float_type
from icljax._core.pytree import field, static
from icljax._core.types import Scalar
from icljax.distributions import Categorical, Diagnostics, blanked, check_classes, is_class
from icljax.priors._classes import ClassPrior
from icljax.prompt import Prompt, Task, keep, sanitize

_MOST_SYMBOLS = 2**24  # float32 holds no larger label exactly


class Recall(ClassPrior):
    """Each step shows a random key as a one-hot x, and its label is that key's value.

    Each task starts with a value for every key, drawn uniformly. Whenever a key is shown, its value
    is first drawn again with probability `change`. So the best guess is the key's latest value, and
    a model must go on overwriting its memory long after it has seen every key. A task's `truth`
    holds the probabilities from which each label was drawn.

    Attributes:
        keys: How many there are, which is also the dimension of x.
        symbols: The values are 0 to `symbols` − 1.
        change: With 0, each key keeps one value. A new draw may repeat the old value.
        dtype: Of the tasks.

    >>> prior = icl.priors.Recall(keys=3, symbols=4, change=0.2)
    >>> prompt = icl.Prompt.sequence([1, 3, 2], x=jax.nn.one_hot(jnp.array([0, 1, 0, 0]), 3))
    >>> print(*(f"{p:.2f}" for p in prior.posterior(prompt).probabilities[0]))
    0.05 0.05 0.85 0.05
    """

    keys: int = field(converter=checks.integer, default=16, static=True)
    symbols: int = static(default=8)
    change: Scalar = field(converter=checks.share, default=0.0)
    dtype: DTypeLike = static(default=None, kw_only=True)
    active_classes: ClassVar[None] = None  # type: ignore[misc]
    _reusable = True

    def __post_init__(self) -> None:
        self._set(symbols=checks.integer("symbols", self.symbols, 2), dtype=float_type(self.dtype))
        limits.check_count("This alphabet", self.symbols, "symbols", _MOST_SYMBOLS, "Use fewer.")

    @property
    def classes(self) -> int:
        return self.symbols

    @property
    def dim(self) -> int:
        return self.keys

    def posterior(self, prompt: Prompt, prefixes: bool = False) -> Categorical:  # type: ignore[override]
        """The exact posterior. `prefixes` predicts each step from those before it.

        A new key's value is uniform. Any other key keeps its latest value unless that is drawn
        again. An x that is not one-hot, or a label that is no symbol, is refused, or is flagged
        `out_of_range` under `jit`.
        """
        self._check_dim(prompt)
        if prompt.outputs > 1:
            raise ValueError(f"Each value is one symbol, but y has shape {prompt.y.shape}.")
        self._check_size(prompt.y.size + len(prompt.query))
        check_classes(prompt.y, self.symbols, prompt.mask)
        _check_keys("x", prompt.x, prompt.mask)
        if not prefixes:
            _check_keys("query", prompt.query, None)
        return _predict(self, prompt, bool(prefixes))

    def _components(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> NoReturn:
        raise ValueError("A Recall's posterior is exact, but it cannot be mixed or sampled.")

    def _check_size(self, n: int) -> None:
        job = f"A sequence of {n:,} steps with {self.keys:,} keys and {self.symbols:,} symbols"
        limits.check_memory(job, 16 * (n + 1) * (self.keys + self.symbols), "Use fewer.")

    def _chances(self, values: Array, dtype: DTypeLike) -> Array:
        """Of each label, at keys that hold these values."""
        change = jnp.asarray(self.change, dtype)
        kept = jax.nn.one_hot(values, self.symbols, dtype=dtype)
        return (1 - change) * kept + change / self.symbols

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        self._check_size(n)
        shown_key, change_key, value_key = jax.random.split(key, 3)
        shown = jax.random.randint(shown_key, (n + 1,), 0, self.keys)
        changed = jax.random.bernoulli(change_key, self.change, (n + 1,))
        fresh = jax.random.randint(value_key, (n + 1,), 0, self.symbols)

        def step(table: Array, each: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
            shown, changed, fresh = each
            value = jnp.where(changed, fresh, table[shown])
            return table.at[shown].set(value), (table[shown], value)

        first = jax.random.randint(function_key, (self.keys,), 0, self.symbols)
        held, y = jax.lax.scan(step, first, (shown, changed, fresh))[1]
        x = jax.nn.one_hot(shown, self.keys, dtype=self.dtype)
        return Task.sequence(y.astype(self.dtype), x, self._chances(held, self.dtype))


def _is_key(x: Array | np.ndarray) -> Array | np.ndarray:
    return ((x == 0) | (x == 1)).all(axis=-1) & (x.sum(axis=-1) == 1)


def _check_keys(name: str, x: Array, mask: Array | None) -> None:
    rows, kept = checks.known(x), checks.known(True if mask is None else mask)
    if rows is not None and kept is not None:
        for wrong in rows[kept & ~_is_key(rows)][:1]:
            raise ValueError(
                f"Each row of {name} must be a key, with a single 1 among zeros; got {wrong}. Make "
                "the rows with jax.nn.one_hot."
            )


@functools.partial(jax.jit, static_argnums=2)
def _predict(prior: Recall, given: Prompt, prefixes: bool) -> Categorical:
    prompt = sanitize(given)[0]
    kept, asked = keep(prompt), given.x if prefixes else given.query
    after = jnp.arange(len(asked)) if prefixes else jnp.full(len(asked), len(kept))
    latest = _latest(kept[:, None] & (prompt.x == 1))[after, jnp.argmax(asked, axis=1)]
    chances = prior._chances(prompt.y[latest].astype(int), prompt.dtype)
    logits = jnp.log(jnp.where(latest[:, None] < 0, 1 / prior.symbols, chances))

    bad = kept & ~(_is_key(prompt.x) & is_class(prompt.y, prior.symbols))
    padding = ~keep(given) if prefixes else jnp.zeros(len(asked), bool)
    spoiled = (_latest(bad[:, None])[after, 0] >= 0) | ~(padding | _is_key(asked))
    return blanked(Categorical(logits, Diagnostics(empty=padding, out_of_range=spoiled)), ~spoiled)


def _latest(flags: Bool[Array, "n k"]) -> Int[Array, "n+1 k"]:
    """Before each step and after the last, the latest step at which each flag was set, or −1."""
    steps = jnp.where(flags, jnp.arange(len(flags))[:, None], -1)
    return jax.lax.cummax(jnp.pad(steps, ((1, 0), (0, 0)), constant_values=-1))
