"""Running a function of many separate layers on stacks of them, with one operation for each stack.

The function is traced on the separate layers, so it sees their real shapes and paths. Operations
that are the same in many layers are then merged into one, which is mapped over the stack. Any
other, such as a term of a sum over layers, runs as it was written. So the results are the same for
every function, and only the time to compile depends on how alike it treats the layers.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from icljax._core import linalg
from icljax._core.types import PyTree

_FEW = 4  # an operation in less than one layer in this many is not worth doing in all


@dataclasses.dataclass(frozen=True)
class Row:
    """A leaf that stands for `stack[index]`."""

    stack: Array
    index: int

    def array(self) -> Array:
        return jax.lax.index_in_dim(self.stack, self.index, keepdims=False)


def call(function: Callable, *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, where any leaf of the arguments or of the result may be a `Row`."""
    shapes = jax.tree.map(like, arguments)
    program, result = jax.make_jaxpr(function, return_shape=True)(*shapes)
    graph = _Graph()
    outputs = graph.add(program, [*map(graph.given, jax.tree.leaves(arguments))])
    for node in graph.nodes.values():
        node.run()
    return jax.tree.unflatten(jax.tree.structure(result), map(_leaf, outputs))


def like(leaf: Row | Array) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, Row):
        return jax.ShapeDtypeStruct(leaf.stack.shape[1:], leaf.stack.dtype)
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def stacked(leaves: dict[int, Row | Array], length: int) -> Array:
    """The stack with these rows. Its other rows may hold anything."""
    sources, rows = {}, collections.defaultdict(list)
    for index, leaf in leaves.items():
        in_place = isinstance(leaf, Row) and (leaf.index, len(leaf.stack)) == (index, length)
        source = leaf.stack if in_place else as_array(leaf)  # type: ignore[union-attr]
        sources[id(source)] = source
        rows[id(source)].append(index)
    first = next(iter(leaves.values()))
    if len(sources) > _FEW:
        return jnp.stack([as_array(leaves.get(index, first)) for index in range(length)])
    (_, stack), *others = sources.items()
    stack = jnp.broadcast_to(stack, (length, *like(first).shape))
    for name, source in others:
        chosen = np.isin(np.arange(length), rows[name]).reshape(-1, *[1] * (stack.ndim - 1))
        stack = jnp.where(chosen, source, stack)
    return stack


class _Layer(NamedTuple):
    row: int
    of: int


class _Value(NamedTuple):
    """One of a node's results, in one layer, or with no layer if it belongs to none."""

    node: "_Node"
    result: int
    layer: _Layer | None


@dataclasses.dataclass(eq=False)
class _Node:
    """An operation, and the layers in which it is done. Their literal numbers may differ.

    Attributes:
        step: The operation, or None for an array that was given.
        mixes: Whether it joins several layers, as a term of a sum over them does.
        operands: Those in each layer.
        merged: The results. If there are layers, each is a stack.
        apart: The results in each layer, if they were not merged.
    """

    step: JaxprEqn | None
    mixes: bool = False
    operands: dict[_Layer | None, Sequence["_Operand"]] = dataclasses.field(default_factory=dict)
    merged: Sequence[Array] = ()
    apart: dict[_Layer | None, Sequence[Array]] = dataclasses.field(default_factory=dict)

    def run(self) -> None:
        if (step := self.step) is None:
            return
        layer, first = next(iter(self.operands.items()))
        if layer is None or len(self.operands) < (layer.of if _loops(step) else layer.of / _FEW):
            for each, operands in self.operands.items():
                self.apart[each] = _bind(step, [as_array(_leaf(operand)) for operand in operands])
            return
        stacks = {i: s for i in range(len(first)) if (s := self._stack(i, layer.of)) is not None}

        def one(rows: dict) -> Sequence[Array]:
            return _bind(step, [rows[i] if i in rows else _leaf(a) for i, a in enumerate(first)])

        self.merged = jax.lax.map(one, stacks) if _is_delicate(step) else jax.vmap(one)(stacks)

    def _stack(self, position: int, length: int) -> Array | np.ndarray | None:
        """One operand in every layer, or None if it is the same in all."""
        operands = {layer.row: each[position] for layer, each in self.operands.items() if layer}
        first = next(iter(operands.values()))
        if isinstance(first, _Value):
            if first.layer is None:
                return None
            return stacked({row: _leaf(each) for row, each in operands.items()}, length)
        if len(set(map(_number, operands.values()))) == 1:
            return None
        numbers = [_leaf(operands.get(row, first)) for row in range(length)]
        return np.array(numbers, first.aval.dtype)  # type: ignore[attr-defined]


_Operand = _Value | Literal


