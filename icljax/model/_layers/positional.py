"""Attention whose scores depend on how far apart two tokens are."""

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import common_float, einsum
from icljax._core.pytree import Converted, field, static
from icljax._core.scores import MAX_SCORES, Columns, exponentials, inverse_total, map_blocks
from icljax.model._layers.attention import Attention, Memory
from icljax.model._layers.base import Matrix, Named, numbers_or_name
from icljax.model._maps import Weight, join, width
from icljax.model._view import View


class RotaryAttention(Attention, tag="attention.rotary"):
    """`Attention` that turns each query and key by angles in proportion to its position.

    In a head of w columns, columns i and i + w/2 form a plane, which turns by
    position·base^(−2i/w). A dot product then depends on the positions only through their
    difference. This is RoPE, from Su et al., "RoFormer" (arXiv 2104.09864). The keys must be
    a row of tokens, so `keys` cannot be "self" or "query".

    Attributes:
        base: The slowest plane takes about 2π times this many tokens to turn once.
    """

    base: float = static(default=10_000.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        in_a_row = "context", "causal", "earlier", "all"
        checks.one_of("With rotary positions, keys", self.keys, in_a_row)

    def _attend(self, q: Array, memory: Memory, own: Columns | None, view: View) -> Columns:
        k = self._turned(memory.k, jnp.arange(len(memory.k)))
        return super()._attend(self._turned(q, view.position), memory._replace(k=k), own, view)

    def _turned(self, rows: Array, position: Array) -> Array:
        first, second = jnp.split(self._cut(rows), 2, axis=2)
        planes, dtype = first.shape[2], common_float(rows)
        rates = self.base ** -(jnp.arange(planes, dtype=dtype) / planes)
        angles = position.astype(dtype)[:, None, None] * rates[None, None]
        cos, sin = jnp.cos(angles).astype(rows.dtype), jnp.sin(angles).astype(rows.dtype)
        turned = [first * cos - second * sin, first * sin + second * cos]
        return jnp.concatenate(turned, axis=2).reshape(rows.shape)

    def _validate(self) -> None:
        super()._validate()
        if (columns := width(self._maps()["key"]) // self.heads) % 2:
            raise ValueError(f"rotary positions turn columns in pairs, but a head has {columns}.")

    def _label(self) -> tuple[int, str]:
        return self.heads, f"rotary {super()._label()[1]}"

    def _formula(self) -> str:
        return f"{super()._formula()}, with rotary positions"


class RelativeAttention(Attention, tag="attention.relative"):
    """Softmax `Attention` that adds a number to each logit, which depends on the key's distance.

    The numbers are learned, as in Raffel et al. (arXiv 1910.10683), or are set by a construction.

    Attributes:
        bias: Has shape (heads, distances). Entry d is for the key d tokens back, and the last entry
            is for any key further back too.
    """

    kind: str = static(default="softmax")
    keys: str = static(default="causal")
    bias: Converted[Weight, Array] = field(converter=numbers_or_name, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("With relative positions, the kind of attention", self.kind, ("softmax",))
        checks.one_of("With relative positions, keys", self.keys, ("causal", "earlier"))

    def _attend(self, q: Array, memory: Memory, own: Columns | None, view: View) -> Columns:
        k, v, index = self._cut(memory.k), self._cut(join(memory.values)), jnp.arange(len(memory.k))
        weight = self._rule().self_weight

        def rows(q: Array, own: Array | None, position: Array, count: Array) -> Array:
            distance = jnp.clip(position[:, None] - index[None], 0, self.bias.shape[1] - 1)
            logits = einsum("jhc,ihc->hji", q, k) + self.bias[:, distance]
            logits = logits.astype(common_float(logits))
            logits = jnp.where((index[None] < count[:, None])[None], logits, -jnp.inf)
            scores = exponentials(logits, weight, axis=2)
            sums = einsum("hji,ihc->hjc", scores.matrix.astype(v.dtype), v)
            if own is not None:
                assert scores.unit is not None
                sums += scores.unit.astype(v.dtype) * own.swapaxes(0, 1)
            sums *= inverse_total(scores, weight, axis=2).astype(v.dtype)
            return jax.lax.collapse(sums.swapaxes(0, 1), 1)

        each = self._cut(q), own and self._cut(join(own)), view.position, view.count
        most = max(1, MAX_SCORES // (self.heads * len(k)))
        return (map_blocks(rows if len(q) <= most else jax.checkpoint(rows), each, most),)

    def _validate(self) -> None:
        super()._validate()
        if self.bias.ndim != 2 or len(self.bias) != self.heads or not self.bias.size:
            raise ValueError(
                f"bias must have a row for each of the {self.heads} head(s), and a column for each "
                f"distance; got shape {self.bias.shape}."
            )

    def _label(self) -> tuple[int, str]:
        return self.heads, "relative softmax"

    def _formula(self) -> str:
        return super()._formula().replace("⟩", "⟩·exp(bias[j − i])")

    def _arrays(self, matrix: Matrix) -> Named:
        yield from super()._arrays(matrix)
        yield "bias", self.bias
