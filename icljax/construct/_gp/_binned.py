"""From a solver's moments to bins, after Kang, Lee and Cheng (arXiv 2605.26713).

A Gaussian's log density is θ₁·ξ + θ₂·ξ² up to a constant, with θ = (μ/τ, −1/(2τ)). The paper
proves that a shallow ReLU network can approximate θ on a box; these weights are ours. A hidden
unit sees one direction of (μ, τ), and

    μ/τ ≈ (log(τ + εμ) − log(τ − εμ)) / 2ε

needs only two. With a third for −1/(2τ), each is a curve of one variable, which a third of the
units interpolate between geometrically spaced knots. The units switch on below their knots, so
that the steep ones are silent wherever their outputs would have to cancel.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from icljax import heads
from icljax._core import checks
from icljax._core.types import Numbers
from icljax.construct._gp._target import GPTarget
from icljax.model import Transformer


def binned(
    model: Transformer,
    edges: Numbers,
    hidden: int | None = None,
    *,
    max_variance: Numbers | None = None,
) -> Transformer:
    """Ends a model from `gp` with a softmax over bins, so that it predicts a `Binned`.

    The bins have no tails: the prediction is conditional on the label lying between the edges.

    Args:
        model: From `construct.gp`, trained or not.
        edges: Of the bins. They should be narrow beside the noise.
        hidden: Units in the ReLU head. None gives its limit, the closed form.
        max_variance: The largest predictive variance that the ReLU head covers. The default is
            the prior's; a kernel that is not bounded has none, so give it.

    >>> model = icl.construct.gp(icl.kernels.RBF(), noise=0.2, dim=1, depth=32, max_context=3)
    >>> model = icl.construct.binned(model, jnp.linspace(-3, 3, 257), hidden=1024)
    >>> out = icl.predict(model, icl.Prompt([0, 0.5, 1.5], [1, 2, -1], query=[1]))
    >>> print(f"{out.mean[0]:.2f} {out.variance[0]:.3f}")
    0.76 0.087
    """
    target = getattr(model, "target", None)
    if not isinstance(target, GPTarget) or not hasattr(model.head, "floor"):
        raise ValueError(
            "binned needs a model from construct.gp, with one noise. For init, use heads.Bins."
        )
    floor = target.noise**2
    head = heads.MomentBins(checks.floats("edges", edges).astype(floor.dtype), model.head.floor)
    if hidden is None:
        return model.replace(head=head)
    if max_variance is None:
        if not target.kernel.bounded:
            raise ValueError("The kernel is not `bounded`, nor is its variance. Pass max_variance.")
        max_variance = 1.01 * (target.kernel.peak(model.dim) + floor)
    top = checks.positive("max_variance", max_variance).astype(floor.dtype)
    if (gap := checks.known(top - floor)) is not None and gap <= 0:
        raise ValueError(f"max_variance must exceed noise² = {floor:.3g}; got {max_variance}.")
    units = checks.integer("hidden", hidden, 3)
    return model.replace(head=head.replace(network=_network(head.edges, floor, top, units)))


def _network(edges: Array, low: Array, high: Array, units: int) -> heads.ReLUNetwork:
    """The head measures μ from the middle of the edges. The box reaches a little beyond them."""
    reach, third = 0.6 * (edges[-1] - edges[0]), units // 3
    # The difference errs by a relative (εμ/τ)²/3, and the interpolation by spacing²/(8εμ/τ).
    spacing = jnp.log(high / low) / third
    epsilon = jnp.minimum(0.5, 2 * spacing ** (2 / 3)) * low / reach
    ends = (low - epsilon * reach, high + epsilon * reach)
    knots, slopes, _ = _interpolate(jnp.log, *ends, third)  # the two logarithms' constants cancel
    last_knots, last_slopes, start = _interpolate(lambda t: -0.5 / t, low, high, units - 2 * third)
    ones, rest = jnp.ones_like(knots), jnp.zeros_like(last_knots)
    along_mean = jnp.concatenate([epsilon * ones, -epsilon * ones, rest])
    first = jnp.concatenate([slopes, -slopes, rest]) / (2 * epsilon)
    return heads.ReLUNetwork(
        hidden=-jnp.stack([along_mean, jnp.ones_like(along_mean)]),
        bias=jnp.concatenate([knots, knots, last_knots]),
        output=jnp.column_stack([first, jnp.concatenate([0 * ones, 0 * ones, last_slopes])]),
        offset=jnp.stack([0 * start, start]),
        limits=jnp.stack([reach, high]),
    )


def _interpolate(
    curve: Callable, low: Array, high: Array, units: int
) -> tuple[Array, Array, Array]:
    """Knots, weights and a constant c, such that curve(t) ≈ c + Σ weight·relu(knot − t)."""
    knots = low * (high / low) ** jnp.linspace(0, 1, units + 1, dtype=low.dtype)
    slopes = jnp.diff(curve(knots)) / jnp.diff(knots)
    return knots[1:], jnp.diff(slopes, append=0.0), curve(high)
