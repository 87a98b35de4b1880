"""Work that is quadratic in the bins or components, in memory that is not."""

from collections.abc import Callable

import jax

from icljax._core.limits import check_count
from icljax._core.types import PyTree

_AT_ONCE, _MOST_TERMS = 2**22, 10**12


def by_blocks(job: str, function: Callable, rows: PyTree, terms: int) -> PyTree:
    """Maps a function that takes `terms` terms for each row, over as many at once as is cheap."""
    advice = "Use fewer bins, components or queries."
    check_count(job, len(jax.tree.leaves(rows)[0]) * terms, "terms", _MOST_TERMS, advice)
    return jax.lax.map(jax.checkpoint(function), rows, batch_size=max(1, _AT_ONCE // max(1, terms)))
