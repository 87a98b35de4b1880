"""The collision graph: which training strings share symbols, and what that does to the kernel."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from icljax.symbols import _ideal
from icljax.symbols._data import Data, numbered
from icljax.symbols._kernel import evaluate, or_default
from icljax.symbols._sizes import check_pairs

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False)
class CollisionGraph:
    """Two strings are joined if a wildcard value of either occurs in the other.

    Attributes:
        templates: Those that have strings.
        colors: Each string's index into `templates`.
        labels: Each string's.
        edges: A boolean matrix.
        weights: yᵢ·yⱼ·Δᵢⱼ, where Δ is the kernel minus its value between fresh copies.
    """

    templates: tuple
    colors: np.ndarray
    labels: np.ndarray
    edges: np.ndarray
    weights: np.ndarray

    @property
    def degrees(self) -> np.ndarray:
        return self.edges.sum(axis=1)

    @property
    def block_densities(self) -> np.ndarray:
        """For each two templates, the share of all nₐ·n_b entries that are edges."""
        return block_means(self.edges, self.colors)

    @property
    def spectral_norm(self) -> float:
        """Of `weights`, and so of Δ."""
        return float(np.abs(np.linalg.eigvalsh(self.weights)).max())

    @property
    def edge_rate(self) -> float:
        """The share of pairs of strings that are joined."""
        n = len(self.edges)
        return float(self.degrees.sum() / max(1, n * (n - 1)))

    @property
    def wedge_rate(self) -> float:
        """The share of triples (i, j, l) in which i is joined to both j and l."""
        n, degrees = len(self.edges), self.degrees
        return float(np.sum(degrees * (degrees - 1)) / max(1, n * (n - 1) * (n - 2)))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the strings on a ring, with positive edges red and negative ones blue."""
        from matplotlib import pyplot
        from matplotlib.collections import LineCollection

        ax = pyplot.gca() if ax is None else ax
        angles = 2 * np.pi * (np.arange(len(self.edges)) + 0.5) / len(self.edges)
        places = np.column_stack([-np.sin(angles), np.cos(angles)])
        ends = np.argwhere(np.triu(self.edges))
        weights = self.weights[tuple(ends.T)]
        colors = ["tab:red" if weight > 0 else "tab:blue" for weight in weights]
        lines = LineCollection(list(places[ends]), colors=colors, alpha=0.6)
        lines.set_linewidth(
            list(0.3 + 3 * np.abs(weights) ** 2 / (np.max(weights**2, initial=0) or 1))
        )
        ax.add_collection(lines)
        for index, template in enumerate(self.templates):
            x, y = places[self.colors == index].T
            color = f"C{(2, 4, 1, 5, 6, 7, 8, 9)[index % 8]}"
            ax.scatter(x, y, label=str(template), color=color, zorder=3)
        ax.set_aspect("equal")
        ax.set_axis_off()
        ax.legend(fontsize=7, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4)
        return ax


def collision_graph(
    labels: Mapping, train: Mapping, kernel: Callable | None = None
) -> CollisionGraph:
    """The graph of the strings in `train`, in their order. The arguments are those of `certify`.

    >>> graph = icl.symbols.collision_graph({"AB": 1}, {"AB": ["ab", "bc", "de"]})
    >>> print(graph.degrees, f"{graph.edge_rate:.2f}")
    [1 1 0] 0.33
    """
    data = numbered(labels, train)
    n, length = data.symbols.shape
    check_pairs(f"The graph of {n:,} strings", n**2, 7, length)
    kernel = or_default(kernel, data.symbols)
    level = _ideal.templates(kernel, data, data.rows([0]))
    delta = deviations(evaluate(kernel, data.symbols, data.symbols)[0], level)
    edges, names = joined(data), list(labels)
    weights = np.where(edges, np.outer(data.labels, data.labels) * delta, 0)
    templates = tuple(names[color] for color in np.unique(data.colors))
    return CollisionGraph(templates, level.colors, data.labels, edges, weights)


def joined(data: Data) -> np.ndarray:
    edges = np.zeros((len(data.symbols),) * 2, bool)
    for values, wild in zip(data.symbols.T, data.wild.T, strict=True):
        for others in data.symbols.T:
            edges |= (values[:, None] == others) & wild[:, None]
    np.fill_diagonal(edges, False)
    return edges | edges.T


def deviations(gram: np.ndarray, level: _ideal.Templates) -> np.ndarray:
    """Δ. Its diagonal is 0, but for rounding."""
    delta = gram - level.between[np.ix_(level.colors, level.colors)]
    delta[np.diag_indices_from(delta)] -= level.excess[level.colors]
    return delta


def block_means(matrix: np.ndarray, colors: np.ndarray) -> np.ndarray:
    members = np.eye(colors.max() + 1)[colors]
    members /= members.sum(axis=0)
    return members.T @ matrix @ members
