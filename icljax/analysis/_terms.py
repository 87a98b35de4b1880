"""Where a constructed network's distance from the exact posterior comes from."""

from typing import NamedTuple

from jax import Array

from icljax import heads
from icljax._core import checks
from icljax.analysis._total_variation import bin_total_variation, total_variation
from icljax.distributions import Gaussian
from icljax.model import Transformer, predict
from icljax.prompt import Prompt


class TotalVariationTerms(NamedTuple):
    solver: Array
    tail: Array
    bins: Array
    head: Array
    total: Array


def total_variation_terms(
    exact: Gaussian, model: Transformer, prompt: Prompt
) -> TotalVariationTerms:
    """Splits the error of a model from `construct.binned`, as in Kang, Lee and Cheng's bound.

    Returns:
        A named tuple of total variations, in which `total` is at most the sum of the others:

        - `solver` is from the exact posterior to the Gaussian with the solver's moments.
        - `tail` is that Gaussian's mass outside the bins.
        - `bins` is from the rest of that Gaussian to the bins that the closed-form head gives.
        - `head` is from those bins to the ones that the ReLU head gives.
        - `total` is from the exact posterior, untruncated, to the model's prediction.
    """
    head = getattr(model, "head", None)
    checks.instance("The model's head", head, heads.MomentBins, "from icljax.construct.binned")
    assert isinstance(head, heads.MomentBins)
    solved = predict(model.replace(head=heads.Moments(head.floor)), prompt)
    limit = predict(model.replace(head=head.replace(network=None)), prompt)
    out = predict(model, prompt)
    return TotalVariationTerms(
        solver=total_variation(exact, solved),
        tail=solved.cdf(head.edges[0]) + (1 - solved.cdf(head.edges[-1])),
        bins=total_variation(solved, limit, truncate=True),
        head=bin_total_variation(limit, out),
        total=total_variation(exact, out),
    )
