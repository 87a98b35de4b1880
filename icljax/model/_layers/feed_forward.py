"""The layers that treat each token alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.pytree import Converted, field, static
from icljax._core.scores import Columns
from icljax._core.types import PyTree
from icljax.model._equations import expression, name_of, term
from icljax.model._layers.base import (
    Layer,
    MapLike,
    Matrix,
    Named,
    check_widths,
    input_map,
    output_map,
)
from icljax.model._maps import Map, Reference, Weight, join, regroup, width
from icljax.model._tokens import Tokens
from icljax.model._view import View


def _reciprocal(hidden: Array) -> Array:
    """0 near 0, so that it and its derivative are always finite."""
    vanishing = jnp.abs(hidden) <= float(jnp.finfo(hidden.dtype).tiny) ** 0.5
    return jnp.where(vanishing, 0, 1 / jnp.where(vanishing, 1, hidden))


def _rsqrt(hidden: Array) -> Array:
    """0 near 0 and below, so that it and its derivative are always finite."""
    vanishing = hidden <= float(jnp.finfo(hidden.dtype).tiny) ** 0.5
    return jnp.where(vanishing, 0, jax.lax.rsqrt(jnp.where(vanishing, 1, hidden)))


def _log(hidden: Array) -> Array:
    """Constant near 0 and below, so that it and its derivative are always finite."""
    return jnp.log(jnp.maximum(hidden, float(jnp.finfo(hidden.dtype).tiny) ** 0.5))


ELEMENTWISE: dict[str, Callable[[Array], Array]] = {
    # Unlike jax.nn.relu, maximum has slope ½ at 0, so relu(a) − relu(−a) keeps slope 1.
    "relu": lambda hidden: jnp.maximum(hidden, 0),
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "exp": jnp.exp,
    "log": _log,
    "reciprocal": _reciprocal,
    "rsqrt": _rsqrt,
    "stop_gradient": jax.lax.stop_gradient,
}


class Skip(Layer, tag="skip"):
    """Adds each token's `source` to its own `output`, beside the attention."""

    source: Converted[MapLike, Map] = field(converter=input_map)
    output: Converted[Map | Reference, Map] = field(converter=output_map)
    keys, _broadcast_fields = "self", ("source",)

    def update(self, tokens: Tokens, memory: None, view: View) -> Columns:
        """The source, as it is."""
        return tokens._groups(self.source)

    def _validate(self) -> None:
        check_widths(source=self.source, output=self.output)

    def _formula(self) -> str:
        return expression(self.source)


def _bias(name: str, bias: PyTree) -> PyTree:
    if isinstance(bias, Map):
        raise ValueError("bias holds numbers, not registers. Add those to hidden.")
    return checks.floats(name, bias) if isinstance(bias, list) else bias


class FeedForward(Layer, tag="feed_forward"):
    """Adds `output`ᵀ·activation(hidden(z) + bias) to each token.

    Attributes:
        hidden: One column per hidden unit.
        output: Where each unit writes.
        activation: "relu", "gelu", "silu", "sigmoid", "softplus", "exp"; "softmax", over the units;
            "log", which is constant below the least number whose square is not 0; "reciprocal",
            which is 0 where the unit's square underflows; "rsqrt", which is 1/√unit, or 0 there and
            below 0; "stop_gradient", the identity with no derivative; or your own function of one
            token's vector of units, which must be finite on every row, the queries' too.
        gate: If given, multiplies each unit after its activation.
        bias: One number per unit.
    """

    hidden: Converted[MapLike, Map] = field(converter=input_map)
    output: Converted[Map | Reference, Map] = field(converter=output_map)
    activation: str | Callable[[Array], Array] = static(default="relu")
    gate: Converted[MapLike | None, Map | None] = field(converter=input_map, default=None)
    bias: Converted[Weight | None, Array | None] = field(converter=_bias, default=None)
    keys, _broadcast_fields = "self", ("hidden", "gate")

    def __post_init__(self) -> None:
        if not callable(self.activation):
            checks.one_of("activation", self.activation, (*ELEMENTWISE, "softmax"))

    def update(self, tokens: Tokens, memory: None, view: View) -> Columns:
        """The hidden units."""
        hidden = tokens._groups(self.hidden)
        if self.bias is not None or self.activation not in ELEMENTWISE:
            hidden = (join(hidden),)
        units = tuple(map(self._activate, hidden))
        if self.gate is None:
            return units
        gates = regroup(tokens._groups(self.gate), tuple(group.shape[1] for group in units))
        return tuple(map(jnp.multiply, units, gates))

    def _activate(self, hidden: Array, axis: int = 1) -> Array:
        """Adds the bias and applies the activation, to units that lie along `axis`."""
        if self.bias is not None:
            hidden = hidden + jnp.expand_dims(jnp.atleast_1d(self.bias), 1 - axis)
        if self.activation == "softmax":
            return jax.nn.softmax(hidden, axis)
        if isinstance(self.activation, str):
            return ELEMENTWISE[self.activation](hidden)
        units = jax.vmap(self.activation, 1 - axis, 0)(hidden)  # so that it cannot cross tokens
        if units.shape[1:] != (count := hidden.shape[axis],):
            raise ValueError(
                f"The activation took {count} units, and gave shape {units.shape[1:]}."
            )
        return jnp.moveaxis(units, 0, 1 - axis).astype(hidden.dtype)

    def _validate(self) -> None:
        check_widths(hidden=self.hidden, gate=self.gate, output=self.output)
        if self.bias is not None and self.bias.shape not in ((), (1,), (n := width(self.hidden),)):
            raise ValueError(f"bias has shape {self.bias.shape}, but there are {n} units.")

    def _label(self) -> tuple[int, str]:
        return width(self.hidden), "gated " * (self.gate is not None) + name_of(self.activation)

    def _formula(self) -> str:
        bias = "" if self.bias is None else f" + {expression(self.bias)}"
        gate = "" if self.gate is None else f"⊙{term(self.gate)}"
        return f"{name_of(self.activation)}({expression(self.hidden)}{bias}){gate}"

    def _arrays(self, matrix: Matrix) -> Named:
        yield "W_in", matrix(self.hidden)
        yield "b_in", None if self.bias is None else jnp.resize(self.bias, (width(self.hidden),))
        yield "W_gate", None if self.gate is None else matrix(self.gate)
        yield "W_out", matrix(self.output).T
