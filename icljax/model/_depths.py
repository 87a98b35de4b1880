"""The prediction at many depths, from one compiled program."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from icljax._core import checks, limits
from icljax.distributions import Prediction
from icljax.model import _arithmetic, _loops, _optimise
from icljax.model._layers import Block, Loop
from icljax.model._loops import Stop
from icljax.model._maps import PerLayer, Reference
from icljax.model._optimise import Fast, loops
from icljax.model._predict import check_query, predicted
from icljax.model._prepare import check_arguments
from icljax.model._transformer import Transformer, bind
from icljax.prompt import Prompt


def predict_depths(
    model: Transformer | Callable[[int], Transformer],
    prompt: Prompt,
    depths: Iterable[int] | None = None,
    *,
    fast: bool | Mapping[str, bool] = True,
) -> tuple[Int[Array, " depths"], Any]:
    """Predicts at many depths, and compiles only once.

    Given a model, it runs the model's loop once. After each turn it applies the blocks that follow
    the loop, and then the read-out. If there are several loops, it uses the deepest. If there is
    none, it treats the longest run of blocks with the same shapes as a loop.

    Some solvers choose their step sizes for their depth, so stopping one early is not the same as
    building it shallower. To compare models that are each built for their depth, pass a function.

    Args:
        model: A model, or a function that builds the model for a depth. Those models may differ
            only in the lengths of their loops. They are run one after another.
        prompt: One prompt. Use `jax.vmap` for a batch.
        depths: The ones that you want. A function needs them. For a model, the default is the
            depth after every turn.
        fast: As in `predict`.

    Returns:
        The number of layers behind each row, and a prediction whose arrays have a row for each
        depth. Each row has its own flags and error bounds.

    >>> model = icl.construct.least_squares(dim=1, depth=3, step_size=0.5)
    >>> depths, out = icl.predict_depths(model, icl.Prompt([1, -1], [2, -2], query=[1]))
    >>> print(depths, out.mean[:, 0])
    [1 2 3] [1.   1.5  1.75]
    """
    check_query(prompt)
    paths = _optimise.chosen(fast) - {"loops", "columns"}  # those two would move or skip the loop
    if depths is not None:
        checks.instance("depths", depths, Iterable, "a list of integers")
        if not (depths := tuple(checks.integer("Each depth", depth) for depth in depths)):
            raise ValueError("depths is empty. Give at least one.")
    if not callable(model):
        check_arguments(model, prompt)
        return _arithmetic.call(_stopped_early, model, prompt, paths, depths)
    if depths is None:
        raise ValueError("Give the depths at which to call the function, such as range(4, 33).")
    models = [model(depth) for depth in depths]
    for each in models:
        checks.instance("What the function returns", each, Transformer, "an icljax.Transformer")
    check_arguments(models[0], prompt)
    looped = [_with_loop(_without_empty_blocks(each)) for each in models]
    turns = tuple(tuple(_lengths(each).values()) for each in looped)
    out = _arithmetic.call(_one_by_one, _stacked(looped), prompt, paths, turns)
    return jnp.array([each.depth for each in models]), out


@functools.partial(jax.jit, static_argnames=("fast", "depths"))
def _stopped_early(
    model: Transformer, prompt: Prompt, fast: Fast, depths: tuple[int, ...] | None
) -> tuple[Array, Prediction]:
    """Under this `vmap` the loop runs once, since only what follows it depends on the row."""
    model = _with_loop(model)
    layers = {i: _loops.depth(model.blocks[i], model.tied) for i in _lengths(model)}
    index = max(reversed(layers), key=layers.__getitem__)
    each = layers[index] // _lengths(model)[index]
    possible = range(model.depth - layers[index] + each, model.depth + 1, each)
    if wrong := [depth for depth in depths or () if depth not in possible]:
        raise ValueError(
            f"The model has no depth {wrong[0]}. Its depths go from {possible[0]} to "
            f"{model.depth} in steps of {each}."
        )
    limits.check_count("predict_depths", len(depths or possible), "rows", 10**6, "Pass depths.")
    wanted = np.array(depths or possible)
    turns, rows = np.unique(1 + (wanted - possible[0]) // each, return_inverse=True)

    def at(row: Array) -> Prediction:
        return predicted(model, prompt, fast, {index: Stop(jnp.asarray(turns), row)})

    return jnp.asarray(wanted), jax.vmap(at)(jnp.asarray(rows))


@functools.partial(jax.jit, static_argnames=("fast", "turns"))
def _one_by_one(stacked: Transformer, prompt: Prompt, fast: Fast, turns: tuple) -> Prediction:
    """`turns` has, for each model, the length of each of its loops."""

    def one(each: tuple[Transformer, Array]) -> Prediction:
        model, lengths = each
        stops = {index: Stop(lengths[i, None], 0) for i, index in enumerate(_lengths(model))}
        return predicted(model, prompt, fast, stops)

    return jax.lax.map(one, (stacked, jnp.array(turns)))


@jax.jit
def _stacked(models: list[Transformer]) -> Transformer:
    """The models on a first axis, each padded to the depth of the deepest."""
    deepest = max(models, key=lambda model: model.depth)
    padded = [_padded(model, deepest) for model in models]
    if any(loops.form(model) != loops.form(deepest) for model in padded):
        raise ValueError(
            "The models differ in more than the lengths of their loops, so they cannot share one "
            "program. Call predict on each."
        )
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *padded)


def _padded(model: Transformer, deepest: Transformer) -> Transformer:
    """Lengthens the model's loops and their `PerLayer` weights. The added turns are never run."""

    def pad(weights: Array, like: Array) -> Array:
        return jnp.resize(weights, like.shape[:1] + weights.shape[1:])

    blocks, tied, longest = list(model.blocks), dict(model.tied), _lengths(deepest)
    for i, length in _lengths(model).items():
        blocks[i] = blocks[i].replace(length=max(length, longest.get(i, 0)))
    nodes = jax.tree.leaves((blocks, tied), is_leaf=lambda node: isinstance(node, PerLayer))
    for name in {node.name for node in nodes if isinstance(node, PerLayer)}:
        if len({jax.tree.structure(each.get(name)) for each in (tied, deepest.tied)}) == 1:
            tied[name] = jax.tree.map(pad, tied[name], deepest.tied[name])
    return model.replace(blocks=blocks, tied=tied)


def _without_empty_blocks(model: Transformer) -> Transformer:
    """A solver whose step takes several layers fills up its depth with these."""
    return model.replace(
        blocks=[b for b in model.blocks if not isinstance(b, Block) or b._layers()]
    )


def _lengths(model: Transformer) -> dict[int, int]:
    """The length of each outermost loop, by its place among the model's blocks."""
    return {i: part.length for i, part in enumerate(model.blocks) if isinstance(part, Loop)}


def _with_loop(model: Transformer) -> Transformer:
    """The model, with its longest run of like blocks rolled into a loop if it has none."""
    if not _lengths(model) or any(isinstance(part, Reference) for part in model.blocks):
        model = bind(model)
    if _lengths(model):
        return model
    if not model.blocks:
        raise ValueError("The model has no layers, so it has no depths. Use predict.")
    forms = [loops.form(block) for block in model.blocks]
    runs = (loops.longest(forms, start, 2) for start in range(len(forms)))
    run = max(runs, key=lambda run: run.period * run.turns)
    return loops.roll(model, (run if run.turns else loops.Repeat(0, 1, 1),))
