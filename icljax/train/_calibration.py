"""Measuring the scales and the range of a prior's data, which a model from `init` stores."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, compiling
from icljax._core.limits import check_memory
from icljax._core.types import PyTree
from icljax._evaluate import sizes
from icljax.heads import Head
from icljax.model import Embedding, Transformer, check_shapes
from icljax.priors import Drawn, population
from icljax.prompt import Prompt, Task, keep
from icljax.train._batches import Batch
from icljax.train._recipe import Recipe

_SCALE_TASKS = 256
# A range has eight limits. A new task exceeds each with a chance of at most 1 in this number.
_RANGE_TASKS = 2048


def may_be_fresh(model: PyTree) -> bool:
    """Whether it is from `init`, and is not known to have its scales."""
    if not _is_standard(model):
        return False
    return (known := checks.known(model.embedding.calibrated)) is None or not known > 0


def calibrated(key: PRNGKeyArray, model: PyTree, recipe: Recipe, fresh: bool) -> PyTree:
    """Stores the prior's scales, unless the model has some, and widens its range to the prior's."""
    if not _is_standard(model) or not isinstance(task := jax.eval_shape(recipe.task, key), Task):
        return model
    check_shapes(model, task.prompt, "the prior's")
    head = model.head

    @compiling.small
    def measured(key: PRNGKeyArray, embedding: Embedding) -> Embedding:
        if fresh:
            embedding = _with_scales(embedding, _measure(key, recipe, model.dim))
        if isinstance(recipe.prior, Batch):
            return _holding(embedding, head, recipe.prior.tasks.prompt)

        def one(key: PRNGKeyArray) -> Array:
            task = population(recipe.prior).sample(key, recipe.context[1], recipe.queries)
            return embedding._range_of(head, task.prompt)

        return embedding._widened(jax.lax.map(one, jax.random.split(key, _RANGE_TASKS)))

    return model.replace(embedding=measured(key, model.embedding))


def _with_scales(embedding: Embedding, scales: dict[str, Array]) -> Embedding:
    assert embedding.calibrated is not None
    chosen = {
        name: jnp.where(embedding.calibrated > 0, old, new.astype(old.dtype).reshape(old.shape))
        for name, new in scales.items()
        if (old := getattr(embedding, name)) is not None
    }
    return embedding.replace(calibrated=jnp.ones_like(embedding.calibrated), **chosen)


def check_room_to_calibrate(model: PyTree, task: Drawn, recipe: Recipe) -> None:
    """A fresh model's scales are measured on many tasks, which are all in memory twice."""
    if may_be_fresh(model):
        shapes = f"context={recipe.context[1]} and queries={recipe.queries}"
        needed = 2 * _SCALE_TASKS * sizes.nbytes(task)
        check_memory(f"Measuring the prior's scales with {shapes}", needed, "Lower one of them.")


def having_seen(model: PyTree, tasks: PyTree) -> PyTree:
    """Widens a model's range to hold a batch. Unlike a prior, batches cannot be measured ahead."""
    if not _is_standard(model) or not isinstance(tasks, Task):
        return model
    return model.replace(embedding=_holding(model.embedding, model.head, tasks.prompt))


@jax.jit
def _holding(embedding: Embedding, head: Head, prompts: Prompt) -> Embedding:
    return embedding._widened(jax.vmap(lambda prompt: embedding._range_of(head, prompt))(prompts))


def without_ranges(params: PyTree) -> PyTree:
    """Drops the stored ranges, which an optimiser would otherwise decay or count in a norm."""

    def bare(node: PyTree) -> PyTree:
        return node.replace(ranges=None) if isinstance(node, Embedding) else node

    return jax.tree.map(bare, params, is_leaf=lambda node: isinstance(node, Embedding))


def _is_standard(model: PyTree) -> bool:
    return isinstance(model, Transformer) and model.embedding.calibrated is not None


def _measure(key: PRNGKeyArray, recipe: Recipe, dim: int) -> dict[str, Array]:
    def points(key: PRNGKeyArray) -> tuple[Array, Array]:
        task = recipe.task(key)
        x = jnp.vstack([task.prompt.x, task.prompt.query])
        y = jnp.concatenate([task.prompt.y, task.target])
        kept = jnp.append(keep(task.prompt), jnp.ones(len(task.target), bool))
        return jnp.column_stack([x, y]), kept

    values, kept = jax.lax.map(points, jax.random.split(key, _SCALE_TASKS))
    kept = kept[..., None]
    values = jnp.where(kept, values, 0)
    origin = values[:1, -1:]  # measured from a real point, a constant column is exactly constant
    shift = origin[0, 0] + (values - origin).mean(axis=(0, 1), where=kept)
    scale = (values - origin).std(axis=(0, 1), where=kept)
    scale = jnp.where(scale > 0, scale, 1)
    return {
        "x_shift": shift[:dim],
        "x_scale": scale[:dim],
        "y_shift": shift[dim:],
        "y_scale": scale[dim:],
    }
