"""A standard in-context transformer with random weights."""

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
from icljax.model._layers import Attention, Block, FeedForward, Loop, Norm
from icljax.model._maps import Map, PerLayer
from icljax.model._registers import Registers
from icljax.model._transformer import Transformer, check_unrolled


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
    causal: bool = False,
    loop: bool = False,
    dtype: DTypeLike | None = None,
    precision: str | None = None,
    fused: bool | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Transformer:
    """A pre-norm transformer in which each point is a token, and queries see only the context.

    The model starts with unit scales for x and y. Its first training run measures the prior's
    and stores them, so prompts and predictions are always in raw units. Training also measures
    the range of its prompts, and the model then flags any that lie beyond it.

    Args:
        key: Seeds the weights.
        dim: The dimension of x.
        width: Of the residual stream.
        depth: The number of blocks.
        heads: Attention heads in each block.
        attention: "softmax", "linear", "kernel" or "normalized", or your own function
            `f(q, k, v, mask=mask)` for one head. It gets q already divided by √(width/heads),
            and a mask of shape (m, n). It may read positions: see `model.Attention`.
        head: `heads.Point()`, the default, `heads.Gaussian()`, `heads.Bins(edges)`,
            `heads.Categorical(classes)` or your own.
        hidden: Units in each feed-forward step. The default is twice the width.
        activation: Any that `model.FeedForward` takes.
        gated: Multiply each hidden unit by a linear gate.
        fourier_features: How many learned frequencies of x to embed.
        causal: Each context point sees only those before it, for `predict_prefixes`.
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
    for name, size in {"dim": dim, "width": width, "depth": depth, "heads": heads}.items():
        checks.integer(name, size)
    if width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}.")
    hidden = 2 * width if hidden is None else checks.integer("hidden", hidden)
    checks.integer("fourier_features", fourier_features, 0)
    head = Point() if head is None else head
    checks.instance("head", head, Head, "a head, such as icljax.heads.Point()")
    dtype, r = float_type(dtype), Registers(stream=width)

    if not loop:
        check_unrolled("A model without loop=True", depth)
    count = 1 if devices is None else len(devices := spread.as_devices(devices))
    if not isinstance(key, jax.core.Tracer):  # otherwise it may be spread over many devices
        weights = depth * width * (4 * width + (2 + gated) * hidden)
        weights += width * (dim + 2 * fourier_features + head.width)
        job = f"A model of width={width}, hidden={hidden} and depth={depth}, with dim={dim},"
        limits.check_memory(job, weights * dtype.itemsize / count, "Make it smaller.")

    def normal(key: PRNGKeyArray, rows: int, columns: int, fan_in: float) -> Array:
        return jax.random.normal(key, (rows, columns), dtype) / math.sqrt(fan_in)

    def norm() -> Norm:
        return Norm(jnp.ones(width, dtype), jnp.zeros(width, dtype))

    def block(key: PRNGKeyArray) -> Block:
        keys = iter(jax.random.split(key, 7))

        def reads(columns: int) -> Map:
            return r.stream @ normal(next(keys), width, columns, width)

        def writes(columns: int) -> Map:  # small, so that the stream keeps its size with depth
            return r.stream @ normal(next(keys), width, columns, 2 * depth * columns)

        size, scored_by_kernel = math.sqrt(width // heads), attention in ("kernel", "normalized")
        return Block(
            Attention(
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
            feed_forward=FeedForward(
                hidden=reads(hidden),
                output=writes(hidden),
                activation=activation,
                gate=reads(hidden) if gated else None,
                bias=jnp.zeros(hidden, dtype),
            ),
            attention_norm=norm(),
            feed_forward_norm=norm(),
        )

    def placed(make: Callable, example: PRNGKeyArray) -> Callable:
        if devices is None:
            return make
        layout = spread.layout(jax.eval_shape(make, example), devices, shard=True)
        return jax.jit(make, out_shardings=layout)

    make_block = placed(block, key)
    block_key, frequency_key, projection_key, readout_key = jax.random.split(key, 4)
    labels = jax.eval_shape(lambda y: head.encode(y, 0.0, 1.0), jnp.zeros(1, dtype)).shape[-1]
    block_keys, features = (
        jax.random.split(block_key, depth),
        dim + labels + 2 + 2 * fourier_features,
    )
    # The Fourier features together weigh as much as x does.
    gains = jnp.ones((features, 1), dtype)
    gains = gains.at[dim + labels + 2 :].set(math.sqrt(dim / max(1, fourier_features)))
    embedding = Embedding(
        dim,
        x_shift=jnp.zeros(dim, dtype),
        x_scale=jnp.ones(dim, dtype),
        y_shift=None if isinstance(head, Categorical) else jnp.zeros((), dtype),
        y_scale=None if isinstance(head, Categorical) else jnp.ones((), dtype),
        calibrated=jnp.zeros((), dtype),
        ranges=_ranges.unmeasured(dtype),
        frequencies=normal(frequency_key, dim, fourier_features, dim) if fourier_features else None,
        projection=gains * normal(projection_key, features, width, dim + 2),
    )
    blocks = [Loop(PerLayer("blocks"), depth)] if loop else map(make_block, block_keys)
    return Transformer(
        r,
        embedding,
        blocks,
        readout=r.stream @ normal(readout_key, width, head.width, 100 * width),
        head=cast(head, dtype),
        tied={"blocks": placed(jax.vmap(block), block_keys)(block_keys)} if loop else {},
        norm=norm(),
        shared=True,
        precision=precision,
        fused=fused,
    )
