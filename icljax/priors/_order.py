"""Refusing to shorten the context of a prior whose points come in an order.

A short task is the start of a long one, with the long one's queries. That is a fair draw only if
the points are exchangeable. In a sequence that is not marked as one, it would leave a gap before
the queries.
"""

import numpy as np

from icljax.priors._base import Prior, is_built_in
from icljax.priors._draw import examples
from icljax.prompt import Prompt, Task

_TASKS, _SHUFFLES = 256, 15
_MOST_POINTS, _MOST_COLUMNS = 64, 32  # of each task that are looked at
_SIGNIFICANT = 6.0  # standard errors


def check_order(prior: Prior, context: tuple[int, int], queries: int) -> None:
    """Refuses a range of lengths if a user's sampler draws its context points in an order."""
    shortest, longest = context
    for part in prior._leaves() if shortest < longest else ():
        tasks = None if is_built_in(part) else examples(part, (longest, longest), queries, _TASKS)
        if isinstance(tasks, Task) and not tasks.prompt.ordered and _is_ordered(tasks.prompt):
            raise ValueError(
                "The prior's context points come in an order, as a sequence's do, so a shorter "
                "context cannot be cut from a longer one: its queries would not come next. Return "
                "icljax.Task.sequence(y, x), or give context as one length, with no curriculum "
                "over it. If the order means nothing, shuffle the points."
            )


def _is_ordered(prompts: Prompt) -> bool:
    tables = np.dstack([prompts.x[..., :_MOST_COLUMNS], prompts.y])
    kept = np.isfinite(tables).all(axis=2) & (True if prompts.mask is None else prompts.mask)
    contexts = [t[rows][:_MOST_POINTS].astype(float) for t, rows in zip(tables, kept, strict=True)]
    contexts = [context for context in contexts if len(context) > 2]
    return bool(contexts) and (_has_a_sorted_column(contexts) or _neighbours_are_related(contexts))


def _has_a_sorted_column(contexts: list[np.ndarray]) -> bool:
    """Whether a column only ever rises or falls, as a time does, or labels sorted by class."""
    steps = np.vstack([np.diff(context, axis=0) for context in contexts])
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    return bool(((np.minimum(rises, falls) == 0) & (rises + falls >= _TASKS // 4)).any())


def _neighbours_are_related(contexts: list[np.ndarray]) -> bool:
    """A permutation test of the correlations between each point and the next."""
    rng, scores = np.random.default_rng(0), {}
    for context in contexts:
        centred = context - context[:1]
        centred -= centred.mean(axis=0)
        z = centred / np.where(centred.any(axis=0), centred.std(axis=0), 1)
        orders = np.stack([z, *(rng.permutation(z) for _ in range(_SHUFFLES))])
        lagged = orders[:, :-1].swapaxes(1, 2) @ orders[:, 1:]
        labels = lagged[:, -1, -1]  # tested alone too, or many columns of x could hide them
        # Squares detect a relation whose sign varies between tasks, and plain sums a faint one.
        sizes = np.stack([(lagged**2).sum((1, 2)), labels**2, lagged.trace(0, 1, 2), labels])
        # Tasks with the same inputs have the same chance correlations, so they count once.
        inputs = z[:, :-1] if z[:, :-1].any() else z
        excess = sizes[:, 0] - sizes.mean(axis=1)
        scores[inputs.tobytes()] = excess / (sizes.std(axis=1) + 1e-6)
    return bool((np.abs(sum(scores.values())) > _SIGNIFICANT * len(scores) ** 0.5).any())
