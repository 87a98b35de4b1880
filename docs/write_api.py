"""Writes api.md from the docstrings of the public names. With --check, only compares."""

import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = (
    *(
        "",
        "attention",
        "kernels",
        "heads",
        "model",
        "construct",
        "construct.solvers",
        "construct.relu",
        "reference",
    ),
    *("priors", "train", "analysis", "plot", "symbols", "sklearn", "flax"),
)
PAGE = Path(__file__).with_name("api.md")
HEADER = """# API reference

`docs/write_api.py` makes this page from the docstrings, where `help` also shows examples. The names
here are the public ones. Every pytree class also has `replace(**changes)`."""


def signature(name: str, value: Any) -> str:
    """Without annotations or reprs, which differ between versions."""

    class Omitted:
        def __repr__(self) -> str:
            return "..."

    def plain(p: inspect.Parameter) -> inspect.Parameter:
        simple = p.default is p.empty or isinstance(p.default, str | int | float | tuple | None)
        return p.replace(annotation=p.empty, default=p.default if simple else Omitted())

    if isinstance(value, property):
        return name
    function = value.__init__ if inspect.isclass(value) and not issubclass(value, tuple) else value
    if (
        not inspect.isfunction(function)
        and not hasattr(value, "_fields")
        and inspect.isclass(value)
    ):
        return name
    given = [
        p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(list(map(plain, given)))}"


def prose(value: Any) -> str:
    """The docstring up to its example, with each section as a list."""
    text = inspect.cleandoc(value.__doc__ or "").split(">>>")[0].strip()

    def section(match: re.Match) -> str:
        body = re.sub(r"\n +", " ", textwrap.dedent(match[2])).splitlines()
        if match[1] == "Returns":
            return f"Returns: {' '.join(body)}\n"
        items = "".join("- `{}`: {}\n".format(*line.split(": ", 1)) for line in body)
        return items if match[1] == "Args" else f"{match[1]}:\n\n{items}"

    sections = r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)"
    return re.sub(sections, section, text, flags=re.MULTILINE).strip()


def members(kind: type, known: set) -> Iterator[str]:
    """Its methods, and those that it inherits from a private class."""
    seen = {"replace"}
    for base in kind.__mro__:
        if base.__module__.startswith("icljax") and (base is kind or base not in known):
            for name, value in vars(base).items():
                value = getattr(value, "__func__", value)
                public = (name == "__call__" or not name.startswith("_")) and name not in seen
                if public and (inspect.isfunction(value) or isinstance(value, property)):
                    seen.add(name)
                    if name.endswith("_request") or (
                        not value.__doc__
                        and any(hasattr(b, name) for b in kind.__mro__[1:] if b in known)
                    ):
                        continue
                    yield f"- `.{signature(name, value)}` {' '.join(prose(value).split())}".rstrip()


def parts() -> Iterator[str]:
    modules = [importlib.import_module(f"icljax.{name}".rstrip(".")) for name in MODULES]
    known = {getattr(module, name) for module in modules for name in module.__all__}
    known.remove(modules[0].Prediction)  # each prediction lists its `ok`
    done = set()
    yield HEADER
    yield " · ".join(f"[{m.__name__}](#{m.__name__.replace('.', '')})" for m in modules)
    for module in modules:
        yield from (f"## {module.__name__}", prose(module))
        for name in module.__all__:
            if (value := getattr(module, name)) not in done and not inspect.ismodule(value):
                done.add(value)
                yield from (f"### {name}", f"`{signature(name, value)}`", prose(value))
                yield "\n".join(members(value, known)) if inspect.isclass(value) else ""


def main() -> None:
    text = "\n\n".join(filter(None, parts())) + "\n"
    if "--check" not in sys.argv:
        PAGE.write_text(text, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != text:
        raise SystemExit("api.md is out of date. Run docs/write_api.py.")


if __name__ == "__main__":
    main()
