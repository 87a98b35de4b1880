"""Measuring something on each of many tasks."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_count, check_memory
from icljax.priors import as_prior, context_range, draw

_MOST_TASKS = 10**8


def task_count(tasks: Any) -> int:
    tasks = checks.integer("tasks", tasks, 2)
    check_count("This measurement", tasks, "tasks", _MOST_TASKS, "Lower tasks.")
    return tasks


def each_task(
    function: Callable, key: PRNGKeyArray, prior: Any, tasks: int, context: Any, queries: int
) -> Any:
    """Stacks the function's results on fresh tasks."""
    checks.key(key)
    prior, tasks = as_prior(prior), task_count(tasks)

    def one(key: PRNGKeyArray) -> Any:
        return function(draw(key, prior, context_range(context), queries))

    results = jax.tree.leaves(jax.eval_shape(one, key))
    size = tasks * sum(math.prod(a.shape) * a.dtype.itemsize for a in results)
    check_memory(f"Measuring {tasks:,} tasks", 3 * size, "Lower tasks or queries.")
    return jax.lax.map(one, jax.random.split(key, tasks))
