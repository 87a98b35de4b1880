"""The tables of docs/papers/adaptivity.md."""

from icljax.experiments._report import distinct, where

from .common import among, cell, flops, listing, markdown, pivot, rows

LEVEL, CASE = {"smoothness": "β"}, {"smoothness": "β", "r": "r"}
COMPARED = ("transformer", "mixture oracle", "known level", "local polynomial")


def adapt_constructed() -> str:
    def line(name: str, case: dict) -> list:
        found = where(rows(name, "constructed"), **case)
        excess = max((row["excess"] for row in found), key=lambda value: abs(value["mean"]))
        slopes = where(rows(name, "constructed_slope"), **case)
        return [
            f"`{name}`",
            ", ".join(f"{CASE[field]} = {value}" for field, value in case.items()),
            cell({part: 1e6 * value for part, value in excess.items()}),
            f"{max(row['largest_gap'] for row in found):.0e}",
            *(cell(where(slopes, method=m)[0]["slope"]) for m in ("constructed", "mixture oracle")),
        ]

    header = ["Experiment", "Level", "Ratio − 1, in millionths", "Gap", "Slope", "Oracle's slope"]
    lines = (
        line(name, {field: row[field] for field in CASE if field in row})
        for name in ("adapt-smoothness", "adapt-dimension", "adapt-shift")
        for row in where(rows(name, "constructed_slope"), method="constructed")
    )
    return markdown(header, lines)


def adapt_costs() -> str:
    found = [
        row | {"prior": prior, "gflop": float(f"{row['gflop']:.2g}")}
        for prior in ("smoothness", "dimension")
        for row in among(rows(f"adapt-{prior}", "size"), "n", 32, 128, 512)
    ]
    down = {"prior": "Prior", "method": "Model", "depth": "Depth", "width": "Width"}
    return pivot(found, down, "n", "gflop")


def adapt_ratios() -> str:
    return pivot(where(rows("adapt-smoothness", "risk"), method="transformer"), LEVEL, "n", "ratio")


def adapt_risks() -> str:
    found = where(rows("adapt-smoothness", "risk"), n=256)
    order = {name: str(place) for place, name in enumerate(COMPARED)}
    found.sort(key=lambda row: order.get(row["method"], row["method"]))
    return pivot(found, {"method": ""}, "smoothness", "risk")


def adapt_slopes() -> str:
    found = among(rows("adapt-smoothness", "slope"), "method", *COMPARED)
    return pivot(found, LEVEL | {"theory": "Theory"}, "method", "slope")


def adapt_dimension() -> str:
    found = among(among(rows("adapt-dimension", "risk"), "n", 32, 128), "method", *COMPARED)
    ratios = [
        row | {"method": "transformer / oracle", "risk": row["ratio"]}
        for row in where(found, method="transformer")
    ]
    return pivot(found + ratios, CASE | {"n": "n"}, "method", "risk")


def adapt_dimension_slopes() -> str:
    found = among(rows("adapt-dimension", "slope"), "method", *COMPARED)
    return pivot(found, CASE | {"theory": "By r", "ambient": "By d"}, "method", "slope")


def adapt_shift_ratios() -> str:
    return pivot(where(rows("adapt-shift", "risk"), kappa=10), LEVEL, "n", "ratio")


def adapt_shift_terms() -> str:
    found = where(rows("adapt-shift", "risk"), smoothness=1, n=64)
    terms = ("risk", "posterior_risk", "bayes_risk", "distance", "distance_bound", "risk_bound")
    return listing(found, kappa="κ", **{term: f"`{term}`" for term in terms})


def adapt_sizes() -> str:
    names = {"width": "Width", "depth": "Depth", "parameters": "Parameters"}
    return listing(rows("adapt-capacity", "size"), **names, distance="Distance")


def adapt_prompts() -> str:
    return listing(rows("adapt-capacity", "prompts"), prompts="Prompts", distance="Distance")


def adapt_single_index() -> str:
    found = rows("adapt-single-index", "risk")
    ranges = distinct(found, "coefficients")
    ordered = sorted(found, key=lambda row: ranges.index(row["coefficients"]))
    return pivot(ordered, {"coefficients": "Coefficients", "method": ""}, "smoothness", "risk")


def adapt_single_index_models() -> str:
    def line(row: dict) -> list:
        sizes = (f"{row[name]:,}" for name in ("depth", "width", "parameters"))
        return [row["method"], *sizes, flops(row["operations"])]

    theirs = ["the authors'", 24, "1,024", "302 million", flops(2 * 302e6 * 31)]
    body = [*map(line, rows("adapt-single-index", "model")), theirs]
    return markdown(["Model", "Layers", "Width", "Parameters", "FLOPs"], body)


def adapt_single_index_intervals() -> str:
    found = rows("adapt-single-index", "intervals")
    return listing(found, smoothness="α", covered="Labels in the 90% interval", ok="`ok`")
