"""The tables of docs/papers/dynamics.md."""

from .common import among, cell, listing, pivot, rows, where

_NAME = "sequences-dynamics"


def _by_position(score: str, *methods: str) -> str:
    found = among(rows(_NAME, "positions"), "n", 1, 2, 5, 10, 20, 35, 50)
    return pivot(among(found, "method", *methods), {"n": "Labels seen"}, "method", score)


def dynamics_errors() -> str:
    return _by_position("error", "trained", "autoregression", "zero", "Kalman filter")


def dynamics_gaps() -> str:
    found = among(rows(_NAME, "positions"), "n", 5, 10, 20, 35, 50)
    lines = [
        {"n": ours["n"], "trained": ours["risk"]} | theirs
        for ours, theirs in zip(
            where(found, method="trained"), where(found, method="autoregression"), strict=True
        )
    ]
    risks = {"trained": "Trained model's risk", "risk": "Autoregression's risk"}
    return listing(lines, n="Labels seen", **risks, above_trained="Its error less the model's")


def dynamics_tuning() -> str:
    def show(row: dict) -> str:
        return f"**{cell(row['error'])}**" if row["chosen"] else cell(row["error"])

    return pivot(rows(_NAME, "tuning"), {"order": "Order"}, "penalty", show)


def dynamics_rates() -> str:
    rates = {"predicted": "Predicted rate", "rate": "Measured", "ratio": "Their ratio"}
    found = rows(_NAME, "rates")
    return listing(found, discount="Discount", **rates, limit_risk="The fixed point's risk")


def dynamics_depth() -> str:
    logs = {"predicted": "Predicted ln error", "residual": "ln residual", "distance": "ln distance"}
    found = where(rows(_NAME, "depth"), discount=0.9)
    return listing(found, steps="Steps", **logs, risk="Risk")
