"""How many pretraining tasks it takes before a model solves new ones."""

import jax
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax.experiments._figures import plot
from icljax.experiments._report import Budget, Report
from icljax.experiments._tasks import posteriors, predictions, sample


class Config(Budget):
    """After Raventós et al. (arXiv 2306.15063). Every pool has the same start and steps."""

    tasks: int
    pools: tuple[int, ...]
    dim: int = 4
    context: int = 8
    noise: float = 0.5
    width: int = 48
    depth: int = 4


PRESETS = {
    "smoke": Config(800, 16, 64, (2,), 2, 4, width=16, depth=2),
    "cpu": Config(4000, 32, 2048, (2, 8, 32, 128, 512, 2048, 8192)),
    "paper": Config(500_000, 256, 4096, tuple(4**k for k in range(11)), 8, 16, width=128, depth=8),
}


def run(key: Array, config: Config, report: Report) -> None:
    model_key, train_key, pool_key, test_key = jax.random.split(key, 4)
    prior, n = icl.priors.Linear(config.dim, config.noise), config.context
    start = icl.init(model_key, config.dim, config.width, config.depth, heads=2)
    tasks = sample(prior, jax.random.split(test_key, config.tasks), n, n)
    ridge = posteriors(prior, tasks.prompt).mean
    for size in config.pools:
        pool = icl.priors.Pool(pool_key, prior, size)
        model, _ = report.train(train_key, start, pool, config, context=n, queries=n)
        ours, memory = predictions(model, tasks.prompt).mean, posteriors(pool, tasks.prompt).mean
        gaps = {"risk": ours, "pool_risk": memory, "ridge_risk": ridge}
        gaps = {name: mean - tasks.truth for name, mean in gaps.items()}
        gaps |= {"from_pool": ours - memory, "from_ridge": ours - ridge}
        found = {name: (gap**2).mean(axis=1) for name, gap in gaps.items()}
        report.add("pools", {"pool": size}, found | {"gain": found["pool_risk"] - found["risk"]})


def draw(tables: dict, figure: Figure) -> None:
    (risks, gaps), rows = figure.subplots(1, 2), tables["pools"]
    for field, name in (("pool", "the pool's posterior"), ("ridge", "ridge")):
        plot(risks, rows, "pool", f"{field}_risk", label=name)
        plot(gaps, rows, "pool", f"from_{field}", label=f"from {name}")
    plot(risks, rows, "pool", "risk", label="transformer")
    risks.set(xlabel="tasks in the pool", ylabel="risk on new tasks")
    gaps.set(xlabel="tasks in the pool", ylabel="the transformer's squared distance")
