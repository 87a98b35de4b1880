"""Telling when a narrower type loses the differences between values, as with timestamps."""

import numpy as np


def is_blurred(values: np.ndarray, context: np.ndarray, dtype: np.dtype, gaps: bool) -> bool:
    """Whether rounding to `dtype` is large beside the spread of any column that varies.

    With `gaps`, it is also true if rounding would merge most neighbouring values.
    """
    wide = np.longdouble if dtype == np.float64 else np.float64
    values, context = values.astype(wide), context.astype(wide)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(values.astype(dtype) - values), posinf=0)
        worst, ends = errors.max(axis=0), np.vstack([values, context[:1]])
        varies, spread = np.ptp(context, axis=0) > 1e-6 * worst, np.ptp(ends, axis=0)
        blurred = varies & (np.maximum(spread, np.ptp(context, axis=0)) < 1e3 * worst)
        if gaps and len(values) > 1 and worst.any():  # the first rows are enough to show them
            steps = np.diff(np.sort(values[:256], axis=0), axis=0)
            usual = np.median(errors[:256], axis=0)
            merged = (1e-6 * usual < steps) & (steps < 2 * usual)
            blurred |= 2 * merged.sum(axis=0) > (steps > 0).sum(axis=0)
    return bool(blurred.any())
