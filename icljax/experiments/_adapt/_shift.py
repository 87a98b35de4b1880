"""The constructed and the shipped wavelet model under shifts of growing size."""

import jax
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import analysis, construct, priors
from icljax.experiments._adapt import _constructed, _shared
from icljax.experiments._adapt._shared import SMOOTHNESS
from icljax.experiments._figures import panels, plot
from icljax.experiments._report import Report, Settings, where
from icljax.experiments._tasks import posteriors, sample

TERMS = ("risk_bound", "distance_bound", "risk", "posterior_risk", "bayes_risk", "distance")


class Config(Settings):
    """Every κ is tried at the middle size, and `headline` at every size.

    Only the constructed model goes on to the `longer` sizes, with the first `long_tasks`.
    """

    tasks: int
    shifts: tuple[float, ...] = (0, 1, 10, 100, 1000)
    headline: float = 10
    sizes: tuple[int, ...] = (16, 64, 256)
    smoothness: tuple[float, ...] = SMOOTHNESS
    levels: int = 9
    longer: tuple[int, ...] = (512,)
    long_tasks: int = 32
    slope_from: int = 64
    tolerance: float = _constructed.TOLERANCE

    def shifts_at(self, n: int) -> tuple[float, ...]:
        return self.shifts if n == self.sizes[len(self.sizes) // 2] else (self.headline,)


PRESETS = {
    "smoke": Config(8, (0, 10), 10, (16,), (3,), 2, (24,), 4, 16),
    "cpu": Config(256),
    "paper": Config(
        8192, (0, 1, 3, 10, 30, 100, 300, 1000), sizes=(16, 32, 64, 128, 256), long_tasks=8192
    ),
}


def run(key: Array, config: Config, report: Report) -> None:
    """Both models know only the unshifted prior, and they meet the same test tasks."""
    prior, sizes = _shared.besov_mixture(config.levels), config.sizes + config.longer
    shipped = icl.pretrained("besov-d1")
    built = construct.from_prior(prior, max(sizes), tolerance=config.tolerance)
    cells = [(n, kappa) for n in sizes for kappa in config.shifts_at(n)]
    for beta in config.smoothness:
        level, curve = SMOOTHNESS.index(beta), {}
        level_key = jax.random.fold_in(key, level)
        keys = jax.random.split(level_key, (2, config.tasks))[0]  # as `risk_decomposition` does
        for n, kappa in cells:
            test = priors.shifted(prior.priors[level], kappa)
            labels = {"smoothness": beta, "n": n, "kappa": kappa}
            if n in config.sizes:
                found = analysis.risk_decomposition(
                    level_key, shipped, train=prior, test=test, tasks=config.tasks, context=n
                )
                scores = {name: getattr(found, name) for name in (*TERMS, "ok")}
                scores["ratio"] = found.risk / found.posterior_risk
                shift = {"chi_square_from_mixture": round(float(found.chi_square), 2)}
                report.add("risk", labels | shift, scores)
            tasks = config.tasks if n in config.sizes else config.long_tasks
            prompts = sample(test, keys[:tasks], n).prompt
            oracle, best = posteriors(prior, prompts), posteriors(test, prompts)
            risks = _constructed.add(report, labels, built, prompts, oracle, best)
            if kappa == config.headline and n >= config.slope_from:
                curve[n] = risks
        _constructed.add_slopes(report, {"smoothness": beta}, curve)


def draw(tables: dict, figure: Figure) -> None:
    n = where(tables["risk"], kappa=0)[0]["n"]
    for axes, beta in panels(figure, SMOOTHNESS):
        rows, built = (
            [r | {"1 + κ": 1 + r["kappa"]} for r in where(tables[name], smoothness=beta, n=n)]
            for name in ("risk", "constructed")
        )
        for term in TERMS if rows else ():
            plot(axes, rows, "1 + κ", term, linestyle=":" if "bound" in term else "-")
        _constructed.mark(axes, built, "1 + κ")
        axes.set(title=f"β = {beta}, n = {n}", ylabel="risk")
