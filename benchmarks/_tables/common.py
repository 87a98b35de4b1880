"""Reading results, and laying them out."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from icljax.experiments._report import distinct, where

RESULTS = Path(__file__).parents[1] / "results"


def benchmark(name: str) -> dict:
    return json.loads((RESULTS / f"{name}-cpu.json").read_text())


def experiment(name: str) -> dict:
    return json.loads((RESULTS / name / "result.json").read_text())


def rows(name: str, table: str) -> list[dict]:
    return experiment(name)["tables"][table]


def processor(machine: dict) -> str:
    return re.sub(r"\(R\)| Processor.*", "", machine["device"])


def markdown(header: Iterable, body: Iterable[Iterable]) -> str:
    names = list(header)
    lines = [names, ["---"] * len(names), *body]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def estimate(value: dict, digits: int = 3) -> str:
    return f"{value['mean']:.{digits}f} ± {value['stderr']:.{digits}f}".replace("-", "−")


def log(value: dict, theirs: float | None = None) -> str:
    """The log of a mean, with the published figure after it."""
    logged = {"mean": math.log(value["mean"]), "stderr": value["stderr"] / value["mean"]}
    return estimate(logged, 2) + ("" if theirs is None else f" ({theirs:.2f})".replace("-", "−"))


def cell(value: Any) -> str:
    """An estimate keeps the digits down to its standard error's second."""
    if isinstance(value, dict):
        mean, stderr = value["mean"], value["stderr"]
        if not stderr:
            return cell(mean)
        digits = max(0, 1 - math.floor(math.log10(stderr)) - (f"{stderr:e}"[0] > "2"))
        return estimate(value, digits) if digits < 7 else f"{mean:.1e}"
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return text.replace("-", "−", 1) if isinstance(value, int | float) and value < 0 else text


def flops(count: float) -> str:
    """To two digits, with k, M, G or T for the powers of a thousand."""
    rounded = float(f"{count:.1e}")
    power = min(4, int(math.log10(rounded)) // 3)
    return f"{rounded / 1000**power:g}{['', 'k', 'M', 'G', 'T'][power]}"


def listing(found: list[dict], **columns: str) -> str:
    """One line for each row. Each keyword is a field, and its value the heading."""
    return markdown(columns.values(), ([cell(row.get(f)) for f in columns] for row in found))


def pivot(found: list[dict], down: dict[str, str], across: str, show: Any) -> str:
    """`down` maps fields to headings. `show` is a field, or a function of a row."""
    show = show if callable(show) else lambda row, field=show: cell(row.get(field))
    columns, body = distinct(found, across), []
    for labels in dict.fromkeys(tuple(row[field] for field in down) for row in found):
        line = {
            row[across]: show(row) for row in where(found, **dict(zip(down, labels, strict=True)))
        }
        body.append([*map(cell, labels), *(line.get(column, "") for column in columns)])
    heads = (c if isinstance(c, str) else f"{across} {cell(c)}" for c in columns)
    return markdown([*down.values(), *heads], body)


def among(found: list[dict], field: str, *values: Any) -> list[dict]:
    return [row for row in found if row[field] in values]
