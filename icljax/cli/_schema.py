"""Reading a training config, whose keys and values pydantic checks before anything is built.

A table may hold those arguments of its type's function that `_KEYS` lists. The keys and types are
the file format: they may be added to, but never renamed or removed.
"""

import difflib
import inspect
import json
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, NoReturn

from pydantic import AfterValidator, ValidationError, WrapValidator, create_model
from pydantic_core import ErrorDetails

from icljax.cli._parts import TYPES
from icljax.train import Curriculum

VERSION = 1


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
        hint = " Write a Windows path in single quotes." if b"\\" in raw else ""
        raise ValueError(f"{path} is not valid TOML: {error}.{hint}") from None
    if isinstance(version := config.get("version", 1), int) and not 1 <= version <= VERSION:
        raise ValueError(f"{path} has version {version}, and this icljax reads 1 to {VERSION}.")
    try:
        return _checked(config, ["prior", "model", "train"], _TOP)
    except ValidationError as error:
        problems = " ".join(map(_problem, error.errors()))
        raise ValueError(f"{path} cannot be run: {problems}") from None


def _checked(table: dict, required: Collection[str], optional: Collection[str]) -> dict:
    def refuse(key: str) -> NoReturn:
        raise ValueError(f"is not a setting. {_advice(key, [*required, *optional])}")

    fields: dict = {key: _KEYS[key] for key in required}
    fields |= {key: (_KEYS[key], None) for key in optional}
    fields["__pydantic_extra__"] = dict[Annotated[str, AfterValidator(refuse)], object]
    model = create_model("Table", __config__={"strict": True, "extra": "allow"}, **fields)
    return model.model_validate(table).model_dump(exclude_unset=True, warnings=False)


def _arguments(function: Callable) -> tuple[list[str], list[str]]:
    """The required and the optional keys of a table for this function."""
    known = [p for p in inspect.signature(function).parameters.values() if p.name in _KEYS]
    required = [p.name for p in known if p.default is p.empty]
    return required, [p.name for p in known if p.name not in required]


def _table(check: Callable[[dict], dict]) -> object:
    return Annotated[dict, AfterValidator(check)]


def _typed(functions: dict[str, Callable]) -> object:
    """A table whose `type`, in any letter case, names one of the functions."""

    def check(table: dict) -> dict:
        given = table.pop("type", None)
        if not (kind := {name.lower(): name for name in functions}.get(str(given).lower())):
            problem = "has no type" if given is None else f"cannot have the type {given!r}"
            raise ValueError(f"{problem}. {_advice(str(given), functions)}")
        return {"type": kind} | _checked(table, *_arguments(functions[kind]))

    return _table(check)


def _either(union: object, text: str) -> object:
    """A union that gives one error, where pydantic would give one for each of its members."""

    def check(value: object, validate: Callable) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"must be {text}; got {value!r}.") from None

    return Annotated[union, WrapValidator(check)]


def _or_text(kind: object) -> object:
    return Annotated[kind, WrapValidator(lambda v, check: v if isinstance(v, str) else check(v))]


def _problem(error: ErrorDetails) -> str:
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    if error["type"] == "missing":
        return f"{where[1:]} is missing."
    if error["type"] == "value_error":
        return f"{where[1:]} {error['ctx']['error']}"
    wanted = error["msg"].removeprefix("Input should be ").replace("valid dictionary", "table")
    return f"{where[1:]} must be {wanted}; got {error['input']!r}."


def _advice(word: str, options: Collection[str]) -> str:
    lowered = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(word.lower(), lowered, n=1):
        return f"Did you mean {lowered[close[0]]}?"
    return f"The choices are {', '.join(options)}." if options else "This type takes none."


_TOP = ("version", "seed", "float64", "optimizer", "curriculum")
_TRAIN: dict[str, object] = {
    **dict.fromkeys(("batch_size", "queries", "micro_batch", "steps_per_dispatch"), int),
    **dict.fromkeys(("checkpoint_every", "evaluate_every", "evaluate_tasks", "log_every"), int),
    **dict.fromkeys(("bfloat16", "remat", "shard"), bool),
    **dict.fromkeys(("loss", "precision"), str),
    "context": _either(int | list[int], "an integer or a list of integers"),
    "trainable": _or_text(list[str]),
}
_NUMBERS = _either(float | list[float], "a number or a list of numbers")
_MATRIX = _either(float | list[float] | list[list[float]], "a number, a vector or a matrix")
# The type of each key's value, which is the same in every table that has the key.
_KEYS: dict[str, object] = {
    **_TRAIN,
    **{key: _typed(functions) for key, functions in TYPES.items()},
    **dict.fromkeys(("version", "seed", "steps", "dim", "depth", "classes", "size", "bins"), int),
    **dict.fromkeys(("width", "heads", "hidden", "fourier_features", "max_context", "relus"), int),
    **dict.fromkeys(("nonzero", "terms", "octaves", "levels", "outputs", "symbols"), int),
    **dict.fromkeys(("noise", "amplitude", "nu", "alpha", "smoothness", "frequency"), float),
    **dict.fromkeys(("ridge", "largest", "learning_rate", "weight_decay", "clip"), float),
    **dict.fromkeys(("lengthscale", "period", "variance", "step_size", "momentum"), _NUMBERS),
    **dict.fromkeys(("mean", "scale", "low", "high"), _NUMBERS),
    **dict.fromkeys(("weights", "edges", "spectrum", "shift", "spread"), list[float]),
    **dict.fromkeys(("float64", "gated", "causal", "loop", "fused", "tails", "self_weight"), bool),
    **dict.fromkeys(("activation", "solver", "wavelet", "path"), str),
    **dict.fromkeys(("tokens", "positions"), str),
    "attention": _either(str | list[str], "a name or a list of names"),
    "orders": _either(int | list[int], "an integer or a list of integers"),
    **dict.fromkeys(("order", "state", "states", "keys", "convolution"), int),
    **dict.fromkeys(("rate", "change", "decay"), float),
    **dict.fromkeys(("concentration", "penalty", "discount", "radius", "process_noise"), float),
    **dict.fromkeys(("transition", "observation", "control", "initial_mean"), _MATRIX),
    **dict.fromkeys(("process_covariance", "noise_covariance", "initial_covariance"), _MATRIX),
    **dict.fromkeys(("norm", "linear"), bool),
    "preconditioner": _either(list[float] | list[list[float]], "a vector or a matrix"),
    "frames": _or_text(list[list[list[float]]]),
    "link": _or_text(_typed(TYPES["link"])),
    "priors": list[_typed(TYPES["priors"])],  # type: ignore[misc]
    "train": _table(lambda table: _checked(table, ["steps"], _TRAIN)),
    "curriculum": _table(lambda table: _checked(table, *_arguments(Curriculum))),
}
