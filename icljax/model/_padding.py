"""Refusing a user's function whose answer changes when a context is padded."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from icljax._core import probes
from icljax._core.types import PyTree
from icljax.distributions import Diagnostics, Prediction
from icljax.prompt import Prompt

_BLANK = 1e-3  # an array of weights with none larger than this may hide what comes before it
_KEYS, _PADDED = 4, 12  # on which an attention function is tried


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
        weights = _awakened(weights, trainable)
        plain = Prompt(padded.x[rows], padded.y[rows], padded.query, jnp.ones(len(rows), bool))
        return _differs(lambda given: function(*given), (weights, padded), (weights, plain))

    if probes.run_now(differs, weights, prompt):
        raise ValueError(
            f"{name} changes when a context of {len(rows)} is padded to {len(prompt.y)} points. "
            "Leave out the points where prompt.mask is False, as "
            "mean(axis=0, where=prompt.mask[:, None]) does, or use contexts of one length."
        )


@functools.lru_cache
def check_attention(
    function: Callable, key_width: int, value_width: int, dtype: DTypeLike, causal: bool
) -> None:
    """The same for an attention function, in the rows of a short context and of its query."""

    def rows(qkv: tuple[Array, Array, Array]) -> Array:
        mask = jnp.tile(jnp.arange(len(qkv[1])) < _KEYS, (len(qkv[0]), 1))
        return function(*qkv, mask=jnp.tril(mask) if causal else mask)[: _KEYS + 1]

    def differs() -> Array:
        numbers = probes.irregular((_PADDED, 2 * key_width + value_width)).astype(dtype)
        q, k, v = jnp.split(numbers, [key_width, 2 * key_width], axis=1)
        q /= key_width**0.5
        return _differs(rows, (q, k, v), (q[: _KEYS + 1], k[:_KEYS], v[:_KEYS]))

    if probes.run_now(differs):
        raise ValueError(
            "The attention function's result changes with keys that its mask hides, such as "
            "padding. Give no weight to a key where mask is False, and count the keys with "
            "mask.sum(1): len(q) and len(k) include the padding."
        )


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


def _awakened(weights: PyTree, trainable: tuple[bool, ...]) -> PyTree:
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
