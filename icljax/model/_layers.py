"""The parts of a block. They hold weights; the forward passes say what is done with them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import common_float
from icljax._core.pytree import Pytree, static
from icljax._core.scores import KINDS, Columns, Rule, attend
from icljax.model import _own_attention
from icljax.model._maps import Map, join

KEYS = ("context", "query", "causal", "all")
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    # Unlike jax.nn.relu, maximum has slope ½ at 0, so relu(a) − relu(−a) keeps slope 1.
    "relu": lambda hidden: jnp.maximum(hidden, 0),
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
}


class Attention(Pytree):
    """Adds `output`ᵀ·(Σᵢ κᵢⱼ·value(zᵢ) + self_value(zⱼ))/Dⱼ to each token j.

    Attributes:
        query, key: The maps whose results are scored against each other.
        value: What is collected from each key.
        output: Where the result is written.
        kind: The name of a function in `icljax.attention`, or your own function
            `f(q, k, v, mask=mask)` for one head, where `mask` has shape (m, n). Row j of q is
            the token at position j, and every query is at position n. Rows must not be mixed.
        keys: Which tokens are keys: the "context", the "query" alone, "all", or "causal",
            where a context point sees itself and those before it and a query sees them all.
            Padding is never a key.
        heads: Into how many heads the columns of each map are cut.
        kernel: The score, for the kinds "kernel" and "normalized".
        self_value: What a token adds to its own sum.
        self_weight: What it adds to its own denominator, for "normalized" and "softmax".
        mean: Divide by the number of keys, for "linear" and "kernel".
    """

    query: Any
    key: Any
    value: Any
    output: Any
    kind: str | Callable = static(default="linear")
    keys: str = static(default="context")
    heads: int = static(default=1)
    kernel: Any = None
    self_value: Any = None
    self_weight: Any = None
    mean: bool = static(default=False)

    def __post_init__(self) -> None:
        if not callable(self.kind):
            checks.one_of("The kind of attention", self.kind, KINDS)
        checks.one_of("keys", self.keys, KEYS)
        checks.integer("heads", self.heads)
        for name, given, kinds in (
            ("kernel", self.kernel is not None, ("kernel", "normalized")),
            ("self_weight", self.self_weight is not None, ("normalized", "softmax")),
            ("self_value", self.self_value is not None, KINDS),
            ("mean", self.mean, ("linear", "kernel")),
        ):
            if given and self.kind not in kinds:
                raise ValueError(
                    f"{name} belongs to attention of kinds {kinds}, not {self.kind!r}."
                )
        if self.kernel is None and self.kind in ("kernel", "normalized"):
            raise ValueError(f"Attention of kind {self.kind!r} needs a kernel.")

    def _rule(self) -> Rule:
        return Rule(str(self.kind), self.kernel, self.self_weight, self.mean)

    def _attend(
        self,
        q: Array,
        k: Array,
        values: Columns,
        own: Columns | None,
        mask: Array | None,
        causal: bool,
        position: int | None = None,
    ) -> Columns:
        """All heads, given the results of the maps. Rows that are queries have a `position`."""

        def head(q: Array, k: Array, values: Columns, own: Columns | None) -> Columns:
            if callable(self.kind):
                visible = jnp.broadcast_to(True if mask is None else mask, (len(q), len(k)))
                visible = jnp.tril(visible) if causal else visible
                return (_own_attention.attend(self.kind, q, k, join(values), visible, position),)
            return attend(self._rule(), q, k, values, own, mask, causal)

        if self.heads == 1:
            return head(q, k, values, own)
        arguments = (q, k, (join(values),), None if own is None else (join(own),))
        cut = jax.tree.map(lambda a: a.reshape(len(a), self.heads, -1), arguments)
        (out,) = jax.vmap(head, in_axes=1, out_axes=1)(*cut)
        return (out.reshape(len(q), -1),)


class Skip(Pytree):
    """Adds each token's `source` to its own `output`, beside the attention."""

    source: Map
    output: Map


class FeedForward(Pytree):
    """Adds `output`ᵀ·activation(hidden(z) + bias) to each token.

    Attributes:
        hidden: One column per hidden unit.
        output: Where each unit writes.
        activation: "relu", "gelu" or "silu".
        gate: If given, multiplies each unit after its activation.
        bias: One number per unit.
    """

    hidden: Map
    output: Map
    activation: str = static(default="relu")
    gate: Map | None = None
    bias: Any = None

    def __post_init__(self) -> None:
        checks.one_of("activation", self.activation, ACTIVATIONS)

    def _activate(self, hidden: Array, gate: Array | None, axis: int = 1) -> Array:
        """`axis` is the one along which the units lie."""
        if self.bias is not None:
            hidden = hidden + jnp.expand_dims(self.bias, 1 - axis)
        units = ACTIVATIONS[self.activation](hidden)
        return units if gate is None else units * gate


class Norm(Pytree):
    """Normalises each token's whole stream.

    Attributes:
        scale, bias: One number per column, applied afterwards.
        center: True for layer normalisation, False for RMS normalisation.
    """

    scale: Any = None
    bias: Any = None
    center: bool = static(default=True)

    def _apply(self, stream: Array, axis: int = 1) -> Array:
        z = stream.astype(common_float(stream))
        if self.center:
            z = z - z.mean(axis, keepdims=True)
        z = z * jax.lax.rsqrt(jnp.mean(z**2, axis, keepdims=True) + 1e-5)
        z = z.astype(stream.dtype)
        z = z if self.scale is None else z * jnp.expand_dims(self.scale, 1 - axis)
        return z if self.bias is None else z + jnp.expand_dims(self.bias, 1 - axis)


class Block(Pytree):
    """One layer: attention and skips side by side, then a feed-forward step.

    Every part is optional, and adds to the residual stream.

    Attributes:
        attention: One `Attention` or several.
        skips: One `Skip` or several.
        feed_forward: Sees the result of the attention and the skips.
        attention_norm: Applied to what the attention and the skips read.
        feed_forward_norm: Applied to what the feed-forward step reads.
    """

    attention: Any = ()
    skips: Any = ()
    feed_forward: FeedForward | None = None
    attention_norm: Norm | None = None
    feed_forward_norm: Norm | None = None

    def __post_init__(self) -> None:
        for name in ("attention", "skips"):
            parts = getattr(self, name)
            self._set(**{name: tuple(parts) if isinstance(parts, tuple | list) else (parts,)})


class Loop(Pytree):
    """`length` layers with one structure, whose weights are equal except where `PerLayer`."""

    block: Any
    length: int = static()

    def __post_init__(self) -> None:
        checks.integer("length", self.length)
