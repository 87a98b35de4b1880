"""Linear fits that take points in order, and keep a state of fixed size."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks, limits
from icljax._core.numerics import cast, divide, where_rows
from icljax._core.pytree import Pytree, static
from icljax._core.types import Numbers, PyTree
from icljax.distributions import Diagnostics, Point
from icljax.prompt import Prompt, keep, label_shape, sanitize
from icljax.reference._steps import finished, lags, sanitized, totals

_BLOCK = 256  # rows that are taken together, which sets the memory
_MOST_LOST = 0.01  # the share of the labels' spread that rounding may decide


class Estimate(NamedTuple):
    """At one query.

    Attributes:
        mean: The prediction.
        rounding: About how far rounding has moved it. It is infinite if the fit is meaningless.
        plain: The most that rounding could move it in a recurrent layer.
    """

    mean: Float[Array, " k"]
    rounding: Float[Array, " k"]
    plain: Float[Array, " k"]


class Exact(NamedTuple):
    """A prediction, and what else is needed to judge a layer by it.

    Attributes:
        tolerance: The most error that rounding may cause without a flag.
        plain: As in `Estimate`.
        largest: The size of the largest label.
    """

    prediction: Point
    tolerance: Array
    plain: Array
    largest: Array


class Labels(NamedTuple):
    """Totals over the labels so far. The sums are of each minus the first, to lose any offset."""

    first: Float[Array, "*steps k"]
    size: Float[Array, "*steps 1"]
    sum: Float[Array, "*steps k"]
    squares: Float[Array, "*steps k"]
    largest: Float[Array, "*steps k"]

    def along(self, labels: Float[Array, "n k"], kept: Bool[Array, " n"]) -> "Labels":
        """The totals before each of these further labels, and then after them all."""
        first = jnp.where(self.size > 0, self.first, labels[jnp.argmax(kept)])[None]
        moved, sizes = (where_rows(kept, a, 0) for a in (labels - first, jnp.abs(labels)))
        terms = kept[:, None].astype(labels.dtype), moved, moved**2
        size, total, squares = (a[None] + totals(b) for a, b in zip(self[1:4], terms, strict=True))
        largest = jax.lax.cummax(jnp.vstack([self.largest, sizes]))
        return Labels(jnp.broadcast_to(first, largest.shape), size, total, squares, largest)

    def spread(self, prediction: Array) -> Array:
        """The scale against which a prediction's error counts as large or small."""
        moved, square = divide(self.sum, self.size), divide(self.squares, self.size)
        mean, deviation = self.first + moved, jnp.sqrt(jnp.maximum(square - moved**2, 0))
        return deviation + jnp.abs(prediction - mean) + 1e-3 * jnp.abs(mean)


class Seen(NamedTuple):
    """All that a learner keeps of the points so far.

    Attributes:
        state: The fit.
        recent: The last few labels, the latest first.
        spoilt: How many of the points were not finite.
    """

    state: PyTree
    recent: Float[Array, "order k"]
    labels: Labels
    spoilt: Float[Array, ""]


