"""A construction inside a wider transformer, which trains as a standard one does."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from icljax._core import checks, linalg
from icljax._core.numerics import matmul
from icljax._core.types import Scalar
from icljax.model._init import Kind, init
from icljax.model._layers import Block, FeedForward, Layer
from icljax.model._maps import Fixed, Map, concat
from icljax.model._maps import width as width_of
from icljax.model._past import is_causal
from icljax.model._registers import Registers
from icljax.model._transformer import Transformer, distinct_blocks, layers
from icljax.model._untie import bound, dtype_of, embedding_matrix, with_maps


def plant(
    key: PRNGKeyArray,
    model: Transformer,
    width: int,
    heads: int = 4,
    *,
    attention: Kind = "softmax",
    hidden: int | None = None,
    weight_noise: Scalar = 0.0,
    rotate: bool = False,
) -> Transformer:
    """A construction as part of a wider, dense transformer that trains as a model from `init` does.

    The construction's registers are the stream's first columns, and the rest hold random mixtures
    of each token's features. Every layer gains heads and hidden units, which read as they do in
    `init` but start with outputs of 0. So with no noise the predictions are the construction's.

    The result has no norms, which would change the algorithm, and no target. It keeps the
    construction's units for x and y, and training does not replace them. A step of training moves
    all entries of a matrix about equally, so choose units in which the data are near 1 in size.
    If the construction embeds |x|² or a position, its registers keep their names, and its
    embedding does not train.

    Args:
        key: Seeds the new weights, the noise and the rotation.
        model: A construction, or any other model that has no norms.
        width: Of the new stream.
        heads: New attention heads in each layer, which may be 0.
        attention: Their kind, as in `init`. They are causal if the construction is.
        hidden: New hidden units in each layer. The default is twice the width. A feed-forward step
            gets none if its activation is not "relu", "gelu" or "silu".
        weight_noise: Adds normal noise to each entry of the embedding's, the layers' and the
            read-out's matrices, with this over √width as its deviation. So each column that a layer
            reads or writes moves by about this much. In `init`, a column that is read has length 1.
        rotate: Turn the stream by a random rotation, so that no register lies along its columns.
            Each register then takes on the rounding errors of the largest. That ruins a
            construction whose registers differ greatly in size, such as `local_polynomial`.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> planted = icl.plant(jax.random.key(0), model, width=16)
    >>> print(icl.predict(planted, icl.Prompt([1, -1], [2, -2], query=[1])).mean)
    [1.75]
    """
    checks.key(key)
    model = bound(model)
    old, embedding, dtype = model.registers, model.embedding, dtype_of(model)
    spare = checks.integer("width", width, old.width) - old.width
    deviation = checks.nonnegative("weight_noise", weight_noise).astype(dtype) / math.sqrt(width)
    by_name = embedding.projection is None and bool(embedding.position or "square" in old.names)
    own = _checked_layers(model, rotate, by_name)
    model = model.replace(shared=all(layer.keys not in ("query", "all") for layer in own))
    keys = (jax.random.fold_in(key, index) for index in itertools.count())

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape, dtype)

    host = init(
        next(keys),
        model.dim,
        width,
        model.depth,
        checks.integer("heads", heads, 0) or 1,
        attention=attention,
        head=model.head,
        hidden=hidden,
        gated=True,
        outputs=model.outputs,
        tokens=embedding.tokens,
        causal=is_causal(model),
        positions=None if heads else "none",
        norm=False,
        dtype=dtype,
    )
    registers = wide = host.registers
    if by_name:
        name = "spare" + "_" * sum(each.startswith("spare") for each in old.names)
        registers = Registers(**old._widths, **{name: spare} if spare else {})
    stream, rotation_key = registers._all() if by_name else wide.stream, next(keys)
    rotation = _rotation(rotation_key, width, dtype) if rotate else None

    def widened(matrix: Array) -> Array:
        return jnp.pad(matrix, ((0, spare), (0, 0)))

    def turned(matrix: Array) -> Array:
        return matrix if rotation is None else matmul(rotation, matrix)

    def noisy(matrix: Array) -> Array:
        quiet = checks.known(weight_noise) == 0
        return turned(matrix if quiet else matrix + deviation * normal(*matrix.shape))

    def finished(map_: Map) -> Map:
        if isinstance(map_, Fixed):  # the 1/√k of a new head
            return finished(map_.inner).times(map_.constant)
        return stream @ noisy(wide.matrix(map_, dtype))

    def joined(block: Block, more: Block) -> Block:
        added = [_silent(layer) for layer in more.attention if heads]
        units = _more_units(block.feed_forward, more.feed_forward)
        return block.replace(attention=[*block.attention, *added], feed_forward=units)

    # The host has unit scales, and an empty range for training to fill in.
    missing = (name for name in embedding._constants if getattr(embedding, name) is None)
    changes = {name: getattr(host.embedding, name) for name in missing}
    changes["calibrated"] = jnp.ones((), dtype)
    if not by_name:
        known = embedding_matrix(model)[: -1 if embedding.projection is None else None]  # no |x|²
        mixtures = normal(len(known), spare) / math.sqrt(len(known))
        changes["projection"] = noisy(jnp.hstack([known, mixtures]).T).T
    if embedding.learned_positions is not None:
        changes["learned_positions"] = turned(widened(embedding.learned_positions.T)).T
    model = with_maps(model, lambda map_: wide.stream @ widened(old.matrix(map_, dtype)))
    model = with_maps(model.replace(blocks=map(joined, layers(model), layers(host))), finished)
    return model.replace(
        registers=registers, embedding=embedding.replace(**changes), target=None, constructed=False
    )


def _checked_layers(model: Transformer, rotate: bool, by_name: bool) -> list[Layer]:
    stages = [stage for block in distinct_blocks(model) for stage in block._stages()]
    if model.norm or any(norm for norm, _ in stages):
        raise ValueError(
            "The model has norms, which average over the whole stream, so a wider stream would "
            "change its predictions. Plant a construction, or a model from init(norm=False)."
        )
    if rotate and by_name:
        raise ValueError(
            "This model embeds |x|² or a position. Those go to registers of their own, so its "
            "stream cannot be turned. Leave out rotate."
        )
    return [layer for _, each in stages for layer in each]


def _rotation(key: PRNGKeyArray, width: int, dtype: DTypeLike) -> Array:
    """Uniformly distributed among the orthogonal matrices."""
    q, r = linalg.qr(jax.random.normal(key, (width, width), dtype))
    return q * jnp.sign(jnp.diag(r))[None]


def _silent(layer: Layer) -> Layer:
    return layer.replace(output=jax.tree.map(jnp.zeros_like, layer.output))


def _more_units(own: Layer | None, more: Layer | None) -> Layer | None:
    """A block's own feed-forward step, if it has one, with the units of a gated one beside it."""
    if not isinstance(more, FeedForward):
        return own
    if own is None:
        return _silent(more).replace(gate=None)
    if type(own) is not FeedForward or own.activation not in ("relu", "gelu", "silu"):
        return own
    assert more.bias is not None
    bias = jnp.zeros_like(more.bias, shape=()) if own.bias is None else own.bias
    return own.replace(
        hidden=concat(own.hidden, more.hidden),
        output=concat(own.output, _silent(more).output),
        gate=own.gate and more.gate and concat(own.gate, more.gate),
        bias=jnp.append(jnp.broadcast_to(bias, width_of(own.hidden)), more.bias),
    )
