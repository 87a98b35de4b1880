"""A record of everything that decides a run's weights, so that a changed run cannot resume.

Settings and pytrees are recorded as they stand. Functions cannot be, so the record holds what
they do to fixed inputs. The keys of the record, and those inputs, are part of the file format.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from icljax import priors
from icljax._core import registry, spread
from icljax._core.paths import absolute
from icljax._core.pytree import Pytree, leaf_name
from icljax._core.types import Json, PyTree
from icljax._evaluate import Plan, map_tasks
from icljax.model import Network, Registers, Transformer, rolling
from icljax.train._batches import Batch
from icljax.train._recipe import Recipe
from icljax.train._step import State, floats

_COUNTS = np.unique(np.geomspace(1, 1e7, 64).astype(np.int32)) - 1  # where schedules are read
# A model's fields that do not decide its weights: how it runs, and which prompts it flags.
_FREE = ("remat", "fused", "ranges")
RANGES = "embedding.ranges"
IF_FRESH = "if the source never repeats itself, pass fresh_batches=True"
_PROBES = {  # in the order in which they are compared, since each depends on those before it
    "initial weights": "the initial weights differ",
    "optimizer": "optimizer takes different steps (is its schedule longer or shorter?)",
    "tasks": "prior draws different tasks",
    "batches": f"batch 1 differs ({IF_FRESH})",
    "loss": "loss, build, or the model's own code gives a different value",
    "dropout": "the model's dropout differs",
}
_TASKS = 16


def fingerprint(
    key: PRNGKeyArray,
    state: State,
    recipe: Recipe,
    steps: int | None,
    runs: tuple[rolling.Run, ...],
    fresh_batches: bool,
) -> dict:
    """`steps` is None unless the default optimiser's schedule depends on it."""
    names = [leaf_name(path) for path, _ in jax.tree.leaves_with_path(state.params)]
    settings = {
        "key": _describe_leaf(key, True),
        "batch_size": recipe.batch_size,
        "context": list(recipe.context),
        "queries": recipe.queries,
        "bfloat16": recipe.bfloat16,
        "precision": recipe.precision,
        "loss": "function" if callable(recipe.loss) else recipe.loss,
        "optimizer": "given" if steps is None else "default",
        "trainable": [name for name, flag in zip(names, state.trainable, strict=True) if flag],
    }
    if steps is not None:
        settings["steps (the default optimiser's schedule ends there)"] = steps
    if isinstance(recipe.prior, Batch):
        settings |= dict.fromkeys(("prior", "batch_size", "context", "queries"), "from batches")
    else:
        _describe("prior", recipe.prior, settings, True)
    _describe("curriculum", recipe.curriculum, settings, True)
    _describe("model", state.params, settings, False)
    if recipe.build is not None:
        _describe("built model", jax.eval_shape(recipe.build, state.params), settings, False)
    leaves = zip(names, jax.tree.leaves(state.params), strict=True)
    weights = [leaf for name, leaf in leaves if not name.endswith(RANGES)]
    with jax.default_matmul_precision("highest"):  # below it, devices round in their own ways
        probes, half = _probe(rolling.roll(state.params, runs), recipe, fresh_batches)
        probes["initial weights"] = _summaries(weights)
        if steps is None:
            probes["optimizer"] = jax.jit(lambda: _updates(recipe, state.params, runs))()
    return {
        "settings": settings,
        "probes": {name: np.asarray(v, np.float64).tolist() for name, v in probes.items()},
        "machine": f"jax {jax.__version__} on {recipe.devices[0].device_kind}",
        "half precision": half,
    }


