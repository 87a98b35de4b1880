"""Measuring something on each of many tasks."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_count, check_memory
from icljax._core.types import Context, PyTree
from icljax.distributions import Prediction
from icljax.model import Transformer, check_padding
from icljax.priors import PriorLike, as_prior, check_order, context_range, draw, padded_example
from icljax.prompt import Prompt

# A model, or a function from a prompt to a prediction or to means.
Estimator: TypeAlias = Transformer | Callable[[Prompt], Prediction | ArrayLike]

_MOST_TASKS = 10**8


def task_count(tasks: int) -> int:
    tasks = checks.integer("tasks", tasks, 2)
    check_count("This measurement", tasks, "tasks", _MOST_TASKS, "Lower tasks.")
    return tasks


def each_task(
    function: Callable,
    key: PRNGKeyArray,
    prior: PriorLike,
    tasks: int,
    context: Context,
    queries: int,
) -> PyTree:
    """Draws fresh tasks, and stacks the function's result on each."""
    checks.key(key)
    prior, tasks = as_prior(prior), task_count(tasks)
    context = context_range(context)

    def one(key: PRNGKeyArray) -> PyTree:
        return function(draw(key, prior, context, queries))

    results = jax.tree.leaves(jax.eval_shape(one, key))
    size = tasks * sum(math.prod(a.shape) * a.dtype.itemsize for a in results)
    check_memory(f"Measuring {tasks:,} tasks", 3 * size, "Lower tasks or queries.")
    check_order(prior, context, queries)
    if (task := padded_example(prior, context, queries)) is not None:
        check_padding(
            "A function's result", lambda t, p: function(t.replace(prompt=p)), task, task.prompt
        )
    return jax.lax.map(one, jax.random.split(key, tasks))
