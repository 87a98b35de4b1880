"""What holds with high probability, before the training strings are drawn."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_count
from icljax.symbols import _concentration, _ideal, _substitution
from icljax.symbols._certify import NAMES, certify, entry_error, widened
from icljax.symbols._data import numbered
from icljax.symbols._kernel import FrozenKernel, evaluate, or_default
from icljax.symbols._substitution import Counts, Law
from icljax.symbols._templates import Template, checked, literals, wildcards

_MOST_SETS, _MOST_PAIRS = 10**7, 10**11


def a_priori_interval(
    labels: Mapping,
    n: Counts,
    template: Template,
    ridge: float,
    *,
    diversity: float | None = None,
    rates: tuple[float, float, float] | None = None,
    failure: float = 0.1,
    deviation: float | None = None,
    kernel: Callable | None = None,
) -> tuple[float, float]:
    """Bounds the score of a fresh test string, before any training strings are drawn.

    The interval holds for all but a share `failure` of training sets, if their strings are drawn
    independently. Its centre is the score that there would be with no collisions.

    Args:
        labels, ridge, kernel: As for `certify`.
        n: As for `sample`.
        template: The test string's template.
        diversity: ρ of the substitutions. It gives a far narrower interval than the rates do.
        rates: In its place, bounds on the chances of an edge, of a wedge, and of an edge to the
            test string, over all templates.
        failure: The chance η that the interval may miss.
        deviation: A bound on how far a collision can move the kernel. The default is 1 for a
            `FrozenKernel`, and otherwise twice the largest K(x, x).

    >>> task = icl.symbols.equality()
    >>> low, high = icl.symbols.a_priori_interval(task, 128, "ABA", 0.1, diversity=5000)
    >>> print(0 < low < high)  # so the label is certified
    True
    """
    labels, eta = checked(labels, signs=True), _share("failure", failure)
    checks.positive("ridge", ridge)
    edge, wedge, test = _rates(labels, diversity, rates)
    counts = _substitution.counts(labels, n)
    # A template is a string of its own, with its wildcards as their values.
    data = numbered(labels, {t: [t] * min(1, counts[t]) for t in counts}, (template, template))
    kernel = or_default(kernel, data.symbols)
    level = _ideal.templates(kernel, data.rows(slice(-1)), data.rows([-1]))
    level = level._replace(counts=np.array([counts[t] for t in labels if counts.get(t)]))
    copies = np.vstack([data.fresh_copies(copy) for copy in range(8)])
    gram, eps = evaluate(kernel, copies, copies)
    error, largest = entry_error(kernel, gram, eps, level.counts.sum()), gram.max()
    if deviation is None:
        deviation = 1.0 if type(kernel) is FrozenKernel else 2 * largest
    checks.nonnegative("deviation", deviation)

    solution, total = _ideal.solve(level, float(ridge)), level.counts.sum()
    h, v = (total * np.abs(a).max() for a in (solution.c, solution.v))
    m = math.sqrt(edge / total + wedge)
    mean = test + v * edge
    spread = math.sqrt(2 / (eta * total)) * (math.sqrt(test) + 2 * v * m)
    curved = (m * (math.sqrt(test) + v * m) / ridge + total * solution.u * h * m**2) / (2 * eta)
    radius = deviation * h * (mean + spread + deviation * curved)
    if diversity is not None:  # neither radius depends on the data, so the lesser holds
        arguments = kernel, data.rows(slice(-1)), level, solution, float(ridge), diversity, eta
        radius = min(radius, _concentration.radius(*arguments))
    return widened(solution.score, radius, error, solution.residual, float(ridge), largest)


@dataclasses.dataclass(frozen=True)
class SampledCosts:
    costs: dict[str, float]
    confidence: float
    margin: float


def sampled_costs(
    key: PRNGKeyArray,
    labels: Mapping,
    n: Counts,
    law: Law,
    test: tuple,
    ridge: float,
    *,
    failure: float = 0.1,
    confidence: float = 0.95,
    samples: int = 100,
    kernel: Callable | None = None,
) -> SampledCosts:
    """Bounds each cost's upper quantile by an order statistic of `samples` training sets.

    `labels`, `n` and `law` are those of `sample`, and the rest those of `certify`. The confidence
    is binomial, and needs no assumption about the costs.

    Returns:
        `costs` maps each certificate, and the "best" one in each set, to a number that its cost B
        exceeds in at most a share `failure` of training sets. `confidence` is the chance that this
        is so, for any one of them taken alone. A cost below the `margin` Γ certifies the label.
    """
    rng, labels = _substitution.generator(key), checked(labels, signs=True)
    samples = checks.integer("samples", samples)
    total = sum(_substitution.counts(labels, n).values())
    job, advice = f"Certifying {samples:,} sets of {total:,} strings", "Lower samples or n."
    check_count(job, samples, "fits", _MOST_SETS, advice)
    check_count(job, samples * total**2, "pairs of strings", _MOST_PAIRS, advice)
    failure, confidence = _share("failure", failure), _share("confidence", confidence)
    rank, level = order_statistic(samples, failure, confidence)
    sets = (_substitution.draw(rng, labels, n, law) for _ in range(samples))
    found = [certify(labels, train, test, ridge, kernel) for train in sets]
    costs = np.array([[*c.costs.values(), min(c.costs.values())] for c in found])
    bounds = np.sort(costs, axis=0)[rank - 1].tolist()
    return SampledCosts(dict(zip((*NAMES, "best"), bounds, strict=True)), level, found[0].margin)


def order_statistic(samples: int, failure: float, confidence: float) -> tuple[int, float]:
    """The least k for which the k-th smallest draw is above the quantile with that confidence."""
    from scipy.special import bdtr

    levels = bdtr(np.arange(samples), samples, 1 - failure)
    if levels[-1] < confidence:
        needed = math.ceil(math.log1p(-confidence) / math.log1p(-failure))
        raise ValueError(f"That failure rate and confidence need at least {needed} samples.")
    rank = int(np.argmax(levels >= confidence)) + 1
    return rank, float(levels[rank - 1])


def _rates(
    labels: Mapping, diversity: float | None, rates: tuple[float, float, float] | None
) -> tuple:
    if (diversity is None) == (rates is None):
        raise ValueError("Give either diversity or rates.")
    if diversity is not None:
        if not diversity >= 1:
            raise ValueError(f"diversity must be at least 1; got {diversity}.")
        d, fixed = max(len(wildcards(t)) for t in labels), len(literals(*labels))
        shares = (d + 2 * fixed, fixed + (d + fixed) ** 2 / diversity, fixed)
        return tuple(min(1, share / diversity) for share in shares)
    if checks.nonnegative("rates", rates, ndim=1).shape != (3,):
        raise ValueError(f"rates must be three numbers; got {rates}.")
    return tuple(np.asarray(rates, float).tolist())


def _share(name: str, value: float) -> float:
    if not checks.positive(name, value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1; got {value}.")
    return float(value)
