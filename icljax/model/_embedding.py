"""From a prompt to the first residual stream."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import checks
from icljax._core.numerics import cast, divide, matmul
from icljax._core.pytree import Converted, Pytree, field, static
from icljax._core.types import Scalar
from icljax.distributions import is_class
from icljax.heads import Categorical, Head
from icljax.model import _ranges
from icljax.model._maps import Map, State, Weight, width
from icljax.model._registers import Registers
from icljax.model._tally import Tally
from icljax.prompt import Prompt, keep

T = TypeVar("T")
_FAR_X, _FAR_Y = 10.0, 15.0  # standard deviations, for a model that was saved with no ranges


def _scale(name: str, scale: Weight) -> Weight:
    if isinstance(scale, Map):
        raise ValueError(f"{name} holds numbers, or a Tied that names them, and not registers.")
    return scale


def _limit(name: str, limit: float) -> float:
    if not limit > 0:
        raise ValueError(f"{name} must be positive; got {limit}.")
    return float(limit)


class Embedding(Pytree, tag="embedding"):
    """Makes a token of each point.

    A token's features are `x`, `y` (0 on a query), `one`, `is_query` and `square` (|x|²). Each
    goes to the register of its name, if there is one; all other registers start at zero.

    Attributes:
        dim: The dimension of x, which is 0 for a sequence with no inputs.
        center: Subtract the context's mean from x.
        x_shift, x_scale: x becomes (x − x_shift)/x_scale.
        y_shift, y_scale: The same for y. The head undoes it. Classes have neither.
        calibrated: 0 while the shifts and scales are placeholders, which training replaces.
        frequencies: A (dim, f) matrix. The sines and cosines of x times it join the features.
        projection: If given, the stream is (x, y, one, is_query, sines, cosines) times this
            matrix, whatever the registers' names.
        x_limit, y_limit: A prompt is `out_of_range` if a shifted and scaled value passes these.
            Each is used instead of what `ranges` holds for x or for y, so `math.inf` turns that
            check off.
        position: What the register `position` holds. "index" counts the context's points from 0,
            without its padding, and is n on a query. "one_hot" has a 1 in the column of that
            number, except that with `tokens="pairs"` a query has only zeros. It needs a column for
            each token, so the register's width limits the context as `max_context` does.
        ranges: What training has measured of its prompts: how far the inputs and the labels reach,
            and the labels' mean and deviation within a context. A prompt beyond these is
            `out_of_range`. Further training only widens them.
        outputs: How many numbers each label has. The head treats each alone. So the register `y`
            and the read-out are that many times as wide, with the outputs next to each other: all
            the means, say, and then all the variances.
        max_context: A longer context is refused, or is `out_of_range` if its mask is traced.
        tokens: How points become tokens. With "pairs", token t is (xₜ, yₜ) and a query is (x, 0).
            With "shifted", it is (xₜ, yₜ₋₁), as in a language model. With "alternate", (xₜ, 0) and
            (0, yₜ) are two tokens. In those two layouts a query is just the next token, so under
            `keys="causal"` it sees itself, and `is_query` marks every token that predicts a label.
        learned_positions: Row i is added to the stream of the token at position i.
        shares: A number for each row of the context, which multiplies its label and joins x as a
            last column. A query's is 1. It is how a GP gets a noise for each point.
    """

    dim: int = field(converter=functools.partial(checks.integer, minimum=0), static=True)
    center: bool = static(default=False)
    x_shift: Array | None = None
    x_scale: Converted[Weight | None, Array | None] = field(converter=_scale, default=None)
    y_shift: Array | None = None
    y_scale: Array | None = None
    calibrated: Array | None = None
    frequencies: Array | None = None
    projection: Array | None = None
    x_limit: float | None = field(converter=_limit, default=None, static=True)
    y_limit: float | None = field(converter=_limit, default=None, static=True)
    position: str | None = static(default=None)
    ranges: Array | None = None
    outputs: int = field(converter=checks.integer, default=1, static=True)
    max_context: int | None = field(converter=checks.integer, default=None, static=True)
    tokens: str = static(default="pairs")
    learned_positions: Array | None = None
    shares: Array | None = None
    _constants = ("x_shift", "x_scale", "y_shift", "y_scale", "calibrated", "ranges", "shares")

    def __post_init__(self) -> None:
        checks.one_of("position", self.position, (None, "index", "one_hot"))
        checks.one_of("tokens", self.tokens, ("pairs", "shifted", "alternate"))
        if self.learned_positions is not None and self.max_context is None:
            raise ValueError("Learned positions end somewhere, so they need max_context.")
        if self.position and self.projection is not None:
            raise ValueError("A position goes to a register of its own, and not to a projection.")
        if self.frequencies is not None and self.projection is None:
            raise ValueError("Fourier features reach the stream only through a projection.")

    @property
    def _tokens_per_point(self) -> int:
        return 2 if self.tokens == "alternate" else 1

    def _longest(self, registers: Registers) -> int | None:
        """The most points that a context may have."""
        if self.position != "one_hot" or "position" not in registers.names:
            return self.max_context
        columns = (width(registers.position) - (self.tokens != "pairs")) // self._tokens_per_point
        return min(columns, self.max_context or columns)

    def _each_output(self, function: Callable[[Array, Scalar, Scalar], T], values: Array) -> T:
        """`function(values[..., j], shift, scale)` for each output j, stacked on a first axis."""
        units = (jnp.broadcast_to(unit, self.outputs) for unit in self._label_units())
        return jax.vmap(function, (-1, 0, 0))(values, *(u.astype(values.dtype) for u in units))

    def _label_units(self) -> tuple[Scalar, Scalar]:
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

    def _scaled(self, x: Array, origin: Array | None) -> Array:
        x = x if origin is None else x - origin
        return x if self.x_scale is None else x / jnp.broadcast_to(self.x_scale, (1, self.dim))

    def _out_of_range(
        self, registers: Registers, head: Head, prompt: Prompt, tally: Tally
    ) -> Array | None:
        """For each query."""
        found = [self._far(prompt, tally, isinstance(head, Categorical))]
        if (longest := self._longest(registers)) is not None:
            found.append(tally.count > longest)
        if isinstance(head, Categorical):
            known = is_class(prompt.y, head.classes).reshape(len(prompt.x), -1).all(axis=1)
            found.append(tally.sum("unknown classes", ~known) > 0)
        flags = [jnp.broadcast_to(flag, len(prompt.query)) for flag in found if flag is not None]
        return jnp.stack(flags).any(axis=0) if flags else None

    def _far(self, prompt: Prompt, tally: Tally, classes: bool) -> Array | None:
        if all(a is None for a in (self.calibrated, self.x_limit, self.y_limit, self.ranges)):
            return None
        x, y, query, _ = points = self._points(prompt, classes)

        def past(name: str, context: Array, query: Array, limit: float) -> Array:
            largest = tally.largest(f"largest scaled {name}", context)
            return ((largest > limit) | (jnp.abs(query) > limit)).any(axis=1)

        def unusual(name: str, context: Array, query: Array, far: float) -> Array:
            most = (tally.count[:, None] + 3).astype(prompt.dtype) * (far / 2) ** 2
            wide = tally.sum(f"squared {name}", context**2) > most
            return self._has_scales(classes) & (wide | (jnp.abs(query) > far)).any(axis=1)

        inputs, labels = ("x", x, query), ("y", y, jnp.zeros_like(query, shape=(len(query), 1)))
        if self.ranges is None:
            far_x, far_y = unusual(*inputs, _FAR_X), unusual(*labels, _FAR_Y)
        else:
            far_x, far_y = _ranges.outside(self.ranges, points, tally)
        far_x = far_x if self.x_limit is None else past(*inputs, self.x_limit)
        return far_x | (far_y if self.y_limit is None else past(*labels, self.y_limit))

    def _has_scales(self, classes: bool) -> Array | bool:
        """A model that a loop of the user's has trained is `calibrated`, but keeps unit scales."""
        shift, scale = self._label_units()
        moved = jnp.any((shift != 0) | (scale != 1))
        moved = jnp.any(self.x_scale != 1) if classes and self.x_scale is not None else moved
        return self.calibrated is not None and (self.calibrated > 0) & moved

    def _points(self, prompt: Prompt, classes: bool) -> _ranges.Points:
        """The prompt in the model's units. Classes have no size, so each counts as 0."""
        (shift, scale), origin = self._label_units(), self._origin(prompt)
        x, query = (self._scaled(points, origin) for points in (prompt.x, prompt.query))
        y = prompt.y.reshape(len(prompt.x), self.outputs)
        shift, scale = (jnp.reshape(unit, (1, -1)) for unit in (shift, scale))
        y = jnp.zeros_like(y) if classes else (y - shift) / scale
        return _ranges.Points(x, y, query, keep(prompt))

    def _range_of(self, head: Head, prompt: Prompt) -> Array:
        points = cast(self, prompt.dtype)._points(prompt, isinstance(head, Categorical))
        return _ranges.of_task(points)

    def _widened(self, more: Array) -> "Embedding":
        """With `ranges` that also hold these results of `_range_of`, stacked."""
        assert self.calibrated is not None
        old = _ranges.unmeasured(self.calibrated.dtype) if self.ranges is None else self.ranges
        return self.replace(ranges=_ranges.widened(old, more))

    def _filled(self, registers: Registers) -> frozenset[str]:
        """The names of the registers that may not start at zero."""
        if self.projection is not None or self.learned_positions is not None:
            return frozenset(registers.names)
        return frozenset(
            ["x", "y", "one", "is_query", "square", *["position"] * bool(self.position)]
        )

    def _tokens(
        self,
        registers: Registers,
        head: Head,
        prompt: Prompt,
        prefixes: bool = False,
        earlier: tuple[Array, Array] | None = None,
    ) -> tuple[State, State]:
        """The context's tokens and the queries', for a prompt whose padding comes last.

        With `prefixes`, query i is at point i's position. If other points came before these,
        `earlier` is their number and the last one's label.
        """
        origin, (n, m) = self._origin(prompt), (len(prompt.x), len(prompt.query))
        x, query = (self._scaled(points, origin) for points in (prompt.x, prompt.query))
        y, predicts = self._labels(head, prompt.y), jnp.full(n, self.tokens != "pairs")
        if self.shares is not None:
            x, y = jnp.column_stack([x, self.shares]), self.shares[:, None] * y
            query = jnp.pad(query, ((0, 0), (0, 1)), constant_values=1)
        after = jnp.arange(n) if prefixes else jnp.full(m, prompt.size)
        query_y, before = (jnp.zeros_like(y, shape=(rows, y.shape[1])) for rows in (m, 1))
        start = 0 if earlier is None else self._tokens_per_point * earlier[0]
        if earlier is not None:
            before = jnp.where(earlier[0] > 0, self._labels(head, earlier[1][None]), 0)
        if self.tokens == "shifted":
            y = jnp.vstack([before, y])
            y, query_y = y[:n], y[after]
        elif self.tokens == "alternate":
            x, y = _in_turn(x, jnp.zeros_like(x)), _in_turn(jnp.zeros_like(y), y)
            predicts, after = _in_turn(predicts, ~predicts), 2 * after
        return (
            self._embed(registers, x, y, predicts, start + jnp.arange(len(x)), False),
            self._embed(registers, query, query_y, jnp.ones(m, bool), start + after, True),
        )

    def _labels(self, head: Head, y: Array) -> Array:
        """The features of each label, as the head encodes them."""
        if self.outputs == 1:
            labels = head.encode(y, *self._label_units())
        else:
            labels = jax.lax.collapse(jnp.moveaxis(self._each_output(head.encode, y), 0, -1), 1)
        if labels.ndim != 2 or len(labels) != len(y):
            name = type(head).__name__
            raise ValueError(f"{name}.encode must give a row for each label; got {labels.shape}.")
        return labels.astype(y.dtype)

    def _embed(
        self, registers: Registers, x: Array, y: Array, predicts: Array, index: Array, query: bool
    ) -> State:
        one = jnp.ones_like(x, shape=(len(x), 1))
        features = {"x": x, "y": y, "one": one, "is_query": predicts[:, None].astype(x.dtype)}
        if self.projection is None:
            state = self._by_name(registers, features, index, query)
        else:
            columns = list(features.values())
            if self.frequencies is not None:
                angles = matmul(x, self.frequencies)
                columns += [jnp.sin(angles), jnp.cos(angles)]
            state = registers._split(matmul(jnp.hstack(columns), self.projection))
        if self.learned_positions is None:
            return state
        added = jnp.take(self.learned_positions, index, axis=0, mode="clip")
        return registers._split(registers._join(state) + added)

    def _by_name(self, registers: Registers, features: State, index: Array, query: bool) -> State:
        x = features["x"]
        state = registers._split(jnp.zeros_like(x, shape=(len(x), registers.width)))
        features["square"] = jnp.sum(x**2, axis=1, keepdims=True)
        if self.position == "index":
            features["position"] = index[:, None].astype(x.dtype)
        elif self.position == "one_hot" and not (query and self.tokens == "pairs"):
            features["position"] = jax.nn.one_hot(index, state["position"].shape[1], dtype=x.dtype)
        for name in features.keys() & state.keys():
            if state[name].shape != features[name].shape:
                raise ValueError(f"Register {name!r} must have width {features[name].shape[1]}.")
            state[name] = features[name]
        return state


def _in_turn(first: Array, second: Array) -> Array:
    """A row of the first, and then a row of the second."""
    return jax.lax.collapse(jnp.stack([first, second], axis=1), 0, 2)
