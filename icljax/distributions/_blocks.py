"""Sums over all pairs of bins or components, taken in blocks so that they fit in memory."""

from collections.abc import Callable

import jax

from icljax._core.limits import check_count
from icljax._core.types import PyTree

_AT_ONCE, _MOST_TERMS = 2**22, 10**12


def by_blocks(job: str, function: Callable, rows: PyTree, terms: int) -> PyTree:
    """Maps `function` over the rows in batches. It computes `terms` numbers for each row."""
    advice = "Use fewer bins, components or queries."
    check_count(job, len(jax.tree.leaves(rows)[0]) * terms, "terms", _MOST_TERMS, advice)
    return jax.lax.map(jax.checkpoint(function), rows, batch_size=max(1, _AT_ONCE // max(1, terms)))
