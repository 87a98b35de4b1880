"""Everything about a training step except its weights and its key."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, spread
from icljax._core.pytree import Converted, Pytree, field, static
from icljax._core.types import Context, Count, PyTree
from icljax._evaluate import check, losses, sizes
from icljax._evaluate.losses import Loss
from icljax.model import PRECISIONS, Transformer, function_of, fusing
from icljax.priors import Drawn, Prior, PriorLike, as_prior, draw
from icljax.train._curriculum import Curriculum

if TYPE_CHECKING:
    import optax


class Hardware(TypedDict, total=False):
    """The fields of `Recipe` that say how a step runs on the devices."""

    devices: Sequence[jax.Device] | None
    shard: bool
    micro_batch: int | None
    remat: bool
    bfloat16: bool
    precision: str | None


class Recipe(Pytree):
    """What `step` does. The fields are the arguments of `icljax.pretrain` with the same names.

    Attributes:
        devices: Those that share each batch. The default is all of JAX's. On a CPU that JAX sees
            as one device, `pretrain` shares each batch between its cores.
        shard: Split the weights, their gradients and the optimiser's state over the devices too.
            `init(devices=)` makes a model that is split from the start.
        micro_batch: How many tasks a device takes at once.
        remat: Recompute each block in the backward pass, to save memory.
        bfloat16: Run a standard model's blocks, or a module's matrix products, in bfloat16. The
            weights and the optimiser keep their dtype.
        precision: That of a standard model's or a module's float32 products: "highest", "high" or
            "default". On a GPU, the last two are TF32. The default is the model's own.
    """

    prior: Converted[PriorLike, Prior] = field(converter=lambda _, prior: as_prior(prior))
    optimizer: "optax.GradientTransformation" = static()
    batch_size: int = field(converter=sizes.count, default=32, static=True)
    context: Converted[Context, tuple[int, int]] = field(
        converter=lambda _, context: sizes.context(context), default=64, static=True
    )
    queries: int = field(converter=sizes.count, default=16, static=True)
    loss: Loss | None = static(default=None)
    build: Callable | None = static(default=None)
    curriculum: Curriculum | None = None
    micro_batch: int | None = field(converter=checks.integer, default=None, static=True)
    remat: bool = static(default=False)
    bfloat16: bool = static(default=False)
    devices: Converted[Sequence[jax.Device] | None, tuple[jax.Device, ...]] = static(default=None)
    shard: bool = static(default=False)
    precision: str | None = static(default=None)

    def __post_init__(self) -> None:
        self._set(devices=spread.as_devices(self.devices))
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

    def task(self, key: PRNGKeyArray, step: Count | None = None) -> Drawn:
        """One training task, as drawn at `step`, or after the curriculum has ended."""
        prior, limit = self.prior, None
        if self.curriculum is not None and step is not None:
            prior, limit = self.curriculum._at(step, prior, self.context[1])
        return draw(key, prior, self.context, self.queries, limit, self.loss == "risk")

    def _check(self, params: PyTree, trainable: tuple[bool, ...]) -> None:
        """Tries a few tasks, and refuses a run that would silently learn the wrong thing."""
        shortest, longest = self.context
        if self.curriculum is not None and self.curriculum.context is not None:
            shortest = min(shortest, 1)  # it pads contexts, as a range of lengths does
        tasks = self.prior, (shortest, longest), self.queries
        check(self._model, params, *tasks, {"The loss": self.loss}, trainable)

    def _model(self, params: PyTree) -> PyTree:
        return params if self.build is None else self.build(params)

    def _is_direct(self, params: PyTree) -> bool:
        """Whether only icljax's code sees the model, which may then be rewritten for speed."""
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
        """The loss on one task. With a key, a module's dropout is on."""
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
            # The prompt stays in float32, because data in raw units need its digits. A layer would
            # then promote the weights back to float32, so bfloat16 products are asked for too.
            model, precision = jax.tree.map(_halve, model), "BF16_BF16_F32"
        with jax.default_matmul_precision(precision):
            loss = (jax.checkpoint(self._loss) if self.remat else self._loss)(model, task, key)
        return loss.astype(jnp.float32) if self.bfloat16 else loss


def _halve(leaf: Array) -> Array:
    return leaf.astype(jnp.bfloat16) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf
