"""Attention: each token collects the values of others, weighted by scores."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks, fused, hardware, limits
from icljax._core.pytree import Converted, field, leaf_name, static
from icljax._core.scores import KINDS, Columns, Rule, attend
from icljax._core.types import PyTree
from icljax.attention import check_normalizable
from icljax.kernels import Kernel
from icljax.model._equations import expression, grouped, name_of, term
from icljax.model._layers.base import (
    KEYS,
    Layer,
    MapLike,
    Matrix,
    Named,
    by_head,
    check_heads,
    check_widths,
    input_map,
    kernel_or_name,
    output_map,
)
from icljax.model._maps import Map, Reference, Weight, join, regroup
from icljax.model._tokens import Tokens
from icljax.model._view import View

_SUMS = dict(zip(KEYS, ("Σᵢ", "Σᵢ≤ⱼ", "Σᵢ<ⱼ", "Σᵢ₌ⱼ", "Σᵢ₌query", "Σᵢ∈all"), strict=True))


class Memory(NamedTuple):
    k: Array
    values: Columns


def _self_weight(name: str, weight: PyTree) -> PyTree:
    if isinstance(weight, Map):
        raise ValueError(
            "self_weight is one number for all tokens, not a register. To divide by a "
            "register, use a feed-forward step with activation='reciprocal'."
        )
    return weight


class Attention(Layer, tag="attention"):
    """Adds `output`ᵀ·(Σᵢ κᵢⱼ·value(zᵢ) + self_value(zⱼ))/Dⱼ to each token j.

    The kind of attention sets the score κ and the denominator D: see `icljax.attention`. Here and
    in the other layers, a value of one column is repeated to the width of the output.

    Attributes:
        query, key: The maps whose results are scored against each other.
        value: What is collected from each key.
        output: Where the result is written.
        kind: The name of a function in `icljax.attention`, or your own function
            `f(q, k, v, mask=mask)` for one head, where `mask` has shape (m, n). It must treat each
            row of q alone, and count keys by the mask, since the shapes include padding. If it
            has a parameter `positions`, it gets those of the rows of q. Key i is at position i.
        keys: Which tokens are keys, as in `Layer`. Padding is never a key.
        heads: Into how many heads the columns of each map are cut.
        kernel: The score, for the kinds "kernel" and "normalized".
        self_value: What a token adds to its own sum.
        self_weight: What it adds to its own denominator, for "normalized" and "softmax".
        mean: Divide by the number of keys, for "linear" and "kernel".
        stacked: Each head has a kernel of its own: the leaves of `kernel` have an axis in front.
    """

    query: Converted[MapLike, Map] = field(converter=input_map)
    key: Converted[MapLike, Map] = field(converter=input_map)
    value: Converted[MapLike, Map] = field(converter=input_map)
    output: Converted[Map | Reference, Map] = field(converter=output_map)
    kind: str | Callable = static(default="linear")
    keys: str = static(default="context")
    heads: int = field(converter=checks.integer, default=1, static=True)
    kernel: Converted[Kernel | Reference | None, Kernel | None] = field(
        converter=kernel_or_name, default=None
    )
    self_value: Converted[MapLike | None, Map | None] = field(converter=input_map, default=None)
    self_weight: Converted[Weight | None, Array | None] = field(
        converter=_self_weight, default=None
    )
    mean: bool = static(default=False)
    stacked: bool = static(default=False)
    _by_row, _broadcast_fields = True, ("value", "self_value")

    def __post_init__(self) -> None:
        checks.one_of("keys", self.keys, KEYS)
        if not callable(self.kind):
            checks.one_of("The kind of attention", self.kind, KINDS)
        elif self.keys == "self":
            raise ValueError(
                "keys='self' needs a built-in kind. Use a feed-forward step for yours."
            )
        for name, given, kinds in (
            ("kernel", self.kernel is not None, ("kernel", "normalized")),
            ("stacked", self.stacked, ("kernel", "normalized")),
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

    def remember(self, tokens: Tokens) -> Memory:
        """The keys and the values."""
        return Memory(tokens.read(self.key), tokens._groups(self.value))

    def update(self, tokens: Tokens, memory: Memory, view: View) -> Columns:
        """The heads' results, side by side."""
        memory = self.remember(tokens) if self.keys == "self" else memory
        return self._attend(self._queries(tokens), memory, self._own(tokens, memory), view)

    def attention_weights(self, tokens: Tokens, memory: Memory, view: View) -> Array:
        """The weights κᵢⱼ/Dⱼ. They are what it would collect if value i were 1 in column i."""
        (m, n), q = view.shape, self._queries(tokens)
        if self.keys == "self":
            memory = Memory(tokens.read(self.key), (jnp.ones((m, self.heads), q.dtype),))
        else:
            memory = Memory(memory.k, (jnp.tile(jnp.eye(n, dtype=q.dtype), (1, self.heads)),))
        return self._cut(join(self._attend(q, memory, None, view))).swapaxes(0, 1)

    def _queries(self, tokens: Tokens) -> Array:
        return tokens.read(self.query)

    def _own(self, tokens: Tokens, memory: Memory) -> Columns | None:
        """The self value, in the same groups of columns as the values."""
        widths = tuple(columns.shape[1] for columns in memory.values)
        return None if self.self_value is None else regroup(tokens._groups(self.self_value), widths)

    def _rule(self) -> Rule:
        return Rule(str(self.kind), self.kernel, self.self_weight, self.mean)

    def _cut(self, columns: Array) -> Array:
        """From (tokens, columns) to (tokens, heads, columns of a head)."""
        return columns.reshape(len(columns), self.heads, columns.shape[1] // self.heads)

    def _attend(self, q: Array, memory: Memory, own: Columns | None, view: View) -> Columns:
        """All the heads, given the results of the maps."""
        if callable(self.kind):
            return self._each_head(functools.partial(self._call, view), q, memory, own)
        if self.keys == "self":  # each token is a sequence of one
            rows = jax.tree.map(lambda a: a[:, None], (q, memory, own))
            alone = jax.vmap(functools.partial(self._built_in, None, False))
            return tuple(columns[:, 0] for columns in alone(*rows))
        real = view._real
        if view.lag is not None and view.start is not None:
            return self._built_in(real, True, q, memory, own, view.start - view.lag)
        if view.lag:  # with the memory moved down a row, causal attention hides a token's own key
            real = jnp.ones(len(memory.k), bool) if real is None else real
            memory, real = jax.tree.map(_moved_down, (memory, real))
        return self._built_in(real, view.lag is not None, q, memory, own)

    def _built_in(
        self,
        real: Array | None,
        causal: bool,
        q: Array,
        memory: Memory,
        own: Columns | None,
        offset: Array | int | None = None,
    ) -> Columns:
        if self.kind == "softmax" and own is None and offset is None and hardware.setting().kernel:
            cut = self._cut(q), self._cut(memory.k), self._cut(join(memory.values))
            if fused.applies(*cut, self.self_weight is not None, causal and real is not None):
                return (jax.lax.collapse(fused.attention(*cut, real, causal, self.self_weight), 1),)

        def head(kernel: Kernel | None, q: Array, memory: Memory, own: Columns | None) -> Columns:
            rule = self._rule()._replace(kernel=kernel)
            return attend(rule, q, *memory, own, real, causal, self.heads, offset)

        return self._each_head(head, q, memory, own)

    def _call(self, view: View, _: None, q: Array, memory: Memory, own: None) -> Columns:
        """One head of a user's function."""
        assert callable(self.kind)
        (m, n), k, v = view.shape, memory.k, join(memory.values)
        job = f"An attention function of {m:,} tokens and {n:,} keys"
        limits.check_memory(job, m * n * q.dtype.itemsize, "The built-in kinds need less.")
        wanted = "positions" in inspect.signature(self.kind).parameters
        out = self.kind(q, k, v, mask=view.mask, **{"positions": view.position} if wanted else {})
        if jnp.shape(out) != (m, v.shape[1]):
            raise ValueError(
                f"The attention function returned shape {jnp.shape(out)} for q, k and v of shapes "
                f"{q.shape}, {k.shape} and {v.shape}; expected {m, v.shape[1]}."
            )
        return (out.astype(q.dtype),)

    def _each_head(self, head: Callable, q: Array, memory: Memory, own: Columns | None) -> Columns:
        """Runs `head(kernel, q, memory, own)` on each head's share of the columns."""
        if self.heads == 1 and not self.stacked:
            return head(self.kernel, q, memory, own)
        whole = q, Memory(memory.k, (join(memory.values),)), own and (join(own),)
        axes = (0 if self.stacked else None, 1, 1, 1)
        (out,) = jax.vmap(head, axes, out_axes=1)(self.kernel, *jax.tree.map(self._cut, whole))
        return (jax.lax.collapse(out, 1),)

    @property
    def _has_users_code(self) -> bool:
        return callable(self.kind) or super()._has_users_code

    def _reads(self) -> tuple[list[Map], list[Map]]:
        if self.keys == "self":
            return super()._reads()
        return [self.query, *filter(None, [self.self_value])], [self.key, self.value]

    def _scored_by(self) -> list[Map] | None:
        return None if self.kind == "linear" or self.keys == "self" else [self.query, self.key]

    def _validate(self) -> None:
        check_widths(query=self.query, key=self.key)
        check_widths(value=self.value, self_value=self.self_value, output=self.output)
        check_heads(self.heads, self.key, self.value)
        if self.self_weight is not None and self.self_weight.size != 1:
            raise ValueError(f"self_weight must be one number; got {self.self_weight.shape}.")
        for shape in (leaf.shape for leaf in jax.tree.leaves(self.kernel) if self.stacked):
            if shape[:1] != (self.heads,):
                raise ValueError(
                    f"a stacked kernel's leaves need an entry for each of the {self.heads} "
                    f"heads, but one has shape {shape}."
                )
        if self.kind == "normalized":
            check_normalizable(self.kernel)

    def _label(self) -> tuple[int, str]:
        return self.heads, name_of(self.kind)

    def _formula(self) -> str:
        q, k, v = term(self.query), f"{term(self.key)}ᵢ", f"{term(self.value)}ᵢ"
        if callable(self.kind):
            return f"{name_of(self.kind)}({q}, {k}, {v})"
        scores = {"linear": f"⟨{q}, {k}⟩", "softmax": f"exp⟨{q}, {k}⟩"}
        weights = f"{_SUMS[self.keys]} {scores.get(self.kind, f'{name_of(self.kernel)}({q}, {k})')}"
        total = f"{weights}·{v}"
        total += "" if self.self_value is None else f" + {expression(self.self_value)}"
        if self.kind in ("linear", "kernel"):
            return f"{grouped(total)}/n" if self.mean else total
        own = "" if self.self_weight is None else f" + {expression(self.self_weight)}"
        return f"({total})/({weights}{own})"

    def _arrays(self, matrix: Matrix) -> Named:
        maps = {"Q": self.query, "K": self.key, "V": self.value, "O": self.output}
        yield from by_head(matrix, self.heads, {**maps, "self": self.self_value})
        yield "self_weight", self.self_weight
        for path, leaf in jax.tree.leaves_with_path(self.kernel):
            yield f"kernel.{leaf_name(path)}", None if callable(leaf) else leaf


def _moved_down(rows: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(rows[:1]), rows[:-1]])
