"""The classes that a file may name. A class enters when it is defined, so loading imports nothing.

icljax's own classes declare a tag, which with their field names is the file format. A new field
needs a default that keeps the old behaviour; any other change needs a new version and a migration.
A user's class goes by "module:name", and by the tag that it declares if it has moved.
"""

import dataclasses
import sys
from pathlib import Path
from typing import NoReturn

TYPES: dict[str, type] = {}
_SCRIPTS = ("__main__", "__mp_main__")  # the second is the script in a worker process


def register(kind: type, tag: str | None) -> None:
    """Enters a class under its tag. A class that a notebook defines again replaces the old one."""
    if not is_ours(kind):
        TYPES[place := f"{kind.__module__}:{kind.__qualname__}"] = kind
        tag = tag or place
    if tag is not None:
        TYPES[tag] = kind
        kind._tag = tag  # type: ignore[attr-defined]


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("icljax.")


def tag_of(kind: type) -> str | None:
    return vars(kind).get("_tag")


def find(tag: str) -> type:
    """The class that a file names. A class of the same name in another module does not count."""
    if tag in TYPES:
        return TYPES[tag]
    if ":" not in tag:
        raise ValueError(f"This icljax does not know the file's {tag!r}. Upgrade it.")
    module, name = _module(tag), _name(tag)
    namesakes = [other for other in TYPES if ":" in other and _name(other) == name]
    moves = (other for other in namesakes if _module(other) != module or module in _SCRIPTS)
    found = {TYPES[other] for other in moves if is_module(module, _module(other))}
    if len(found) == 1:
        return found.pop()
    others = " or ".join(other.replace(":", ".") for other in namesakes)
    moved = f" If it is now {others}, say so where that is defined: class {name}(..., tag={tag!r})."
    raise ValueError(
        f"The model uses the class {name}, from {module}, which has not been defined here. A file "
        f"holds no code: import that class before loading.{moved if namesakes else ''}"
    )


def is_module(stored: str, present: str) -> bool:
    """Whether the module that a file names could be the one that is present.

    A script's module is always called `__main__`, so what was saved from a script matches any
    module. What was saved from a named module matches the running script if that is its file.
    """
    if stored == present or stored in _SCRIPTS:
        return True
    if present not in _SCRIPTS:
        return False
    path = Path(getattr(sys.modules[present], "__file__", None) or "")
    return f".{'.'.join(path.parent.absolute().parts)}.{path.stem}".endswith(f".{stored}")


def _module(tag: str) -> str:
    return tag.partition(":")[0]


def _name(tag: str) -> str:
    return tag.partition(":")[2].rpartition(".")[2]


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for a function that a file names, and that was not given when it was loaded."""

    __name__: str
    module: str | None = None

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise ValueError(f"The function {self.__name__} was not given to load, as functions=.")
