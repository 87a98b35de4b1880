"""Finding a pretrained model, and checking that a table suits it."""

import os

import jax

from icljax import heads, storage
from icljax._core.numerics import cast
from icljax.model import Transformer
from icljax.priors import context_range
from icljax.sklearn import _base
from icljax.sklearn._warnings import warn

_TRACED = 2**14  # beyond so many rows, the work is taken to grow as their square
_LONG = 1024  # rows in a context, for a model whose training is unknown or that reads so many well
_READ_LONG = "gp-d16", "tabular-d16"


def found(model: str | os.PathLike | Transformer) -> Transformer:
    if isinstance(model, str) and model in storage.SHIPPED:
        model = storage.pretrained(model)
    elif isinstance(model, str | os.PathLike) and os.path.exists(model):
        model = storage.load(model)
    if not isinstance(model, Transformer):
        names = ", ".join(map(repr, storage.SHIPPED))
        raise ValueError(f"model must be one of {names}, a file or a Transformer; got {model!r}.")
    return model


def checked(
    model: str | os.PathLike | Transformer,
    context: tuple[int, int] | None,
    rows: int,
    classifies: bool,
    passes: int,
) -> tuple[Transformer, int]:
    """The model in float64, and the rows that it may read at once, `passes` times over."""
    name = model if isinstance(model, str) else ""
    shortest, longest = context_range(context or storage.SHIPPED.get(name) or (1, _LONG))
    rows = min(rows, _LONG if name in _READ_LONG and not context else longest)
    model = found(model)
    if isinstance(model.head, heads.Categorical) != classifies:
        kind, other = ("numbers", "Regressor") if classifies else ("classes", "Classifier")
        raise ValueError(f"This model predicts {kind}. Use Pretrained{other}.")
    wide: Transformer = jax.device_get(cast(model, float))
    # Tracing a longer table would raise `predict`'s own error, which counts only one pass.
    job, traced = f"Making {passes} passes over {rows:,} rows", min(rows, _TRACED)
    _base.check_passes(job, wide, traced, _base.QUERIES, passes * rows**2 // traced**2)
    if rows < shortest:
        warn(f"The model was trained on {shortest} to {longest} rows, and X has {rows}.")
    return wide, rows
