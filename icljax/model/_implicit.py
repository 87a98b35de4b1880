"""Loops that are differentiated by what they converge to, and not turn by turn."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from jaxtyping import Array, Bool

from icljax.model._layers import Loop, Part
from icljax.model._maps import State

Rows: TypeAlias = dict[str, State]  # the registers of the "context" rows and of the "query" rows
Run: TypeAlias = Callable[[Sequence[Part], Rows], Rows]


class ImplicitLoop(Loop):
    """A loop that has the values of any other, but may give `predict` a better derivative.

    Some iterations reach their answer while the derivative of their steps is still far from the
    answer's, or is lost to rounding. Tools that take the loop apart, such as `trace`, `untie` and
    `learnable`, see only its layers. So does `predict`, if it is inside another loop.
    """

    def _differentiable(self, run: Run, rows: Rows, kept: Bool[Array, " n"]) -> Rows:
        """The values of `run([self], rows)`, with the derivatives that it should have."""
        raise NotImplementedError
