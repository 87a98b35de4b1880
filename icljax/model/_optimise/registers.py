"""The fast path "registers": applies each map as the expression that it is, with no dense matrix.

Every register is an array of its own. Under `vmap` over queries, a register that does not depend on
the query is therefore computed once, and the rest stack into matrix products.
"""

from collections.abc import Callable
from typing import Self

from jax import Array

from icljax._core.scores import Columns
from icljax.model._maps import Map, State, join, touched, write
from icljax.model._registers import Registers
from icljax.model._tokens import Tokens


class SeparateRegisters(Tokens):
    stream: State  # type: ignore[assignment]

    def read(self, map_: Map) -> Array:
        return join(self._groups(map_))

    @classmethod
    def _of(cls, registers: Registers, state: State) -> Self:
        return cls(registers, state)

    def _state(self) -> State:
        return self.stream

    def _groups(self, map_: Map) -> Columns:
        if not isinstance(map_, Map) or not touched([map_]) <= self.stream.keys():
            raise ValueError(
                "A layer can read only the maps that its own fields hold, other than its output. "
                "Give it a field for this one, holding an expression in the registers such as r.x."
            )
        return map_._read(self.stream)

    def _plus(self, output: Map, update: Columns) -> Self:
        state = dict(self.stream)
        for name, columns in write(output, update):
            state[name] = state[name] + columns
        return self.replace(stream=state)

    def _through(self, norm: Callable[[Array], Array] | None) -> Self:
        if norm is None:
            return self
        return self.replace(stream=self.registers._split(norm(self.registers._join(self.stream))))
