"""Sequences of symbols from random Markov chains."""

import math
from collections.abc import Sequence
from typing import ClassVar, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax import reference
from icljax._core import limits
from icljax._core.keys import threefry
from icljax._core.numerics import float_type
from icljax._core.pytree import Converted, static
from icljax._core.types import Scalar
from icljax.distributions import Categorical
from icljax.priors._classes import ClassPrior
from icljax.prompt import Prompt, Task

_MOST_HISTORIES = 2**30  # each is numbered by a 32-bit integer


class Markov(ClassPrior):
    """Each task is a sequence of symbols from a Markov chain of its own.

    In a chain of order k, the next symbol depends on the last k, which are called its history. Each
    history has a row of probabilities, drawn from a Dirichlet distribution. The first k symbols are
    uniform. A task's `truth` is the row from which its target was drawn, so "risk" is the KL from
    the true row. A `Pool` of this prior is a finite set of chains.

    Attributes:
        symbols: The labels are 0 to `symbols` − 1.
        orders: One order, or several, of which each task takes one with equal probability.
        concentration: The Dirichlet's parameter for each symbol. With 1, every row is equally
            likely. Less makes the chains more predictable.
        dtype: Of the tasks.

    >>> prior = icl.priors.Markov(symbols=3, orders=(0, 1, 2))
    >>> task = prior.sample(jax.random.key(0), n=20)
    >>> task.prompt.y.shape, task.truth.shape, prior.posterior(task.prompt).probabilities.shape
    ((20,), (1, 3), (1, 3))
    """

    symbols: int = static(default=2)
    orders: Converted[int | Sequence[int], tuple[int, ...]] = static(default=1)
    concentration: Scalar = 1.0
    dtype: DTypeLike = static(default=None, kw_only=True)
    active_classes: ClassVar[None] = None  # type: ignore[misc]
    dim, _reusable = 0, True

    def __post_init__(self) -> None:
        given = self.symbols, self.orders, self.concentration
        symbols, orders, concentration = reference.checked_chains(*given)
        if symbols ** max(orders) > _MOST_HISTORIES:
            raise ValueError(
                f"With {symbols:,} symbols, the highest order that can be drawn is "
                f"{int(math.log2(_MOST_HISTORIES) / math.log2(symbols))}; got {max(orders)}."
            )
        self._set(symbols=symbols, orders=orders, concentration=concentration)
        self._set(dtype=float_type(self.dtype))

    @property
    def classes(self) -> int:
        return self.symbols

    def posterior(self, prompt: Prompt, prefixes: bool = False) -> Categorical:  # type: ignore[override]
        """The exact posterior of the next symbol, which is `reference.markov`."""
        return reference.markov(
            self.symbols, self.orders, self.concentration, prompt, prefixes=prefixes
        )

    def _components(self, prompt: Prompt, key: PRNGKeyArray | None, samples: int) -> NoReturn:
        raise ValueError(
            "The posterior of a Markov prior cannot be mixed or sampled. For a mixture of orders, "
            "give one prior several, as in Markov(orders=(0, 1, 2))."
        )

    def _observe(self, function_key: PRNGKeyArray, key: PRNGKeyArray, n: int, m: int) -> Task:
        symbols, dtype, histories = self.symbols, self.dtype, self.symbols ** max(self.orders)
        job = f"A sequence of {n:,} steps with {symbols:,} symbols"
        limits.check_memory(job, 4 * n * symbols * jnp.dtype(dtype).itemsize, "Use fewer.")
        order_key, rows_key = jax.random.split(threefry(function_key))
        order = jax.random.choice(order_key, jnp.array(self.orders))
        concentration = jnp.asarray(self.concentration, dtype)

        def row(history: Array) -> Array:
            key = jax.random.fold_in(rows_key, history)
            return jax.nn.log_softmax(jax.random.loggamma(key, concentration, (symbols,), dtype))

        # If there are more rows than steps, each is drawn only when the chain comes to it.
        table = jax.vmap(row)(jnp.arange(histories)) if histories <= n else None
        # A history is a number in base `symbols`, whose last digit is the latest symbol.
        count = symbols**order

        def step(history: Array, each: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            noise, time = each
            logs = row(history) if table is None else table[history]
            logs = jnp.where(time < order, -math.log(symbols), logs)
            symbol = jnp.argmax(logs + noise)
            recent = history % jnp.maximum(count // symbols, 1)
            return (recent * symbols + symbol) % count, (symbol, logs)

        noise = jax.random.gumbel(key, (n + 1, symbols), dtype)
        y, logs = jax.lax.scan(step, jnp.zeros((), int), (noise, jnp.arange(n + 1)))[1]
        return Task.sequence(y.astype(dtype), truth=jnp.exp(logs))
