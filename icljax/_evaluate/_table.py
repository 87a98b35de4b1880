"""Many estimators, on many priors and context lengths, as rows."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from icljax._core import checks, text
from icljax._core.types import Context, PyTree
from icljax.analysis import Estimate
from icljax.model import Transformer
from icljax.priors import PriorLike


class Table(list):
    """Rows for `pandas.DataFrame`: one for each prior, context length, model and metric.

    Scores by position have a row for each position too.

    `difference` is the mean minus the baseline's, and `difference_stderr` is paired over their
    shared tasks. Both are None where the baseline lacks the metric.
    """

    def __repr__(self) -> str:
        def cell(value: object) -> str:
            return (
                f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
            )

        return text.table([self[0], *([*map(cell, row.values())] for row in self)] if self else [])


def are_estimators(model: object) -> bool:
    """Whether this is a dict of models, and not one model whose weights are a dict."""
    values = model.values() if isinstance(model, Mapping) else ()
    return any(isinstance(v, Transformer) or callable(v) for v in values)


def table(
    score: Callable,
    model: PyTree,
    prior: PriorLike | Mapping[str, PriorLike],
    contexts: Sequence[Context],
    baseline: str | None,
) -> Table:
    """Calls `score(model, prior, context, where)` for each case. `where` names it in messages."""
    models = model if are_estimators(model) else {"model": model}
    priors = prior if isinstance(prior, Mapping) else {"prior": prior}
    contexts = contexts.tolist() if hasattr(contexts, "tolist") else contexts
    if not priors or not isinstance(contexts, Sequence) or not contexts:
        raise ValueError("A table needs at least one prior, and contexts a list of at least one.")
    for name, given in models.items():
        if models is model and not isinstance(given, Transformer) and not callable(given):
            raise ValueError(f"The model {name!r} is neither a Transformer nor a function.")
    baseline = next(iter(models)) if baseline is None else baseline
    checks.one_of("baseline", baseline, models)
    rows = Table()
    for (prior_name, prior), context in itertools.product(priors.items(), contexts):
        found = {}
        for name, model in models.items():
            where = f" of {name!r} on {prior_name!r} at context {context}"
            try:
                found[name] = score(model, prior, context, where)
            except ValueError as error:
                raise ValueError(f"In the scores{where}: {error}") from error
        for name, estimates in found.items():
            for metric, estimate in estimates.items():
                row = {"prior": prior_name, "context": context, "model": name, "metric": metric}
                rows += (row | each for each in _numbers(estimate, found[baseline].get(metric)))
    return rows


def _numbers(estimate: Estimate, baseline: Estimate | None) -> list[dict[str, float | None]]:
    """One entry, or one for each position."""
    gap = None if baseline is None else estimate - baseline
    found = (
        estimate.mean,
        estimate.stderr,
        *((None, None) if gap is None else (gap.mean, gap.stderr)),
    )
    columns = [None if a is None else np.atleast_1d(a) for a in found]
    names = "mean", "stderr", "difference", "difference_stderr"
    return [
        ({"position": i} if estimate.mean.ndim else {})
        | {n: None if a is None else float(a[i]) for n, a in zip(names, columns, strict=True)}
        for i in range(estimate.mean.size)
    ]
