"""The tables of docs/papers/recurrent-layers.md."""

from .common import cell, listing, pivot, rows, where

_NAME = "sequences-layers"
_MODEL = {"problem": "Task", "kind": "Attention"}


def layers_distances() -> str:
    found = [row for row in rows(_NAME, "positions") if row["last"] > 7]
    found = [row | {"points": f"{row['first']} to {row['last']}"} for row in found]
    return pivot(found, _MODEL, "points", "distance")


def layers_search() -> str:
    def show(row: dict) -> str:
        return f"**{cell(row['distance'])}**" if row["chosen"] else cell(row["distance"])

    found = [row | {"rate": row["learning_rate"]} for row in rows(_NAME, "search")]
    return pivot(found, _MODEL, "rate", show)


def layers_sizes() -> str:
    found = where(rows(_NAME, "search"), chosen=True)
    return pivot(found, {"problem": "Task"}, "kind", lambda row: f"{row['parameters']:,}")


def layers_constructed() -> str:
    setting = {"value": "Penalty or step size", "decay": "Decay"}
    risks = {"risk": "Risk", "least": "The filter's", "ratio": "Ratio"}
    found = sorted(rows(_NAME, "constructed"), key=lambda row: row["method"].lower())
    return listing(
        found, method="Layer", rate="Drift", **setting, **risks, overall="Ratio from the start"
    )
