"""Pictures of what a model does. Each draws on `axes`, or on pyplot's, and returns them."""

from typing import Any

import numpy as np

from icljax import _checks
from icljax.analysis import Estimate
from icljax.model import Trace

__all__ = ["attention", "calibration", "registers", "similarity"]


def registers(
    trace: Trace, *names: str, token: int = -1, sequence: int = -1, axes: Any = None
) -> Any:
    """One token's registers, layer by layer. The default is every register of the last query."""
    _checks.instance("trace", trace, Trace, "the result of icljax.trace")
    axes = _current(axes)
    for color, name in enumerate(names or trace.registers.names):
        values = np.asarray(trace[name])[:, sequence, token]
        axes.plot(values, color=f"C{color % 10}", linewidth=1)[0].set_label(name)
    axes.set(xlabel="layer", ylabel="value")
    axes.legend()
    return axes


def attention(trace: Trace, layer: int, head: int = 0, sequence: int = -1, axes: Any = None) -> Any:
    """The weight that each token gives to each key. Layer 0, the embedding, has none."""
    _checks.instance("trace", trace, Trace, "the result of icljax.trace")
    _checks.one_of("layer", layer, range(1, len(trace.attention) + 1))
    weights = np.asarray(trace.attention[layer - 1])[sequence, head]
    limit = np.nanmax(np.abs(weights)) or 1
    axes = _image(axes, weights, "weight", cmap="RdBu_r", vmin=-limit, vmax=limit)
    axes.set(xlabel="key", ylabel="token", title=f"layer {layer}, head {head}")
    return axes


def calibration(out: Any, y: Any, label: str | None = None, axes: Any = None) -> Any:
    """The share of labels below each predicted quantile. A calibrated model is on the diagonal."""
    ranks, levels = np.asarray(out.cdf(y)).ravel(), np.linspace(0, 1, 101)
    if not np.isfinite(ranks).all():
        raise ValueError("Some predictions or labels are not finite. Check out.ok.")
    axes = _current(axes)
    axes.plot([0, 1], [0, 1], color="0.7", linewidth=0.8)
    axes.plot(levels, (ranks <= levels[:, None]).mean(axis=1), label=label)
    axes.set(xlabel="quantile", ylabel="share of labels below it", aspect="equal")
    return axes


def similarity(estimate: Estimate, axes: Any = None) -> Any:
    """The result of `analysis.similarity`, with each layer's closest step marked."""
    _checks.instance("estimate", estimate, Estimate, "the result of analysis.similarity")
    values = np.asarray(estimate.mean)
    axes = _image(axes, values, "cosine of the errors", origin="lower")
    axes.plot(values.argmax(axis=1), np.arange(len(values)), "w.")
    axes.set(xlabel="step", ylabel="layer")
    return axes


def _current(axes: Any) -> Any:
    if axes is not None:
        return axes
    from matplotlib import pyplot

    return pyplot.gca()


def _image(axes: Any, values: np.ndarray, label: str, **style: Any) -> Any:
    axes = _current(axes)
    axes.figure.colorbar(axes.imshow(values, aspect="auto", **style), ax=axes, label=label)
    axes.locator_params(integer=True)
    return axes
