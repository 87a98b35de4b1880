"""Attention that solves as it reads: gated linear attention, the delta rule, and ridge."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from icljax._core import checks, hardware, limits, recurrences
from icljax._core.numerics import cast, common_float
from icljax._core.pytree import Converted, Pytree, field, static
from icljax._core.recurrences import Recurrence, Rows
from icljax._core.types import Numbers, PyTree
from icljax.model._equations import expression
from icljax.model._layers.base import (
    MapLike,
    Matrix,
    Named,
    by_head,
    check_heads,
    check_widths,
    input_map,
    is_map,
    numbers_or_name,
    output_map,
)
from icljax.model._layers.recurrent import History, Recurrent
from icljax.model._maps import Map, Reference, width
from icljax.model._tokens import Tokens
from icljax.model._view import View

_SHORTEST = 1e-6  # added to a key's squared length before it is normalised
_MOST_TAPS = 256  # each is a step of the compiled program


class Gate(Pytree, tag="gate"):
    """A learned rate or decay, most·sigmoid(logit(z) + bias), which stays between 0 and `most`.

    Attributes:
        logit: Has a column for each head.
        bias: One number, or one for each head.
        most: The upper limit.
    """

    logit: Converted[MapLike, Map] = field(converter=input_map)
    bias: Converted[Numbers | Reference, Array] = field(converter=numbers_or_name, default=0.0)
    most: float = static(default=1.0)

    def __post_init__(self) -> None:
        if not isinstance(self.most, int | float) or not 0 < self.most < np.inf:
            raise ValueError(f"most must be a positive number; got {self.most!r}.")


def _gate(name: str, gate: MapLike | Gate) -> PyTree:
    """A gate is converted again, since weights may have taken the place of its references."""
    check = checks.share if name == "decay" else checks.nonnegative
    if isinstance(gate, Gate):
        check(f"The most that a {name} can be", gate.most)
        return gate.replace()
    if not isinstance(gate, Map | Reference):
        check(name, gate, 2)
    return input_map(name, gate)


def _penalty(name: str, value: Numbers | Reference) -> Array | Reference:
    if isinstance(value, Map | Reference):
        return numbers_or_name(name, value)
    return recurrences.checked_penalty(value)


class Inputs(NamedTuple):
    """Of each token. q, k and v are as they stand before the convolution."""

    q: Float[Array, "n key"]
    kv: Float[Array, "n key+value"]
    rate: Float[Array, "n heads"]
    decay: Float[Array, "n heads"]


class State(NamedTuple):
    """Each head's state, and the last few tokens' q and kv for the convolution, the latest last."""

    heads: PyTree
    q: Float[Array, "lags key"]
    kv: Float[Array, "lags key+value"]


class GatedLinearAttention(Recurrent, tag="attention.gated_linear"):
    """Causal linear attention with a rate and a decay for each token, as in `attention.linear`.

    `DeltaAttention` and `RidgeAttention` have the same fields. All three compute in at least
    float32. A subclass may change their `inputs`. For a rule of your own, subclass `Recurrent`.

    Attributes:
        query, key, value, output, heads: As in `Attention`.
        rate, decay: Each is a number, a map with one column or a column for each head, or a `Gate`.
            The default is 1. As in other layers, a number is a multiple of the register `one`. A
            rate is at least 0, and a decay is from 0 to 1.
        keys: With "causal", a point of the context writes to the state and then reads it. With
            "earlier", it reads first.
        taps: The weights of a short convolution, with a column for each column of q, k and v, side
            by side. Each of those becomes a sum over the last few tokens, in which row i of the
            taps weighs the token i steps back.
        unit_keys: Scale each head's key to length 1, after the convolution.
    """

    query: Converted[MapLike, Map] = field(converter=input_map)
    key: Converted[MapLike, Map] = field(converter=input_map)
    value: Converted[MapLike, Map] = field(converter=input_map)
    output: Converted[Map | Reference, Map] = field(converter=output_map)
    rate: Converted[MapLike | Gate | None, Map | Gate | None] = field(converter=_gate, default=None)
    decay: Converted[MapLike | Gate | None, Map | Gate | None] = field(
        converter=_gate, default=None
    )
    keys: str = static(default="causal")
    heads: int = field(converter=checks.integer, default=1, static=True)
    taps: Converted[Numbers | Reference | None, Array | None] = field(
        converter=numbers_or_name, default=None
    )
    unit_keys: bool = static(default=False)
    _kind, _broadcast_fields = "gated_linear", ("value",)

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if unused := [
            n for n in ("initial", "step", "read") if getattr(cls, n) is not getattr(Recurrent, n)
        ]:
            raise ValueError(
                f"{cls.__name__}.{unused[0]} would never run, since its base class takes many "
                "tokens at a time. For a rule of your own, subclass icljax.model.Recurrent."
            )
        super().__init_subclass__(tag)

    def inputs(self, tokens: Tokens) -> Inputs:
        """q, k, v and the gates."""
        q, k, v = map(tokens.read, (self.query, self.key, self.value))
        dtype, shape = common_float(q), (len(q), self.heads)

        def gate(given: Map | Gate | None) -> Array:
            if not isinstance(given, Gate):
                return jnp.ones((), dtype) if given is None else tokens.read(given).astype(dtype)
            logit, bias = cast((tokens.read(given.logit), given.bias.reshape(1, -1)), dtype)
            return given.most * jax.nn.sigmoid(logit + bias)

        gates = (jnp.broadcast_to(gate(each), shape) for each in (self.rate, self.decay))
        return Inputs(q.astype(dtype), jnp.hstack([k, v]).astype(dtype), *gates)

    def attention_weights(self, tokens: Tokens, memory: History, view: View) -> Array:
        """The weight of each value, as it is after the convolution, in what each token reads.

        Each rule is linear in the values, so it reads these if value i is 1 in column i.
        """
        n, d, rows = view.shape[1], width(self.key), memory.rows
        values = jnp.tile(jnp.eye(n, dtype=rows.kv.dtype), (1, self.heads))
        layer, rows = self, rows._replace(kv=jnp.hstack([rows.kv[:, :d], values]))
        if (taps := self.taps) is not None:
            unchanged = jnp.zeros_like(taps, shape=(len(taps), self.heads * n)).at[0].set(1)
            layer = self.replace(taps=jnp.hstack([taps[:, : 2 * d], unchanged]))
        state = self._zeros(self.heads * n, values.dtype)
        kept = jnp.arange(n) < view.count.max(initial=0)
        if view.lag is None:
            read = layer._read_all(layer._after(state, rows, kept), self.inputs(tokens))
        else:  # the tokens are among the rows
            read = layer._along(state, rows, kept, rows, view.lag > 0)[view.position]
        return self._cut(read).swapaxes(0, 1).astype(tokens._dtype)

    def _rule(self) -> Recurrence:
        return recurrences.Linear()

    def _initial(self, tokens: Tokens) -> State:
        return self._zeros(width(self.value), common_float(jnp.zeros((), tokens._dtype)))

    def _zeros(self, w: int, dtype: np.dtype) -> State:
        """The first state, for values of w columns in all."""
        d, lags = width(self.key), 0 if self.taps is None else len(self.taps) - 1
        one = self._rule().checked(None, d // self.heads, w // self.heads, jnp.zeros((), dtype))
        heads = jax.tree.map(lambda a: jnp.broadcast_to(a, (self.heads, *a.shape)), one)
        return State(heads, jnp.zeros((lags, d), dtype), jnp.zeros((lags, d + w), dtype))

    def _after(self, state: State, rows: Inputs, kept: Bool[Array, " n"]) -> State:
        def latest(recent: Array, more: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(jnp.vstack([recent, more]), kept.sum(), len(recent))

        if not len(kept):
            return state
        heads = self._each_head(state, None, self._rows(state, rows, kept))[0]
        return State(heads, latest(state.q, rows.q), latest(state.kv, rows.kv))

    def _read_all(self, state: State, own: Inputs) -> Array:
        before = [row[None] for row in state.q[::-1]]
        q = self._cut(self._convolved([own.q, *before], 0))
        read = jax.vmap(cast(self._rule(), q.dtype).read, (0, 1), 1)
        return jax.lax.collapse(read(state.heads, q), 1)

    def _along(
        self, state: State, rows: Inputs, kept: Bool[Array, " n"], own: Inputs, earlier: bool
    ) -> Array:
        q = self._cut(self._convolved([own.q, *_before(state.q, rows.q)], 0))
        written = self._rows(state, rows, kept)
        if earlier:  # moved down a row, behind one that changes nothing
            moved = jax.tree.map(lambda a: jnp.roll(a, 1, axis=0), written)
            written = recurrences.ignoring(jnp.arange(len(q)) == 0, moved)
        return jax.lax.collapse(self._each_head(state, q, written)[1], 1)

    def _each_head(self, state: State, q: Array | None, rows: Rows) -> tuple[PyTree, Array]:
        rule, fast = cast(self._rule(), rows.k.dtype), hardware.setting().chunks
        run = functools.partial(recurrences.along, rule, fast=fast)
        return jax.vmap(run, (0, 1, 1), (0, 1))(state.heads, q, rows)

    def _rows(self, state: State, rows: Inputs, kept: Array) -> Rows:
        """What each token writes, with the heads on the second axis."""
        d = width(self.key)
        kv = self._convolved([rows.kv, *_before(state.kv, rows.kv)], d)
        k, v = self._cut(kv[:, :d]), self._cut(kv[:, d:])
        if self.unit_keys:
            k *= jax.lax.rsqrt(jnp.sum(k**2, axis=2, keepdims=True) + _SHORTEST)
        return recurrences.ignoring(~kept, Rows(k, v, rows.rate, rows.decay))

    def _convolved(self, lagged: list[Array], first: int) -> Array:
        """The sum of the arrays, times the taps from column `first` on."""
        if self.taps is None:
            return lagged[0]
        taps = self.taps[:, None, first : first + lagged[0].shape[1]].astype(lagged[0].dtype)
        return functools.reduce(jnp.add, map(jnp.multiply, taps, lagged))

    def _cut(self, columns: Array) -> Array:
        return columns.reshape(len(columns), self.heads, columns.shape[1] // self.heads)

    def _gate_maps(self) -> list[Map]:
        return [node for node in jax.tree.leaves((self.rate, self.decay), is_map) if is_map(node)]

    def _reads(self) -> tuple[list[Map], list[Map]]:
        written = [self.key, self.value, *self._gate_maps()]
        return [self.query], written if self.taps is None else [self.query, *written]

    def _validate(self) -> None:
        super()._validate()
        check_widths(query=self.query, key=self.key)
        check_widths(value=self.value, output=self.output)
        d, w = width(self.key), width(self.value)
        check_heads(self.heads, self.key, self.value)
        biases = [gate.bias.size for gate in (self.rate, self.decay) if isinstance(gate, Gate)]
        if wrong := {*map(width, self._gate_maps()), *biases} - {1, self.heads}:
            raise ValueError(
                f"a rate or a decay needs one column, or one for each of the {self.heads} head(s); "
                f"got {wrong.pop()}."
            )
        if self.taps is not None and (self.taps.shape[1:] != (2 * d + w,) or not self.taps.size):
            raise ValueError(
                f"taps needs a row for each step back, and {2 * d + w} columns for q, k and v; got "
                f"shape {self.taps.shape}."
            )
        if self.taps is not None:
            check_taps(len(self.taps))
        self._rule().checked(None, d // self.heads, w // self.heads, jnp.zeros(()))

    def _label(self) -> tuple[int, str]:
        return self.heads, self._kind

    def _formula(self) -> str:
        def text(node: PyTree) -> str:
            if isinstance(node, Gate):
                return f"{node.most:g}·sigmoid({expression(node.logit)} + {expression(node.bias)})"
            return expression(node)

        given = {name: vars(self).get(name) for name in ("penalty", "rate", "decay", "taps")}
        options = [f"{name}={text(node)}" for name, node in given.items() if node is not None]
        q, k, v = map(expression, (self.query, self.key, self.value))
        return f"{self._kind}({', '.join([q, f'unit({k})' if self.unit_keys else k, v, *options])})"

    def _arrays(self, matrix: Matrix) -> Named:
        maps = {"Q": self.query, "K": self.key, "V": self.value, "O": self.output}
        yield from by_head(matrix, self.heads, maps)
        for name, gate in {"rate": self.rate, "decay": self.decay}.items():
            if isinstance(gate, Gate):
                yield from ((f"W_{name}", matrix(gate.logit)), (f"b_{name}", gate.bias))
                yield f"most_{name}", np.asarray(gate.most, gate.bias.dtype)
            elif gate is not None:
                yield f"W_{name}", matrix(gate)
        yield from ((name, vars(self).get(name)) for name in ("taps", "penalty"))


class DeltaAttention(GatedLinearAttention, tag="attention.delta"):
    """`attention.delta` as a layer: each token takes one step of gradient descent."""

    _kind = "delta"

    def _rule(self) -> Recurrence:
        return recurrences.Delta()


class RidgeAttention(GatedLinearAttention, tag="attention.ridge"):
    """`attention.ridge` as a layer: each token gets the exact fit to the tokens that it sees.

    It multiplies at full precision in any model. Where rounding would decide a token's result, that
    is NaN, and so the predictions that depend on it are not `ok`.

    Attributes:
        penalty: As in `attention.ridge`, and the same for every head. None is 1, and never trains.
            Only its ratio to the rate matters.
    """

    penalty: Converted[Numbers | Reference | None, Array | None] = field(
        converter=_penalty, default=None, kw_only=True
    )
    _kind = "ridge"

    def _rule(self) -> Recurrence:
        return recurrences.Ridge(jnp.ones(()) if self.penalty is None else self.penalty)


def check_taps(count: int) -> None:
    limits.check_count("The convolution", count, "taps", _MOST_TAPS, "Make it shorter.")


def _before(recent: Array, rows: Array) -> list[Array]:
    """For each step back, the rows that lie so far before these. `recent` precedes them all."""
    both, lags = jnp.vstack([recent, rows]), len(recent)
    return [both[lags - back : len(both) - back] for back in range(1, lags + 1)]
