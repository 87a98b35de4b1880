"""The keys and types of a training config, checked before anything is built.

These tables are the file format: keys may be added, but never renamed or removed.
"""

import difflib
import json
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from icljax._core.types import Json

VERSION = 1


class Table(NamedTuple):
    required: Mapping[str, "Spec"]
    optional: Mapping[str, "Spec"]


# A spec is a Python type, [spec] for a list, a tuple of alternatives, a Table, or a dict of Tables
# among which the key "type" chooses.
Spec: TypeAlias = type | Sequence["Spec"] | Table | dict[str, Table]
NUMBERS: Spec = (float, [float])
_SCALES: dict[str, Spec] = {"lengthscale": NUMBERS, "amplitude": float}
KERNEL: dict[str, Table] = {
    "RBF": Table({}, _SCALES),
    "Matern": Table({}, _SCALES | {"nu": float}),
    "RationalQuadratic": Table({}, _SCALES | {"alpha": float}),
    "Periodic": Table({}, _SCALES | {"period": NUMBERS}),
    "Linear": Table({}, {"variance": NUMBERS}),
    "Constant": Table({}, {"variance": float}),
}
KERNEL["Sum"] = KERNEL["Product"] = Table({"first": KERNEL, "second": KERNEL}, {})

INPUTS = {
    "Normal": Table({}, {"mean": NUMBERS, "scale": NUMBERS}),
    "Uniform": Table({}, {"low": NUMBERS, "high": NUMBERS}),
    "Ball": Table({}, {}),
}
_OBSERVED: dict[str, Spec] = {"noise": float, "inputs": INPUTS}
PRIOR: dict[str, Table] = {
    "GP": Table({"kernel": KERNEL, "noise": float, "dim": int}, {"inputs": INPUTS}),
    "Linear": Table({"dim": int}, _OBSERVED | {"variance": NUMBERS}),
    "SparseLinear": Table({"dim": int}, _OBSERVED | {"nonzero": int}),
    "ReLUNetwork": Table({"dim": int}, _OBSERVED | {"hidden": int}),
    "DecisionTree": Table({"dim": int}, _OBSERVED | {"depth": int}),
    "Fourier": Table(
        {}, _OBSERVED | {"dim": int, "smoothness": float, "frequency": float, "terms": int}
    ),
    "Holder": Table({"dim": int}, _OBSERVED | {"smoothness": float, "octaves": int}),
    "Besov": Table(
        {"dim": int},
        _OBSERVED
        | {"smoothness": float, "levels": int, "wavelet": str, "shift": [float], "spread": [float]},
    ),
}
PRIOR["MultiIndex"] = Table(
    {"dim": int, "noise": float, "link": {"Besov": PRIOR["Besov"]}},
    {"inputs": INPUTS, "frames": (str, [[[float]]]), "weights": [float]},
)
PRIOR["Logistic"] = Table({"dim": int}, {"classes": int, "variance": NUMBERS, "inputs": INPUTS})
PRIOR["Linked"] = Table({"prior": PRIOR}, {"classes": int, "link": str})
PRIOR["Cut"] = Table({"prior": PRIOR}, {"classes": int, "edges": [float]})
PRIOR["Tabular"] = Table({}, {"dim": int, "classes": int})
PRIOR["Mixture"] = Table({"priors": [PRIOR]}, {"weights": [float]})
PRIOR["Pool"] = PRIOR["FixedPrompts"] = Table({"prior": PRIOR, "size": int}, {"seed": int})

