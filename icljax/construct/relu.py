"""Arithmetic by feed-forward layers, on expressions in registers.

Each function gives hidden `Units` that add their result to `out`, column by column. Units in one
layer combine with `+`. `one` is a register that holds 1, which stands in for a bias.

>>> r = icl.Registers(x=1, y=1, one=1, out=1)
>>> units = icl.construct.relu.clip(r.x, r.out, r.one) + icl.construct.relu.linear(r.one, r.out)
>>> block = icl.model.Block(feed_forward=units.layer())
>>> model = icl.Transformer(r, icl.model.Embedding(1), [block], r.out)
>>> print(icl.predict(model, icl.Prompt([0], [0], query=[-3, 0.5, 3])).mean)
[0.  1.5 2. ]
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from icljax._core import checks
from icljax._core.numerics import float_type
from icljax.model import FeedForward, Map, Registers, concat, width

__all__ = ["Units", "clip", "linear", "product"]


@dataclasses.dataclass(frozen=True)
class Units:
    """Adds `output`ᵀ·relu(`hidden`), times `gate` if there is one."""

    hidden: Map
    output: Map
    gate: Map | None = None

    def __add__(self, other: "Units") -> "Units":
        if (self.gate is None) != (other.gate is None):
            raise ValueError("Units in one layer are all gated or all plain. Use units.gated(one).")
        gate = None if self.gate is None or other.gate is None else concat(self.gate, other.gate)
        return Units(concat(self.hidden, other.hidden), concat(self.output, other.output), gate)

    def gated(self, one: Map) -> "Units":
        """The same units, with a gate of 1."""
        return dataclasses.replace(self, gate=self.gate or _repeat(one, self.hidden))

    def layer(self) -> FeedForward:
        """The units as a layer, with one matrix for each map, over the registers it touches."""

        def dense(map_: Map) -> Map:
            touched = Registers(**dict(sorted(map_._slots())))
            return touched._all() @ touched.matrix(map_, dtype)

        leaves = jax.tree.leaves((self.hidden, self.output, self.gate))
        dtype = leaves[0].dtype if leaves else None
        gate = None if self.gate is None else dense(self.gate)
        return FeedForward(dense(self.hidden), dense(self.output), gate=gate)


def linear(a: Map, out: Map) -> Units:
    """Adds a to `out`, as relu(a) − relu(−a)."""
    return Units(concat(a, -a), concat(out, -out))


def absolute(a: Map, out: Map) -> Units:
    """Adds |a| to `out`."""
    return Units(concat(a, -a), concat(out, out))


def clip(a: Map, out: Map, one: Map) -> Units:
    """Adds a, clipped to [−1, 1], to `out`. It errs by eps·|a|, so a huge input can give 0."""
    ones = _repeat(one, a)
    return linear(a, out) + Units(concat(a - ones, -a - ones), concat(-out, out))


def sigmoid(a: Map, out: Map, one: Map, units: int, dtype: DTypeLike | None = None) -> Units:
    """Adds the sigmoid of a to `out`, to within 1.1/units², with `units` for each column."""
    count, columns = checks.integer("units", units, 3), width(a)
    levels = np.arange(1, count + 1) / (count + 1)
    knots = 2 * np.log(levels / (1 - levels))  # closest together where the sigmoid bends most
    values = np.r_[0, 1 / (1 + np.exp(-knots[1:-1])), 1]
    bends = np.diff(np.r_[0, np.diff(values) / np.diff(knots), 0])
    bias, gain = (jnp.asarray(np.tile(w, columns), float_type(dtype)) for w in (knots, bends))
    return Units(a.repeat(count) - one.repeat(count * columns) * bias, out.repeat(count) * gain)


def gated_product(a: Map, b: Map, out: Map) -> Units:
    """Adds a·b to `out`, exactly, in one gated layer."""
    return dataclasses.replace(linear(a, out), gate=concat(b, b))


def product(
    a: Map, b: Map, out: Map, scratch: Map, one: Map, levels: int, pieces: int = 4
) -> list[Units]:
    """Adds a·b to `out` in `levels` + 1 layers, for |a| and |b| of at most 1.

    With e = pieces^−levels, the value errs by at most e²/4, and a slope by e. It uses
    a·b = t₊² − t₋², with t = |a ± b|/2. Each level adds the next correction to a piecewise-linear
    t², then folds t with a sawtooth of that many `pieces`. `scratch` is twice as wide as `a`. It
    must start at 0, and ends there.
    """
    pieces = checks.integer("pieces", pieces, 2)
    both = concat(out, -out)
    layers = [absolute(concat(a + b, a - b).times(0.5), scratch + both)]
    for level in range(checks.integer("levels", levels)):
        units, steep = Units(-scratch, scratch), pieces * (level < levels - 1)
        for j in range(pieces):  # each unit changes the slopes of the sawtooth and the correction
            fold, bend = (2 * steep * (-1) ** j, -2 / pieces) if j else (steep - 1, 1 - 1 / pieces)
            output = scratch.times(fold) - both.times(bend / pieces ** (2 * level))
            units += Units(scratch - _repeat(one, scratch).times(j / pieces), output)
        layers.append(units)
    return layers


def _repeat(one: Map, like: Map) -> Map:
    return concat(*[one] * width(like))
