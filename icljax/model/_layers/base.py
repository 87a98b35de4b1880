"""What every layer has in common."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from icljax._core import checks, registry
from icljax._core.pytree import Pytree, leaf_name
from icljax._core.scores import Columns
from icljax._core.types import Numbers, PyTree
from icljax.model._equations import expression
from icljax.model._maps import Map, Reference, Weight, as_map, width
from icljax.model._tokens import Tokens
from icljax.model._view import View, followed, resized

KEYS = ("context", "causal", "earlier", "self", "query", "all")
MapLike: TypeAlias = Map | Weight
Matrix: TypeAlias = Callable[[Map], np.ndarray]
Named: TypeAlias = Iterator[tuple[str, Numbers | None]]


class Layer(Pytree):
    """The base class of anything that a `Block` runs: it reads tokens, and adds an update to them.

    A subclass declares its weights as fields, and defines `remember` and `update`. It reads the
    stream only through fields that hold maps, and its update is written through the field `output`.
    Set `keys` to say which tokens it may see:

    - "context", the default: every token sees all of the context.
    - "causal": a context point sees itself and those before it, and a query sees them all.
    - "earlier": the same, but a context point does not see itself.
    - "self": no token sees another, so there is no memory.
    - "query" or "all": every token sees the query, alone or after the context. Each query then
      needs a sequence of its own, which is `shared=False`. Alone, it is the memory's only row.

    This layer copies a value from the last point that each token sees.

    >>> from icljax.model import Block, Embedding, Layer, Map
    >>> class Latest(Layer):
    ...     value: Map
    ...     output: Map
    ...     keys = "causal"
    ...     def remember(self, tokens):
    ...         return tokens.read(self.value)
    ...     def update(self, tokens, memory, view):
    ...         return view.last(memory)
    >>> r = icl.Registers(x=1, y=1, fit=1)
    >>> model = icl.Transformer(r, Embedding(1), [Block(Latest(r.y, r.fit))], r.fit, shared=True)
    >>> print(icl.predict_prefixes(model, icl.Prompt([0, 1, 2], [5, 7, 6], query=[])).mean)
    [0. 5. 7.]
    """

    keys = "context"
    _by_row = False  # whether each row of its memory comes from one token alone
    _grows = True  # whether a stored memory has a row for each token
    _broadcast_fields = tuple[str, ...]()  # in these, one column stands for the output's width

    if TYPE_CHECKING:  # each subclass declares the field, in the place that suits its constructor

        @property
        def output(self) -> Map: ...

    def __init_subclass__(cls, tag: str | None = None) -> None:
        super().__init_subclass__(tag)
        if registry.is_ours(cls):
            return
        # What one of our layers tells the tools about itself may be untrue of a user's subclass.
        for name in ("_reads", "_scored_by", "_label", "_formula", "_arrays"):
            setattr(cls, name, getattr(Layer, name))
        inherits_ours = cls.attention_weights.__module__.startswith("icljax.")
        if inherits_ours and vars(cls).keys() & {"remember", "update"}:
            cls.attention_weights = Layer.attention_weights  # type: ignore[method-assign]
        cls._by_row &= "remember" not in vars(cls)
        for each in dataclasses.fields(cls):  # type: ignore[arg-type]
            if each.type in (Map, "Map") and each.name != "output":
                each.metadata = types.MappingProxyType({**each.metadata, "converter": input_map})

    def remember(self, tokens: Tokens) -> PyTree:
        """Returns what other tokens need to know of these, such as keys and values, or states.

        Row i is the point at position i, and padding may follow the last. So in a memory that sums
        or scans over the rows, keep the result after each row, and let `update` take its own with
        `view.last`. `encode` stores the memory. In a causal model it stores the tokens instead, so
        that more can follow, and this runs on all of them at each call. `Recurrent` avoids that.
        """
        return None

    def update(self, tokens: Tokens, memory: PyTree, view: View) -> Array | Columns:
        """Returns what to add to each token, with a column for each of `output`.

        It is called for the context, and again for the queries. A token's update must depend only
        on the token itself, its `view.position`, and the rows of the memory that the view shows it.
        The columns may come as a tuple of arrays, as ours do. `jnp.hstack` joins those.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update.")

    def attention_weights(
        self, tokens: Tokens, memory: PyTree, view: View
    ) -> Float[Array, "heads m n"]:
        """The weight that each token gives to each row of the memory, for `trace` to show.

        Defining it is optional. With more than one head, give their number in a field `heads`.
        """
        raise NotImplementedError

    # The rest is what the tools ask of a layer. The answers here suit any, and ours refine them.

    @property
    def _heads(self) -> int:
        """How many heads `trace` shows."""
        shown = type(self).attention_weights is not Layer.attention_weights
        return getattr(self, "heads", 1) if shown else 0

    @property
    def _has_users_code(self) -> bool:
        return not registry.is_ours(type(self))

    def _update(self, tokens: Tokens, memory: PyTree, view: View) -> Columns:
        """The result of `update`, checked, as groups of columns."""
        result = self.update(tokens, memory, view)
        groups = result if isinstance(result, tuple) else (result,)
        shapes = [jnp.shape(group) for group in groups]
        m, wide = len(tokens), width(self.output)
        if any(shape[:-1] != (m,) for shape in shapes) or sum(s[1] for s in shapes) != wide:
            raise ValueError(
                f"{type(self).__name__}.update must return a row for each token and a column for "
                f"each of its output's, which is {m, wide}; got {' and '.join(map(str, shapes))}."
            )
        return tuple(group.astype(tokens._dtype) for group in groups)

    def _stored(self, memory: PyTree, size: Array | int | None, rows: int) -> PyTree:
        """What to keep of a memory, with room for `rows` tokens. `size` is as in `Pass`."""
        return resized(memory, rows)

    def _joined(self, memory: PyTree, more: PyTree, size: Array | int | None) -> PyTree:
        """The memory of its first `size` tokens, and then of more."""
        return followed(memory, more, size)

    def _maps(self) -> dict[str, Map]:
        """By the name of the field. Inside a tuple, that is a name such as `gates.0`."""
        found = jax.tree.leaves_with_path(self, is_leaf=is_map)
        return {leaf_name(path): node for path, node in found if is_map(node)}

    def _reads(self) -> tuple[list[Map], list[Map]]:
        """The maps that `update` reads, and those that `remember` reads."""
        maps = [map_ for name, map_ in self._maps().items() if name != "output"]
        return maps, maps

    def _scored_by(self) -> list[Map] | None:
        """The maps on which its m × n scores depend, or None if it forms no such matrix."""
        return None if self.keys == "self" else self._reads()[0]

    def _broadcast(self) -> Self:
        """Repeats a map of one column to the output's width. Call it after resolving references."""
        layer = self.replace()  # checks what the references stood for
        checks.one_of(f"The keys of {type(self).__name__}", layer.keys, KEYS)
        wide = width(output_map(f"{type(self).__name__}.output", getattr(layer, "output", None)))
        maps = {name: getattr(layer, name) for name in layer._broadcast_fields}
        narrow = {name: m for name, m in maps.items() if m is not None and width(m) == 1 < wide}
        return layer.replace(**{n: m.repeat(wide) for n, m in narrow.items()}) if narrow else layer

    def _validate(self) -> None:
        """Raises `ValueError` if the shapes of its weights do not fit together."""

    def _label(self) -> tuple[int, str]:
        """For `summary`: how many heads or units it has, and of what kind."""
        return max(self._heads, 1), type(self).__name__

    def _formula(self) -> str:
        """For `summary`: the update, as an equation."""
        fields = (f.name for f in dataclasses.fields(self) if f.name != "output")  # type: ignore[arg-type]
        given = (f"{name}={expression(getattr(self, name))}" for name in fields)
        return f"{type(self).__name__}({', '.join(given)})"

    def _arrays(self, matrix: Matrix) -> Named:
        """For `export.dense`: its weights by name, given the way to make a map dense."""
        for path, node in jax.tree.leaves_with_path(self, is_leaf=is_map):
            if (name := leaf_name(path)) == "output":
                yield "W_output", matrix(node).T
            else:
                yield (f"W_{name}", matrix(node)) if is_map(node) else (name, node)


