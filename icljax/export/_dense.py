"""A model's weights as a flat dict of NumPy arrays."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from icljax._core import checks, limits
from icljax._core.pytree import leaf_name
from icljax._core.types import Numbers, PyTree
from icljax.model import (
    Block,
    Layer,
    Map,
    Skip,
    Transformer,
    bound,
    dtype_of,
    embedding_matrix,
    layers,
    width,
)

Matrix = Callable[[Map], np.ndarray]
Named = Iterator[tuple[str, Numbers | None]]


def dense(model: Transformer) -> dict[str, np.ndarray]:
    """Every layer's weights as dense arrays, which `numpy.savez` and safetensors take.

    Tokens are rows, so a layer computes `z @ W`. With w for the stream's width, and only where the
    model has such a part:

    - `W_E` (features, w) embeds. The features are x, y, 1, is_query, and then either the sines and
      cosines of `x @ frequencies`, or |x|² and the position. `x_shift`, `x_scale`, `y_shift` and
      `y_scale` come first, and then `shares`, as in `model.Embedding`.
      `W_pos` (positions, w) holds learned positions.
    - `blocks.L.attention.A.` has `W_Q`, `W_K` and `W_V` (heads, w, k), and `W_O` (heads, k, w).
      `W_Q` holds any factor of 1/√k. It may have `W_self`, `self_weight`, `kernel.*`, and the
      `bias` of relative positions. A recurrent layer of ours may have `W_rate`, `W_decay`, `taps`
      and `penalty`. With a `Gate`, the rate is `most_rate`·sigmoid(z @ `W_rate` + `b_rate`), and
      the decay is likewise.
    - `blocks.L.W_skip` (w, w) is the sum of the layer's skips.
    - `blocks.L.feed_forward.` has `W_in`, `b_in`, `W_gate` and `W_out`.
    - `blocks.L.attention_norm.`, `blocks.L.feed_forward_norm.` and `norm.` have `scale` and `bias`.
    - A layer of your own has `W_name` (w, k) for each map that it reads, `W_output` (k, w), and its
      other weights by name.
    - `W_U` (w, outputs) reads out, for the head and its `head.*`.

    L counts from 0. What is not an array, such as the kind of attention, is in `icljax.summary`.

    >>> arrays = icl.export.dense(icl.construct.least_squares(dim=2, depth=3))
    >>> print(arrays["blocks.2.attention.0.W_V"][0].T)
    [[ 0.  0.  1. -1.]]
    """
    model = ready(model)
    dtype = dtype_of(model)
    arrays = named(model, lambda map_: np.asarray(model.registers.matrix(map_, dtype)))
    return {name: np.array(value, order="C") for name, value in arrays if value is not None}


def ready(model: Transformer) -> Transformer:
    """Bound, in one dtype, and known to fit in memory once it is dense."""
    if checks.is_traced(model):
        raise ValueError("A model cannot be exported inside jit, vmap or grad.")
    model = bound(model)
    size = model.registers.width
    nodes = jax.tree.leaves(list(layers(model)), is_leaf=lambda node: isinstance(node, Map))
    columns = sum(width(node) for node in nodes if isinstance(node, Map)) + model.depth * size
    job = f"The dense form of {model.depth:,} layers of width {size:,}"
    limits.check_memory(job, 2 * columns * size * dtype_of(model).itemsize, "Build a smaller one.")
    return model


def named(model: Transformer, matrix: Matrix) -> Named:
    """Each array, given the way to make a map dense. A part that the model lacks is None."""
    for name in ("x_shift", "x_scale", "y_shift", "y_scale", "shares", "frequencies"):
        yield name, getattr(model.embedding, name)
    yield "W_E", embedding_matrix(model)
    yield "W_pos", model.embedding.learned_positions
    for index, block in enumerate(layers(model)):
        yield from ((f"blocks.{index}.{name}", a) for name, a in _block(matrix, block))
    yield from _leaves("norm", model.norm)
    yield "W_U", matrix(model.readout)
    yield from _leaves("head", model.head)


def _block(matrix: Matrix, block: Block) -> Named:
    def under(prefix: str, layer: Layer) -> Named:
        return ((f"{prefix}.{name}", array) for name, array in layer._arrays(matrix))

    yield from _leaves("attention_norm", block.attention_norm)
    for index, layer in enumerate(block.attention):
        yield from under(f"attention.{index}", layer)
    if skips := [layer for layer in block.skips if type(layer) is Skip]:
        yield "W_skip", sum(matrix(skip.source) @ matrix(skip.output).T for skip in skips)
    for index, layer in enumerate(block.skips):
        yield from () if type(layer) is Skip else under(f"skips.{index}", layer)
    yield from _leaves("feed_forward_norm", block.feed_forward_norm)
    if block.feed_forward is not None:
        yield from under("feed_forward", block.feed_forward)


def _leaves(prefix: str, tree: PyTree) -> Named:
    leaves = jax.tree.leaves_with_path(tree)
    return ((f"{prefix}.{leaf_name(path)}", leaf) for path, leaf in leaves if not callable(leaf))
