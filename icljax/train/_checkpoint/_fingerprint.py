"""Recognising a run, so that a run with other settings or data cannot resume its checkpoints.

A checkpoint stores a fingerprint of its run, in two parts. The settings are the run's numbers and
names. The probes stand in for its functions, which no library can compare: they summarise what the
prior, the loss, the optimiser and the curriculum give on fixed inputs. The names of the settings
and probes, and those inputs, are part of the file format.
"""

import dataclasses
import functools
import textwrap
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from icljax import priors
from icljax._core import compiling, registry, spread
from icljax._core.pytree import Pytree, leaf_name
from icljax._core.types import Json, PyTree
from icljax._evaluate import Plan, map_tasks
from icljax.model import Network, Registers, Transformer, rolling
from icljax.prompt import Task
from icljax.train._batches import IF_FRESH, Batch
from icljax.train._calibration import without_ranges
from icljax.train._recipe import Recipe
from icljax.train._step import State, floats

_FREE = ("remat", "fused", "ranges")  # fields of a model that do not affect what it learns
_TASKS = 16
_COUNTS = np.unique(np.geomspace(1, 1e7, 64).astype(np.int32)) - 1  # where schedules are read
_OTHER_LOSS = "loss, build, or the model's own code or dropout differs"
_REASONS = {  # for the probes that are not losses
    "initial weights": "the initial weights differ",
    "optimizer": "optimizer takes different steps (is its schedule longer or shorter?)",
    "curriculum": "curriculum follows a different schedule",
    "tasks": "prior draws different tasks",
    "batches": f"batch 1 differs ({IF_FRESH})",
}


def fingerprint(
    key: PRNGKeyArray,
    state: State,
    recipe: Recipe,
    steps: int | None,
    runs: tuple[rolling.Repeat, ...],
    fresh: bool,
) -> dict:
    """`steps` is None unless the optimiser is the default. `fresh` batches never repeat."""
    params, rolled = state.params, rolling.roll(state.params, runs)
    with jax.default_matmul_precision("highest"):  # at a lower one, devices round differently
        probes = {"initial weights": _summaries(without_ranges(params))}
        if steps is None:
            probes["optimizer"] = compiling.small(lambda: _updates(recipe, params, runs))()
        if recipe.curriculum and (schedules := recipe.curriculum._schedules()):
            probes["curriculum"] = np.vstack([*map(_stretches, schedules.values())])
        of_tasks, half = _probe_tasks(rolled, recipe, fresh)
    return {
        "settings": dict(_settings(key, state, recipe, steps)),
        "probes": {k: np.asarray(v, np.float64).tolist() for k, v in (probes | of_tasks).items()},
        "machine": f"jax {jax.__version__} on {recipe.devices[0].device_kind}",
        "half precision": half,
    }


def difference(saved: dict, now: dict) -> str | None:
    """Says how two fingerprints differ, in the settings and probes that both have."""
    if changes := changed_settings(saved["settings"], now["settings"]):
        return changes
    for name in (name for name in now["probes"] if name in saved["probes"]):
        old, new = np.array(saved["probes"][name]), np.array(now["probes"][name])
        # In 16 bits a loss depends on the order of its sums, and so on the devices' layout.
        rough = saved["machine"] != now["machine"] or (now["half precision"] and "loss" in name)
        tolerance = (2e-2 if rough else 1e-4) * old[:, :1]  # times the root mean square
        if old.shape != new.shape or (np.abs(old - new) > tolerance).any():
            return _REASONS.get(name, _OTHER_LOSS)
    return None


def changed_settings(before: dict[str, Json], now: dict[str, Json]) -> str:
    """Lists the first few settings that both have with different values, if there are any."""

    def same(old: Json, new: Json) -> bool:
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(map(same, old, new))
        if isinstance(old, float) and isinstance(new, float):
            return abs(old - new) <= 1e-6 * abs(old)
        return old == new

    def short(value: Json) -> str:
        return f"{value:.6g}" if isinstance(value, float) else textwrap.shorten(str(value), 80)

    names = [name for name in before if name in now and not same(before[name], now[name])]
    changes = [f"{name} was {short(before[name])} and is now {short(now[name])}" for name in names]
    return "; ".join(changes[:5]) + ("; and more" if len(changes) > 5 else "")


