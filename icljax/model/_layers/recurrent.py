"""Layers whose memory is a state of fixed size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from icljax._core import checks
from icljax._core.scores import Columns
from icljax._core.types import PyTree
from icljax.model._layers.base import Layer
from icljax.model._maps import width
from icljax.model._tokens import Tokens
from icljax.model._view import View


class History(NamedTuple):
    """The state after the first `seen` tokens, and the inputs of the tokens that follow those."""

    state: PyTree
    seen: Int[Array, ""]
    rows: PyTree


class Recurrent(Layer):
    """The base class of a layer that passes a state from each token to the next.

    A subclass defines four methods, in the place of `remember` and `update`. `encode` then keeps
    only the last state, so its memory does not grow with the context, and `generate` takes one step
    for each new token. With `keys="causal"`, the default, a point of the context reads the state
    just after its own step. With "earlier" it reads the state just before. Whatever a token needs
    of earlier ones must come through the state.

    This layer is an exponential moving average.

    >>> from icljax.model import Block, Embedding, Map, Recurrent
    >>> class Average(Recurrent):
    ...     value: Map
    ...     output: Map
    ...     share: float
    ...     def inputs(self, tokens):
    ...         return tokens.read(self.value)
    ...     def initial(self):
    ...         return jnp.zeros(1)
    ...     def step(self, state, row):
    ...         return state + self.share * (row - state)
    ...     def read(self, state, row):
    ...         return state
    >>> r = icl.Registers(y=1, fit=1)
    >>> layer = Average(r.y, r.fit, share=0.5)
    >>> model = icl.Transformer(r, Embedding(0), [Block(layer)], r.fit, shared=True)
    >>> print(icl.predict_prefixes(model, icl.Prompt.sequence([8, 8, 8, 0])).mean)
    [0. 4. 6. 7.]
    """

    keys, _by_row, _grows = "causal", True, False

    def inputs(self, tokens: Tokens) -> PyTree:
        """What `step` and `read` need, as arrays whose row j comes from token j alone."""
        raise NotImplementedError(f"{type(self).__name__} must define inputs.")

    def initial(self) -> PyTree:
        """The state before the first token. It may be any arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define initial.")

    def step(self, state: PyTree, row: PyTree) -> PyTree:
        """The state after one more token, given that token's row of the inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define step.")

    def read(self, state: PyTree, row: PyTree) -> Float[Array, " columns"]:
        """What to add to one token, with an entry for each column of `output`."""
        raise NotImplementedError(f"{type(self).__name__} must define read.")

    def remember(self, tokens: Tokens) -> History:
        """The first state, and every token's inputs."""
        return History(self._initial(tokens), jnp.zeros((), int), self._inputs(tokens))

    def update(self, tokens: Tokens, memory: History, view: View) -> Array | Columns:
        """What each token reads from the last state that it sees."""
        rows, own, kept = memory.rows, self._inputs(tokens), _kept(memory, view.unpadded)
        if view.lag is None:
            return self._read_all(self._after(memory.state, rows, kept), own)
        return self._along(memory.state, rows, kept, own, earlier=view.lag > 0)

    def _stored(self, memory: History, size: Array | int | None, rows: int) -> History:
        state = self._after(memory.state, memory.rows, _kept(memory, size))
        seen = memory.seen + _length(memory.rows) if size is None else jnp.asarray(size, int)
        return History(state, seen, jax.tree.map(lambda a: a[:0], memory.rows))

    def _joined(self, memory: History, more: History, size: Array | int | None) -> History:
        return self._stored(memory, size, 0)._replace(rows=more.rows)

    def _validate(self) -> None:
        checks.one_of("The keys of a recurrent layer", self.keys, ("causal", "earlier"))

    def _scored_by(self) -> None:
        return None

    # These run the four methods. Our own layers do the same work a chunk at a time.

    def _inputs(self, tokens: Tokens) -> PyTree:
        rows = self.inputs(tokens)
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(rows)]
        if {shape[:1] for shape in shapes} != {(len(tokens),)}:
            raise ValueError(
                f"{type(self).__name__}.inputs must return arrays with a row for each of the "
                f"{len(tokens)} tokens; got the shapes {shapes}."
            )
        return rows

    def _initial(self, tokens: Tokens) -> PyTree:
        def like_tokens(leaf: Array) -> Array:
            return leaf.astype(tokens._dtype) if _is_float(leaf) else leaf

        return jax.tree.map(like_tokens, jax.tree.map(jnp.asarray, self.initial()))

    def _step_if(self, kept: Array, state: PyTree, row: PyTree) -> PyTree:
        def form(tree: PyTree) -> PyTree:
            return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

        def choose(old: Array, new: Array) -> Array:
            if _is_float(new) and not _is_float(old):
                raise ValueError(
                    f"{name}.step puts floats in a state that initial made of {old.dtype}, which "
                    "would round them. Start it from 0.0, say, and not from 0."
                )
            return jnp.where(kept, jnp.asarray(new).astype(old.dtype), old)

        name, after = type(self).__name__, self.step(state, row)
        if form(after) != form(state):
            raise ValueError(
                f"{name}.step must return a state with the shapes that initial gives, which are "
                f"{jax.tree.map(jnp.shape, state)}; got {jax.tree.map(jnp.shape, after)}."
            )
        return jax.tree.map(choose, state, after)

    def _read(self, state: PyTree, row: PyTree) -> Array:
        shape, wanted = jax.tree.map(jnp.shape, out := self.read(state, row)), (width(self.output),)
        if shape != wanted:
            raise ValueError(
                f"{type(self).__name__}.read must return a vector with an entry for each column of "
                f"its output, of shape {wanted}; got {shape}."
            )
        return out

    def _after(self, state: PyTree, rows: PyTree, kept: Bool[Array, " n"]) -> PyTree:
        """The state after the rows."""
        return jax.lax.scan(
            lambda state, each: (self._step_if(each[0], state, each[1]), None), state, (kept, rows)
        )[0]

    def _read_all(self, state: PyTree, own: PyTree) -> Array:
        """What many tokens read from one state."""
        return jax.vmap(self._read, (None, 0))(state, own)

    def _along(
        self, state: PyTree, rows: PyTree, kept: Bool[Array, " n"], own: PyTree, earlier: bool
    ) -> Array:
        """What token j reads just after row j, or if `earlier` just before it."""

        def token(state: PyTree, each: tuple) -> tuple[PyTree, Array]:
            after = self._step_if(each[0], state, each[1])
            return after, self._read(state if earlier else after, each[2])

        return jax.lax.scan(token, state, (kept, rows, own))[1]


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(jnp.result_type(array), jnp.floating)


def _length(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _kept(memory: History, size: Array | int | None) -> Bool[Array, " n"]:
    """False on the rows that are padding, if the context has `size` real tokens in all."""
    n = _length(memory.rows)
    return jnp.ones(n, bool) if size is None else memory.seen + jnp.arange(n) < size
