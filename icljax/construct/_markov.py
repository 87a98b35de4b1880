"""The Bayes predictor for Markov chains as transformer weights."""

import functools
from collections.abc import Sequence

from jax.typing import DTypeLike

from icljax import heads, reference
from icljax._core.numerics import float_type
from icljax._core.types import Scalar
from icljax.construct._lags import copy_lags
from icljax.model import (
    Attention,
    Block,
    Embedding,
    FeedForward,
    Registers,
    Tied,
    Transformer,
    concat,
)

# A key whose logit is this far behind gets a weight of exactly 0, even in float64.
_SHARP = 1024.0


def markov(
    symbols: int = 2,
    orders: int | Sequence[int] = (0, 1, 2),
    concentration: Scalar = 1.0,
    max_context: int | None = 64,
    *,
    dtype: DTypeLike | None = None,
) -> Transformer:
    """A causal transformer that equals `reference.markov` at every prefix, up to rounding.

    Each symbol is a token, held one-hot in `y`. With S symbols and concentration α, the layers
    write these registers:

    1. `back_1`, `back_2`, ...: the symbol so many steps back, or zeros if there is none. Each is
       copied by a softmax head with relative positions.
    2. `rows`: each order's probabilities. For order k, an induction head attends equally to the
       earlier tokens whose last k symbols match this token's, and averages their `y`. Its self
       value α and self weight S·α are the prior. Then `score` takes the log of the probability that
       each order gave the token's own symbol.
    3. `evidence`: the sum of the earlier scores, less the highest order's, by a linear head. Then
       `weights` takes its softmax, which is the posterior probability of each order.
    4. `mixed`: the rows times their weights, by a gated step.
    5. `logits`: the log of that.

    A single order needs only two layers, since the logits are the log of its row. So the model
    needs softmax and linear heads, and feed-forward steps that take a log, a softmax and a product.
    Its width does not depend on the length of the sequence.

    Args:
        symbols: The labels are 0 to `symbols` − 1.
        orders: One order, or several that are equally likely. The registers list them as given.
        concentration: α. The model holds S·α, as `tied["total_concentration"]`.
        max_context: The most symbols that it takes. The weights suit any length, so it may be None.
        dtype: Of the weights.

    >>> model, prompt = icl.construct.markov(), icl.Prompt.sequence([0, 1, 1] * 4)
    >>> print(f"{icl.predict(model, prompt).probabilities[0, 0]:.4f}")
    0.7462
    >>> print("{:.2f} {:.2f} {:.2f}".format(*icl.trace(model, prompt)["weights"][-1, 0, -1]))
    0.04 0.10 0.86
    """
    symbols, orders, concentration = reference.checked_chains(symbols, orders, concentration)
    concentration, count = concentration.astype(dtype := float_type(dtype)), len(orders)
    back = {f"back_{steps}": symbols for steps in range(1, max(orders) + 1)}
    choice = {"score": count, "evidence": count, "weights": count, "mixed": symbols}
    widths = back | {"rows": count * symbols} | (choice if count > 1 else {})
    r = Registers(y=symbols, one=1, **widths, logits=symbols)
    history, total = [r[name] for name in back], Tied("total_concentration")

    def induction(place: int, order: int) -> Attention:
        """The logit is 0 if all of the last `order` symbols match, and far below 0 otherwise."""
        return Attention(
            query=concat(*history[:order], -order).times(_SHARP),
            key=concat(*history[:order], 1),
            value=r.y,
            output=r.rows[place * symbols : (place + 1) * symbols],
            kind="softmax",
            keys="earlier",
            self_value=(total * r.one).times(1 / symbols),
            self_weight=total,
        )

    counting = [induction(place, order) for place, order in enumerate(orders)]
    blocks = [Block(copy_lags(r, r.y, concat(*history), len(back), dtype))] if back else []
    if count == 1:
        blocks += [Block(counting, feed_forward=FeedForward(r.rows, r.logits, "log"))]
    else:
        scoring = FeedForward(r.rows, r.score.repeat(symbols), "log", gate=r.y.tile(count))
        # The highest order is never far behind the best, so the sums that matter stay small.
        lead = r.score - r.score[orders.index(max(orders))]
        summing = Attention(r.one, r.one, lead, r.evidence, keys="earlier")
        mixing = FeedForward(r.rows, r.mixed.tile(count), gate=r.weights.repeat(symbols))
        blocks += [
            Block(counting, feed_forward=scoring),
            Block(summing, feed_forward=FeedForward(r.evidence, r.weights, "softmax")),
            Block(feed_forward=mixing),
            Block(feed_forward=FeedForward(r.mixed, r.logits, "log")),
        ]
    return Transformer(
        r,
        Embedding(0, max_context=max_context),
        blocks,
        r.logits,
        heads.Categorical(symbols),
        {"total_concentration": symbols * concentration},
        shared=True,
        target=functools.partial(reference.markov, symbols, orders, concentration),
    )
