"""Trying a user's function or layer on a small case, to refuse one that sees what it should not."""

import copy
import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from icljax._core import probes
from icljax._core.types import PyTree
from icljax.distributions import Diagnostics, Prediction
from icljax.model import _functions
from icljax.model._layers import Layer, Recurrent
from icljax.model._layers.base import is_map
from icljax.model._maps import Slot, join, width
from icljax.model._optimise.registers import SeparateRegisters
from icljax.model._registers import Registers
from icljax.model._tokens import Tokens
from icljax.model._view import View
from icljax.prompt import Prompt, cleared

_BLANK = 1e-3  # an array of weights with none larger than this may hide what comes before it
_POINTS = 12  # in the context on which a layer is tried
_SCALES = (1.0, 3.0, -1.0)  # of its made-up weights, until one gives finite results


def check_padding(
    name: str,
    function: Callable[[PyTree, Prompt], PyTree],
    weights: PyTree,
    prompt: Prompt,
    trainable: tuple[bool, ...] = (),
) -> None:
    """Compares `function(weights, prompt)` with its answer for the same prompt without padding.

    Args:
        name: What to call the answer in the error.
        function: Returns a prediction or an array.
        weights: Any pytree of arrays.
        prompt: Has a mask that is not traced.
        trainable: Which of the first leaves are about to train. Those that are blank, such as a
            read-out that starts at zero, get other values for the comparison.
    """
    rows = np.flatnonzero(np.asarray(prompt.mask))

    def differs(weights: PyTree, padded: Prompt) -> Array:
        weights = _with_zeros_filled(weights, trainable)
        plain = padded.replace(x=padded.x[rows], y=padded.y[rows], mask=jnp.ones(len(rows), bool))
        return _differs(lambda given: function(*given), (weights, padded), (weights, plain))

    if probes.run_now(differs, weights, prompt):
        raise ValueError(
            f"{name} changes when a context of {len(rows)} is padded to {len(prompt.y)} points. "
            "Leave out the points where prompt.mask is False, as "
            "mean(axis=0, where=prompt.mask[:, None]) does, or use contexts of one length."
        )


def check_function(function: Callable, prompt: Prompt, size: int) -> None:
    """Refuses a function whose prediction from the first `size` rows changes with later padding."""

    def answer(_: None, padded: Prompt) -> Prediction:
        return _functions.prediction(function, cleared(padded))

    prompt = copy.copy(prompt)
    prompt._set(mask=np.arange(len(prompt.x)) < size)  # `replace` would trace it
    check_padding("The function's prediction", answer, None, prompt)


