"""Maps and weights, written out as the equations that they stand for."""

from collections.abc import Iterator

from icljax._core import text
from icljax._core.types import PyTree
from icljax.model import _maps as maps
from icljax.model._maps import Map, PerLayer, Reference


def assignment(output: Map | Reference, result: str) -> str:
    """The equation that adds `result` to the registers of `output`."""
    (target, factors), *more = targets = list(_targets(output, ""))
    if more:
        return f"Δ = {result};  " + ", ".join(f"{t} += {f}Δ" for t, f in targets)
    return f"{target} += {factors}{grouped(result) if factors else result}"


def expression(node: PyTree) -> str:
    """A map or a weight. A weight that differs between a loop's turns is indexed by t."""
    match node:
        case PerLayer():
            return f"{node.name}[t]"
        case Reference() | maps.Slot():
            return node.name
        case maps.Fixed(inner=maps.Slot(name="one")):
            return _number(node.constant)
        case maps.Fixed() | maps.Scaled():
            return _factor(node) + term(node.inner)
        case maps.Constant():
            return expression(node.weight)
        case maps.Mixed():
            return f"{term(node.inner)}·{expression(node.matrix)}"
        case maps.Sum():
            return " + ".join(map(expression, node.terms)).replace("+ −", "− ")
        case maps.Concat(parts=(only,)):
            return expression(only)
        case maps.Concat():
            return f"[{', '.join(map(expression, node.parts))}]"
        case maps.Picked():
            return f"{term(node.inner)}[{_columns(node.columns)}]"
        case maps.Tiled() | maps.Repeated():
            name = "tile" if isinstance(node, maps.Tiled) else "repeat"
            inner = expression(node.inner)
            return inner if node.count == 1 else f"{name}({inner}, {node.count})"
    shape = getattr(node, "shape", ())
    return f"W{list(shape)}".replace(" ", "") if len(shape) > 1 else text.brief(node)


def name_of(thing: object) -> str:
    """What to call a kind of attention, a kernel or an activation."""
    if isinstance(thing, str | Reference):
        return thing if isinstance(thing, str) else expression(thing)
    return getattr(thing, "__name__", type(thing).__name__)


def _targets(output: Map | Reference, factors: str) -> Iterator[tuple[str, str]]:
    """Where an output writes, and with what factors."""
    if isinstance(output, maps.Sum):
        for term in output.terms:
            yield from _targets(term, factors)
    elif isinstance(output, maps.Fixed | maps.Scaled):
        yield from _targets(output.inner, factors + _factor(output))
    elif isinstance(output, maps.Mixed):
        yield from _targets(output.inner, f"{expression(output.matrix)}·{factors}")
    else:
        yield expression(output), factors


def _factor(node: maps.Fixed | maps.Scaled) -> str:
    if isinstance(node, maps.Scaled):
        return f"{expression(node.weight)}·"
    return {1.0: "", -1.0: "−"}.get(node.constant, f"{_number(node.constant)}·")


def _number(value: float) -> str:
    return f"{value:.4g}".replace("-", "−", value < 0)


def _columns(columns: tuple[int, ...]) -> str:
    first, last = columns[0], columns[-1]
    run = len(columns) > 2 and columns == tuple(range(first, last + 1))
    return f"{first}:{last + 1}" if run else ",".join(map(str, columns))


def term(node: PyTree) -> str:
    return grouped(expression(node))


def grouped(formula: str) -> str:
    """In brackets, if it has a sum or a sign outside any."""
    level = 0
    for character in formula:
        level += (character in "([⟨") - (character in ")]⟩")
        if level == 0 and character in "+−":
            return f"({formula})"
    return formula
