"""The default optimisers."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from icljax._core import checks
from icljax._core.pytree import leaf_name
from icljax._core.types import PyTree, Scalar
from icljax._evaluate import sizes
from icljax.model import Transformer

if TYPE_CHECKING:
    import optax


def muon(
    steps: int, learning_rate: Scalar = 6e-3, weight_decay: Scalar = 0.0
) -> "optax.GradientTransformation":
    """The default for a model from `init`: Muon on the blocks' matrices and Adam on the rest.

    The learning rate warms up over the first 5% of `steps`, then falls to 0 along a cosine.
    """
    import optax

    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)

    def matrices(params: optax.Params) -> PyTree:
        def label(path: tuple, _: object) -> optax.contrib.MuonDimensionNumbers | None:
            parts = leaf_name(path).split(".")
            return matrix if parts[-1] == "matrix" and "blocks" in parts else None

        masked = lambda node: isinstance(node, optax.MaskedNode)  # noqa: E731
        return jax.tree.map_with_path(label, params, is_leaf=masked)

    return optax.contrib.muon(
        schedule(steps, learning_rate),
        weight_decay=weight_decay,
        adam_b2=0.99,
        muon_weight_dimension_numbers=matrices,
    )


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

    def least_sizes(
        params: optax.Params,
    ) -> optax.OptState:  # an array that starts at zero must be able to leave it
        return jax.tree.map(lambda w: jnp.all(w == 0).astype(w.dtype), params)

    def scale_by_size(
        updates: optax.Updates, least: optax.OptState, params: optax.Params = None
    ) -> tuple[optax.Updates, optax.OptState]:
        scales = jax.tree.map(lambda w, a: jnp.maximum(jnp.sqrt(jnp.mean(w**2)), a), params, least)
        return jax.tree.map(jnp.multiply, updates, scales), least

    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.scale_by_adam(b2=0.99),
        optax.GradientTransformation(least_sizes, scale_by_size),
        optax.scale_by_learning_rate(schedule(steps, learning_rate)),
    )


def default(params: PyTree, steps: int) -> "optax.GradientTransformation":
    import optax

    if not isinstance(params, Transformer):
        return optax.adam(schedule(steps, 1e-2), b2=0.99)
    return relative_adam(steps) if params.is_construction else muon(steps)