def check_prefixes(
    function: Callable[[PyTree, Prompt], Prediction],
    weights: PyTree,
    prompt: Prompt,
    trainable: tuple[bool, ...] = (),
) -> None:
    """Refuses a function of every prefix whose prediction of a point depends on that point's label.

    The arguments are as in `check_padding`. The labels from one point on are put in another order.
    """
    y = np.asarray(prompt.y)
    rows = np.flatnonzero(np.ones(len(y)) if prompt.mask is None else prompt.mask)
    changes = np.flatnonzero(np.diff(y.reshape(len(y), prompt.outputs)[rows], axis=0).any(axis=1))
    if not len(changes):
        return
    later, order = rows[changes[len(changes) // 2] :], np.arange(len(y))
    order[later] = np.roll(later, -1)

    def early(given: tuple[PyTree, Prompt]) -> Array:
        return function(*given).mean[: later[0] + 1]

    def differs(weights: PyTree, prompt: Prompt) -> Array:
        weights = _with_zeros_filled(weights, trainable)
        return _differs(early, (weights, prompt.replace(y=prompt.y[order])), (weights, prompt))

    if probes.run_now(differs, weights, prompt):
        raise ValueError(
            "With prefixes=True, the model's prediction of a point changes with that point's label "
            "or a later one. Row t must predict y[t] from y[:t], so shift the labels by one step."
        )


def check_layer(layer: Layer, prompt: Prompt) -> None:
    """Refuses a layer whose update depends on tokens that it may not see.

    It is tried once for each structure, with made-up weights and a register for each of its maps.
    """
    slots = (Slot(f"map{i}", width(map_)) for i, map_ in enumerate(layer._maps().values()))
    leaves, structure = jax.tree.flatten(
        jax.tree.map(lambda node: next(slots) if is_map(node) else node, layer, is_leaf=is_map)
    )
    padded = prompt.mask is not None and layer.keys not in ("self", "query")
    trial = functools.partial(_try_layer, structure, tuple(map(jnp.shape, leaves)), padded)
    try:
        finite, peeks, mixes, shares = trial(_POINTS)
    except Exception:  # it may take only the length that it was built for
        finite, peeks, mixes, shares = trial(max(len(prompt.x), 1))
    name = f"The layer {layer._label()[1]!r}"
    if shares:
        raise ValueError(
            f"{name} has inputs in which a token's row depends on other tokens, or on its place "
            "among them. Those are gone when a context is extended, so carry them in the state."
        )
    if mixes:
        raise ValueError(
            f"{name} gives a token an update that depends on its row, or on the rows beside it, so "
            "queries would change each other. Take a token's position from view.position, or in an "
            "attention function from a parameter named positions, and not from its row."
        )
    if peeks:
        raise ValueError(
            f"{name} changes with keys that its mask hides, such as padding or later points. Give "
            "no weight to a key where the mask is False, and count the keys with mask.sum(1): "
            "len(k) includes the hidden ones. A token may see no key at all: view.last allows "
            "for that."
        )
    if not finite:
        text = f"{name} is not finite on made-up inputs, so it is unchecked for seeing hidden keys."
        warnings.warn(text, RuntimeWarning, stacklevel=2)


@functools.lru_cache
def _try_layer(structure: PyTreeDef, shapes: tuple, padded: bool, n: int) -> tuple[bool, ...]:
    """Whether its updates are finite, change with hidden points, and change with other queries.

    Last comes whether a recurrent layer's inputs for one token change with the others.
    """
    seen, index = max(n // 3, 1), np.arange(n)

    def trials(scale: Array) -> tuple[Array, ...]:
        weights = [scale * probes.made_up(jnp.zeros(shape)) for shape in shapes]
        layer = jax.tree.unflatten(structure, weights)
        tokens = _made_up_tokens(layer, 3 * n)
        context, shorter = tokens(index), tokens(index[:seen])
        changed = tokens(np.where(index < seen, index, n + index))  # in all but its first points
        queries, query = tokens(2 * n + index), tokens(2 * n + index[-1:])

        def update(view: View, rows: slice, given: tuple[Tokens, Tokens]) -> Array:
            memory = None if layer.keys == "self" else layer.remember(given[0])
            return join(layer._update(given[1], memory, view))[rows]

        def last_query(given: tuple[Tokens, Tokens]) -> Array:
            size, m = map(len, given)
            real = jnp.array(seen) if size > seen and padded else None
            view = View((m, size), "query", real, None, size if real is None else real)
            return update(view, slice(-1, None), given)

        def last_inputs(given: Tokens) -> PyTree:
            return jax.tree.map(lambda rows: rows[-1], layer._inputs(given))

        peeks = shares = jnp.array(False)
        if isinstance(layer, Recurrent) and layer._by_row:
            shares = _differs(last_inputs, queries, query)
        for other in (shorter, changed) if padded else ():
            peeks |= _differs(last_query, (context, query), (other, query))
        lags = {"causal": (0, 1), "earlier": (1, 1)}.get(layer.keys, ())
        for lag, side in zip(lags, ("context", "query"), strict=False):
            early = functools.partial(update, View((n, n), side, lag=lag), slice(seen + lag))
            peeks |= _differs(early, (context, queries), (changed, queries))
        mixes = _differs(last_query, (context, queries), (context, query))
        return jnp.isfinite(last_query((context, query))).all(), peeks, mixes, shares

    for scale in _SCALES:
        if (found := probes.run_now(trials, scale))[0]:
            break
    return found


def _made_up_tokens(layer: PyTree, count: int) -> Callable[[np.ndarray], Tokens]:
    """A function that picks rows from `count` tokens, which hold all that the layer may read."""
    registers = Registers(**{slot.name: slot.width for slot in layer._maps().values()})
    numbers = registers._split(probes.irregular((count, registers.width)).astype(float))
    state = {name: a / a.shape[1] ** 0.25 for name, a in numbers.items()}  # products are about 1
    state["hidden"] = state.pop(layer.output.name)  # so that reading it is an error
    return lambda rows: SeparateRegisters(registers, {name: a[rows] for name, a in state.items()})


def _differs(function: Callable, padded: PyTree, plain: PyTree) -> Array:
    """Whether the two answers are further apart than rounding could put them.

    Rounding does less than a nudge to every input does, however ill-conditioned the function is.
    """
    answers = _arrays(function(padded))
    try:
        program = jax.make_jaxpr(lambda given: _arrays(function(given)))(plain)
    except Exception:  # it takes one length alone, so it has no answer without the padding
        return jnp.array(False)
    nudge = 2.0**-8 if "f16[" in str(program) else 2.0**-16
    sizes = jnp.array([0, nudge], jnp.float32)
    both = jax.lax.map(lambda size: _arrays(function(_nudged(plain, size))), sizes)
    found = jnp.array(False)
    for answer, (right, nudged) in zip(answers, both, strict=True):
        if answer.shape == right.shape:
            sound = jnp.isfinite(right) & jnp.isfinite(nudged)
            rounding = 4 * jnp.abs(nudged - right) + nudge * jnp.abs(right)
            close = jnp.abs(answer - right) <= rounding.max(where=sound, initial=0)
            found |= (sound & ~close).any()
    return found


def _arrays(answer: PyTree) -> list[Array]:
    """A prediction's diagnostics are left out, since a bound on rounding may count the padding."""
    parts = list(vars(answer).values()) if isinstance(answer, Prediction) else [answer]
    kept = [part for part in parts if not isinstance(part, Diagnostics)]
    return [jnp.asarray(leaf, float) for leaf in jax.tree.leaves(kept)]


def _with_zeros_filled(weights: PyTree, trainable: tuple[bool, ...]) -> PyTree:
    leaves, structure = jax.tree.flatten(weights)
    for i in np.flatnonzero(trainable):
        blank = jnp.abs(leaves[i]).max(initial=0) < _BLANK
        leaves[i] = jnp.where(blank, probes.made_up(leaves[i]), leaves[i])
    return jax.tree.unflatten(structure, leaves)


def _nudged(tree: PyTree, size: Array) -> PyTree:
    """Whole numbers stay as they are, since they may be classes or tokens."""

    def nudge(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        moved = leaf * (1 + 2 * size * probes.irregular(leaf.shape)).astype(leaf.dtype)
        return jnp.where(leaf == jnp.round(leaf), leaf, moved)

    return jax.tree.map(nudge, tree)
