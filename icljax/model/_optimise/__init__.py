"""The fast paths, one to a file. Each gives the plain pass's values and derivatives sooner.

They are chosen from a model's structure and shapes, and never from its values, so training or
editing the weights cannot leave one stale.
"""

from collections.abc import Mapping
from typing import TypeAlias

from icljax._core import checks, hardware

NAMES: tuple[str, ...] = ("registers", "liveness", "scores", "positions", "loops", "gram")
NAMES += ("chunks", "fused", "columns")
Fast: TypeAlias = frozenset[str]  # the names of those that are on


def chosen(fast: bool | Mapping[str, bool] = True) -> Fast:
    """Reads the `fast` argument of `predict`. "columns" is off unless the trainer has asked."""
    changes = fast if isinstance(fast, Mapping) else {} if fast else dict.fromkeys(NAMES, False)
    for name in changes:
        checks.one_of("The name of a fast path", name, NAMES)
    usual = dict.fromkeys(NAMES, True) | {"columns": hardware.setting().columns}
    return frozenset(name for name in NAMES if changes.get(name, usual[name]))
