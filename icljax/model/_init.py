"""A standard in-context transformer with random weights."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, limits, spread
from icljax._core.numerics import cast, float_type
from icljax.heads import Categorical, Head, Point
from icljax.kernels import RBF
from icljax.model import _ranges
from icljax.model._embedding import Embedding
from icljax.model._layers import (
    Attention,
    Block,
    FeedForward,
    Loop,
    Norm,
    RelativeAttention,
    RotaryAttention,
)
from icljax.model._maps import Map, PerLayer
from icljax.model._registers import Registers
from icljax.model._transformer import Transformer, check_unrolled

_DISTANCES = 64  # points back that relative positions tell apart, with no max_context


def init(
    key: PRNGKeyArray,
    dim: int,
    width: int = 128,
    depth: int = 6,
    heads: int = 4,
    *,
    attention: str | Callable = "softmax",
    head: Head | None = None,
    hidden: int | None = None,
    activation: str | Callable = "gelu",
    gated: bool = False,
    fourier_features: int = 0,
    outputs: int = 1,
    symbols: int | None = None,
    tokens: str | None = None,
    causal: bool | None = None,
    positions: str | None = None,
    max_context: int | None = None,
    norm: bool = True,
    loop: bool = False,
    dtype: DTypeLike | None = None,
    precision: str | None = None,
    fused: bool | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Transformer:
    """A standard pre-norm transformer.

    By default each point is one token, the points have no order, and queries see only the context.
    With `dim=0` it is a language model instead: causal, with shifted tokens and rotary positions.

    The model starts with unit scales for x and y. Its first training run measures the prior's
    and stores them, so prompts and predictions are always in raw units. Training also measures
    the range of its prompts, and the model then flags any that lie beyond it.

    Args:
        key: Seeds the weights.
        dim: The dimension of x, or 0 for sequences with no inputs.
        width: Of the residual stream.
        depth: The number of blocks.
        heads: Attention heads in each block.
        attention: "softmax", "linear", "kernel" or "normalized", or your own function
            `f(q, k, v, mask=mask)` for one head. It gets q already divided by √(width/heads),
            and a mask of shape (m, n). It may read positions: see `model.Attention`.
        head: `heads.Point()`, the default, `heads.Gaussian()`, `heads.Bins(edges)`,
            `heads.Categorical(classes)` or your own.
        hidden: Units in each feed-forward step. The default is twice the width. With 0, the
            model has only attention.
        activation: Any that `model.FeedForward` takes.
        gated: Multiply each hidden unit by a linear gate.
        fourier_features: How many learned frequencies of x to embed.
        outputs: How many numbers each label has.
        symbols: The labels are symbols from 0 to `symbols` − 1. Each has an embedding of its own,
            and the head is `heads.Categorical(symbols)`.
        tokens: "pairs", "shifted" or "alternate", as in `model.Embedding`. Garg et al. (arXiv
            2208.01066) use "alternate", with learned positions.
        causal: No token sees a later one, so one pass predicts and trains at every position. It is
            the default unless the tokens are pairs.
        positions: "learned" adds a vector for each position to the stream, and needs `max_context`.
            "rotary" is `model.RotaryAttention`. "relative" is `model.RelativeAttention`, with a
            bias for each distance up to `max_context`, or 64. The default is "none" for pairs that
            have inputs, and otherwise "rotary".
        max_context: The most points that the model will take.
        norm: False leaves out every normalisation.
        loop: Store the blocks as one stack, in `model.tied["blocks"]`. An optimiser of your own
            then has few arrays to update, so its compile time does not grow with depth.
        dtype: Of the weights.
        precision, fused: See `Transformer`.
        devices: Make the same weights split over these, as `pretrain(shard=True)` holds them, so
            that no device ever has them all.

    >>> model = icl.init(jax.random.key(0), dim=2, width=32, depth=2, head=icl.heads.Gaussian())
    >>> icl.predict(model, icl.Prompt(jnp.ones((5, 2)), jnp.ones(5), jnp.ones((3, 2)))).mean.shape
    (3,)
    """
    checks.key(key)
    for name, size in {"width": width, "depth": depth, "heads": heads, "outputs": outputs}.items():
        checks.integer(name, size)
    dim = checks.integer("dim", dim, 0)
    tokens = tokens or ("pairs" if dim else "shifted")
    causal = tokens != "pairs" or not dim if causal is None else causal
    positions = positions or ("none" if dim and tokens == "pairs" else "rotary")
    checks.one_of("positions", positions, ("none", "learned", "rotary", "relative"))
    # This checks the other arguments that only the embedding takes.
    plain = Embedding(dim, outputs=outputs, max_context=max_context, tokens=tokens)
    if positions == "learned" and max_context is None:
        raise ValueError("positions='learned' has a vector for each position. Pass max_context.")
    if positions == "relative" and not causal:
        raise ValueError("positions='relative' counts tokens back, so it needs causal=True.")
    if positions == "rotary" and width % (2 * heads):
        raise ValueError(
            f"Rotary positions turn columns in pairs, so width={width} must be a multiple of twice "
            f"heads={heads}."
        )
    if symbols is not None and head is not None:
        raise ValueError("symbols chooses the head, so give only one of them.")
    if fourier_features and not dim:
        raise ValueError("fourier_features are of x, and with dim=0 there is none.")
    places = plain._tokens_per_point * (max_context or _DISTANCES) + 1
    if width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}.")
    hidden = 2 * width if hidden is None else checks.integer("hidden", hidden, 0)
    checks.integer("fourier_features", fourier_features, 0)
    if head is None:
        head = Point() if symbols is None else Categorical(checks.integer("symbols", symbols, 2))
    checks.instance("head", head, Head, "a head, such as icljax.heads.Point()")
    dtype, r = float_type(dtype), Registers(stream=width)

    if not loop:
        check_unrolled("A model without loop=True", depth)
    count = 1 if devices is None else len(devices := spread.as_devices(devices))
    if not isinstance(key, jax.core.Tracer):  # otherwise it may be spread over many devices
        weights = depth * width * (4 * width + (2 + gated) * hidden)
        weights += width * (dim + 2 * fourier_features + 2 * outputs * head.width)
        weights += places * {"learned": width, "relative": depth * heads}.get(positions, 0)
        job = f"A model of width={width}, hidden={hidden} and depth={depth}, with dim={dim},"
        limits.check_memory(job, weights * dtype.itemsize / count, "Make it smaller.")

    def normal(key: PRNGKeyArray, rows: int, columns: int, fan_in: float) -> Array:
        return jax.random.normal(key, (rows, columns), dtype) / math.sqrt(fan_in)

    def normaliser() -> Norm | None:
        return Norm(jnp.ones(width, dtype), jnp.zeros(width, dtype)) if norm else None

    def attending() -> Callable[..., Attention]:
        if positions == "relative":
            return functools.partial(RelativeAttention, bias=jnp.zeros((heads, places), dtype))
        return RotaryAttention if positions == "rotary" else Attention

    def block(key: PRNGKeyArray) -> Block:
        keys = iter(jax.random.split(key, 7))

        def reads(columns: int) -> Map:
            return r.stream @ normal(next(keys), width, columns, width)

        def writes(columns: int) -> Map:  # small, so that the stream keeps its size with depth
            return r.stream @ normal(next(keys), width, columns, 2 * depth * columns)

        size, scored_by_kernel = math.sqrt(width // heads), attention in ("kernel", "normalized")
        first = Block(
            attending()(
                query=reads(width).times(1 / size),
                key=reads(width).times(1 / size) if scored_by_kernel else reads(width),
                value=reads(width),
                output=writes(width),
                kind=attention,
                keys="causal" if causal else "context",
                heads=heads,
                kernel=cast(RBF(), dtype) if scored_by_kernel else None,
                mean=attention in ("linear", "kernel"),
            ),
            attention_norm=normaliser(),
        )
        if not hidden:
            return first
        return first.replace(
            feed_forward=FeedForward(
                hidden=reads(hidden),
                output=writes(hidden),
                activation=activation,
                gate=reads(hidden) if gated else None,
                bias=jnp.zeros(hidden, dtype),
            ),
            feed_forward_norm=normaliser(),
        )

    def placed(make: Callable, example: PRNGKeyArray) -> Callable:
        if devices is None:
            return make
        layout = spread.layout(jax.eval_shape(make, example), devices, shard=True)
        return jax.jit(make, out_shardings=layout)

    make_block = placed(block, key)
    block_key, frequency_key, projection_key, readout_key = jax.random.split(key, 4)
    labels = jax.eval_shape(lambda y: head.encode(y, 0.0, 1.0), jnp.zeros(1, dtype)).shape[-1]
    labels, units = labels * outputs, (outputs,) if outputs > 1 else ()
    block_keys, features = (
        jax.random.split(block_key, depth),
        dim + labels + 2 + 2 * fourier_features,
    )
    # The Fourier features together weigh as much as x does.
    gains = jnp.ones((features, 1), dtype)
    gains = gains.at[dim + labels + 2 :].set(math.sqrt(dim / max(1, fourier_features)))
    table = normal(jax.random.fold_in(key, 4), places, width, 4) if positions == "learned" else None
    embedding = plain.replace(
        x_shift=jnp.zeros(dim, dtype),
        x_scale=jnp.ones(dim, dtype),
        y_shift=None if isinstance(head, Categorical) else jnp.zeros(units, dtype),
        y_scale=None if isinstance(head, Categorical) else jnp.ones(units, dtype),
        calibrated=jnp.zeros((), dtype),
        ranges=_ranges.unmeasured(dtype),
        frequencies=normal(frequency_key, dim, fourier_features, dim) if fourier_features else None,
        projection=gains * normal(projection_key, features, width, dim + outputs + 1),
        learned_positions=table,
    )
    blocks = [Loop(PerLayer("blocks"), depth)] if loop else map(make_block, block_keys)
    return Transformer(
        r,
        embedding,
        blocks,
        readout=r.stream @ normal(readout_key, width, head.width * outputs, 100 * width),
        head=cast(head, dtype),
        tied={"blocks": placed(jax.vmap(block), block_keys)(block_keys)} if loop else {},
        norm=normaliser(),
        shared=True,
        precision=precision,
        fused=fused,
    )