def _settings(
    key: PRNGKeyArray, state: State, recipe: Recipe, steps: int | None
) -> Iterator[tuple[str, Json]]:
    names = [leaf_name(path) for path, _ in jax.tree.leaves_with_path(state.params)]
    yield "key", jax.random.key_data(key).tolist()
    yield "batch_size", recipe.batch_size
    yield "context", list(recipe.context)
    yield "queries", recipe.queries
    yield "bfloat16", recipe.bfloat16
    yield "precision", recipe.precision
    yield "loss", "function" if callable(recipe.loss) else recipe.loss
    yield "optimizer", "given" if steps is None else "default"
    yield "trainable", [name for name, flag in zip(names, state.trainable, strict=True) if flag]
    if steps is not None:
        yield "steps (the default optimiser's schedule ends there)", steps
    if isinstance(recipe.prior, Batch):
        for name in ("prior", "batch_size", "context", "queries"):
            yield name, "from batches"
    else:
        yield from _described("prior", recipe.prior, values=True)
    yield from _described("curriculum", recipe.curriculum, values=True)
    yield from _described("model", state.params, values=False)
    if recipe.build is not None:
        built = jax.eval_shape(recipe.build, state.params)
        yield from _described("built model", built, values=False)


def _described(name: str, node: PyTree, values: bool) -> Iterator[tuple[str, Json]]:
    """A setting for each node of a tree. Arrays give their shapes, or if small their `values`."""
    children: dict[str, PyTree] = {}
    if isinstance(node, Pytree):
        yield name, _class_name(type(node))
        fields = dataclasses.fields(node)  # type: ignore[arg-type]
        children = {f.name: getattr(node, f.name) for f in fields if f.name not in _FREE}
    elif node is None or isinstance(node, str | int | float):
        yield name, node
    elif isinstance(node, Registers | np.dtype):
        yield name, str(node)
    elif hasattr(node, "shape") and values and node.size <= 64:
        is_key = jnp.issubdtype(node.dtype, jax.dtypes.prng_key)
        yield name, np.asarray(jax.random.key_data(node) if is_key else node).tolist()
    elif hasattr(node, "shape"):
        yield name, f"{node.dtype}{list(node.shape)}"
    elif jax.tree_util.all_leaves([node]):
        yield name, "function"
    else:
        keyed = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        children = {leaf_name(path): child for path, child in keyed}
        yield name, f"{len(children)} parts" if isinstance(node, tuple) else list(children)
    for key, child in children.items():
        yield from _described(f"{name}.{key}", child, values)


def _class_name(kind: type) -> str:
    """A name that stays the same in later releases. Priors without one are told apart by probes."""
    if not registry.is_ours(kind):  # no module, since it may be __main__ in only one attempt
        return "other" if issubclass(kind, priors.Prior) else kind.__name__
    return registry.tag_of(kind) or (kind.__name__ if kind.__name__ in priors.__all__ else "other")


def _probe_tasks(params: PyTree, recipe: Recipe, fresh: bool) -> tuple[dict, bool]:
    """Summaries of some tasks and of their losses, and whether the loss computes in 16 bits."""
    plan = Plan(recipe.devices, recipe.shard, 1, recipe._is_direct(params))
    keys = jax.random.split(jax.random.key(0), _TASKS)

    def loss(params: PyTree, item: tuple, recipe: Recipe) -> Array:
        model = recipe._model(params)
        model = model.replace(precision=None) if isinstance(model, Transformer) else model
        return recipe._loss(model, *item)

    @functools.partial(jax.jit, compiler_options=compiling.options(recipe.devices, small=True))
    def losses(params: PyTree, tasks: PyTree, dropout: Array | None, recipe: Recipe) -> Array:
        return _summary(map_tasks(loss, params, (tasks, dropout), recipe, plan))[None]

    if isinstance(batch := recipe.prior, Batch):
        recipe = recipe.replace(prior=Batch(None))
        tasks = jax.tree.map(lambda a: a[np.arange(_TASKS) % len(a)], batch.tasks)
        found = {} if fresh else {"batches": _summaries(batch.tasks)}
    else:
        tasks = compiling.small(lambda recipe: jax.lax.map(recipe.task, keys))(recipe)
        found = {"tasks": _summaries(_answers(tasks))}
    if not fresh:
        found["loss"] = losses(params, tasks, None, recipe)

    # A layer that starts at zero hides any change before it, so the user's code is tried again at
    # other weights and with dropout on. Made-up batches are the same even if the source is fresh.
    params = params if plan.direct else jax.tree.map(_moved, params)
    tasks = jax.tree.map(_made_up, tasks) if isinstance(batch, Batch) else tasks
    is_module = isinstance(jax.eval_shape(recipe._model, params), Network)
    second = params, tasks, keys if is_module else None, recipe
    found[f"loss on {[leaf.shape[1:] for leaf in jax.tree.leaves(_answers(tasks))]}"] = losses(
        *second
    )
    return found, "f16[" in str(losses.trace(*second).jaxpr)


