"""Everything about a training step except its weights and its key."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, spread
from icljax._core.pytree import Pytree, static
from icljax._core.types import Context, Count, PyTree
from icljax._evaluate import losses, sizes
from icljax._evaluate.losses import Loss
from icljax.model import PRECISIONS, Transformer, function_of, fusing
from icljax.priors import Drawn, Prior, PriorLike, as_prior, draw
from icljax.train._curriculum import Curriculum

if TYPE_CHECKING:
    import optax


class Recipe(Pytree):
    """What `step` does. The fields are the arguments of `icljax.pretrain` with the same names."""

    prior: Prior
    optimizer: "optax.GradientTransformation" = static()
    batch_size: int = static(default=32)
    context: tuple[int, int] = static(default=64)
    queries: int = static(default=16)
    loss: Loss | None = static(default=None)
    build: Callable | None = static(default=None)
    curriculum: Curriculum | None = None
    micro_batch: int | None = static(default=None)
    remat: bool = static(default=False)
    bfloat16: bool = static(default=False)
    devices: tuple[jax.Device, ...] = static(default=None)
    shard: bool = static(default=False)
    precision: str | None = static(default=None)

    if TYPE_CHECKING:

        def __init__(
            self,
            prior: PriorLike,
            optimizer: optax.GradientTransformation,
            batch_size: int = 32,
            context: Context = 64,
            queries: int = 16,
            loss: Loss | None = None,
            build: Callable | None = None,
            curriculum: Curriculum | None = None,
            micro_batch: int | None = None,
            remat: bool = False,
            bfloat16: bool = False,
            devices: Sequence[jax.Device] | None = None,
            shard: bool = False,
            precision: str | None = None,
        ): ...

    def __post_init__(self) -> None:
        self._set(
            prior=as_prior(self.prior),
            batch_size=sizes.count("batch_size", self.batch_size),
            context=sizes.context(self.context),
            queries=sizes.count("queries", self.queries),
            devices=spread.as_devices(self.devices),
        )
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise ValueError(
                f"optimizer must be an optax optimiser, such as optax.adam(1e-3); got "
                f"{self.optimizer!r}."
            )
        if self.loss in losses.ONLY_METRICS:
            raise ValueError(
                f"{self.loss!r} has no useful gradient. Train on 'log_loss' or 'brier'."
            )
        if self.loss is not None and not callable(self.loss):
            checks.one_of("loss", self.loss, losses.NAMES)
        if self.curriculum is not None:
            checks.instance("curriculum", self.curriculum, Curriculum, "a train.Curriculum")
        checks.one_of("precision", self.precision, (None, *PRECISIONS))
        if self.micro_batch is not None:
            checks.integer("micro_batch", self.micro_batch)

    def task(self, key: PRNGKeyArray, step: Count | None = None) -> Drawn:
        """One training task, as drawn at `step`, or after the curriculum has ended."""
        prior, limit = self.prior, None
        if self.curriculum is not None and step is not None:
            prior, limit = self.curriculum._at(step, prior, self.context[1])
        return draw(key, prior, self.context, self.queries, limit)

    def _model(self, params: PyTree) -> PyTree:
        return params if self.build is None else self.build(params)

    def _is_direct(self, params: PyTree) -> bool:
        """Whether the weights go straight to the forward pass, unseen by the user's code."""
        return isinstance(params, Transformer) and not self.build and not callable(self.loss)

    def _update(
        self, gradient: PyTree, state: "optax.OptState", params: PyTree, loss: Array
    ) -> "tuple[optax.Updates, optax.OptState]":
        import optax

        def no_line_search(*_: object, **__: object) -> None:
            raise ValueError("An optimiser with a line search needs a fixed batch. Use another.")

        optimizer = optax.with_extra_args_support(self.optimizer)
        extras: dict[str, object] = {"value": loss, "grad": gradient, "value_fn": no_line_search}
        return optimizer.update(gradient, state, params, **extras)

    def _loss(self, model: PyTree, task: Drawn, key: PRNGKeyArray | None = None) -> Array:
        """A key turns on a module's dropout."""
        model = function_of(model, key)
        if callable(self.loss):
            return self.loss(model, task)
        return losses.training_loss(self.loss, model, task, self.prior)

    def _objective(self, params: PyTree, task: Drawn, key: PRNGKeyArray) -> Array:
        """The loss, with the memory and precision that the recipe asks for."""
        model = self._model(params)
        if isinstance(model, Transformer):
            options = {n: v for n in ("remat", "bfloat16", "precision") if (v := getattr(self, n))}
            model = model.replace(**options)
            return self._loss(model if callable(self.loss) else fusing(model), task)
        precision = self.precision or jax.default_matmul_precision.value
        if self.bfloat16:
            # The prompt keeps its digits, which raw units need. Beside it, a layer would promote
            # bfloat16 weights to float32 again, so the products are asked for by name.
            model, precision = jax.tree.map(_halve, model), "BF16_BF16_F32"
        with jax.default_matmul_precision(precision):
            loss = (jax.checkpoint(self._loss) if self.remat else self._loss)(model, task, key)
        return loss.astype(jnp.float32) if self.bfloat16 else loss


def _halve(leaf: Array) -> Array:
    return leaf.astype(jnp.bfloat16) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