HEAD = {
    "Point": Table({}, {}),
    "Gaussian": Table({}, {}),
    "Categorical": Table({"classes": int}, {}),
    "Bins": Table({}, {"bins": int, "edges": [float], "tails": bool}),
}
_SOLVER: dict[str, Spec] = {
    "solver": str,
    "spectrum": [float],
    "step_size": NUMBERS,
    "momentum": NUMBERS,
}
MODEL = {
    "init": Table(
        {"dim": int},
        dict.fromkeys(("width", "depth", "heads", "hidden", "fourier_features"), int)
        | dict.fromkeys(("gated", "causal", "loop", "fused"), bool)
        | {"attention": str, "activation": str, "precision": str, "head": HEAD},
    ),
    "gp": Table(
        {"kernel": KERNEL, "noise": float, "dim": int, "depth": int},
        _SOLVER | {"max_context": int, "attention": str, "self_weight": bool},
    ),
    "least_squares": Table(
        {"dim": int, "depth": int},
        _SOLVER | {"ridge": float, "preconditioner": ([float], [[float]])},
    ),
    "logistic": Table(
        {"kernel": KERNEL, "ridge": float, "dim": int, "depth": int},
        {"classes": int, "largest": float, "relus": int},
    ),
    "load": Table({"path": str}, {}),
}
_OPTIONS: dict[str, Spec] = {"weight_decay": float, "clip": float, "steps": int}
OPTIMIZER = {
    "muon": Table({}, _OPTIONS | {"learning_rate": float}),
    "adamw": Table({"learning_rate": float}, _OPTIONS),
}
TRAIN = Table(
    {"steps": int},
    dict.fromkeys(("batch_size", "queries", "micro_batch", "steps_per_dispatch"), int)
    | dict.fromkeys(("checkpoint_every", "evaluate_every", "evaluate_tasks", "log_every"), int)
    | dict.fromkeys(("bfloat16", "remat", "shard"), bool)
    | {"context": (int, [int]), "loss": str, "precision": str, "trainable": (str, [str])},
)
CURRICULUM = Table({"steps": int}, {"context": int, "dim": int, "weights": [float]})
CONFIG = Table(
    {"prior": PRIOR, "model": MODEL, "train": TRAIN},
    {
        "version": int,
        "seed": int,
        "float64": bool,
        "optimizer": OPTIMIZER,
        "curriculum": CURRICULUM,
    },
)
_NAMES: dict[type, str] = {
    int: "an integer",
    float: "a number",
    str: "a string",
    bool: "true or false",
}


def read(path: Path) -> dict:
    """Parses and checks a config. The error lists every problem."""
    try:
        raw = path.read_bytes()
        # Notepad adds a byte-order mark, and PowerShell writes UTF-16.
        config = tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = " Write a Windows path in single quotes." if "\\" in str(error) else ""
        raise ValueError(f"{path} is not valid TOML: {error}.{hint}") from None
    if isinstance(version := config.get("version", 1), int) and not 1 <= version <= VERSION:
        raise ValueError(f"{path} has version {version}, and this icljax reads 1 to {VERSION}.")
    if problems := _problems("", config, CONFIG):
        raise ValueError(" ".join([f"{path} cannot be run:", *problems]))
    return config


def _problems(where: str, value: Json, spec: Spec) -> list[str]:
    wrong = [f"{where} must be {_describe(spec)}; got {value!r}."]
    if isinstance(spec, Table | dict):
        return _table_problems(where, value, spec) if isinstance(value, dict) else wrong
    if isinstance(spec, tuple):
        return wrong if all(_problems(where, value, option) for option in spec) else []
    if isinstance(spec, list):
        if not isinstance(value, list):
            return wrong
        return [
            p for i, item in enumerate(value) for p in _problems(f"{where}[{i}]", item, spec[0])
        ]
    return [] if type(value) is spec or (spec is float and type(value) is int) else wrong


def _table_problems(where: str, table: dict, spec: Table | dict[str, Table]) -> list[str]:
    """It also rewrites the table's type in the letter case that the library uses."""
    prefix = f"{where}." if where else ""
    if isinstance(spec, dict):
        kind = table.get("type")
        kind = table["type"] = {name.lower(): name for name in spec}.get(str(kind).lower(), kind)
        if kind not in tuple(spec):
            found = "is missing" if kind is None else f"cannot be {kind!r}"
            return [f"{prefix}type {found}. {_advice(str(kind), spec)}"]
        spec, table = spec[kind], {key: value for key, value in table.items() if key != "type"}
    known = {**spec.required, **spec.optional}
    problems = []
    for key, value in table.items():
        if key in known:
            problems += _problems(prefix + key, value, known[key])
        else:
            problems += [f"{prefix}{key} is not a setting. {_advice(key, known)}"]
    return problems + [f"{prefix}{key} is missing." for key in spec.required if key not in table]


def _advice(word: str, options: Collection[str]) -> str:
    lowered = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(word.lower(), lowered, n=1):
        return f"Did you mean {lowered[close[0]]}?"
    return f"The choices are {', '.join(options)}." if options else "This type takes none."


def _describe(spec: Spec) -> str:
    if isinstance(spec, Table | dict):
        return "a table"
    if isinstance(spec, tuple):
        return ", or ".join(_describe(option) for option in spec)
    return _NAMES[spec] if isinstance(spec, type) else f"a list, each entry {_describe(spec[0])}"
