"""Maps of Sacramento house prices from a constructed network, beside the exact GP's."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import icljax as icl
from icljax import construct, kernels, reference
from icljax.analysis import Distribution
from icljax.experiments._report import Report, Settings, rounded
from icljax.experiments._tasks import r_table

# The hyperparameters of Kang, Lee and Cheng, for inputs z-scored and divided by 0.3.
AMPLITUDE, LENGTHSCALES, NOISE, SHRINK = 0.66580, (1.22608, 0.76965), 0.83564, 0.3
MAPS = ("mean", "5% quantile", "95% quantile")


class Config(Settings):
    side: int
    depths: tuple[int, ...] = (8, 16, 32)
    bins: int = 256


PRESETS = {"smoke": Config(4, (32,)), "cpu": Config(48), "paper": Config(200)}


def sales() -> tuple[np.ndarray, np.ndarray]:
    """Longitude and latitude, and the z-scored price per square foot.

    The data are those of the R package modeldata, from sales that the Sacramento Bee reported.
    """
    table = r_table("modeldata", "Sacramento")
    table = table[table["city"].isin(["SACRAMENTO", "ELK_GROVE"])]
    price = (table["price"] / table["sqft"]).to_numpy()
    return table[["longitude", "latitude"]].to_numpy(), (price - price.mean()) / price.std(ddof=1)


def run(key: Array, config: Config, report: Report) -> None:
    del key  # nothing here is random, or trained
    places, y = sales()
    axes = np.meshgrid(*np.linspace(places.min(0), places.max(0), config.side).T)
    grid = np.column_stack([axis.ravel() for axis in axes])
    x, query = ((a - places.mean(0)) / places.std(0, ddof=1) / SHRINK for a in (places, grid))
    prompt, kernel = icl.Prompt(x, y, np.vstack([query, x])), kernels.RBF(LENGTHSCALES, AMPLITUDE)
    exact = _maps(reference.gp(kernel, NOISE, prompt))
    edges = jnp.linspace(-8, 8, config.bins + 1)  # wide enough to truncate no prediction
    for depth in config.depths:
        model = construct.binned(construct.gp(kernel, NOISE, 2, depth, len(x)), edges)
        prediction = icl.predict(model, prompt)
        ours = _maps(prediction)
        errors = {
            name: rounded(e, 2) for name, e in zip(MAPS, abs(ours - exact).max(1), strict=True)
        }
        report.add("largest_error", {"depth": depth, "ok": bool(prediction.ok.all())} | errors)
    evidence = float(reference.gp_log_marginal_likelihood(kernel, NOISE, prompt))
    report.add("data", {"sales": len(y), "log_evidence": round(evidence, 2)})

    figure = Figure(figsize=(11, 7), layout="constrained")
    columns = figure.subplots(2, 3, sharex=True, sharey=True).T
    for column, name, our, true in zip(columns, MAPS, ours, exact, strict=True):
        titles = f"{depth} layers: {name}", f"exact GP: {name}"
        for panel, title, values in zip(column, titles, (our, true), strict=True):
            on_grid = values[: len(grid)].reshape(axes[0].shape)
            image = panel.pcolormesh(*axes, on_grid, vmin=true.min(), vmax=true.max())
            panel.plot(*places.T, "k.", markersize=1)
            panel.set_title(title)
            panel.locator_params(nbins=4)
        figure.colorbar(image, ax=column, location="bottom", label="z-scored price per ft²")
    figure.savefig(report.folder / "maps.png", dpi=80)


def _maps(out: Distribution) -> np.ndarray:
    return np.array([out.mean, out.quantile(0.05), out.quantile(0.95)])


def draw(tables: dict, figure: Figure) -> None:
    axes, rows = figure.subplots(), tables["largest_error"]
    for name in MAPS:
        axes.semilogy([row["depth"] for row in rows], [row[name] for row in rows], "o-", label=name)
    axes.set(xlabel="depth", ylabel="largest distance from the exact GP")
    axes.legend()
