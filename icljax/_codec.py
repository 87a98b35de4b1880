"""A model's structure as JSON, with its arrays set aside by name."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from icljax import reference
from icljax._core import registry
from icljax._core.pytree import is_static
from icljax._core.types import Json, PyTree
from icljax.model import Registers

Functions: TypeAlias = Callable | Iterable[Callable] | Mapping[str, Callable] | None
# The only functions that a file can name without the user's passing them.
_ESTIMATORS = {name: getattr(reference, name) for name in reference.__all__}


def encode(tree: PyTree) -> tuple[Json, dict[str, ArrayLike]]:
    """Returns JSON data, and the arrays that it names. The names are `leaf_name`'s."""
    arrays: dict[str, ArrayLike] = {}
    functions: dict[str, Callable] = {}

    def setting(value: object, path: tuple[str, ...]) -> Json:
        if isinstance(value, Registers):
            return {"type": "registers", "widths": [list(item) for item in value._widths.items()]}
        if isinstance(value, tuple):
            return {"type": "tuple", "items": [setting(item, path) for item in value]}
        if isinstance(value, np.generic | str | int | float | None):
            return value.item() if isinstance(value, np.generic) else value
        if not callable(value):
            raise ValueError(
                f"Cannot store {'.'.join(path)}, a {type(value).__name__}. A static field may be "
                "a number, a string, None, a function or a tuple of those."
            )
        if _ESTIMATORS.get(name := function_name(value)) is value:
            return {"type": "reference", "name": name}
        if functions.setdefault(name, value) != value:
            raise ValueError(
                f"Two different functions are both called {name}, and a file holds only their "
                "names. Give each a name of its own."
            )
        return {"type": "function", "name": name, "arguments": _arguments(value)}

    def visit(node: PyTree, path: tuple[str, ...]) -> Json:
        if node is None:
            return None
        if tag := registry.tag_of(type(node)):
            fields = {
                f.name: (setting if is_static(f) else visit)(getattr(node, f.name), (*path, f.name))
                for f in dataclasses.fields(node)
            }
            return {"type": tag, "fields": fields}
        if type(node) in (tuple, list):
            items = [visit(item, (*path, str(i))) for i, item in enumerate(node)]
            return {"type": type(node).__name__, "items": items}
        if type(node) is dict and all(isinstance(key, str) for key in node):
            return {"type": "dict", "items": {k: visit(node[k], (*path, k)) for k in sorted(node)}}
        name = ".".join(path)
        if not isinstance(node, jax.Array | np.ndarray | np.number | float | int) or name in arrays:
            raise ValueError(
                f"Cannot store {name}, a {type(node).__name__}. A model file holds arrays, layers, "
                "kernels, heads, targets and solvers. Declare other fields with icljax.static."
            )
        arrays[name] = node if hasattr(node, "dtype") else jnp.asarray(node, float)
        return {"type": "array", "name": name}

    return visit(tree, ()), arrays


def decode(
    data: Json, arrays: Mapping[str, ArrayLike], attention: Functions, functions: Functions
) -> PyTree:
    """The inverse of `encode`. Values are not checked: training may have taken them anywhere."""
    given, used = _by_name(attention) | _by_name(functions), set()

    def function(name: str, arguments: str | None, role: str) -> Callable:
        used.add(name)
        if name in given:
            if (
                arguments
                and function_name(given[name]) == name
                and _arguments(given[name]) != arguments
            ):
                raise ValueError(
                    f"The model uses functools.partial({name}, {arguments}). Pass that."
                )
            return given[name]
        advice = f"Pass it as functions=, or if its name has changed, as {{{name!r}: function}}."
        if role != "target":
            raise ValueError(
                f"The model uses the {role} {name}, and a file holds no code. {advice}"
            )
        text = f"The model's target needs the function {name}, so it has no diagnostics. {advice}"
        absent.append(text)
        return registry.Absent(name)

    def visit(node: Json, role: str) -> PyTree:
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "array":
                return arrays[node["name"]]
            case "tuple":
                return tuple(visit(item, role) for item in node["items"])
            case "list":
                return [visit(item, role) for item in node["items"]]
            case "dict":
                return {key: visit(item, role) for key, item in node["items"].items()}
            case "registers":
                return Registers(**dict(node["widths"]))
            case "reference" if node["name"] in _ESTIMATORS:
                return _ESTIMATORS[node["name"]]
            case "function":
                return function(node["name"], node.get("arguments"), role)
        kind, stored = registry.find(node["type"]), node["fields"]
        role = {"attention": "attention function", "target.equals": "target"}.get(
            node["type"], "function"
        )
        result: PyTree = object.__new__(kind)
        result._set(**_defaults(kind, stored), **{k: visit(v, role) for k, v in stored.items()})
        return result

    absent: list[str] = []
    tree = visit(data, "function")
    if given and not used:
        raise ValueError(
            "The model uses no function of yours. Leave out attention= and functions=."
        )
    for text in absent:
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return tree


def function_name(function: Callable) -> str:
    inner = getattr(function, "func", function)  # of a functools.partial
    return getattr(inner, "__name__", type(inner).__name__)


def _arguments(function: Callable) -> str | None:
    """Those that a `functools.partial` fixes, as far as they can be written down."""
    if not isinstance(function, functools.partial):
        return None
    given = [("", a) for a in function.args] + [
        (f"{k}=", a) for k, a in sorted(function.keywords.items())
    ]
    return ", ".join(
        k + (repr(a) if isinstance(a, str | int | float | None) else "...") for k, a in given
    )


def _by_name(functions: Functions) -> dict[str, Callable]:
    if isinstance(functions, Mapping):
        return dict(functions)
    return {function_name(f): f for f in ([functions] if callable(functions) else functions or ())}


def _defaults(kind: type, stored: Mapping[str, Json]) -> dict[str, object]:
    """Of the fields that a class has gained since the file was written."""
    fields = {f.name: f.default for f in dataclasses.fields(kind)}
    added = {name: default for name, default in fields.items() if name not in stored}
    if stored.keys() - fields.keys() or any(d is dataclasses.MISSING for d in added.values()):
        raise ValueError(
            f"The file's {kind.__name__} has the fields {', '.join(stored) or 'none'}, but the "
            f"class here has {', '.join(fields) or 'none'}."
            + (" Upgrade icljax." if registry.is_ours(kind) else "")
        )
    return added
