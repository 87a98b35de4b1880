"""The tables of docs/papers/local-polynomial.md."""

from icljax.experiments._report import distinct, where

from .common import cell, listing, markdown, pivot, rows

CASE = {"dim": "d", "degree": "Degree"}


def _size_and_error(row: dict) -> str:
    return f"{row['blocks']:,}" + (f" ({row['worst']:.0e})" if "worst" in row else "")


def local_variants() -> str:
    return pivot(rows("locpol-construction", "variants"), CASE, "variant", _size_and_error)


def local_solvers() -> str:
    found = rows("locpol-construction", "solvers")
    return pivot(found, CASE | {"solver": "Solver"}, "tolerance", _size_and_error)


def local_sizes() -> str:
    names = {"blocks": "Blocks", "parameters": "Parameters", "worst": "Worst error"}
    found = [
        row | {"ok": f"{row['ok']['mean']:.0%}"} for row in rows("locpol-construction", "sizes")
    ]
    return listing(found, dim="d", n="n", **names, ok="`ok`", earlier="n^(d/(2α+d))")


def local_rates() -> str:
    found = rows("locpol-rate", "slope")
    return pivot(found, {"case": "", "theory": "Theory", "method": ""}, "part", "slope")


def local_pretrained() -> str:
    def show(row: dict) -> str:
        return cell(row["risk"]) + (f" ({row['published']})" if row["published"] else "")

    slopes = {row["method"]: cell(row["slope"]) for row in rows("locpol-pretrain", "slope")}
    found = rows("locpol-pretrain", "risk")
    body = [[m, *map(show, where(found, method=m)), slope] for m, slope in slopes.items()]
    gaps = (cell(row["above_best_linear"]) for row in where(found, method="transformer"))
    body.append(["transformer − best linear", *gaps, ""])
    return markdown(["n", *distinct(found, "n"), "Slope"], body)


def local_prompts() -> str:
    setting = {"n": "n", "threshold": "The theorem's Γ"}
    return pivot(rows("locpol-pretrain", "prompts"), setting, "prompts", "over_best_linear")
