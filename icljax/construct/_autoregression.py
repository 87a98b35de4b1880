"""Ridge autoregression at every position, in one causal pass.

A long series takes one layer of ridge attention, whose convolution makes the lags. A short one
takes more layers, which keep more digits and work as follows.

Token t holds a row e of the regression: its features, and then what is left to fit of its label.
Each turn of the loop takes one feature, the pivot p, out of all the row's columns:

    sums = Σ pᵢ·eᵢ/(1 + leverageᵢ)        over the tokens i before t: one linear head
    step = p/(penalty + the pivot's own entry of sums)
    e ← e − step·sums,    leverage ← leverage + step·p

After the last feature, what has been taken out of the label is the prediction from the earlier
tokens. These are the Givens rotations of a QR factorisation, in the form without square roots that
is due to Gentleman. The Gram matrix, whose condition number is the square of the rows', is never
formed. No step reads a token's own label to change its `fit`, so a query is like any other token.
"""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from icljax._core import checks, limits
from icljax._core.numerics import cast, float_type
from icljax._core.types import Numbers
from icljax.construct._lags import copy_lags
from icljax.construct._online import Online, one_layer
from icljax.model import (
    Attention,
    Block,
    Embedding,
    FeedForward,
    Loop,
    Registers,
    RidgeAttention,
    Skip,
    Tied,
    Transformer,
    concat,
)
from icljax.reference import OnlineRidge

_SHORT = 1024  # steps
_MOST_LAGS, _MOST_FEATURES = 255, 1000  # in one layer of ridge attention


def autoregression(
    order: int = 2,
    penalty: Numbers = 0.1,
    max_context: int | None = 64,
    *,
    decay: Numbers = 1.0,
    outputs: int = 1,
    dim: int = 0,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A causal transformer that equals `reference.autoregression`, with no iteration to converge.

    `predict_prefixes` gives every position in one pass. It has one of two forms.

    - If `max_context` is None or above 1,024, or there is a decay, it is one layer of ridge
      attention. Its time is linear in the length, and its `encode` has a fixed size. That layer
      takes up to 255 lags and 1,000 features.
    - Otherwise it is a QR factorisation, which keeps more digits. With d = order·outputs + dim
      features, that has 2d + 1 layers and a width of about 2d. It needs softmax heads with relative
      positions to copy the lags, linear heads, and feed-forward steps that divide.

    Args:
        order: How many earlier labels each prediction uses. Those before the first are zeros.
        penalty: On the squared weights, beside the sum of the squared errors. It must be positive.
        max_context: The longest sequence that it will take, or None for any length.
        decay: From 0 to 1. Each squared error is weighted by decay^age, as in `online_ridge`.
        outputs: How many numbers each label has.
        dim: The dimension of each step's input x, which joins the features.
        dtype: Of the weights.

    >>> model = icl.construct.autoregression(order=2, penalty=0.1)
    >>> out = icl.predict_prefixes(model, icl.Prompt.sequence([1, 2, 1, -1, -2, -1]))
    >>> print(*(f"{mean:.3f}" for mean in out.mean))
    0.000 0.000 3.636 -2.112 -2.475 -1.245
    """
    dtype, order = float_type(dtype), checks.integer("order", order)
    learner = cast(OnlineRidge.of(penalty, decay, order), dtype)
    given, least = checks.known(penalty), 2 * float(np.finfo(dtype).tiny) ** 0.5
    if given is not None and given < least:
        raise ValueError(
            f"In {dtype}, the layers cannot divide by a penalty below {least:.0e}; got {given}. "
            "Rescale the series."
        )
    embedding = Embedding(dim, outputs=outputs, max_context=max_context)
    d = embedding.dim + order * embedding.outputs
    wide = order > _MOST_LAGS or d > _MOST_FEATURES
    short = learner.decay is None and max_context is not None and (max_context <= _SHORT or wide)
    most = 10**4 if short else _MOST_FEATURES
    limits.check_count("The autoregression", d, "features", most, "Lower order.")
    if not short:
        advice = "Lower order, or give a max_context and no decay."
        limits.check_count("The autoregression", order, "lags", _MOST_LAGS, advice)
    return (_by_rotations if short else _by_ridge_attention)(learner, embedding, d, dtype)


def _by_ridge_attention(
    learner: OnlineRidge, embedding: Embedding, d: int, dtype: np.dtype
) -> Transformer:
    """The keys are x, the difference between each lag and the next, and the oldest lag.

    The lags of a series such as prices are nearly equal, so their own Gram matrix is singular to
    rounding. If the keys are M·features and their weights are u, the features' weights are Mᵀ·u. So
    the penalty on u is the matrix penalty·M·Mᵀ.
    """
    order, dim, k = learner.order, embedding.dim, embedding.outputs
    r = Registers(**{"x": dim} if dim else {}, y=k, one=1, fit=k)
    differences = np.eye(order) - np.eye(order, k=1)
    now, lagged = np.eye(order + 1, 1), np.pad(differences.T, ((1, 0), (0, 0)))
    of_keys = np.hstack([now.repeat(dim, axis=1), lagged.repeat(k, axis=1)])
    taps = jnp.asarray(np.hstack([of_keys, of_keys, now.repeat(k, axis=1)]), dtype)
    matrix = np.eye(d, dtype=dtype)
    matrix[dim:, dim:] = np.kron(differences @ differences.T, np.eye(k))

    keys = concat(*[r.x] if dim else [], r.y.tile(order))
    options: dict = {"decay": Tied("decay") * r.one, "penalty": Tied("penalty"), "taps": taps}
    layer = RidgeAttention(keys, keys, r.y, r.fit, keys="earlier", **options)
    return one_layer(r, embedding, layer, learner, penalty=learner.penalty * matrix)


def _by_rotations(
    learner: OnlineRidge, embedding: Embedding, d: int, dtype: np.dtype
) -> Transformer:
    order, dim, k = learner.order, embedding.dim, embedding.outputs
    widths = {"y": k, "one": 1, "row": d, "fit": k, "sums": d + k}
    r = Registers(**{"x": dim} if dim else {}, **widths, leverage=1, weight=1, step=1)

    weigh = FeedForward(1 + r.leverage, r.weight, "reciprocal", gate=r.row[0])
    inputs = [Skip(r.x, r.row[:dim])] if dim else []
    start = Block(copy_lags(r, r.y, r.row[dim:], order, dtype), inputs, weigh)

    # Each turn moves the pivot from the row's first column to its last, so all turns are alike.
    turned, pivot = r.row[[*range(1, d), 0]], r.row[-1]
    gather = Block(
        Attention(r.one, r.weight, concat(turned, r.y - r.fit), r.sums, keys="earlier"),
        [Skip(-r.row, r.row), Skip(turned, r.row), Skip(-r.weight, r.weight)],
        FeedForward(r.sums[d - 1] + Tied("penalty"), r.step, "reciprocal", gate=pivot),
    )
    changed = concat(-r.row, r.fit, r.leverage)
    remove = Block(
        Attention(r.step, r.one, concat(r.sums, pivot), changed, keys="self"),
        [Skip(-r.sums, r.sums), Skip(-r.step, r.step)],
        weigh,
    )
    return Transformer(
        r,
        embedding,
        [start, Loop([gather, remove], d)],
        r.fit,
        tied={"penalty": learner.penalty},
        shared=True,
        target=Online(learner),
    )
