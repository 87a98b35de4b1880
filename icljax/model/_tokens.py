"""Tokens as a layer sees them, and the definition of reading and writing them."""

from collections.abc import Callable
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float

from icljax._core.numerics import matmul
from icljax._core.pytree import Pytree, static
from icljax._core.scores import Columns
from icljax.model._maps import Map, State, join
from icljax.model._registers import Registers


class Tokens(Pytree):
    """Some rows of the residual stream, which a layer reads through its maps."""

    registers: Registers = static()
    stream: Array

    def read(self, map_: Map) -> Float[Array, "tokens columns"]:
        """The stream times the map's matrix."""
        return matmul(self.stream, self.registers.matrix(map_, self.stream.dtype))

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.stream)[0])

    @classmethod
    def _of(cls, registers: Registers, state: State) -> Self:
        return cls(registers, registers._join(state))

    @property
    def _dtype(self) -> np.dtype:
        return jax.tree.leaves(self.stream)[0].dtype

    def _state(self) -> State:
        return self.registers._split(self.stream)

    def _groups(self, map_: Map) -> Columns:
        """The columns that `read` gives, in any groups that are best kept apart."""
        return (self.read(map_),)

    def _plus(self, output: Map, update: Columns) -> Self:
        """With the update, times the transpose of the map's matrix, added to the stream."""
        matrix = self.registers.matrix(output, self.stream.dtype)
        return self.replace(stream=self.stream + matmul(join(update), matrix.T))

    def _through(self, norm: Callable[[Array], Array] | None) -> Self:
        return self if norm is None else self.replace(stream=norm(self.stream))
