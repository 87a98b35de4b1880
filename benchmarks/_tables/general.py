"""Of docs/probing.md and docs/experiments.md."""

from icljax.experiments._run import NAMES

from .common import experiment, listing, markdown, rows


def linear_gd() -> str:
    risks = {"risk": "Risk", "descent_risk": "Tuned descent's", "gain": "Paired gain"}
    return listing(
        rows("linear-gd", "depth"), depth="Layers", **risks, cosine="Cosine with descent"
    )


def runs() -> str:
    def line(name: str) -> list:
        result = experiment(name)
        times = [row.get("seconds") or 0 for table in result["tables"].values() for row in table]
        where = "{count} × {device}".format(**result["hardware"]), result["versions"]["jax"]
        return [
            f"`{name}`",
            result["seed"],
            f"{result['seconds'] / 60:.1f}",
            max(times) or "",
            *where,
        ]

    header = ["Experiment", "Seed", "Minutes", "Longest training, s", "Cores", "JAX"]
    return markdown(header, map(line, NAMES))
