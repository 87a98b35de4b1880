"""Any icljax model as a Flax NNX module. Needs `pip install '.[flax]'` in a clone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from icljax._core.pytree import leaf_name
from icljax._core.types import PyTree
from icljax.model import Transformer, predict
from icljax.train import Trainable, select

__all__ = ["Module"]


class Module(nnx.Module):
    """Holds the weights as NNX variables. `.model` gives them back as an icljax model.

    A model fresh from `init` has not measured the scales of x and y. Here they are fixed at 1, and
    a later `pretrain` leaves them so.

    Args:
        model: A `Transformer`, or a callable pytree such as a `symbols.TokenModel`.
        trainable: Which weights are `nnx.Param`, as in `pretrain`. False makes none of them so.

    >>> from icljax.flax import Module
    >>> layer = Module(icl.construct.least_squares(dim=1, depth=3, step_size=0.5))
    >>> print(layer(icl.Prompt([1, -1], [2, -2], query=[1])).mean, layer.model.depth)
    [1.75] 3
    """

    def __init__(self, model: Transformer | Callable, trainable: Trainable = None):
        if not isinstance(model, Transformer) and not callable(model):
            raise ValueError(f"model must be an icljax model; got {type(model).__name__}.")
        if isinstance(model, Transformer) and (flag := model.embedding.calibrated) is not None:
            model = model.replace(embedding=model.embedding.replace(calibrated=jnp.ones_like(flag)))
        leaves, self._structure = jax.tree.flatten_with_path(model)
        flags = [False] * len(leaves) if trainable is False else select(model, trainable)
        self._names = tuple(leaf_name(path).replace(".", "/") for path, _ in leaves)
        self.weights = nnx.Dict(
            {
                name: (nnx.Param if flag else nnx.Variable)(jnp.asarray(leaf))
                for name, (_, leaf), flag in zip(self._names, leaves, flags, strict=True)
            }
        )

    @property
    def model(self) -> PyTree:
        return jax.tree.unflatten(self._structure, [self.weights[n][...] for n in self._names])

    def __call__(self, prompt: Any) -> Any:  # noqa: ANN401 (the model decides both)
        """The prediction for one prompt, or a token model's logits for one string."""
        model = self.model
        return predict(model, prompt) if isinstance(model, Transformer) else model(prompt)
