"""The tables of docs/papers/symbols.md."""

from .common import among, cell, listing, pivot, rows

SETTING = {"vocabulary": "Symbols", "n": "n", "ridge": "λ"}


def symbols_certified() -> str:
    def show(row: dict) -> str:
        return f"{row['certified']['mean']:.0%} ({10 ** row['log10_slack']['mean']:.1f})"

    return pivot(rows("symbols-certificates", "certificates"), SETTING, "certificate", show)


def symbols_quantiles() -> str:
    found = among(rows("symbols-certificates", "quantiles"), "sweep", "vocabulary")
    names = {"margin": "Γ", "observed": "Observed", "sampled": "Sampled", "a_priori": "A priori"}
    return listing(
        found, vocabulary="Symbols", **names, within_a_priori="Share within it", right="Share right"
    )


def symbols_random() -> str:
    names = {"violations": "Violations", "most_of_radius_used": "Most of the radius used"}
    found = rows("symbols-certificates", "random")
    return listing(
        found, certificate="", instances="Instances", **names, sign_decided="Sign decided"
    )


def symbols_sets() -> str:
    graph = {"edge_rate": "Edge rate", "wedge_rate": "Wedge rate", "spectral_norm": "‖Δ‖"}
    found = rows("symbols-geometry", "sets")
    return listing(found, set="", diversity="ρ", **graph, score="Score", verdict="Verdict")


def symbols_laws() -> str:
    shares = {
        "right": "Right",
        "certified_right": "Certified right",
        "certified_wrong": "Certified wrong",
    }
    return listing(rows("symbols-geometry", "laws"), law="Law of ABA", diversity="ρ", **shares)


def _by_prompt(table: str, *changes: str, paired: tuple[str, ...]) -> str:
    names = (*changes, *(f"{name}_{when}" for name in paired for when in ("before", "after")))
    headings = {name: name.replace("_", " ").capitalize() for name in names}
    return listing(rows("symbols-abstraction", table), prompt="", **headings)


def symbols_star() -> str:
    return _by_prompt("star", "gain", "extra_cost", paired=("score", "verdict"))


def symbols_prompts() -> str:
    return _by_prompt("sampled", "gain", "extra_cost", "helps", paired=("right", "certified"))


def _sweeps(table: str) -> list[dict]:
    return rows("symbols-multipliers", table) + rows("symbols-majority", table)


def symbols_needed() -> str:
    found = _sweeps("needed")
    return pivot(found, {"task": ""}, "multipliers", lambda row: row["n"] or "not in the sweep")


def symbols_both() -> str:
    return listing(
        _sweeps("both"), task="", **{n: n for n in ("none", "key-query", "value-output")}
    )


def symbols_slopes() -> str:
    def show(row: dict) -> str:
        return f"{cell(row['slope'])} ({row['from']}–{row['to']})"

    return pivot(_sweeps("slope"), {"task": ""}, "multipliers", show)