def name_of(directory: str | os.PathLike, config: dict) -> str:
    """Tells a run's records from others' in a log. It is the same on each attempt."""
    text = json.dumps([os.fspath(absolute(directory)), config["settings"]])
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def differences(saved: dict, now: dict) -> list[str]:
    """Says what changed. A setting that only one side has hangs from one that differs."""
    found = [
        f"{name} was {_short(old)} and is now {_short(now['settings'][name])}"
        for name, old in saved["settings"].items()
        if name in now["settings"] and not _same(old, now["settings"][name])
    ]
    if found:
        return found
    shared = saved["probes"].keys() & now["probes"].keys()
    for kind, text in _PROBES.items():
        # In half precision, the order of a sum shows, and that changes with the devices' layout.
        rounded = now["half precision"] and kind in ("loss", "dropout")
        tolerance = 2e-2 if rounded or saved["machine"] != now["machine"] else 1e-4
        for name in (name for name in shared if name.partition(",")[0] == kind):
            old, new = np.array(saved["probes"][name]), np.array(now["probes"][name])
            # The first number of each row is the size of what the row summarises.
            if old.shape != new.shape or (np.abs(old - new) > tolerance * old[:, :1]).any():
                return [text]
    return []


def listed(changes: list[str]) -> str:
    return "; ".join(changes[:5]) + ("; and more" if len(changes) > 5 else "")


def _probe(params: PyTree, recipe: Recipe, fresh_batches: bool) -> tuple[dict, bool]:
    """Summaries of some tasks and of the loss on them, and whether the loss uses 16-bit floats.

    Each is named by a key of `_PROBES`, with a comma and the case where there are several.
    """
    plan = Plan(recipe.devices, recipe.shard, 1, recipe._is_direct(params))
    keys = jax.random.split(jax.random.key(0), _TASKS)

    def loss(params: PyTree, item: tuple, recipe: Recipe) -> Array:
        model = recipe._model(params)
        model = model.replace(precision=None) if isinstance(model, Transformer) else model
        return recipe._loss(model, *item)

    @jax.jit
    def losses(params: PyTree, tasks: PyTree, keys: Array | None, recipe: Recipe) -> Array:
        return _summary(map_tasks(loss, params, (tasks, keys), recipe, plan))[None]

    found, cases = {}, {}
    if isinstance(recipe.prior, Batch):
        tasks = jax.tree.map(lambda a: a[np.arange(_TASKS) % len(a)], recipe.prior.tasks)
        shapes = [list(leaf.shape[1:]) for leaf in jax.tree.leaves(tasks)]
        cases[f", on made-up tasks of shapes {shapes}"] = jax.tree.map(_made_up, tasks)
        if not fresh_batches:
            found["batches"], cases[""] = _summaries(recipe.prior.tasks), tasks
        recipe = recipe.replace(prior=Batch(None))
    else:
        cases[""] = jax.jit(lambda recipe: jax.lax.map(recipe.task, keys))(recipe)
        found["tasks"] = _summaries(cases[""])
    moved = None if plan.direct else jax.tree.map(_moved, params)
    has_dropout = recipe.build and isinstance(jax.eval_shape(recipe.build, params), Network)
    for case, tasks in cases.items():
        found[f"loss{case}"] = losses(params, tasks, None, recipe)
        if moved is not None:
            found[f"loss, at other weights{case}"] = losses(moved, tasks, None, recipe)
        if has_dropout:
            found[f"dropout{case}"] = losses(moved, tasks, keys, recipe)
    return found, "f16[" in str(losses.trace(params, tasks, None, recipe).jaxpr)


@jax.jit
def _moved(weights: Array) -> Array:
    """Weights near these. A layer that starts at zero would hide every change before it."""
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        return weights
    size = jnp.where(weights.any(), 0.01 * weights, 0.1 / np.sqrt(max(weights.size, 1)))
    return (weights + size * _wave(weights.shape)).astype(weights.dtype)


@jax.jit
def _made_up(like: Array) -> Array:
    """Numbers from 0 to 1. Every other task has only those two, which serve as classes too."""
    values = _wave(like.shape) ** 2
    whole = jnp.arange(len(like)).reshape(-1, *[1] * (like.ndim - 1)) % 2 == 0
    values = jnp.where(whole | (not jnp.issubdtype(like.dtype, jnp.floating)), values > 0.1, values)
    return values.astype(like.dtype)


