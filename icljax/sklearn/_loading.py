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
    columns: int,
    classifies: bool,
    passes: int,
) -> Transformer:
    """Loads the model in float64. Refuses a table that it cannot take, or run `passes` times."""
    named = storage.SHIPPED.get(model) if isinstance(model, str) else None
    model = found(model)
    if isinstance(model.head, heads.Categorical) != classifies:
        kind, other = ("numbers", "Regressor") if classifies else ("classes", "Classifier")
        raise ValueError(f"This model predicts {kind}. Use Pretrained{other}.")
    if columns > model.dim:
        raise ValueError(
            f"X has {columns} columns that vary, but the model takes at most {model.dim}."
        )
    wide: Transformer = jax.device_get(cast(model, float))
    # Tracing a longer table would raise `predict`'s own error, which counts only one pass.
    job, traced = f"Making {passes} passes over {rows:,} rows", min(rows, _TRACED)
    _base.check_passes(job, wide, traced, _base.QUERIES, passes * rows**2 // traced**2)
    shortest, longest = context_range(context or named or rows)
    if not shortest <= rows <= longest:
        warn(f"The model was trained on {shortest} to {longest} rows, and X has {rows}.")
    return wide
