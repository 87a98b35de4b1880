"""`icljax demo`: a constructed GP on three centuries of sunspot counts."""

from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PRNGKeyArray

import icljax as icl

HELD_OUT, FIT_DEPTH, SHALLOW_DEPTH, DEPTHS = 77, 32, 4, (4, 8, 16, 32, 64, 128)


class Series(NamedTuple):
    """The labels are the square roots of the counts, standardised on the context."""

    task: icl.Task
    shift: float
    scale: float

    def counts(self, labels: ArrayLike) -> np.ndarray:
        return np.maximum(self.shift + self.scale * np.asarray(labels), 0) ** 2


def run(out: Path) -> None:
    import rich
    from rich.table import Table

    out.mkdir(parents=True, exist_ok=True)
    series, (fit_key, train_key, test_key) = _load(), jax.random.split(jax.random.key(0), 3)
    task, n = series.task, len(series.task.prompt.y)
    print(f"Yearly sunspot counts, 1700-2008 (NOAA): {n} years of context, {HELD_OUT} held out.")

    print(f"\n1. Fitting the kernel by gradients through a {FIT_DEPTH}-layer transformer")
    kernel, noise = _kernel(_fit(fit_key, task.prompt))
    scales = f"amplitude {kernel.amplitude:.2f}, noise {noise:.2f}"
    print(f"   lengthscale {kernel.lengthscale:.2f} years, {scales}")

    print("\n2. Held-out years, in standardised units (± one standard error)")
    exact = icl.reference.gp(kernel, noise, task.prompt)
    models = {depth: icl.construct.gp(kernel, noise, 1, depth, n) for depth in DEPTHS}
    table = Table("layers", "distance from exact GP", "squared error", "90% coverage", box=None)
    distances = {}
    for depth, model in models.items():
        prediction = icl.predict(model, task.prompt)
        distances[depth] = _distance(prediction, exact)
        table.add_row(str(depth), f"{distances[depth]:.1e}", *_scores(prediction, task))
    table.add_row("exact", "", *_scores(exact, task))
    rich.print(table)

    print(f"\n3. Pretraining the {SHALLOW_DEPTH}-layer solver on the fitted prior")
    prior = icl.priors.GP(kernel, noise, 1, inputs=_years)
    before = icl.construct.learnable(models[SHALLOW_DEPTH], scores=False)
    after = icl.pretrain(
        train_key,
        before,
        prior,
        steps=200,
        batch_size=4,
        context=n,
        queries=8,
        loss="kl",
        optimizer=icl.train.relative_adam(200, 0.015),
        progress=True,
    ).model
    kl = [
        icl.evaluate(test_key, m, prior, 128, metrics=["kl"], context=n, queries=8)
        for m in (before, after)
    ]
    gained = _distance(icl.predict(after, task.prompt), exact)
    print(f"   KL from the exact GP on fresh tasks: {kl[0]['kl']} before, {kl[1]['kl']} after")
    print(
        f"   distance on the real years: {distances[SHALLOW_DEPTH]:.1e} before, {gained:.1e} after"
    )

    _draw(out / "demo.png", series, models[FIT_DEPTH], distances, gained)
    print(f"\n4. Saved {out / 'demo.png'}")


def _load() -> Series:
    with resources.files(__package__).joinpath("sunspots.csv").open() as file:
        years, counts = np.random.default_rng(0).permutation(np.loadtxt(file, delimiter=",")).T
    roots = np.sqrt(counts)
    shift, scale = roots[HELD_OUT:].mean(), roots[HELD_OUT:].std()
    y = (roots - shift) / scale
    prompt = icl.Prompt(years[HELD_OUT:], y[HELD_OUT:], years[:HELD_OUT])
    return Series(icl.Task(prompt, y[:HELD_OUT]), shift, scale)


def _years(key: PRNGKeyArray, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    return jax.random.choice(key, jnp.arange(1700, 2009, dtype=dtype), shape, replace=False)


def _kernel(logs: dict) -> tuple[icl.kernels.RBF, jax.Array]:
    values = jax.tree.map(jnp.exp, logs)
    return icl.kernels.RBF(values["lengthscale"], values["amplitude"]), values["noise"]


def _fit(key: PRNGKeyArray, seen: icl.Prompt) -> dict:
    """Minimises the log loss of random splits of the context. The held-out years play no part."""
    import optax

    def split(key: PRNGKeyArray, n: int, m: int) -> icl.Task:
        order = jax.random.permutation(key, n + m)
        x, y = seen.x[order], seen.y[order]
        return icl.Task(icl.Prompt(x[:n], y[:n], x[n:]), y[n:])

    def build(logs: dict) -> icl.Transformer:
        return icl.construct.gp(*_kernel(logs), 1, FIT_DEPTH, len(seen.y))

    start = jax.tree.map(jnp.log, {"lengthscale": 5.0, "amplitude": 1.0, "noise": 0.5})
    steps, queries = 150, 16
    return icl.pretrain(
        key,
        start,
        split,
        steps=steps,
        batch_size=4,
        context=len(seen.y) - queries,
        queries=queries,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.08, steps)),
        build=build,
        progress=True,
    ).params


def _distance(out: icl.Gaussian, exact: icl.Gaussian) -> float:
    """The root mean square error of the means and variances."""
    if not out.ok.all():
        raise FloatingPointError(f"A prediction was not ok: {out.diagnostics}")
    errors = np.append(out.mean - exact.mean, out.variance - exact.variance)
    return float(np.sqrt(np.mean(errors**2)))


def _scores(out: icl.Gaussian, task: icl.Task) -> list[str]:
    covered = icl.analysis.coverage(out, task.target)
    estimates = map(icl.analysis.Estimate, ((out.mean - task.target) ** 2, covered))
    return [f"{estimate.mean:.3f} ± {estimate.stderr:.3f}" for estimate in estimates]


def _draw(
    path: Path, series: Series, model: icl.Transformer, distances: dict, gained: float
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    band, error = figure.subplots(1, 2, width_ratios=(3, 1))
    prompt, years = series.task.prompt, np.linspace(1900, 2008, 540)
    out = icl.predict(model, prompt.replace(query=years))
    low, middle, high = (series.counts(out.quantile(p)) for p in (0.05, 0.5, 0.95))
    band.fill_between(years, low, high, alpha=0.25, linewidth=0, label="90% band")
    band.plot(years, middle, linewidth=1, label="median")
    band.plot(prompt.x, series.counts(prompt.y), "k.", markersize=4, label="context")
    band.plot(prompt.query, series.counts(series.task.target), "x", color="C3", label="held out")
    title = f"A constructed {model.depth}-layer transformer"
    band.set(xlim=(years[0], years[-1]), xlabel="year", ylabel="sunspot count", title=title)
    band.legend(loc="upper left", ncols=2)
    error.loglog(list(distances), list(distances.values()), "o-", label="constructed")
    error.loglog(SHALLOW_DEPTH, gained, "*", color="C3", markersize=10, label="pretrained")
    error.set_xticks(DEPTHS, map(str, DEPTHS))
    error.set_xticks([], minor=True)
    error.set(xlabel="layers", title="Distance from the exact GP")
    error.legend()
    figure.savefig(path, dpi=130)
