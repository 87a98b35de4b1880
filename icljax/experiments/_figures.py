"""Drawing the rows of a table."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from icljax.experiments._report import Row, distinct, where

_Item = TypeVar("_Item")


def panels(
    figure: Figure, items: Sequence[_Item], sharey: bool = True
) -> Iterator[tuple[Axes, _Item]]:
    """Gives each item its own axes, side by side."""
    return zip(figure.subplots(1, len(items), sharey=sharey, squeeze=False)[0], items, strict=True)


def plot(
    axes: Axes,
    rows: list[Row],
    x: str,
    y: str,
    *groups: str,
    log: bool = True,
    **style: Any,  # noqa: ANN401 (any keywords of `errorbar`)
) -> None:
    """Draws one curve with error bars for each combination of the labels `groups`."""
    for values in dict.fromkeys(tuple(row[name] for name in groups) for row in rows):
        labels = dict(zip(groups, values, strict=True))
        curve = where(rows, **labels)
        mean, stderr = ([row[y][part] for row in curve] for part in ("mean", "stderr"))
        names = (v if isinstance(v, str) else f"{group} {v}" for group, v in labels.items())
        options: dict = {"label": ", ".join(names) or y, "marker": "o", "markersize": 3} | style
        axes.errorbar([row[x] for row in curve], mean, stderr, **options)
    axes.set(xscale="log", yscale="log" if log else "linear", xlabel=x, ylabel=y)
    ticks = sorted(distinct(rows, x))
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=7)
