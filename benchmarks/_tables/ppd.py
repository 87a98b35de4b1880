"""The tables of docs/papers/posterior-predictive.md."""

from icljax.experiments._ppd import _published as published
from icljax.experiments._report import distinct, where

from .common import estimate, experiment, flops, log, markdown, rows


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


def _exponent(quantity: str) -> str:
    (found,) = where(rows("ppd-spectrum", "exponent"), quantity=quantity)
    return estimate(found["exponent"], 2)


def _rounded(value: dict) -> str:
    return estimate(value, 0 if value["mean"] > 99 else 1)


def _size(found: dict) -> list[str]:
    return [f"{found['width']:,}", flops(found["flops"])] if "width" in found else ["", ""]


def ppd_spectrum() -> str:
    body = []
    for quantity in ("top", "condition"):
        for kind in ("unnormalised", "normalised"):
            name = f"{quantity}, {kind}"
            cells = where(rows("ppd-spectrum", "spectrum"), attention=kind)
            body.append([name, *(_rounded(c[quantity]) for c in cells), _exponent(name)])
    return markdown(["n", *experiment("ppd-spectrum")["config"]["sizes"], "Exponent"], body)


def ppd_solvers() -> str:
    found = rows("ppd-spectrum", "depth")
    solvers = {
        "richardson": "Richardson",
        "chebyshev": "Chebyshev",
        "newton_schulz": "Newton–Schulz",
    }

    def three(solver: str, n: int) -> list[str]:
        cells = where(found, solver=solver, n=n)
        return [_rounded(cells[0]["depth"]), *_size(cells[0])] if cells else [""] * 3

    sizes = sorted({cell["n"] for cell in found})
    body = ([n, *(text for solver in solvers for text in three(solver, n))] for n in sizes)
    header = (text for name in solvers.values() for text in (f"{name}: depth", "width", "FLOPs"))
    (line,) = rows("ppd-spectrum", "line")
    return markdown(["n", *header], body) + (
        f"\nThe depth's exponent is {_exponent('depth, richardson')} for Richardson and "
        f"{_exponent('depth, chebyshev')} for Chebyshev.\nNewton–Schulz adds "
        f"{estimate(line['per_doubling'], 2)} layers for each doubling of n, and no size is more "
        f"than {line['largest_miss']:.1f} layers from that line.\n"
    )


def _by_size(found: list[dict], sizes: tuple) -> list[str]:
    """The width and the FLOPs at the last size, then the scores."""
    cells = [cell for cell in found if cell["n"] in sizes]
    return [*_size(cells[-1]), *(log(c["bin_tv"], c.get("published_ln_bin_tv")) for c in cells)]


def _sizes(sizes: tuple) -> list[str]:
    return ["Width", f"FLOPs at {sizes[-1]}", *(f"n = {n}" for n in sizes)]


def ppd_d8() -> str:
    found, sizes = rows("ppd-context", "d8"), published.D8_SIZES
    names = distinct(found, "model")
    body = ([name, *_by_size(where(found, model=name), sizes)] for name in names)
    return markdown(["", *_sizes(sizes)], body)


def ppd_d16() -> str:
    found, sizes = rows("ppd-context", "d16"), published.D16_SIZES
    body = ([d, n, *_by_size(where(found, depth=d, longest=n), sizes)] for d, n in published.D16)
    return markdown(["L", "Trained to", *_sizes(sizes)], body)


def ppd_untrained() -> str:
    found, sizes, body = rows("ppd-context", "untrained"), published.D16_SIZES, []
    for depth in (*experiment("ppd-context")["config"]["wide_depths"], None):
        cells = where(found, depth=depth)
        body.append([depth or "exact GP", *_by_size(cells, sizes), log(cells[-1]["moments_tv"])])
    return markdown(["L", *_sizes(sizes), f"Before the bins, at {sizes[-1]}"], body)


def ppd_calibration() -> str:
    body = []
    for (depth, n), theirs in published.CALIBRATION.items():
        (cell,) = where(rows("ppd-context", "d16"), depth=depth, longest=256, n=n)
        crps, coverage = (
            f"{estimate(cell[s])} ({t:.3f})"
            for s, t in zip(("crps", "coverage"), theirs, strict=True)
        )
        others = estimate(cell["crps_above_exact"], 4), estimate(cell["interval_width"])
        body.append([n, depth, *_size(cell), crps, others[0], coverage, others[1]])
    scores = ["CRPS", "Above the exact GP's", "90% coverage", "Interval's width"]
    return markdown(["n", "L", "Width", "FLOPs", *scores], body)


def _outside(table: str, field: str, title: str, score: str, digits: int, **more: str) -> str:
    """A line for each value of `field`. `more` maps further scores of ours to their headings."""
    found, body = rows("ppd-outside", table), []
    names = {"constructed": "Ours", "exact mixture": "Exact mixture", "oracle": "Oracle"}
    methods = [name for name in names if where(found, method=name)]
    for ours in where(found, method="constructed"):
        cells = (where(found, method=method, **{field: ours[field]})[0] for method in methods)
        theirs = f"{ours['published']:.{digits - 1}f}"
        scores = [estimate(cell[score], digits) for cell in cells]
        scores += [estimate(ours[name]) for name in more]
        body.append([ours[field], theirs, *scores, ours["components"], ours["depth"], *_size(ours)])
    scores = [*(names[method] for method in methods), *more.values()]
    return markdown([title, "Published", *scores, "GPs", "L", "Width", "FLOPs"], body)


def ppd_outside_tnp() -> str:
    return _outside("tnp", "n", "Longest context", "log_density", 3)


def ppd_outside_mixture() -> str:
    return _outside("mixture", "n", "n", "crps", 4, coverage="Our 50% coverage")


def ppd_outside_linear() -> str:
    return _outside("linear", "noise", "Noise", "loss", 4)


def ppd_mixture() -> str:
    scores = ("tv", "kl", "crps", "coverage")
    cells = [cell for cell in rows("ppd-mixture", "distance") if cell["n"] in (8, 64)]
    body = ([c["n"], c["method"], *(estimate(c[s]) for s in scores)] for c in cells)
    return markdown(["n", "", "TV", "KL", "CRPS", "90% coverage"], body)


def ppd_sacramento() -> str:
    names = "depth", "mean", "5% quantile", "95% quantile"
    cells = rows("ppd-sacramento", "largest_error")
    return markdown(names, ([cell[name] for name in names] for cell in cells))
