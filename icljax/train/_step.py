"""One step of training, as a pure function."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from icljax._core import checks, hardware, spread
from icljax._core.keys import threefry
from icljax._core.pytree import Pytree, static
from icljax._core.types import PyTree, Scalar
from icljax._evaluate import losses
from icljax.model import gather, transposes, with_transposes
from icljax.train import _trainable
from icljax.train._batches import Batch
from icljax.train._calibration import calibrated, having_seen, may_be_fresh, without_ranges
from icljax.train._gradient import of_slices
from icljax.train._recipe import Recipe
from icljax.train._trainable import Trainable

if TYPE_CHECKING:
    import optax

_DROPOUT = 0x64726F70  # folded into a task's key to make the key for its dropout


class State(Pytree):
    """What training carries from step to step.

    Attributes:
        params: The model, or the argument of the recipe's `build`.
        optimizer: The optimiser's state.
        step: How many steps have been taken.
        trainable: One flag per leaf of `params`.
    """

    params: PyTree
    optimizer: "optax.OptState"
    step: Int[Array, ""]
    trainable: tuple[bool, ...] = static()


class Info(NamedTuple):
    """What a step saw. If `ok` is false, something was not finite and the state is unchanged."""

    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    ok: Bool[Array, ""]


def start(key: PRNGKeyArray, params: PyTree, recipe: Recipe, trainable: Trainable = None) -> State:
    """The state before the first step.

    For a model fresh from `init`, this measures the prior's scales with `key` and stores them. For
    one from `init`, fresh or not, it also widens `embedding.ranges` to hold the prior's prompts.

    Raises:
        ValueError: If padding changes the answer of a network or a loss of yours, or if the context
            varies and the prior's points come in an order.
    """
    state = unchecked_start(key, params, recipe, trainable, may_be_fresh(params))
    recipe._check(params, _trainable.select(params, trainable))
    return state


def unchecked_start(
    key: PRNGKeyArray, params: PyTree, recipe: Recipe, trainable: Trainable, fresh: bool
) -> State:
    """`start` without its trial on a few tasks, which must wait until they are known to fit."""
    checks.key(key)
    chosen = dict(zip(_paths(params), _trainable.select(params, trainable), strict=True))
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)
    if not all(hasattr(leaf, "shape") or np.isscalar(leaf) for leaf in _built(params, recipe)):
        raise ValueError("build must return a pytree of arrays. Make anything else inside loss.")
    params = calibrated(key, params, recipe, fresh)  # a model from an old file gains a leaf here
    flags = tuple(chosen.get(path, False) for path in _paths(params))
    return State(params, recipe.optimizer.init(floats(params)), jnp.zeros((), jnp.int32), flags)


def step(key: PRNGKeyArray, state: State, recipe: Recipe) -> tuple[State, Info]:
    """Draws a batch from `key` and takes one step of the optimiser. Call it under `jax.jit`.

    Task i comes from `fold_in(key, i)`, whatever the devices and the micro-batch. A key of another
    kind than JAX's default, such as `rbg`, is first turned into one of that kind.

    >>> import optax
    >>> recipe = icl.train.Recipe(icl.priors.Linear(dim=2), optax.adam(1e-2), context=8)
    >>> key, model = jax.random.key(0), icl.construct.least_squares(dim=2, depth=2)
    >>> state, step = icl.train.start(key, model, recipe), jax.jit(icl.train.step)
    >>> for i in range(3):
    ...     state, info = step(jax.random.fold_in(key, i), state, recipe)
    >>> print(state.step, info.ok)
    3 True
    """
    import optax

    leaves, structure = jax.tree.flatten(state.params)
    free = {i: leaves[i] for i, flag in enumerate(state.trainable) if flag}

    def merged(some: dict, others: list) -> PyTree:
        return jax.tree.unflatten(structure, [some.get(i, leaf) for i, leaf in enumerate(others)])

    def loss(
        free: dict, item: tuple, frozen: list, copies: list, recipe: Recipe, step: Array
    ) -> Array:
        (key, task), params = item, merged(free, frozen)
        params = gather(params, jax.tree.unflatten(structure, specs), direct) if split else params
        params = with_transposes(params, copies) if copies else params
        task = recipe.task(key, step) if task is None else task
        with hardware.using(columns=on_cpu):
            return recipe._objective(params, task, jax.random.fold_in(key, _DROPOUT))

    tasks, devices, direct = None, recipe.devices, recipe._is_direct(state.params)
    if isinstance(batch := recipe.prior, Batch):  # each device gets only its share of these
        tasks, recipe = batch.tasks, recipe.replace(prior=Batch(None), batch_size=batch.size)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(threefry(key), jnp.arange(recipe.batch_size))
    specs, whole = spread.specs(leaves, devices, recipe.shard), jax.P()
    split, on_cpu = any(map(any, specs)), devices[0].platform == "cpu"
    copies = transposes(state.params) if direct and on_cpu and not split else []
    frozen = [None if i in free else leaf for i, leaf in enumerate(leaves)]
    value, gradient = of_slices(
        loss,
        free,
        (keys, tasks),
        (frozen, copies, recipe, state.step),
        recipe.micro_batch,
        devices,
        ({i: specs[i] for i in free}, (specs, whole, whole, whole)),
    )
    joined = _joined if on_cpu and not split else list
    norm = optax.tree.norm(joined([g.astype(value.dtype) for g in gradient.values()]))
    unit = _loss_unit(state.params, recipe)
    gradient = merged(
        {i: (g / unit).astype(g.dtype) for i, g in gradient.items()},
        [jnp.zeros_like(leaf) for leaf in leaves],
    )
    weights = floats(state.params)
    with hardware.using(devices=devices, shard=recipe.shard):
        updates, optimizer = recipe._update(
            floats(gradient), state.optimizer, weights, value / unit
        )
    stepped = dict(jax.tree.leaves_with_path(optax.apply_updates(weights, updates)))
    moved = {i: stepped[path] for i, path in enumerate(_paths(state.params)) if i in free}
    ok = jnp.isfinite(value) & jnp.isfinite(norm)
    ok &= jnp.stack([jnp.isfinite(leaf).all() for leaf in joined(moved.values())]).all()
    params = having_seen(merged(moved, leaves), tasks)
    after = State(params, optimizer, state.step + 1, state.trainable)
    after = jax.tree.map(lambda new, old: jnp.where(ok, new, old).astype(old.dtype), after, state)
    return after, Info(value, norm, ok)


def floats(tree: PyTree) -> PyTree:
    """The leaves that the optimiser sees, with None in the place of integers and ranges."""
    tree = without_ranges(tree)
    return jax.tree.map(lambda a: a if jnp.issubdtype(a.dtype, jnp.floating) else None, tree)


def _joined(arrays: Iterable[Array]) -> list[Array]:
    """One vector in the place of many arrays. A CPU would compile kernels to reduce each shape."""
    return [jax.lax.optimization_barrier(jnp.concatenate([array.ravel() for array in arrays]))]


def _paths(tree: PyTree) -> list[tuple]:
    return [path for path, _ in jax.tree.leaves_with_path(tree)]


def _built(params: PyTree, recipe: Recipe) -> list:
    """The leaves of the model, traced so that a constructor checks no values."""
    leaves: list = []
    jax.eval_shape(lambda params: leaves.extend(jax.tree.leaves(recipe._model(params))), params)
    return leaves


def _loss_unit(params: PyTree, recipe: Recipe) -> Scalar:
    """The loss's scale. The optimiser sees the loss over this, so the labels' units cancel."""
    if not recipe._is_direct(params):
        return 1.0
    name = recipe.loss or losses.default(params, recipe.prior)
    scale = params.embedding._label_units()[1]
    return (
        jnp.mean(scale**2) if name in losses.SQUARED else jnp.mean(scale) if name == "crps" else 1.0
    )
