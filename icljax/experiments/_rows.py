"""Tables of results: rows of labels and of estimates, each a mean with its standard error."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from icljax._core.types import Json, Numbers
from icljax.analysis import Estimate, fit_rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Json]


def row(labels: Row, scores: Mapping[str, Numbers] | None = None) -> Row:
    """Summarises one score per task under each name, and prints the row as progress."""
    estimates = {name: Estimate(np.asarray(v, float)) for name, v in (scores or {}).items()}
    print(", ".join(f"{name} {value}" for name, value in (labels | estimates).items()), flush=True)
    return labels | {
        name: {"mean": float(f"{e.mean:.6g}"), "stderr": float(f"{e.stderr:.3g}")}
        for name, e in estimates.items()
    }


def slope_row(labels: Row, sizes: Numbers, risks: Iterable[Estimate | Numbers]) -> Row:
    """The slope of the risk against the size, on log axes."""
    slope, stderr, _ = fit_rate(sizes, risks)
    return row(labels | {"slope": {"mean": round(slope, 4), "stderr": round(stderr, 4)}})


def where(rows: Iterable[Row], **labels: Json) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in labels.items())]


def plot(
    axes: "Axes",
    rows: list[Row],
    x: str,
    y: str,
    *groups: str,
    log: bool = True,
    **style: Any,  # noqa: ANN401 (any keywords of `errorbar`)
) -> None:
    """One curve with error bars for each combination of the labels `groups`."""
    for values in dict.fromkeys(tuple(row[name] for name in groups) for row in rows):
        curve = where(rows, **dict(zip(groups, values, strict=True)))
        mean, stderr = ([row[y][part] for row in curve] for part in ("mean", "stderr"))
        names = (
            v if isinstance(v, str) else f"{g} {v}" for g, v in zip(groups, values, strict=True)
        )
        options: dict = {"label": ", ".join(names) or y, "marker": "o", "markersize": 3} | style
        axes.errorbar([row[x] for row in curve], mean, stderr, **options)
    axes.set(xscale="log", yscale="log" if log else "linear", xlabel=x, ylabel=y)
    ticks = sorted({row[x] for row in rows})
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=7)