def _answers(tasks: PyTree) -> PyTree:
    """Without `context_truth`, which only some losses ask for. Their own probes cover it."""
    return tasks.replace(context_truth=None) if isinstance(tasks, Task) else tasks


@compiling.small
def _moved(weights: Array) -> Array:
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        return weights
    size = jnp.where(weights.any(), 0.01 * weights, 0.1 / np.sqrt(max(weights.size, 1)))
    return (weights + size * _wave(weights.shape)).astype(weights.dtype)


@compiling.small
def _made_up(like: Array) -> Array:
    """Fixed numbers from 0 to 1. Every other task has only 0 and 1, which are valid classes too."""
    values = _wave(like.shape) ** 2
    whole = jnp.arange(len(like)).reshape(-1, *[1] * (like.ndim - 1)) % 2 == 0
    values = jnp.where(whole | (not jnp.issubdtype(like.dtype, jnp.floating)), values > 0.1, values)
    return values.astype(like.dtype)


def _updates(recipe: Recipe, params: PyTree, runs: tuple[rolling.Repeat, ...]) -> Array:
    """Summaries of three updates to a tiny copy of the weights, from each step in `_COUNTS`."""

    @functools.cache
    def fill(phase: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        index = jnp.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)
        return jnp.cos(jnp.asarray(phase, dtype) + index**2)

    def pattern(phase: int) -> PyTree:
        def tiny(leaf: Array) -> Array:
            return fill(phase, tuple(min(size, 3) for size in leaf.shape), leaf.dtype)

        return rolling.roll(jax.tree.map(tiny, floats(params)), runs)

    weights, *gradients = map(pattern, range(4))
    update = jax.jit(
        lambda gradient, state: recipe._update(gradient, state, weights, jnp.float32(1))
    )
    order = _order_when_apart(weights, runs)

    def at(count: Array) -> Array:
        def set_counter(leaf: Array) -> Array:
            counter = jnp.shape(leaf) == () and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
            return count.astype(jnp.result_type(leaf)) if counter else leaf

        state, seen = jax.tree.map(set_counter, recipe.optimizer.init(weights)), []
        for gradient, size in zip(gradients, (1e-3, 30.0, 0.1), strict=True):
            updates, state = update(jax.tree.map(lambda g, size=size: size * g, gradient), state)
            flat = [leaf.astype(jnp.float32).ravel() for leaf in jax.tree.leaves(updates)]
            seen.append(_summary(jnp.concatenate(flat)[order]))
        return jnp.stack(seen)

    return jax.lax.map(at, _COUNTS).reshape(-1, 3)


def _order_when_apart(rolled: PyTree, runs: tuple[rolling.Repeat, ...]) -> np.ndarray:
    """Indices that put a rolled tree's numbers in the order of its separate layers."""
    leaves, structure = jax.tree.flatten(rolled)
    ends = np.cumsum([leaf.size for leaf in leaves])
    indices = [
        np.arange(end - a.size, end).reshape(a.shape) for a, end in zip(leaves, ends, strict=True)
    ]
    apart = rolling.unroll(jax.tree.unflatten(structure, indices), runs)
    return np.concatenate([*map(np.ravel, jax.tree.leaves(apart))])


def _stretches(schedule: Callable) -> np.ndarray:
    """A schedule's mean in each of 64 stretches of steps, beside a 1 that sets the tolerance.

    It is read at every step up to 6,000, and then at steps that are 0.016% apart. Values are
    clipped, since a count may grow without limit after it has passed the real one.
    """
    steps = np.geomspace(1, 1e9, 2**17).astype(np.int32) - 1
    values = np.asarray(jax.jit(jax.vmap(schedule))(steps), np.float64)
    means = np.nan_to_num(values).clip(0, 1e5).reshape(64, 2**11, -1).mean(axis=1).ravel()
    return np.column_stack([np.ones_like(means), means])


def _summaries(tree: PyTree) -> Array | np.ndarray:
    return np.array([*map(_summary, jax.tree.leaves(tree))])


def _wave(shape: tuple[int, ...]) -> Array:
    return jnp.cos((spread.flat_index(shape) % 1009).astype(jnp.float32))


@compiling.small
def _summary(array: Array) -> Array:
    """The root mean square, the mean, and a weighted mean that depends on the entries' order."""
    values = jnp.nan_to_num(array.astype(jnp.float32), posinf=0, neginf=0)
    wave, size = _wave(values.shape), max(values.size, 1)
    return jnp.stack(
        [jnp.sqrt(jnp.sum(values**2) / size), values.sum() / size, (wave * values).sum() / size]
    )
