"""How far to trust each prediction."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from icljax._core import checks
from icljax._core.pytree import Pytree

# Each flag, and what `Prediction.explain` says of it.
ADVICE = {
    "diverged": "diverged: a solver's step is too long for this prompt, or rounding could decide "
    "the result. Standardise x, build with looser bounds (max_context, spectrum, largest or "
    "condition) or more steps, add noise or a ridge, or use float64.",
    "out_of_range": "are out of range: the prompt passes a limit that the model was built with, is "
    "far from what it was trained on, or has a label that is not a class or a count. Rescale the "
    "data, or build with larger limits.",
    "empty": "have no context: there are no points, or none in the window. Check the mask, or "
    "widen the bandwidth.",
    "thin": "have too few points for what is fitted to them. For a local polynomial, widen the "
    "bandwidth or lower the degree. For an index, give a longer context.",
    "collapsed": "rest on a few draws of a sampled posterior. Take more samples, or use a prior "
    "with an exact posterior.",
}


class Diagnostics(Pytree):
    """One entry per query in each field, or None where the estimator has no such notion.

    With vector labels, there is an entry for each of a query's outputs.

    Attributes:
        residual: The solver's residual for the labels, relative to its starting value.
        query_residual: The same for the query's column of the kernel matrix.
        error_bound: A bound on the distance of the mean, or of each class's probability, from the
            exact estimator's.
        variance_bound: The same for the variance.
        missed: The prior variance that a GP's inducing points miss, as a mean over the context.
        query_missed: The same at the query.
        diverged: The iteration amplifies its error, or the system is singular to rounding.
        out_of_range: The prompt is beyond a hard limit of the model, or a label is not a class
            or a count where it must be one.
        empty: There is no context to predict from, or none in a local estimator's window.
        thin: The window's points do not determine the local polynomial, to the solver's accuracy.
            Or the context is too short to determine the directions of an index.
        sample_size: The effective number of draws behind a sampled posterior.
        collapsed: That number is too small to trust.
    """

    _: KW_ONLY
    residual: Float[Array, "*#m"] | None = None
    query_residual: Float[Array, "*#m"] | None = None
    error_bound: Float[Array, "*#m"] | None = None
    variance_bound: Float[Array, "*#m"] | None = None
    missed: Float[Array, "*#m"] | None = None
    query_missed: Float[Array, "*#m"] | None = None
    diverged: Bool[Array, "*#m"] | None = None
    out_of_range: Bool[Array, "*#m"] | None = None
    empty: Bool[Array, "*#m"] | None = None
    thin: Bool[Array, "*#m"] | None = None
    sample_size: Float[Array, "*#m"] | None = None
    collapsed: Bool[Array, "*#m"] | None = None


def only_flags(diagnostics: Diagnostics) -> Diagnostics:
    return Diagnostics(**{name: getattr(diagnostics, name) for name in ADVICE})


def gathered(*found: Diagnostics, shape: tuple[int, ...]) -> Diagnostics:
    """Merges several diagnostics of one result, taking the worst value of each field.

    A value may lack the last axes of `shape`, as a flag does that holds for all of a query's
    outputs.
    """
    fields: dict[str, Array] = {}
    for diagnostics in found:
        checks.instance("What a target returns", diagnostics, Diagnostics, "icljax.Diagnostics")
        for name, value in vars(diagnostics).items():
            if value is None:
                continue
            if (got := jnp.shape(value)) != shape[: len(got)]:
                raise ValueError(f"The diagnostics' {name} must have shape {shape}; got {got}.")
            value = jax.lax.broadcast_in_dim(value, shape, range(len(got)))
            fields[name] = jnp.maximum(fields[name], value) if name in fields else value
    return Diagnostics(**fields)