def _updates(recipe: Recipe, params: PyTree, runs: tuple[rolling.Run, ...]) -> Array:
    """Summaries of three updates to a miniature of the weights, at many points of a schedule."""

    def pattern(phase: int) -> PyTree:
        def fill(leaf: Array) -> Array:
            shape = tuple(min(size, 3) for size in leaf.shape)
            index = jnp.arange(np.prod(shape, dtype=int), dtype=leaf.dtype).reshape(shape)
            return jnp.cos(jnp.asarray(phase, leaf.dtype) + index**2)

        return rolling.roll(jax.tree.map(fill, floats(params)), runs)

    def at(count: Array) -> Array:
        def wound(leaf: Array) -> Array:
            counter = jnp.shape(leaf) == () and jnp.issubdtype(jnp.result_type(leaf), jnp.integer)
            return count.astype(jnp.result_type(leaf)) if counter else leaf

        state, seen = jax.tree.map(wound, recipe.optimizer.init(pattern(0))), []
        for phase, size in enumerate((1e-3, 30.0, 0.1), start=1):
            gradient = jax.tree.map(lambda g, size=size: size * g, pattern(phase))
            updates, state = recipe._update(gradient, state, pattern(0), jnp.float32(1))
            updates = rolling.unroll(updates, runs)
            flat = [leaf.astype(jnp.float32).ravel() for leaf in jax.tree.leaves(updates)]
            seen.append(_summary(jnp.concatenate(flat)))
        return jnp.stack(seen)

    return jax.lax.map(at, _COUNTS).reshape(-1, 3)


def _summaries(tree: PyTree) -> ArrayLike:
    return np.array([*map(_summary, jax.tree.leaves(tree))])


def _wave(shape: tuple[int, ...]) -> Array:
    return jnp.cos((spread.flat_index(shape) % 1009).astype(jnp.float32))


@jax.jit
def _summary(array: Array) -> Array:
    """The root mean square, the mean, and a projection that depends on the order."""
    values = jnp.nan_to_num(array.astype(jnp.float32), posinf=0, neginf=0)
    wave, size = _wave(values.shape), max(values.size, 1)
    return jnp.stack(
        [jnp.sqrt(jnp.sum(values**2) / size), values.sum() / size, (wave * values).sum() / size]
    )


def _describe(name: str, node: object, into: dict, values: bool) -> None:
    children: Sequence[tuple[str, object]] = ()
    if isinstance(node, Pytree):
        into[name] = _type_name(type(node))
        fields = dataclasses.fields(node)  # type: ignore[arg-type]
        children = [(f.name, getattr(node, f.name)) for f in fields if f.name not in _FREE]
    elif node is None or isinstance(node, str | int | float):
        into[name] = node
    elif isinstance(node, Registers | np.dtype):
        into[name] = str(node)
    elif hasattr(node, "shape"):
        into[name] = _describe_leaf(node, values)
    elif jax.tree_util.all_leaves([node]):
        into[name] = "function"
    else:
        keyed = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        children = [(leaf_name(path), child) for path, child in keyed]
        into[name] = (
            f"{len(children)} parts" if isinstance(node, tuple) else [k for k, _ in children]
        )
    for key, child in children:
        _describe(f"{name}.{key}", child, into, values)


def _type_name(kind: type) -> str:
    """A name that a later release will give it too. The probes tell private priors apart."""
    if not registry.is_ours(kind):  # the user's module may be __main__ in one attempt alone
        return "other" if issubclass(kind, priors.Prior) else kind.__name__
    return registry.tag_of(kind) or (kind.__name__ if kind.__name__ in priors.__all__ else "other")


def _describe_leaf(leaf: PyTree, values: bool) -> Json:
    if not values or leaf.size > 64:
        return f"{leaf.dtype}{list(leaf.shape)}"
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf).tolist()


def _same(old: Json, new: Json) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return abs(old - new) <= 1e-6 * abs(old)
    return old == new


def _short(value: Json) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 80 else text[:77] + "..."
