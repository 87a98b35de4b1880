"""Blocks, which group layers, and loops, which repeat blocks."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from icljax._core import checks
from icljax._core.numerics import common_float
from icljax._core.pytree import Converted, Pytree, field, static
from icljax._core.types import PyTree
from icljax.model._layers.base import Layer
from icljax.model._maps import Reference, State

Layers: TypeAlias = Layer | Reference | Sequence[Layer | Reference]
Sides: TypeAlias = dict[str, State]  # the registers of the two sides, "context" and "query"


class Norm(Pytree, tag="norm"):
    """Normalises each token's whole stream.

    Attributes:
        scale, bias: One number per column, applied afterwards.
        center: True for layer normalisation, False for RMS normalisation.
    """

    scale: Array | None = None
    bias: Array | None = None
    center: bool = static(default=True)

    def __call__(self, stream: Array, axis: int = 1) -> Array:
        """Normalises a matrix, in which each token's numbers lie along `axis`."""
        z = stream.astype(common_float(stream))
        if self.center:
            z = z - z.mean(axis, keepdims=True)
        z = z * jax.lax.rsqrt(jnp.mean(z**2, axis, keepdims=True) + 1e-5)
        z = z.astype(stream.dtype)
        z = z if self.scale is None else z * jnp.expand_dims(self.scale, 1 - axis)
        return z if self.bias is None else z + jnp.expand_dims(self.bias, 1 - axis)


def _layer(name: str, layer: PyTree) -> PyTree:
    checks.instance(f"A block's {name}", layer, Layer | Reference, "a layer")
    return layer


def _layers(name: str, layers: PyTree) -> tuple:
    layers = layers if isinstance(layers, tuple | list) else [layers]
    return tuple(_layer(name, layer) for layer in layers)


def _norm(name: str, norm: PyTree) -> PyTree:
    checks.instance(f"A block's {name}", norm, Norm | Reference, "a Norm")
    return norm


class Block(Pytree, tag="block"):
    """One unit of depth: attention and skips side by side, and then a feed-forward step.

    Every part is optional, and adds to the residual stream. A `Layer` of your own may stand in any
    of the three places.

    Attributes:
        attention: One `Attention` or several.
        skips: One `Skip` or several.
        feed_forward: Sees the result of the attention and the skips.
        attention_norm: Applied to what the attention and the skips read.
        feed_forward_norm: Applied to what the feed-forward step reads.
    """

    attention: Converted[Layers, tuple[Layer, ...]] = field(converter=_layers, default=())
    skips: Converted[Layers, tuple[Layer, ...]] = field(converter=_layers, default=())
    feed_forward: Converted[Layer | Reference | None, Layer | None] = field(
        converter=_layer, default=None
    )
    attention_norm: Converted[Norm | Reference | None, Norm | None] = field(
        converter=_norm, default=None
    )
    feed_forward_norm: Converted[Norm | Reference | None, Norm | None] = field(
        converter=_norm, default=None
    )

    def _stages(self) -> list[tuple[Norm | None, tuple[Layer, ...]]]:
        """The layers of a stage all read the same tokens, through the stage's norm."""
        last = () if self.feed_forward is None else (self.feed_forward,)
        stages = (self.attention_norm, self.attention + self.skips), (self.feed_forward_norm, last)
        return [(norm, layers) for norm, layers in stages if layers]

    def _layers(self) -> list[Layer]:
        return [layer for _, layers in self._stages() for layer in layers]

    def _broadcast(self) -> "Block":
        """Applies `Layer._broadcast` to each layer. Call it after references are resolved."""
        block = self.replace()  # checks what the references stood for
        return jax.tree.map(
            lambda node: node._broadcast() if isinstance(node, Layer) else node,
            block,
            is_leaf=lambda node: isinstance(node, Layer),
        )


def _body(name: str, body: PyTree) -> PyTree:
    several = isinstance(body, tuple | list)
    for part in body if several else [body]:
        checks.instance("A loop's body", part, Block | Loop | Reference, "blocks or loops")
    return tuple(body) if several else body


class Loop(Pytree, tag="loop"):
    """`length` turns through the same blocks, whose weights are equal except where `PerLayer`.

    It is compiled once, however many turns it has.

    Attributes:
        block: A `Block`, or a list of blocks and loops.
        length: The number of turns.
    """

    block: "Part | Reference | Sequence[Part | Reference]" = field(converter=_body)
    length: int = field(converter=checks.integer, static=True)


Part: TypeAlias = Block | Loop
RunParts: TypeAlias = Callable[[Sequence[Part], Sides], Sides]


class ImplicitLoop(Loop):
    """A loop that is differentiated by what it converges to, and not turn by turn.

    Some iterations reach their answer while the derivative of their steps is still far from the
    answer's, or is lost to rounding. Only `predict` uses the better derivative, and only for a loop
    that is not inside another. Tools that take the loop apart, such as `trace`, see its layers.
    """

    def _differentiable(self, run: RunParts, rows: Sides, kept: Bool[Array, " n"]) -> Sides:
        """The values of `run([self], rows)`, with the derivatives that it should have."""
        raise NotImplementedError
