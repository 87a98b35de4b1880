"""Fills each `<!-- table: name -->` in the docs from results/. With --check, only compares."""

import json
import math
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from icljax.experiments import _ppd_published as published
from icljax.experiments._rows import where

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def benchmark(name: str) -> dict:
    return json.loads((RESULTS / f"{name}-cpu.json").read_text())


def experiment(name: str) -> dict:
    return json.loads((RESULTS / name / "result.json").read_text())


def rows(name: str, table: str) -> list[dict]:
    return experiment(name)["tables"][table]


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


def timings(times: dict, names: dict[str, str], base: str) -> str:
    def line(name: str) -> list:
        ms, (low, high) = times[name]["ms"], times[name]["ms_range"]
        ratio = f"{ms / times[base]['ms']:.2f}"
        return [names[name], f"{ms:.0f} ({low:.0f}–{high:.0f})", ratio, times[name]["compile_s"]]

    return markdown(["", "ms (range)", "Ratio to the first", "Compile, s"], map(line, names))


def gp_gradient() -> str:
    names = {
        "richardson": "icljax, Richardson",
        "chebyshev": "icljax, Chebyshev",
        "cholesky": "icljax, exact GP",
        "torch_scores_once": "PyTorch, Richardson, scores formed once",
        "torch_scores_in_each_layer": "PyTorch, Richardson, scores in each layer",
    }
    return timings(benchmark("gp_gradient")["times"], names, "richardson")


def long_context() -> str:
    result = benchmark("long_context")
    fields = ("n", "seconds", "numpy_seconds", "compile_s", "peak_mb", "largest_difference")
    names = {"least_squares": "Gradient descent", "gp_linear": "Linear GP", "gp_kernel": "RBF GP"}
    header = ["", "n", "s", "NumPy, s", "Compile, s", "Peak MB", "Largest difference"]
    return markdown(header, ([text, *(result[k][f] for f in fields)] for k, text in names.items()))


def training_step() -> str:
    result = benchmark("training_step")
    names = {n: n.replace("torch", "PyTorch").replace("_", ", ") for n in result["times"]}
    peak = f"{result['fraction_of_peak']:.0%} of the {result['peak_gflops']} GFLOP/s"
    note = f"\nicljax's products run at {peak} that one large product reaches.\n"
    return timings(result["times"], names, "icljax") + note


def training_scaling() -> str:
    sizes = benchmark("training_step")["scaling"].items()
    body = ([n.replace("_", " "), round(r["ms"]), r["compile_s"], r["peak_mb"]] for n, r in sizes)
    return markdown(["", "ms", "Compile, s", "Peak MB"], body)


def binned_gp() -> str:
    result = benchmark("binned_gp")
    gaps = result["log_loss_above_exact"]
    header = ["Minutes", *(f"n in {n}" if "," in n else f"n = {n}" for n in gaps)]
    return markdown(header, [[result["minutes"], *gaps.values()]])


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


def ppd_runs() -> str:
    def line(path: Path) -> list:
        result = experiment(path.name)
        times = [row.get("seconds") or 0 for table in result["tables"].values() for row in table]
        hardware = "{count} × {device}".format(**result["hardware"])
        return [
            f"`{path.name}`",
            f"{result['seconds'] / 60:.1f}",
            max(times) or "",
            hardware,
            result["versions"]["jax"],
        ]

    header = ["Experiment", "Minutes", "Longest training, s", "Cores", "JAX"]
    return markdown(header, map(line, sorted(RESULTS.glob("ppd-*"))))


def main() -> None:
    for path in sorted(ROOT.glob("docs/*.md")):
        old = path.read_text(encoding="utf-8")
        new = BLOCK.sub(lambda m: f"{m[1]}\n{globals()[m[2]]()}\n{m[3]}", old)
        if new != old and "--check" in sys.argv:
            raise SystemExit(f"{path.name} is out of date. Run benchmarks/write_tables.py.")
        if new != old:
            path.write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main()