class Learner(Pytree):
    """Fits labels to features. A row holds a point's features, and then its label.

    A subclass defines the four methods that are missing here.

    Attributes:
        decay: From 0 to 1. None is 1, and allows a quicker method.
        order: How many earlier labels join the input x among the features.
    """

    decay: Array | None
    order: int = static()

    def start(self, d: int, k: int) -> PyTree:
        """The state before the first row, for d features and k outputs."""
        raise NotImplementedError

    def step(self, state: PyTree, rows: Array, kept: Bool[Array, " n"]) -> PyTree:
        """The state after a block of rows. Those that are not kept are zeros."""
        raise NotImplementedError

    def at(self, state: PyTree, query: Float[Array, " d"]) -> Estimate:
        raise NotImplementedError

    def along(self, state: PyTree, rows: Array, kept: Array) -> tuple[PyTree, Estimate]:
        """The state after the rows, and each one's estimate from those before it."""
        raise NotImplementedError

    def fading(self, like: Array) -> Array:
        """The decay as a number."""
        return jnp.ones((), like.dtype) if self.decay is None else self.decay

    def predict(self, name: str, prompt: Prompt, prefixes: bool) -> Point:
        """What the function `name` returns."""
        checks.instance("prompt", prompt, Prompt, "an icljax.Prompt")
        columns = prompt.dim + (self.order + 1) * prompt.outputs
        numbers = (4 * min(prompt.x.shape[-2], _BLOCK) * prefixes + 12) * columns**2
        advice = "Lower order." if self.order else "Use fewer inputs."
        job = f"{name} on {columns:,} columns"
        limits.check_memory(job, numbers * prompt.dtype.itemsize, advice)
        return self.exact(prompt, prefixes).prediction

    @functools.partial(jax.jit, static_argnums=2)
    def exact(self, given: Prompt, prefixes: bool, seen: Seen | None = None) -> Exact:
        """The prediction for a prompt whose points follow those that were `seen`."""
        prompt, finite = sanitized(given, prefixes)
        learner, m = cast(self, prompt.dtype), len(prompt.query)
        seen = seen or learner._nothing(prompt)
        now, each = learner._read(prompt, seen, prefixes)
        if prefixes:
            found, labels = each
        else:
            queries = jnp.hstack([prompt.query, now.recent.reshape(1, -1).repeat(m, axis=0)])
            labels = Labels(*(a[None].repeat(m, axis=0) for a in now.labels))
            found = jax.vmap(learner.at, (None, 0))(now.state, queries)
        sizes = found.rounding, _MOST_LOST * labels.spread(found.mean), found.plain, labels.largest
        mean, rounding, tolerance, plain, largest = (
            a.reshape(m, *label_shape(prompt)) for a in (found.mean, *jax.lax.stop_gradient(sizes))
        )
        finite &= seen.spoilt == 0
        lost, empty = where_rows(finite, ~(rounding <= tolerance), False), labels.size[:, 0] == 0
        out = Point(mean, Diagnostics(error_bound=4 * rounding, diverged=lost, empty=empty))
        return Exact(finished(out, given, finite, prefixes), tolerance, plain, largest)

    def after(self, prompt: Prompt, seen: Seen | None = None) -> Seen:
        """What is kept once the prompt's points are added. It must have the learner's dtype."""
        prompt = sanitize(prompt)[0]
        return self._read(prompt, seen or self._nothing(prompt), prefixes=False)[0]

    def _nothing(self, prompt: Prompt) -> Seen:
        k, zeros = prompt.outputs, functools.partial(jnp.zeros_like, prompt.x)
        labels = Labels(*(zeros(shape=size) for size in (k, 1, k, k, k)))
        state = cast(self.start(prompt.dim + self.order * k, k), prompt.dtype)
        return Seen(state, zeros(shape=(self.order, k)), labels, zeros(shape=()))

    def _read(self, prompt: Prompt, seen: Seen, prefixes: bool) -> tuple[Seen, PyTree]:
        """With `prefixes`, it also gives each point's estimate and the totals before it."""

        def block(seen: Seen, points: Array, kept: Array) -> tuple[Seen, PyTree]:
            x, y = jnp.split(points, [prompt.dim], axis=1)
            before = lags(prompt.replace(x=x, y=y, mask=kept), y, self.order, seen.recent)
            rows = where_rows(kept, jnp.hstack([x, before[:-1], y]), 0)
            labels = seen.labels.along(jax.lax.stop_gradient(y), kept)
            if prefixes:
                state, found = self.along(seen.state, rows, kept)
                each = found, Labels(*(a[:-1] for a in labels))
            else:
                state, each = self.step(seen.state, rows, kept), None
            spoilt = seen.spoilt + jnp.sum(~jnp.isfinite(rows).all(axis=1), dtype=rows.dtype)
            recent = before[-1].reshape(seen.recent.shape)
            return Seen(state, recent, Labels(*(a[-1] for a in labels)), spoilt), each

        return in_blocks(block, seen, jnp.column_stack([prompt.x, prompt.y]), keep(prompt), _BLOCK)


def checked_decay(decay: Numbers) -> Array | None:
    """As `Learner` holds it."""
    array = checks.share("decay", decay)
    return None if checks.known(decay) == 1 else array


def in_blocks(
    function: Callable, state: PyTree, rows: Array, kept: Array, size: int
) -> tuple[PyTree, PyTree]:
    """Scans `function(state, rows, kept)`, which gives a state and something for each row."""
    if (n := len(rows)) <= size:
        return function(state, rows, kept)

    def cut(array: Array) -> Array:
        edges = [(0, -n % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, edges).reshape(-1, size, *array.shape[1:])

    block = jax.checkpoint(lambda state, each: function(state, *each), prevent_cse=False)
    state, found = jax.lax.scan(block, state, (cut(rows), cut(kept)))
    return state, jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2)[:n], found)


def added(value: Array, change: Array) -> tuple[Array, Array]:
    """Their sum, and what rounding left out of it, for the next change to make up (Kahan).

    Without that, a state stops moving once its changes are below its last digit.
    """
    total = value + change
    return total, jax.lax.stop_gradient(change - (total - value))
