"""Fills each `<!-- table: name -->` in the docs from results/. With --check, only compares."""

import re
import sys
from pathlib import Path

from _tables import (
    adapt,
    classes,
    dynamics,
    general,
    layers,
    local,
    markov,
    ppd,
    raw,
    speed,
    symbols,
)

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PAGES = adapt, classes, dynamics, general, layers, local, markov, ppd, raw, speed, symbols
TABLES = {k: v for page in PAGES for k, v in vars(page).items()}


def main() -> None:
    for path in sorted(DOCS.rglob("*.md")):
        old = path.read_text(encoding="utf-8")
        new = BLOCK.sub(lambda m: f"{m[1]}\n{TABLES[m[2]]()}\n{m[3]}", old)
        if new != old and "--check" in sys.argv:
            raise SystemExit(f"{path.name} is out of date. Run benchmarks/write_tables.py.")
        if new != old:
            path.write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main()
