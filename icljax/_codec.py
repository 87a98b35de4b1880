"""A model's structure as JSON, with its arrays set aside by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from icljax import heads, kernels, model
from icljax._core.pytree import is_static
from icljax.construct import GPTarget, LeastSquaresTarget, LocalPolynomialTarget, Rectified
from icljax.model import Concat, Fixed, Mixed, Scaled, Slot, Sum
from icljax.symbols import TokenModel

# These tags and the classes' field names are the file format. A new field needs a default that
# keeps the old behaviour; any other change needs a new version and a migration.
TYPES: dict[str, Any] = {
    "transformer": model.Transformer,
    "token_model": TokenModel,
    "embedding": model.Embedding,
    "block": model.Block,
    "loop": model.Loop,
    "attention": model.Attention,
    "skip": model.Skip,
    "feed_forward": model.FeedForward,
    "norm": model.Norm,
    "tied": model.Tied,
    "per_layer": model.PerLayer,
    "map.slot": Slot,
    "map.fixed": Fixed,
    "map.scaled": Scaled,
    "map.mixed": Mixed,
    "map.sum": Sum,
    "map.concat": Concat,
    "kernel.rbf": kernels.RBF,
    "kernel.matern": kernels.Matern,
    "kernel.linear": kernels.Linear,
    "kernel.sum": kernels.Sum,
    "head.point": heads.Point,
    "head.gaussian": heads.Gaussian,
    "head.moments": heads.Moments,
    "head.bins": heads.Bins,
    "head.moment_bins": heads.MomentBins,
    "head.relu_network": heads.ReLUNetwork,
    "kernel.rectified": Rectified,
    "target.local_polynomial": LocalPolynomialTarget,
    "target.gp": GPTarget,
    "target.least_squares": LeastSquaresTarget,
}
TAGS = {kind: tag for tag, kind in TYPES.items()}


def encode(tree: Any) -> tuple[Any, dict[str, Any]]:
    """Returns JSON data, and the arrays that it names. The names are `leaf_name`'s."""
    arrays: dict[str, Any] = {}
    functions: dict[str, Any] = {}

    def setting(value: Any) -> Any:
        if isinstance(value, model.Registers):
            return {"type": "registers", "widths": [list(item) for item in value._widths.items()]}
        if not callable(value):
            return value.item() if isinstance(value, np.generic) else value
        if functions.setdefault(name := function_name(value), value) != value:
            raise ValueError(
                f"Two different attention functions are both called {name}, and a file holds only "
                "their names. Give each a name of its own."
            )
        return {"type": "function", "name": name}

    def visit(node: Any, path: tuple[str, ...]) -> Any:
        if node is None:
            return None
        if type(node) in TAGS:
            fields = {
                f.name: setting(value) if is_static(f) else visit(value, (*path, f.name))
                for f in dataclasses.fields(node)
                for value in [getattr(node, f.name)]
            }
            return {"type": TAGS[type(node)], "fields": fields}
        if type(node) in (tuple, list):
            items = [visit(item, (*path, str(i))) for i, item in enumerate(node)]
            return {"type": type(node).__name__, "items": items}
        if type(node) is dict and all(isinstance(key, str) for key in node):
            return {"type": "dict", "items": {k: visit(node[k], (*path, k)) for k in sorted(node)}}
        name = ".".join(path)
        if not isinstance(node, jax.Array | np.ndarray | np.number | float | int) or name in arrays:
            raise ValueError(
                f"Cannot store {name}, a {type(node).__name__}. A model file holds arrays and "
                "icljax's own layers, kernels and heads."
            )
        arrays[name] = node if hasattr(node, "dtype") else jnp.asarray(node, float)
        return {"type": "array", "name": name}

    return visit(tree, ()), arrays


def decode(data: Any, arrays: Mapping[str, Any], attention: Any = None) -> Any:
    """The inverse of `encode`. Values are not checked: training may have taken them anywhere."""
    functions: set[str] = set()
    given = attention if isinstance(attention, Mapping) else {function_name(attention): attention}

    def visit(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "array":
                return arrays[node["name"]]
            case "tuple":
                return tuple(map(visit, node["items"]))
            case "list":
                return list(map(visit, node["items"]))
            case "dict":
                return {key: visit(item) for key, item in node["items"].items()}
            case "registers":
                return model.Registers(**dict(node["widths"]))
            case "function":
                functions.add(node["name"])
                return given.get(node["name"])
        kind, stored = TYPES.get(node["type"]), node["fields"]
        fields = {} if kind is None else {f.name: f.default for f in dataclasses.fields(kind)}
        if kind is None or stored.keys() - fields.keys():
            raise ValueError(f"This icljax does not know the file's {node['type']!r}. Upgrade it.")
        result = object.__new__(kind)
        result._set(**fields | {name: visit(value) for name, value in stored.items()})
        return result

    tree = visit(data)
    if missing := functions - given.keys():
        raise ValueError(
            f"The model uses the attention function {min(missing)}, and a file holds no code. Pass "
            f"it as attention=, or if its name has changed, as {{{min(missing)!r}: function}}."
        )
    if attention is not None and not functions:
        raise ValueError("The model uses no attention function of yours. Leave out attention=.")
    return tree


def function_name(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a functools.partial
    return getattr(inner, "__name__", type(inner).__name__)
