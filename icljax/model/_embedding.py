"""From a prompt to the first residual stream."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from icljax import _checks
from icljax._numerics import divide, matmul
from icljax._pytree import Pytree, static
from icljax.model._maps import State
from icljax.model._registers import Registers
from icljax.prompt import Prompt, keep


class Embedding(Pytree):
    """Makes a token of each point.

    A token's features are `x`, `y` (0 on a query), `one`, `is_query` and `square` (|x|²). Each
    goes to the register of its name, if there is one; all other registers start at zero.

    Attributes:
        dim: The dimension of x.
        center: Subtract the context's mean from x. Nothing else passes between tokens.
        x_shift, x_scale: x becomes (x − x_shift)/x_scale.
        y_shift, y_scale: The same for y. The head undoes it.
        calibrated: 0 while the shifts and scales are placeholders, which training replaces.
        frequencies: A (dim, f) matrix. The sines and cosines of x times it join the features.
        projection: If given, the stream is (x, y, one, is_query, sines, cosines) times this
            matrix, whatever the registers' names.
    """

    dim: int = static()
    center: bool = static(default=False)
    x_shift: Any = None
    x_scale: Any = None
    y_shift: Any = None
    y_scale: Any = None
    calibrated: Any = None
    frequencies: Any = None
    projection: Any = None

    def __post_init__(self) -> None:
        self._set(dim=_checks.integer("dim", self.dim))
        if self.frequencies is not None and self.projection is None:
            raise ValueError("Fourier features reach the stream only through a projection.")

    def _label_units(self) -> tuple[Any, Any]:
        return (
            0.0 if self.y_shift is None else self.y_shift,
            1.0 if self.y_scale is None else self.y_scale,
        )

    def _origin(self, prompt: Prompt) -> Array | None:
        """What is subtracted from x."""
        if not self.center:
            return None if self.x_shift is None else jnp.broadcast_to(self.x_shift, (1, self.dim))
        kept = keep(prompt)[:, None]
        total = jnp.where(kept, prompt.x, 0).sum(axis=0, keepdims=True)
        return divide(total, kept.sum().astype(prompt.dtype))

    def _tokens(
        self, registers: Registers, x: Array, y: Array | None, origin: Array | None
    ) -> State:
        """Embeds context points, or queries if `y` is None."""
        x = x if origin is None else x - origin
        x = x if self.x_scale is None else x / jnp.broadcast_to(self.x_scale, (1, self.dim))
        shift, scale = self._label_units()
        zero = jnp.zeros_like(x, shape=(len(x), 1))
        features = {
            "x": x,
            "y": zero if y is None else (y[:, None] - shift) / scale,
            "one": zero + 1,
            "is_query": zero + (1 if y is None else 0),
        }
        if self.projection is not None:
            columns = list(features.values())
            if self.frequencies is not None:
                angles = matmul(x, self.frequencies)
                columns += [jnp.sin(angles), jnp.cos(angles)]
            return registers._split(matmul(jnp.hstack(columns), self.projection))
        features["square"] = jnp.sum(x**2, axis=1, keepdims=True)
        state = registers._split(jnp.zeros_like(x, shape=(len(x), registers.width)))
        for name in features.keys() & state.keys():
            if state[name].shape != features[name].shape:
                raise ValueError(f"Register {name!r} must have width {features[name].shape[1]}.")
            state[name] = features[name]
        return state
