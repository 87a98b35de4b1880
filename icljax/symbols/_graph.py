"""The collision graph: which training strings share symbols, and what that does to the kernel."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from icljax.symbols import _ideal
from icljax.symbols._data import Data, numbered
from icljax.symbols._kernel import check_pairs, evaluate, or_default

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False)
class CollisionGraph:
    """The result of `collision_graph`, which describes it."""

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
        return block_means(self.edges, self.colors)

    @property
    def spectral_norm(self) -> float:
        return float(np.abs(np.linalg.eigvalsh(self.weights)).max())

    @property
    def edge_rate(self) -> float:
        n = len(self.edges)
        return float(self.degrees.sum() / max(1, n * (n - 1)))

    @property
    def wedge_rate(self) -> float:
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
        widths = list(0.3 + 3 * weights**2 / (np.max(weights**2, initial=0) or 1))
        lines = LineCollection(list(places[ends]), colors=colors, linewidths=widths, alpha=0.6)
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
    """The graph that joins two strings if a wildcard's value in either one occurs in the other.

    The arguments are those of `certify`.

    Returns:
        A graph on the strings of `train`, in their order. Its `plot(ax)` draws it, and it holds:

        - `templates`, those that have strings; `colors`, each string's index into them; `labels`.
        - `edges`, a boolean matrix, and each string's number of them in `degrees`.
        - `weights`, the matrix yᵢ·yⱼ·Δᵢⱼ, where Δ is the kernel less its value between fresh
          copies of the two strings; and the `spectral_norm` of that.
        - `block_densities`: for each two templates, the share of their nₐ·n_b pairs that are edges.
        - `edge_rate`, the share of pairs that are joined, and `wedge_rate`, the share of triples
          (i, j, l) in which i is joined to both j and l.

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
    """Δ: the kernel, less the value that it would have if no strings collided."""
    delta = gram - level.between[np.ix_(level.colors, level.colors)]
    delta[np.diag_indices_from(delta)] -= level.excess[level.colors]
    return delta


def block_means(matrix: np.ndarray, colors: np.ndarray) -> np.ndarray:
    members = np.eye(colors.max() + 1)[colors]
    members /= members.sum(axis=0)
    return members.T @ matrix @ members
