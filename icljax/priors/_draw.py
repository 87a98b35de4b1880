"""Tasks whose context length varies."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from icljax._core import checks, probes
from icljax._core.types import Context, Count
from icljax.priors._base import Drawn, Prior
from icljax.prompt import Task, shortened

_CANDIDATES = 32  # for a padded example


def context_range(context: Context) -> tuple[int, int]:
    """Reads a `context=` argument: one length, or the shortest and the longest."""
    ends = context if isinstance(context, tuple | list) else (context, context)
    if len(ends) == 2:
        shortest, longest = (checks.integer("context", end, 0) for end in ends)
        if shortest <= longest:
            return shortest, longest
    raise ValueError(f"context must be a length or (shortest, longest); got {context}.")


def draw(
    key: PRNGKeyArray,
    prior: Prior,
    context: tuple[int, int],
    queries: int,
    limit: Count | None = None,
    truths: bool = False,
) -> Drawn:
    """One task, padded with zeros to the longest context. Its length is uniform on the range.

    With `truths`, it has a `context_truth` if the prior knows one.
    """
    task_key, length_key = jax.random.split(key)
    shortest, longest = context
    task = (prior._sample if truths else prior.sample)(task_key, longest, queries)
    if shortest == longest and limit is None:
        return task
    if not isinstance(task, Task):
        raise ValueError(
            f"Varying the context needs an icljax.Task to mask, but the prior drew a "
            f"{type(task).__name__}. Give context as one number."
        )
    limit = longest if limit is None else limit
    length = jax.random.randint(length_key, (), jnp.minimum(shortest, limit), limit + 1)
    return shortened(task, length)


def examples(prior: Prior, context: tuple[int, int], queries: int, count: int) -> Drawn:
    """A fixed sample of tasks for checking a prior or a model, as NumPy arrays even under jit."""

    def tasks(prior: Prior) -> Drawn:
        keys = jax.random.split(jax.random.key(0), count)
        return jax.lax.map(lambda key: draw(key, prior, context, queries), keys)

    return probes.run_now(tasks, prior)


def padded_example(prior: Prior, context: tuple[int, int], queries: int) -> Task | None:
    """Of a few tasks, the one whose context is nearest to half padding. None if none is padded."""
    like = jax.eval_shape(lambda: draw(jax.random.key(0), prior, context, queries))
    if not isinstance(like, Task) or like.prompt.mask is None:
        return None
    tasks = examples(prior, context, queries, _CANDIDATES)
    shares = np.asarray(tasks.prompt.mask).mean(axis=1) if like.prompt.y.size else np.zeros(1)
    best = np.abs(shares - 0.5).argmin()
    return jax.tree.map(lambda a: a[best], tasks) if 0 < shares[best] < 1 else None
