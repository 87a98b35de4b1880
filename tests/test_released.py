"""What a release promised: every call and config key in samples/released.txt still works.

Run this file to add the present ones to that list. Never remove a line from it.
"""

import ast
import re
from pathlib import Path

from icljax.cli import _parser, _schema

RELEASED = Path(__file__).parent / "samples/released.txt"


def calls():
    """From the API reference, which another test holds to the code."""
    module = owner = None
    for line in (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8").splitlines():
        if found := re.fullmatch(r"## (icljax\S*)", line):
            module = found[1]
        elif found := re.fullmatch(r"`((\w+)(\(.*\))?)`", line):
            owner = f"{module}.{found[2]}"
            yield f"{module}.{found[1]}"
        elif found := re.match(r"- `(\.\w+(\(.*?\))?)`", line):
            yield owner + found[1]


def keys(spec, where, inside=()):
    if isinstance(spec, list | tuple) and not isinstance(spec, _schema.Table):
        for option in spec:
            yield from keys(option, where, inside)
    elif isinstance(spec, dict) and not any(spec is seen for seen in inside):
        for kind, table in spec.items():
            yield from (f"config {kind}", *keys(table, kind, (*inside, spec)))
    elif isinstance(spec, _schema.Table):
        for key, value in (spec.required | spec.optional).items():
            yield from (f"config {where}.{key}", *keys(value, key, inside))


def flags():
    commands = _parser()._subparsers._group_actions[0].choices
    return [f"flag {name} {f}" for name, p in commands.items() for f in p._option_string_actions]


def present():
    return {*calls(), *keys(_schema.CONFIG, "top"), *flags()}


def arguments(signature):
    """The positional names, and each name's default, or None if it is required."""
    found = ast.parse(f"def f({signature.partition('(')[2] or ')'}: ...").body[0].args
    positional = [a.arg for a in found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = positional + [a.arg for a in found.kwonlyargs]
    return positional, {n: d and ast.unparse(d) for n, d in zip(names, defaults, strict=True)}


def extends(new, old):
    (order, defaults), (old_order, old_defaults) = arguments(new), arguments(old)
    return (
        order[: len(old_order)] == old_order
        and all(n in defaults and d in (None, defaults[n]) for n, d in old_defaults.items())
        and all(d is not None for n, d in defaults.items() if n not in old_defaults)
    )


def test_everything_released_still_works():
    now = {line.partition("(")[0]: line for line in present()}
    released = RELEASED.read_text("utf-8").splitlines()
    assert not [old for old in released if old.partition("(")[0] not in now]
    assert not [old for old in released if not extends(now[old.partition("(")[0]], old)]


def test_what_counts_as_a_break():
    old = "f(a, b=1, *, c=2)"
    assert extends("f(a=0, b=1, c=2, *, d=3)", old)
    for new in ("f(b=1, *, c=2)", "f(a, b=5, *, c=2)", "f(a, b=1, *, c=2, d)", "f(a, *, b=1, c=2)"):
        assert not extends(new, old)


if __name__ == "__main__":
    lines = present() | set(RELEASED.read_text("utf-8").splitlines())
    RELEASED.write_text("\n".join(sorted(lines)) + "\n", "utf-8")
