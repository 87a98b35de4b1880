"""The classes that a file may name. A class enters when it is defined, so loading imports nothing.

icljax's own classes declare a tag, which with their field names is the file format. A new field
needs a default that keeps the old behaviour; any other change needs a new version and a migration.
A user's class goes by its module and name.
"""

import dataclasses
from typing import NoReturn

TYPES: dict[str, type] = {}


def register(kind: type, tag: str | None) -> None:
    if tag is None and not is_ours(kind):
        tag = f"{kind.__module__}:{kind.__qualname__}"
    if tag is not None:
        TYPES[tag] = kind  # a class that a notebook defines again replaces the old one
        kind._tag = tag  # type: ignore[attr-defined]


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("icljax.")


def tag_of(kind: type) -> str | None:
    return vars(kind).get("_tag")


def find(tag: str) -> type:
    """A user's class may have moved to another module, if no other class has its name."""
    if tag in TYPES:
        return TYPES[tag]
    if ":" not in tag:
        raise ValueError(f"This icljax does not know the file's {tag!r}. Upgrade it.")
    module, name = tag.partition(":")[0], _name(tag)
    found = [other for other in TYPES if ":" in other and _name(other) == name]
    if len(found) != 1:
        trouble = f"could be any of {', '.join(found)}" if found else "has not been defined here"
        raise ValueError(
            f"The model uses the class {name}, from {module}, which {trouble}. A file holds no "
            "code: import or define that class before loading."
        )
    return TYPES[found[0]]


def _name(tag: str) -> str:
    return tag.partition(":")[2].rpartition(".")[2]


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for a function that a file names, and that was not given when it was loaded."""

    __name__: str

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise ValueError(f"The function {self.__name__} was not given to load, as functions=.")
