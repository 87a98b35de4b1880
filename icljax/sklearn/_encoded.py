"""A cache of encoded contexts, so that each call of `predict` need not read the table again.

It is kept outside the estimators, so that their pickles stay small and `predict` does not change
them. All estimators share one budget of memory, and the least recently used entry is dropped first.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from icljax._core import limits
from icljax.distributions import Diagnostics, Prediction
from icljax.model import Encoded, Transformer, encode
from icljax.sklearn import _base

Keep: TypeAlias = Callable[[Diagnostics], Diagnostics]


class _Entry(NamedTuple):
    model: Transformer
    context: tuple[np.ndarray, np.ndarray]
    encoded: Encoded
    size: int


_KEPT: weakref.WeakKeyDictionary[_base.Estimator, _Entry] = weakref.WeakKeyDictionary()
_LOCK = threading.RLock()


def has(owner: _base.Estimator) -> bool:
    entry = _KEPT.get(owner)
    return entry is not None and entry.model is owner.model_ and entry.context is owner.context_


def forget(owner: _base.Estimator) -> None:
    with _LOCK:
        _KEPT.pop(owner, None)


def budget() -> int:
    """The bytes that all encoded contexts may hold."""
    return limits._memory() // 3


def predictions(
    owner: _base.Estimator, size: int, chunks: Iterable[np.ndarray], keep: Keep | None
) -> Iterator[Prediction]:
    """For each chunk of queries. Diagnostics can cost more than the rest, so `keep` picks some."""
    encoded = _encoded(owner, size)
    return map(functools.partial(_answer, keep, encoded) if keep else encoded.predict, chunks)


@functools.partial(jax.jit, static_argnums=0)
def _answer(keep: Keep, encoded: Encoded, query: jax.Array) -> Prediction:
    out = encoded.predict(query)
    return out.replace(diagnostics=keep(out.diagnostics))


def _encoded(owner: _base.Estimator, size: int) -> Encoded:
    """The owner's context as its model reads it, which takes `size` bytes."""
    with _LOCK:
        if has(owner):
            entry = _KEPT.pop(owner)
        else:
            forget(owner)
            while _KEPT and size + sum(entry.size for entry in _KEPT.values()) > budget():
                forget(next(iter(_KEPT)))
            model, (x, y) = owner.model_, owner.context_
            found = jax.block_until_ready(encode(model, _base.padded(x, y, x)))
            entry = _Entry(model, owner.context_, found, size)
        _KEPT[owner] = entry
        return entry.encoded
