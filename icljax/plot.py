"""Pictures of what a model does. Each draws on the axes `ax`, or on pyplot's, and returns them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from icljax import analysis
from icljax._core import checks
from icljax._core.types import Numbers
from icljax.analysis import Estimate, Predictive
from icljax.distributions import Categorical, Counts
from icljax.model import Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["attention", "calibration", "effects", "registers", "reliability", "similarity"]


def registers(
    trace: Trace, *names: str, token: int = -1, sequence: int = -1, ax: "Axes | None" = None
) -> "Axes":
    """One token's registers, layer by layer. The default is every register of the last query."""
    checks.instance("trace", trace, Trace, "the result of icljax.trace")
    ax = _current(ax)
    for color, name in enumerate(names or trace.registers.names):
        values = np.asarray(trace[name])[:, sequence, token]
        ax.plot(values, color=f"C{color % 10}", linewidth=1)[0].set_label(name)
    ax.set(xlabel="layer", ylabel="value")
    ax.legend()
    return ax


def attention(
    trace: Trace, layer: int, head: int = 0, sequence: int = -1, ax: "Axes | None" = None
) -> "Axes":
    """The weight that each token gives to each key. Layer 0, the embedding, has none."""
    checks.instance("trace", trace, Trace, "the result of icljax.trace")
    checks.one_of("layer", layer, range(1, len(trace.attention) + 1))
    weights = np.asarray(trace.attention[layer - 1])[sequence, head]
    limit = np.nanmax(np.abs(weights)) or 1
    ax = _image(ax, weights, "weight", cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.set(xlabel="key", ylabel="token", title=f"layer {layer}, head {head}")
    return ax


def calibration(
    out: Predictive, y: Numbers, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The share of labels below each predicted quantile. A calibrated model is on the diagonal."""
    if isinstance(out, Categorical):
        raise ValueError("Classes have no quantiles. Use plot.reliability.")
    ranks, levels = np.asarray(out.cdf(y)).ravel(), np.linspace(0, 1, 101)
    if not np.isfinite(ranks).all():
        raise ValueError("Some predictions or labels are not finite. Check out.ok.")
    shares = ranks <= levels[:, None]
    if isinstance(out, Counts):  # a count is spread evenly over the quantiles that equal it
        below = np.asarray(out.cdf(np.asarray(y, float) - 1)).ravel()
        shares = np.clip((levels[:, None] - below) / np.maximum(ranks - below, 1e-12), 0, 1)
    ax = _current(ax)
    ax.plot([0, 1], [0, 1], color="0.7", linewidth=0.8)
    ax.plot(levels, shares.mean(axis=1), label=label)
    ax.set(xlabel="quantile", ylabel="share of labels below it", aspect="equal")
    return ax


def reliability(
    out: Categorical, y: Numbers, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Accuracy against confidence, with binomial standard errors. Calibration is the diagonal."""
    said, right, counts, error = map(np.asarray, analysis.reliability(out, y))
    if not np.isfinite(error):
        raise ValueError("Some predictions are not finite. Check out.ok.")
    ax, (said, right, counts) = _current(ax), (a[counts > 0] for a in (said, right, counts))
    ax.plot([0, 1], [0, 1], color="0.7", linewidth=0.8)
    ax.errorbar(said, right, np.sqrt(right * (1 - right) / counts), marker=".", label=label)
    ax.set(xlabel="probability of the likeliest class", ylabel="share right", aspect="equal")
    return ax


def similarity(estimate: Estimate, ax: "Axes | None" = None) -> "Axes":
    """The result of `analysis.similarity`, with each layer's closest step marked."""
    checks.instance("estimate", estimate, Estimate, "the result of analysis.similarity")
    values = np.asarray(estimate.mean)
    ax = _image(ax, values, "cosine of the errors", origin="lower")
    ax.plot(values.argmax(axis=1), np.arange(len(values)), "w.")
    ax.set(xlabel="step", ylabel="layer")
    return ax


def effects(found: Mapping[str, Numbers], ax: "Axes | None" = None) -> "Axes":
    """The result of `intervene.effects`, as a map of layers against registers.

    Where the measure has several numbers, a cell is their mean size, and otherwise it is signed.
    """
    checks.instance("found", found, Mapping, "the result of intervene.effects")
    values = np.stack([a.reshape(len(a), -1) for a in map(np.asarray, found.values())], axis=1)
    signed = values.shape[2] == 1
    values = values[..., 0] if signed else np.abs(values).mean(axis=2)
    limit = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    style = {"cmap": "RdBu_r" if signed else "Reds", "vmin": -limit * signed, "vmax": limit}
    ax = _image(ax, values, "effect" if signed else "mean |effect|", origin="lower", **style)
    ax.set_xticks(range(len(found)), list(found), rotation=45 * (len(found) > 5))
    ax.set(xlabel="patched", ylabel="after layer", facecolor="0.6")  # grey shows where it is NaN
    return ax


def _current(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def _image(ax: "Axes | None", values: np.ndarray, label: str, **style: Any) -> "Axes":  # noqa: ANN401
    """`style` holds any keywords of `imshow`."""
    ax = _current(ax)
    ax.figure.colorbar(ax.imshow(values, aspect="auto", **style), ax=ax, label=label)
    ax.locator_params(integer=True)
    return ax