class _Graph:
    """The operations of a program, in order, with those that are alike in one node."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, _Node] = {}
        self._uses: collections.Counter = collections.Counter()

    def given(self, leaf: Row | Array) -> _Value:
        array, layer = leaf, None
        if isinstance(leaf, Row):
            array, layer = leaf.stack, _Layer(leaf.index, len(leaf.stack))
        return _Value(self.nodes.setdefault(id(array), _Node(None, merged=[array])), 0, layer)  # type: ignore[list-item]

    def add(self, program: ClosedJaxpr, inputs: Sequence[_Operand]) -> list[_Operand]:
        jaxpr, constants = program.jaxpr, map(self.given, program.consts)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(name: Any) -> _Operand:  # noqa: ANN401
            if not isinstance(name, Literal):
                return known[name]
            return self.given(name.val) if np.ndim(name.val) else name

        for step in jaxpr.eqns:
            known.update(
                zip(step.outvars, self._step(step, [*map(read, step.invars)]), strict=True)
            )
        return [*map(read, jaxpr.outvars)]

    def _step(self, step: JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
        layers = {each.layer for each in operands if isinstance(each, _Value)} - {None}
        if step.primitive.name == "jit":
            return self.add(step.params["jaxpr"], operands)
        if step.primitive.name == "cond" and len(layers) > 1 and not step.effects:
            return self._select(step, operands)
        key: Hashable
        mixes = len(layers) > 1 or any(_goes_on(step, each) for each in operands)
        if layers and not mixes and not step.effects:
            layer = layers.pop()
            key = _operation(step), *map(_in_any_layer, operands)
            self._uses[key, layer] += 1  # a layer may do it twice, with other literals
            key = key, self._uses[key, layer]
        else:
            layer, named = None, (a if isinstance(a, _Value) else _number(a) for a in operands)
            key = object() if step.effects else (_operation(step), *named)
        if (node := self.nodes.get(key)) is None:
            node = self.nodes[key] = _Node(step, mixes)
        node.operands[layer] = operands
        return [_Value(node, index, layer) for index in range(len(step.outvars))]

    def _select(self, step: JaxprEqn, operands: list[_Operand]) -> list[_Operand]:
        """A branch over the whole tree, as in `optax.MultiSteps`, becomes a choice of results."""
        branches = [self.add(branch, operands[1:]) for branch in step.params["branches"]]
        choose, index, chosen = jax.jit(jax.lax.select_n), step.invars[0].aval, []
        for name, *cases in zip(step.outvars, *branches, strict=True):
            program = choose.trace(index, *[name.aval] * len(cases)).jaxpr
            chosen += self.add(program, [operands[0], *cases])
        return chosen


def _goes_on(step: JaxprEqn, operand: _Operand) -> bool:
    """Whether the operand is a running total over layers, to which this step adds a term."""
    total = operand.node.step if isinstance(operand, _Value) and operand.node.mixes else None
    return total is not None and total.primitive is step.primitive


def _leaf(operand: _Operand) -> Any:  # noqa: ANN401
    if isinstance(operand, Literal):
        return operand.val
    node, result, layer = operand
    if node.apart:
        return node.apart[layer][result]
    return node.merged[result] if layer is None else Row(node.merged[result], layer.row)


def as_array(leaf: Row | Array) -> Array:
    return leaf.array() if isinstance(leaf, Row) else leaf


def _bind(step: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
    with step.ctx.manager:
        results = step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params))
    return results if step.primitive.multiple_results else [results]


def _in_any_layer(operand: _Operand) -> Hashable:
    if isinstance(operand, Literal):
        return operand.aval
    return operand.node, operand.result, operand.layer and operand.layer.of


def _number(literal: Any) -> Hashable:  # noqa: ANN401
    return literal.aval, np.asarray(literal.val, literal.aval.dtype).tobytes()


def _operation(step: JaxprEqn) -> Hashable:
    return step.primitive, *((name, _by_value(value)) for name, value in step.params.items())


def _by_value(parameter: Any) -> Hashable:  # noqa: ANN401
    """The body of a loop is traced anew for each layer, so bodies are compared step by step."""
    if isinstance(parameter, tuple):
        return tuple(map(_by_value, parameter))
    if not isinstance(parameter, ClosedJaxpr) or parameter.consts:
        return parameter
    body: Jaxpr = parameter.jaxpr
    made = [*body.invars, *(name for step in body.eqns for name in step.outvars)]
    order = {name: (index, name.aval) for index, name in enumerate(made)}

    def names(variables: Sequence) -> Hashable:
        return tuple(_number(v) if isinstance(v, Literal) else order[v] for v in variables)

    return tuple((_operation(step), names(step.invars)) for step in body.eqns), names(body.outvars)


def _loops(step: JaxprEqn) -> bool:
    """Whether it has a program inside, which might never end on a row that it was not meant for."""
    return any(True for _ in jaxprs_in_params(step.params))


def _is_delicate(step: JaxprEqn) -> bool:
    """Under `vmap`, a factorisation may deadlock, and some kinds of key draw other numbers."""
    is_random = step.primitive.name.startswith("random_")
    return _loops(step) or is_random or linalg.is_jaxs(step.primitive)
