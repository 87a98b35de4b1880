"""Of docs/posterior-predictive.md."""

from icljax.experiments._ppd import _published as published
from icljax.experiments._rows import where

from .common import estimate, experiment, log, markdown, rows


def ppd_depth() -> str:
    body = []
    for (family, mode), theirs in published.BY_DEPTH.items():
        body.append([f"{family}, {mode}", "published", *(f"−{-v:.2f}" for v in theirs)])
        for solver, text in (("paper", "their solver"), ("ours", "our solver")):
            cells = where(rows("ppd-depth", "depth"), family=family, mode=mode, solver=solver)
            body.append(["", text, *(log(cell["tv"]) for cell in cells)])
    return markdown(["", "", *(f"L = {depth}" for depth in published.DEPTHS)], body)


def ppd_bins() -> str:
    def line(family: str) -> list:
        cells = where(rows("ppd-depth", "bins"), family=family)
        return [family, *(log(cell["tv"], cell["published_ln_tv"]) for cell in cells)]

    return markdown(["Bins", *published.BINS], map(line, published.BY_BINS))


def ppd_width() -> str:
    terms = ("solver", "head", "bins", "tail", "total")
    cells = rows("ppd-depth", "width")
    body = ([c["family"], c["width"], *(estimate(c[t], 4) for t in terms)] for c in cells)
    return markdown(["", "Width", *terms], body)


def ppd_spectrum() -> str:
    labels = {
        ("spectrum", "attention"): ("top", "condition"),
        ("depth", "solver"): ("depth",),
    }
    exponents = {row["quantity"]: row["exponent"] for row in rows("ppd-spectrum", "exponent")}
    body = []
    for (table, label), quantities in labels.items():
        found = rows("ppd-spectrum", table)
        for quantity in quantities:
            for kind in dict.fromkeys(row[label] for row in found):
                name, cells = f"{quantity}, {kind}", where(found, **{label: kind})
                values = (
                    estimate(c[quantity], 0 if c[quantity]["mean"] > 99 else 1) for c in cells
                )
                body.append([name, *values, estimate(exponents[name], 2)])
    return markdown(["n", *experiment("ppd-spectrum")["config"]["sizes"], "Exponent"], body)


def _by_size(found: list[dict], sizes: tuple) -> list[str]:
    return [log(c["bin_tv"], c["published_ln_bin_tv"]) for c in found if c["n"] in sizes]


def ppd_d8() -> str:
    found, sizes = rows("ppd-context", "d8"), published.D8_SIZES
    names = dict.fromkeys(row["model"] for row in found)
    return markdown(["n", *sizes], ([n, *_by_size(where(found, model=n), sizes)] for n in names))


def ppd_d16() -> str:
    found, sizes = rows("ppd-context", "d16"), published.D16_SIZES
    body = ([d, n, *_by_size(where(found, depth=d, longest=n), sizes)] for d, n in published.D16)
    return markdown(["L", "Trained to", *(f"n = {n}" for n in sizes)], body)


def ppd_calibration() -> str:
    body = []
    for (depth, n), theirs in published.CALIBRATION.items():
        (cell,) = where(rows("ppd-context", "d16"), depth=depth, longest=256, n=n)
        crps, coverage = (
            f"{estimate(cell[s])} ({t:.3f})"
            for s, t in zip(("crps", "coverage"), theirs, strict=True)
        )
        others = estimate(cell["crps_above_exact"], 4), estimate(cell["interval_width"])
        body.append([n, depth, crps, others[0], coverage, others[1]])
    return markdown(["n", "L", "CRPS", "Above the exact GP's", "90% coverage", "Width"], body)


def ppd_mixture() -> str:
    scores = ("tv", "kl", "crps", "coverage")
    cells = [cell for cell in rows("ppd-mixture", "distance") if cell["n"] in (8, 64)]
    body = ([c["n"], c["method"], *(estimate(c[s]) for s in scores)] for c in cells)
    return markdown(["n", "", "TV", "KL", "CRPS", "90% coverage"], body)


def ppd_sacramento() -> str:
    names, cells = (
        ("depth", "mean", "5% quantile", "95% quantile"),
        rows("ppd-sacramento", "largest_error"),
    )
    return markdown(names, ([cell[name] for name in names] for cell in cells))
