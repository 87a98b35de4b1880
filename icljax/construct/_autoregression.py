"""Ridge autoregression at every position, in one causal pass.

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

import functools

import numpy as np
from jax.typing import DTypeLike

from icljax import reference
from icljax._core import checks, limits
from icljax._core.numerics import float_type
from icljax._core.types import Numbers
from icljax.construct._lags import copy_lags
from icljax.model import (
    Attention,
    Block,
    Embedding,
    FeedForward,
    Loop,
    Registers,
    Skip,
    Tied,
    Transformer,
    concat,
)


def autoregression(
    order: int = 2,
    penalty: Numbers = 0.1,
    max_context: int = 64,
    *,
    outputs: int = 1,
    dim: int = 0,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A causal transformer that equals `reference.autoregression`, with no iteration to converge.

    With d = order·outputs + dim features, it has 2d + 1 layers and a width of about 2d. It needs
    softmax heads with relative positions to copy the lags, linear heads, and feed-forward steps
    that divide. `predict_prefixes` gives every position in one pass.

    Args:
        order: How many earlier labels each prediction uses. Those before the first are zeros.
        penalty: On the squared weights, beside the sum of the squared errors. It must be positive.
        max_context: The longest sequence that it will take. The weights do not depend on it.
        outputs: How many numbers each label has.
        dim: The dimension of each step's input x, which joins the features.
        dtype: Of the weights.

    >>> model = icl.construct.autoregression(order=2, penalty=0.1)
    >>> out = icl.predict_prefixes(model, icl.Prompt.sequence([1, 2, 1, -1, -2, -1]))
    >>> print(*(f"{mean:.3f}" for mean in out.mean))
    0.000 0.000 3.636 -2.112 -2.475 -1.245
    """
    order, dtype = checks.integer("order", order), float_type(dtype)
    given, least = checks.known(penalty), 2 * float(np.finfo(dtype).tiny) ** 0.5
    penalty = checks.positive("penalty", penalty).astype(dtype)
    if given is not None and given < least:
        raise ValueError(
            f"In {dtype}, the layers cannot divide by a penalty below {least:.0e}; got {given}. "
            "Rescale the series."
        )
    embedding = Embedding(dim, outputs=outputs, max_context=max_context)
    dim, k = embedding.dim, embedding.outputs
    d = dim + order * k
    limits.check_count("The autoregression", d, "features", 10**4, "Lower order.")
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
        tied={"penalty": penalty},
        shared=True,
        target=functools.partial(reference.autoregression, order, penalty),
    )
