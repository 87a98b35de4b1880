"""The default optimisers."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.pytree import leaf_name
from icljax._core.types import PyTree, Scalar
from icljax._evaluate import sizes
from icljax.model import Transformer, rolling
from icljax.train import _muon

if TYPE_CHECKING:
    import optax

_LAYERWISE: weakref.WeakSet[Callable] = weakref.WeakSet()


def muon(
    steps: int, learning_rate: Scalar = 6e-3, weight_decay: Scalar = 0.0
) -> "optax.GradientTransformation":
    """The default for a model from `init`: Muon on the blocks' matrices and Adam on the rest.

    The learning rate warms up over the first 5% of `steps`, then falls to 0 along a cosine.
    """
    import optax

    def label(path: tuple, _: object) -> str:
        parts = leaf_name(path).split(".")
        return "muon" if parts[-1] == "matrix" and "blocks" in parts else "adam"

    rate = schedule(steps, learning_rate)
    matrices = optax.chain(
        _muon.momentum(),
        optax.stateless(_muon.orthogonalised),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )
    rest = optax.adamw(rate, b2=0.99, weight_decay=0.0, nesterov=True)
    labels = functools.partial(jax.tree.map_with_path, label)
    return layerwise(optax.partition({"muon": matrices, "adam": rest}, labels))


def schedule(steps: int, learning_rate: Scalar) -> "optax.Schedule":
    import optax

    warm_up = sizes.count("steps", steps, 0) // 20
    checks.positive("learning_rate", learning_rate)
    shape = optax.warmup_cosine_decay_schedule(1 / (warm_up + 1), 1, warm_up, max(steps, 1))
    return lambda count: learning_rate * shape(count)


def relative_adam(steps: int, learning_rate: Scalar = 3e-3) -> "optax.GradientTransformation":
    """The default for a construction: Adam, with each array's step in proportion to its size.

    A construction's weights span many orders of magnitude. A gradient is clipped to norm 1, since
    one task on which the solver diverges would swamp the rest. The schedule is that of `muon`.
    """
    import optax

    def axes(path: tuple, weight: Array) -> tuple[int, ...]:
        return tuple(range(rolling.is_rolled(path), weight.ndim))

    def least_sizes(params: optax.Params) -> optax.OptState:
        """An array that starts at zero counts as having size 1, or it could never move."""
        return jax.tree.map_with_path(lambda p, w: (w == 0).all(axes(p, w)).astype(w.dtype), params)

    def scaled(path: tuple, update: Array, weight: Array, least: Array) -> Array:
        weight = jnp.where(weight < -1e29, 0, weight)  # it stands for log 0, and has no size
        size = jnp.maximum(jnp.sqrt(jnp.mean(weight**2, axes(path, weight))), least)
        return update * jnp.expand_dims(size, axes(path, weight))

    def scale_by_size(
        updates: optax.Updates, least: optax.OptState, params: optax.Params = None
    ) -> tuple[optax.Updates, optax.OptState]:
        return jax.tree.map_with_path(scaled, updates, params, least), least

    chain = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(b2=0.99),
        optax.GradientTransformation(least_sizes, scale_by_size),
        optax.scale_by_learning_rate(schedule(steps, learning_rate)),
    )
    return layerwise(chain)


def layerwise(optimizer: "optax.GradientTransformation") -> "optax.GradientTransformation":
    """Marks an optimiser whose steps do not change when a model's layers are stacked in a loop."""
    _LAYERWISE.add(optimizer.update)
    return optimizer


def is_layerwise(optimizer: "optax.GradientTransformation") -> bool:
    return optimizer.update in _LAYERWISE


def default(params: PyTree, steps: int) -> "optax.GradientTransformation":
    import optax

    if not isinstance(params, Transformer):
        return optax.adam(schedule(steps, 1e-2), b2=0.99)
    if params._is_construction:
        return relative_adam(steps)
    if params.constructed is False and params.embedding.calibrated is not None:
        # A planted model has no norms, and one task's huge gradient would swamp the momentum.
        return layerwise(optax.chain(optax.clip_by_global_norm(1.0), muon(steps)))
    return muon(steps)
