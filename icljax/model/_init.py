"""A standard in-context transformer with random weights."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, compiling, limits, spread
from icljax._core.keys import split
from icljax._core.numerics import cast, float_type
from icljax._core.scores import KINDS
from icljax._core.types import Scalar
from icljax.heads import Categorical, Head, Point
from icljax.kernels import RBF
from icljax.model import _ranges
from icljax.model._embedding import Embedding
from icljax.model._layers import (
    Attention,
    Block,
    DeltaAttention,
    FeedForward,
    Gate,
    GatedLinearAttention,
    Layer,
    Loop,
    Norm,
    RelativeAttention,
    RidgeAttention,
    RotaryAttention,
)
from icljax.model._layers.solving import check_taps
from icljax.model._maps import Map, PerLayer
from icljax.model._maps import width as width_of
from icljax.model._registers import Registers
from icljax.model._transformer import Transformer, check_unrolled

Kind: TypeAlias = str | Callable
_RECURRENT = {
    layer._kind: layer for layer in (GatedLinearAttention, DeltaAttention, RidgeAttention)
}
# Ridge has a penalty of 1. With unit keys, these limits bound the condition number of its
# systems, however long the sequence.
_RIDGE_RATE, _RIDGE_DECAY = 40.0, 0.9995
_DISTANCES = 64  # points back that relative positions tell apart, with no max_context


def init(
    key: PRNGKeyArray,
    dim: int,
    width: int = 128,
    depth: int = 6,
    heads: int = 4,
    *,
    attention: Kind | Sequence[Kind] = "softmax",
    convolution: int | None = None,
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
            "gated_linear", "delta" and "ridge" are recurrent layers, with keys of length 1 and a
            learned rate and decay. They are causal, and take no rotary or relative positions. A
            list of kinds is repeated through the depth, as in `["delta", "delta", "softmax"]`.
        convolution: Over how many tokens a recurrent layer mixes its q, k and v. The default is 4,
            and 1 leaves the convolution out.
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
            the default unless the tokens are pairs and no layer is recurrent.
        positions: "learned" adds a vector for each position to the stream, and needs `max_context`.
            "rotary" turns each query and key by its position. "relative" adds a bias to the scores
            for each distance up to `max_context`, or 64. The default is "none" if the tokens are
            pairs with inputs or every layer is recurrent, and otherwise "rotary".
        max_context: The most points that the model will take.
        norm: False leaves out every normalisation.
        loop: Store the blocks as one stack, in `model.tied["blocks"]`. The model then has few
            arrays, so even a training loop of your own compiles as quickly at any depth.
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
    kinds = _kinds(attention, depth, loop)
    recurrent = [kind in _RECURRENT for kind in kinds]
    causal = tokens != "pairs" or not dim or any(recurrent) if causal is None else causal
    positions = positions or ("none" if (dim and tokens == "pairs") or all(recurrent) else "rotary")
    if any(recurrent) and not causal:
        raise ValueError("A recurrent layer reads its tokens in order, so it needs causal=True.")
    if all(recurrent) and positions in ("rotary", "relative"):
        raise ValueError(f"Recurrent layers take no {positions} positions. They know the order.")
    if convolution is not None and not any(recurrent):
        raise ValueError(f"convolution is part of the recurrent kinds, {', '.join(_RECURRENT)}.")
    taps = 4 if convolution is None else checks.integer("convolution", convolution)
    check_taps(taps)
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
        weights += depth * width * (3 * taps + 2 * heads) * any(recurrent)
        weights += places * {"learned": width, "relative": depth * heads}.get(positions, 0)
        job = f"A model of width={width}, hidden={hidden} and depth={depth}, with dim={dim},"
        limits.check_memory(job, weights * dtype.itemsize / count, "Make it smaller.")

    def normal(key: PRNGKeyArray, rows: int, columns: int, fan_in: float) -> Array:
        return _normal(key, math.sqrt(fan_in), (rows, columns), dtype)

    def full(shape: int | tuple[int, ...], value: float) -> Array:
        return jax.device_put(np.full(shape, value, dtype))  # jnp.full would compile for each shape

    def normaliser() -> Norm | None:
        return Norm(full(width, 1), full(width, 0)) if norm else None

    def attending() -> Callable[..., Attention]:
        if positions == "relative":
            return functools.partial(RelativeAttention, bias=jnp.zeros((heads, places), dtype))
        return RotaryAttention if positions == "rotary" else Attention

    def block(key: PRNGKeyArray, kind: Kind) -> Block:
        keys, size = split(key, 7), math.sqrt(width // heads)

        def reads(columns: int) -> Map:
            return r.stream @ normal(next(keys), width, columns, width)

        def writes(columns: int) -> Map:  # small, so that the stream keeps its size with depth
            return r.stream @ normal(next(keys), width, columns, 2 * depth * columns)

        q, k, v, output = reads(width).times(1 / size), reads(width), reads(width), writes(width)
        if kind in _RECURRENT:
            options = _recurrence(jax.random.fold_in(key, 7), r.stream, kind, heads, taps, dtype)
            layer: Layer = _RECURRENT[kind](q, k, v, output, heads=heads, unit_keys=True, **options)
        else:
            scored_by_kernel = kind in ("kernel", "normalized")
            layer = attending()(
                q,
                k.times(1 / size) if scored_by_kernel else k,
                v,
                output,
                kind=kind,
                keys="causal" if causal else "context",
                heads=heads,
                kernel=cast(RBF(), dtype) if scored_by_kernel else None,
                mean=kind in ("linear", "kernel"),
            )
        first = Block(layer, attention_norm=normaliser())
        if not hidden:
            return first
        return first.replace(
            feed_forward=FeedForward(
                hidden=reads(hidden),
                output=writes(hidden),
                activation=activation,
                gate=reads(hidden) if gated else None,
                bias=full(hidden, 0),
            ),
            feed_forward_norm=normaliser(),
        )

    def placed(make: Callable, example: PRNGKeyArray) -> Callable:
        if devices is None:
            return make
        layout = spread.layout(jax.eval_shape(make, example), devices, shard=True)
        return jax.jit(make, out_shardings=layout)

    def turn(keys: PRNGKeyArray) -> Block | tuple[Block, ...]:
        """A block of each kind."""
        return block(keys[0], kinds[0]) if len(kinds) == 1 else tuple(map(block, keys, kinds))

    block_key, frequency_key, projection_key, readout_key = split(key, 4)
    labels = jax.eval_shape(lambda y: head.encode(y, 0.0, 1.0), full(1, 0)).shape[-1]
    labels, units = labels * outputs, (outputs,) if outputs > 1 else ()
    features = dim + labels + 2 + 2 * fourier_features
    # The Fourier features together weigh as much as x does.
    gains = np.ones((features, 1), dtype)
    gains[dim + labels + 2 :] = math.sqrt(dim / max(1, fourier_features))
    projection = normal(projection_key, features, width, dim + outputs + 1)
    table = normal(jax.random.fold_in(key, 4), places, width, 4) if positions == "learned" else None
    embedding = plain.replace(
        x_shift=full(dim, 0),
        x_scale=full(dim, 1),
        y_shift=None if isinstance(head, Categorical) else full(units, 0),
        y_scale=None if isinstance(head, Categorical) else full(units, 1),
        calibrated=full((), 0),
        ranges=_ranges.unmeasured(dtype),
        frequencies=normal(frequency_key, dim, fourier_features, dim) if fourier_features else None,
        projection=projection * gains if fourier_features else projection,
        learned_positions=table,
    )
    blocks: list[Block | Loop] = [Loop(PerLayer("blocks"), depth // len(kinds))]
    tied = {}
    if loop:
        block_keys = jax.random.split(block_key, depth).reshape(-1, len(kinds), *key.shape)
        tied["blocks"] = placed(jax.vmap(turn), block_keys)(block_keys)
    else:
        makers = [placed(functools.partial(block, kind=kind), key) for kind in kinds]
        pairs = zip(itertools.cycle(makers), split(block_key, depth), strict=False)
        blocks = [make(key) for make, key in pairs]
    return Transformer(
        r,
        embedding,
        blocks,
        readout=r.stream @ normal(readout_key, width, head.width * outputs, 100 * width),
        head=cast(head, dtype),
        tied=tied,
        norm=normaliser(),
        shared=True,
        precision=precision,
        fused=fused,
    )


@functools.partial(compiling.small, static_argnums=(2, 3))
def _normal(key: PRNGKeyArray, divisor: Scalar, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return jax.random.normal(key, shape, dtype) / divisor


def _kinds(attention: Kind | Sequence[Kind], depth: int, loop: bool) -> list[Kind]:
    kinds = list(attention) if isinstance(attention, list | tuple) else [attention]
    for kind in kinds:
        if not callable(kind):
            checks.one_of("The kind of attention", kind, (*KINDS, *_RECURRENT))
    if not 0 < len(kinds) <= depth:
        raise ValueError(f"attention must list from 1 to depth={depth} kinds; got {len(kinds)}.")
    if loop and depth % len(kinds):
        raise ValueError(
            f"With loop=True, each turn has a block of each of the {len(kinds)} kinds, so "
            f"depth={depth} must be a multiple of that."
        )
    return kinds  # type: ignore[return-value]


def _recurrence(
    key: PRNGKeyArray, stream: Map, kind: Kind, heads: int, taps: int, dtype: DTypeLike
) -> dict:
    """The gates and the taps. The heads start by forgetting over times from 16 tokens to 256."""
    (rate_key, decay_key, taps_key), size = jax.random.split(key, 3), width_of(stream)
    rate, decay = (
        stream @ (0.1 * jax.random.normal(each, (size, heads), dtype) / math.sqrt(size))
        for each in (rate_key, decay_key)
    )
    most_rate, most_decay = (_RIDGE_RATE, _RIDGE_DECAY) if kind == "ridge" else (1.0, 1.0)
    times = jnp.geomspace(256, 16, heads, dtype=dtype)
    mixing = 0.2 * jax.random.normal(taps_key, (taps, 3 * size), dtype)
    return {
        "rate": Gate(rate, jnp.full(heads, 0 if kind == "delta" else -2, dtype), most_rate),
        "decay": Gate(decay, jnp.log(times), most_decay),
        "taps": mixing.at[0].set(1) if taps > 1 else None,
    }