def is_map(node: PyTree) -> bool:
    return isinstance(node, Map)


def input_map(name: str, value: MapLike) -> Map | Reference:
    """The converter for a map that is read. A number becomes a constant."""
    return value if isinstance(value, Reference) else as_map(value)


def output_map(name: str, value: PyTree) -> Map:
    checks.instance(name, value, Map | Reference, "an expression in registers")
    return value


def numbers_or_name(name: str, value: Numbers | Reference) -> Array | Reference:
    if isinstance(value, Map):
        raise ValueError(f"{name} holds numbers, or a Tied that names them, and not registers.")
    return value if isinstance(value, Reference) else checks.floats(name, value)


def kernel_or_name(name: str, kernel: PyTree) -> PyTree:
    if not callable(kernel) and not isinstance(kernel, Reference):
        raise ValueError(f"kernel must be an icljax kernel; got {type(kernel).__name__}.")
    return kernel


def check_widths(**maps: Map | None) -> None:
    widths = {name: width(map_) for name, map_ in maps.items() if map_ is not None}
    if len(set(widths.values())) > 1:
        raise ValueError(f"these maps must be equally wide, but they are {widths}.")


def check_heads(heads: int, key: Map, value: Map) -> None:
    if width(key) % heads or width(value) % heads:
        raise ValueError(
            f"{heads} heads cannot share {width(key)} key and {width(value)} value columns equally."
        )


def by_head(matrix: Matrix, heads: int, maps: Mapping[str, Map | None]) -> Named:
    """The maps' dense matrices, each with the heads on a first axis. "O" is the output."""
    for name, map_ in maps.items():
        if map_ is not None:
            each = np.stack(np.split(matrix(map_), heads, axis=1))
            yield f"W_{name}", each.mT if name == "O" else each
