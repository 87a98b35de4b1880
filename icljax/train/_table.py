"""Many estimators, on many priors and context lengths, as rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from icljax import _checks
from icljax.model import Transformer


class Table(list):
    """Rows for `pandas.DataFrame`: one for each prior, context length, estimator and metric.

    `difference` is the mean minus the baseline's, and `difference_stderr` is paired over their
    shared tasks. Both are None where the baseline lacks the metric.
    """

    def __str__(self) -> str:
        def text(value: Any) -> str:
            return (
                f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
            )

        lines = [list(self[0]), *([*map(text, row.values())] for row in self)] if self else []
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def are_estimators(model: Any) -> bool:
    """Whether this is a dict of models, and not one model whose weights are a dict."""
    values = model.values() if isinstance(model, Mapping) else ()
    return bool(values) and all(isinstance(v, Transformer) or callable(v) for v in values)


def table(score: Callable, model: Any, prior: Any, sizes: Any, baseline: str | None) -> Table:
    """`score(model, prior, context)` gives a dict of estimates, on tasks that ignore the model."""
    models = model if are_estimators(model) else {"model": model}
    priors = prior if isinstance(prior, Mapping) else {"prior": prior}
    if not priors or not isinstance(sizes, Sequence) or not sizes:
        raise ValueError("A table needs at least one prior, and a list of at least one size.")
    baseline = next(iter(models)) if baseline is None else baseline
    _checks.one_of("baseline", baseline, models)
    rows = Table()
    for prior_name, prior in priors.items():
        for context in sizes:
            found = {name: score(model, prior, context) for name, model in models.items()}
            for name, estimates in found.items():
                for metric, estimate in estimates.items():
                    base = found[baseline].get(metric)
                    gap = None if base is None else estimate - base
                    rows.append(
                        {
                            "prior": prior_name,
                            "context": context,
                            "estimator": name,
                            "metric": metric,
                        }
                        | {"mean": float(estimate.mean), "stderr": float(estimate.stderr)}
                        | {"difference": gap and float(gap.mean)}
                        | {"difference_stderr": gap and float(gap.stderr)}
                    )
    return rows
