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
# What an error calls a function, by the tag of the class that holds it.
_ROLES = {"attention": "attention function", "target.equals": "target"}


def encode(tree: PyTree) -> tuple[Json, dict[str, ArrayLike]]:
    """Returns a tree's structure as JSON data, and its arrays under their dotted names."""
    arrays: dict[str, ArrayLike] = {}
    named: dict[str, Callable] = {}

    def claim(name: str, code: Callable, plural: str) -> None:
        if named.setdefault(name, code) != code:
            raise ValueError(
                f"Two different {plural} are both called {name}, and a file holds only their "
                "names. Give each a name of its own."
            )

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
        if _ESTIMATORS.get(name := _name(value)) is value:
            return {"type": "reference", "name": name}
        claim(name, value, "functions")
        origin = {"module": _module(value), "arguments": _arguments(value)}
        return {"type": "function", "name": name, **origin}

    def visit(node: PyTree, path: tuple[str, ...]) -> Json:
        if node is None:
            return None
        if tag := registry.tag_of(type(node)):
            claim(tag, type(node), "classes")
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


def decode(data: Json, arrays: Mapping[str, ArrayLike], functions: Functions) -> PyTree:
    """The inverse of `encode`.

    No constructor is called, because training may have taken a weight to a value that the
    constructor would refuse.
    """
    given, used, absent = _by_name(functions), set[str](), list[str]()
    vouched = isinstance(functions, Mapping)  # the user has said which function has which name

    def function(name: str, module: str | None, arguments: str | None, role: str) -> Callable:
        used.add(name)
        if name in given:
            found, now = given[name], _module(given[name])
            if arguments and _name(found) == name and _arguments(found) != arguments:
                raise ValueError(
                    f"The model uses functools.partial({name}, {arguments}). Pass that."
                )
            if module and now and not vouched and not registry.is_module(module, now):
                raise ValueError(
                    f"The model uses {module}.{name}, but it was given {now}.{name}. If they are "
                    f"the same function, say so with functions={{{name!r}: function}}."
                )
            return found
        advice = f"Pass it as functions=, or if its name has changed, as {{{name!r}: function}}."
        if role != "target":
            raise ValueError(
                f"The model uses the {role} {name}, and a file holds no code. {advice}"
            )
        text = f"The model's target needs the function {name}, so it has no diagnostics. {advice}"
        absent.append(text)
        return registry.Absent(name, module)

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
                return function(node["name"], node.get("module"), node.get("arguments"), role)
        kind, stored = registry.find(node["type"]), node["fields"]
        role = _ROLES.get(node["type"], "function")
        values = _defaults(kind, stored) | {k: visit(v, role) for k, v in stored.items()}
        result: PyTree = object.__new__(kind)
        for field in dataclasses.fields(kind):
            value = values[field.name]
            result._set(**{field.name: _as_setting(value) if is_static(field) else value})
        return result

    tree = visit(data, "function")
    if given and not used:
        raise ValueError("The model uses no function of yours. Leave out functions=.")
    for text in absent:
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return tree


def _name(function: Callable) -> str:
    inner = getattr(function, "func", function)  # of a functools.partial
    return getattr(inner, "__name__", type(inner).__name__)


def _module(function: Callable) -> str | None:
    """The public part of the name of a function's module. A library may rearrange the rest."""
    if isinstance(function, registry.Absent):
        return function.module
    module = getattr(getattr(function, "func", function), "__module__", None)
    return module and module.partition("._")[0]


def _arguments(function: Callable) -> str | None:
    """The arguments that a `functools.partial` fixes, as text. Only simple values are spelt out."""
    if not isinstance(function, functools.partial):
        return None

    def spelt(value: object) -> str:
        return repr(value) if isinstance(value, str | int | float | None) else "..."

    keywords = [f"{key}={spelt(value)}" for key, value in sorted(function.keywords.items())]
    return ", ".join([*map(spelt, function.args), *keywords])


def _by_name(functions: Functions) -> dict[str, Callable]:
    if isinstance(functions, Mapping):
        return dict(functions)
    named: dict[str, Callable] = {}
    for function in [functions] if callable(functions) else functions or ():
        if named.setdefault(name := _name(function), function) != function:
            raise ValueError(f"Two different functions called {name} were given. Pass only one.")
    return named


def _as_setting(value: object) -> object:
    """Reads a static field. Some were leaves in earlier releases, which stored them as arrays."""
    if isinstance(value, jax.Array | np.ndarray) and not value.ndim:
        return int(number) if (number := float(value)).is_integer() else number
    if isinstance(value, jax.Array | np.ndarray | list) or type(value) is tuple:
        return tuple(map(_as_setting, value))
    return value


def _defaults(kind: type, stored: Mapping[str, Json]) -> dict[str, object]:
    """The default values of the fields that a class has gained since the file was written."""
    fields = {f.name: f.default for f in dataclasses.fields(kind)}
    added = {name: default for name, default in fields.items() if name not in stored}
    if stored.keys() - fields.keys() or any(d is dataclasses.MISSING for d in added.values()):
        raise ValueError(
            f"The file's {kind.__name__} has the fields {', '.join(stored) or 'none'}, but the "
            f"class here has {', '.join(fields) or 'none'}."
            + (" Upgrade icljax." if registry.is_ours(kind) else "")
        )
    return added
