"""Warnings that point at the user's own line."""

import inspect
import warnings


class RangeWarning(UserWarning):
    """The data lie outside what the model was built or trained for, or it finds nothing in them."""


def warn(text: str, category: type[Warning] = RangeWarning) -> None:
    """Warns at the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("icljax.sklearn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, level)
