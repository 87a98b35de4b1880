"""A window's least-squares problem, and the base class of its solvers."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from icljax._core.pytree import Pytree, static
from icljax._core.types import PyTree, Scalar
from icljax.construct._local._attention import LinearHeads
from icljax.construct._local._features import Features
from icljax.construct._local._target import LocalPolynomialTarget
from icljax.construct._solver import Solver
from icljax.model import Attention, Embedding, Map, Part, Registers, Transformer


class LocalProblem(Pytree):
    """Regress the register `r` on `f`, the window's weighted labels and monomials.

    Both are 0 on the query's row. A solver must leave the coefficient of the constant in the
    query's register `out`, clipped to [−1, 1] as `relu.clip` does. The fields are the checked
    arguments of `construct.local_polynomial`, and `interior`, which holds the least and greatest
    eigenvalues for a window that is evenly filled with points.
    """

    dim: int = static()
    degree: int = static()
    max_context: int = static()
    tolerance: float = static()
    products: str = static()
    attention: str = static()
    spectrum: tuple[float, float] | None = static()
    interior: tuple[float, float] = static()
    bandwidth: Float[Array, " d"]
    bound: Float[Array, ""]
    density: Float[Array, ""]
    derivatives: bool = static(default=True)

    @property
    def count(self) -> int:
        """How many monomials there are: the width of `f`."""
        return self._features().count

    @property
    def marker(self) -> float:
        """The size of a feature that the query may hold without changing the context."""
        return LinearHeads(self.attention).marker

    def registers(self, **widths: int) -> Registers:
        """The registers that the features need, followed by the solver's own."""
        return self._features().registers(**widths)

    def heads(self, query: Map, key: Map, value: Map, output: Map) -> list[Attention]:
        """Write Σᵢ (query·keyᵢ)·valueᵢ, in whichever kind of attention was asked for."""
        return LinearHeads(self.attention)(query, key, value, output)

    def model(
        self,
        r: Registers,
        blocks: Sequence[Part],
        resolves: tuple[Scalar, Scalar],
        marked: bool = False,
        **tied: PyTree,
    ) -> Transformer:
        """The transformer that makes the features, and then runs the solver's blocks.

        Args:
            r: From `registers`.
            blocks: The solver's layers.
            resolves: The least and greatest singular values of f/√max_context that those layers
                can take. A window with any outside that range is flagged.
            marked: Put `marker` in the first column of the query's `f`.
            **tied: The solver's weights.
        """
        heads, marker = LinearHeads(self.attention), self.marker if marked else None
        first, weights = self._features().build(r, heads, self.bandwidth, self.bound, marker)
        floor, ceiling = map(jnp.asarray, resolves)
        target = LocalPolynomialTarget(
            bandwidth=self.bandwidth,
            bound=self.bound,
            floor=floor,
            ceiling=ceiling,
            degree=self.degree,
            max_context=self.max_context,
            softmax=self.attention == "softmax",
        )
        blocks, tied = (*first, *blocks), weights | tied
        readout = self.bound * r.out
        return Transformer(r, Embedding(self.dim), blocks, readout, tied=tied, target=target)

    def _features(self) -> Features:
        # An error in the features reaches the fit times the root of the condition number.
        lo, hi = self.interior
        levels = max(1, math.ceil(math.log(math.sqrt(hi / lo) / (4 * self.tolerance), 16)))
        pieces = 16 if self.derivatives else 4  # a level then gains four bits of slope, or of value
        return Features(self.dim, self.degree, None if self.products == "gated" else levels, pieces)


class LocalSolver(Solver):
    """The base of the solvers for `construct.local_polynomial`. A subclass defines `build`."""

    def build(self, problem: LocalProblem) -> Transformer:
        """A model from `problem.model`, deep enough for its tolerance. This runs under `jit`."""
        raise self._lacks("build(self, problem)")
