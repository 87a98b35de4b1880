"""The least-squares problem, and the base class of its solvers."""

import dataclasses

from jaxtyping import Array, Float

from icljax._core.types import Numbers
from icljax.construct._solver import Solver
from icljax.model import Embedding, Map, Transformer


@dataclasses.dataclass(frozen=True)
class LinearProblem:
    """Solve H·w = Xᵀy/n, where H = XᵀX/n + ridge·I.

    The fields are the checked arguments of `construct.least_squares`. `ridge` has the weights'
    dtype, and `penalized` is false if it was given as a plain 0. With several `outputs`, the
    registers `y` and `fit` have a column for each.
    """

    dim: int
    ridge: Float[Array, ""]
    penalized: bool
    spectrum: tuple[Array, Array] | None = None
    step_size: Numbers | None = None
    momentum: Numbers | None = None
    preconditioner: Float[Array, "d d"] | None = None
    outputs: int = 1

    def embedding(self) -> Embedding:
        """The plain embedding for these inputs and labels."""
        return Embedding(self.dim, outputs=self.outputs)

    def copies(self, map_: Map) -> Map:
        """A copy of the map for each output, for attention with a head for each."""
        return map_ if self.outputs == 1 else map_.tile(self.outputs)


class LinearSolver(Solver):
    """The base of the solvers for `construct.least_squares`. A subclass defines `build`."""

    def build(self, problem: LinearProblem, depth: int) -> Transformer:
        """A model of `depth` layers that leaves x·w on every token, in a register named `fit`."""
        raise self._lacks("build(self, problem, depth)")

    def depth(self, lo: float, hi: float, tolerance: float) -> int:
        """The layers that shrink the error by `tolerance`, for `construct.least_squares_depth`."""
        raise self._lacks("depth(self, lo, hi, tolerance)")

    def limit(self, problem: LinearProblem) -> Float[Array, ""] | None:
        """The largest eigenvalue of H that it can take. With None, each prompt is tested."""
        return None
