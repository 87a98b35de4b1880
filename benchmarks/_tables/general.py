"""The tables of docs/papers/linear-regression.md and docs/papers/experiments.md."""

from icljax.experiments._run import NAMES

from .common import experiment, listing, markdown, processor, rows


def linear_gd() -> str:
    risks = {"risk": "Risk", "descent_risk": "Tuned descent's", "gain": "Paired gain"}
    return listing(
        rows("linear-gd", "depth"), depth="Layers", **risks, cosine="Cosine with descent"
    )


def linear_diversity() -> str:
    risks = {"risk": "Risk", "pool_risk": "The pool's posterior's", "gain": "Paired gain"}
    gaps = {"from_pool": "Distance from it", "from_ridge": "From ridge"}
    return listing(rows("linear-diversity", "pools"), pool="Tasks", **risks, **gaps)


def linear_planted() -> str:
    found = rows("linear-planted", "references") + rows("linear-planted", "starts")
    gaps = {"distance": "Distance", "large_labels": "With 4y", "small_inputs": "With x/2"}
    before = {"first_distance": "Distance before", "first_cosine": "Cosine before"}
    return listing(found, start="Start", **before, risk="Risk", **gaps, cosine="Cosine")


def runs() -> str:
    def line(name: str) -> list:
        result = experiment(name)
        times = [row.get("seconds") or 0 for table in result["tables"].values() for row in table]
        machine = result["hardware"]
        minutes, cores = result["seconds"] / 60, f"{machine['count']} × {processor(machine)}"
        costs = f"{minutes:.1f}", max(times) or "", cores
        return [f"`{name}`", result["seed"], *costs, result["versions"]["jax"]]

    header = ["Experiment", "Seed", "Minutes", "Longest training, s", "Cores", "JAX"]
    return markdown(header, map(line, NAMES))
