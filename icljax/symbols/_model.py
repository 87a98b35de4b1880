"""Strings as token numbers, and the weights of a one-layer transformer that reads them."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.numerics import einsum, float_type
from icljax._core.pytree import Pytree, static
from icljax._core.types import Numbers, Scalar
from icljax.heads import Categorical
from icljax.model import (
    Attention,
    Block,
    Embedding,
    FeedForward,
    Norm,
    Registers,
    Transformer,
    predict,
)
from icljax.priors import Prior
from icljax.prompt import Prompt
from icljax.symbols._data import pairs
from icljax.symbols._templates import Text, checked, is_sign, substitution, tokens


class Strings(Prior):
    """Strings as token numbers, with their answers. Make them with `tokenize`.

    They are also a prior for `pretrain`, whose task is n of the strings, drawn with replacement.

    Attributes:
        tokens: One string in each row.
        classes: The right answer for each string. In a copying task it is a token's number.
            Otherwise it is 1 for a label of +1, and 0 for −1.
        copy: Whether the task is to copy a token.
    """

    tokens: Int[Array, "n length"]
    classes: Int[Array, " n"]
    copy: bool = static(default=False)

    def _sample(self, key: PRNGKeyArray, n: int, m: int) -> "Strings":
        rows = jax.random.randint(key, (n,), 0, len(self.tokens))
        return Strings(self.tokens[rows], self.classes[rows], self.copy)


def tokenize(labels: Mapping, strings: Mapping, vocabulary: Text) -> Strings:
    """Numbers each token by its place in `vocabulary`, which lists the test's symbols too.

    >>> print(icl.symbols.tokenize({"AB>": "A"}, {"AB>": ["yx>"]}, vocabulary="xy>").tokens)
    [[1 0 2]]
    """
    labels, number = checked(labels), {token: i for i, token in enumerate(tokens(vocabulary))}
    signs, rows, classes = all(map(is_sign, labels.values())), [], []
    for template, text in pairs(labels, strings):
        answer = substitution(template, text).get(labels[template], labels[template])
        if missing := [t for t in (*tokens(text), *[answer] * (not signs)) if t not in number]:
            raise ValueError(f"The vocabulary lacks {missing[0]!r}.")
        rows.append([number[token] for token in tokens(text)])
        classes.append(int(answer > 0) if signs else number[answer])
    if not rows:
        raise ValueError("strings holds no strings.")
    return Strings(jnp.array(rows), jnp.array(classes), not signs)


class _Unlabelled(Categorical, tag="head.unlabelled"):
    """Reads one logit per class, from a context whose tokens hold no labels."""

    def encode(self, y: Array, shift: Scalar, scale: Scalar) -> Array:
        return jnp.zeros((len(y), 0), y.dtype)


class TokenModel(Pytree, tag="token_model"):
    """The weights of a one-layer `Transformer` that reads a string. Make them with `init`.

    The layer is pre-norm attention and a GELU step, and the answer is read at the last token.
    It has the identity multipliers of Boix-Adserà et al. (arXiv 2310.09753): with X the normalised
    tokens, head h adds key_query[h]·X·Xᵀ to its scores, and value_output[h]·Aₕ·X to its output. A
    multiplier that is None is left out. Without a `readout`, the logits are inner products with
    the embeddings.

    Each matrix is stored with entries of size 1, and is divided by the root of its fan-in where it
    is used. Adam then moves the multipliers as fast as the rest, before the matrices can memorise.

    `model(string)` is `predict(model.transformer, model.prompt(string))`, so `trace` and the
    interventions work on those two:

    >>> model = icl.symbols.init(jax.random.key(0), vocabulary=5, length=3, width=8, heads=2)
    >>> icl.trace(model.transformer, model.prompt([3, 1, 3])).attention[0][0, :, -1, :3].shape
    (2, 3)
    """

    embedding: Float[Array, "vocabulary width"]
    positions: Float[Array, "length width"]
    query: Float[Array, "heads width size"]
    key: Float[Array, "heads width size"]
    value: Float[Array, "heads width size"]
    output: Float[Array, "heads width size"]
    hidden: Float[Array, "width units"]
    hidden_output: Float[Array, "units width"]
    readout: Float[Array, "classes width"] | None
    key_query: Float[Array, " heads"] | None
    value_output: Float[Array, " heads"] | None

    @property
    def transformer(self) -> Transformer:
        """These weights as a model, for the prompts that `prompt` makes."""
        heads, width, size = self.query.shape
        r, root = Registers(x=width), math.sqrt(width)

        def per_head(left: Array, right: Array, multiplier: Array | None) -> Array:
            """Each head's left·rightᵀ + multiplier·I, side by side."""
            matrices = einsum("his,hjs->ihj", left, right) / width
            if multiplier is not None:
                matrices += jnp.eye(width, dtype=left.dtype)[:, None] * multiplier[None, :, None]
            return matrices.reshape(width, heads * width)

        # The keys and values are the tokens themselves, so that only the query is projected.
        attention = Attention(
            query=r.x @ per_head(self.query / math.sqrt(size), self.key, self.key_query),
            key=r.x.tile(heads),
            value=r.x.tile(heads),
            output=r.x @ per_head(self.output, self.value, self.value_output),
            kind="softmax",
            heads=heads,
        )
        output = self.hidden_output.T / math.sqrt(len(self.hidden_output))
        step = FeedForward(r.x @ (self.hidden / root), r.x @ output, activation="gelu")
        block = Block(attention, feed_forward=step, attention_norm=Norm(), feed_forward_norm=Norm())
        classes = self.embedding if self.readout is None else self.readout
        readout, head = r.x @ (classes.T / root), _Unlabelled(len(classes))
        # The stream is x alone, without the embedding's features `one` and `is_query`.
        embedding = Embedding(width, projection=jnp.eye(width + 2, width, dtype=classes.dtype))
        return Transformer(r, embedding, (block,), readout, head, norm=Norm(), shared=True)

    def prompt(self, string: Numbers) -> Prompt:
        """The embedded tokens as a context without labels, and the last of them as the query."""
        string = checks.real("string", string)
        if string.shape != self.positions.shape[:1] or string.dtype.kind not in "iu":
            raise ValueError(
                f"Expected {len(self.positions)} token numbers; got {string.dtype} of shape "
                f"{string.shape}. Use jax.vmap for a batch."
            )
        x = self.embedding.at[string].get(mode="fill", wrap_negative_indices=False) + self.positions
        return Prompt(x, jnp.zeros(len(x), x.dtype), query=x[-1:])

    def __call__(self, string: Numbers) -> Float[Array, " classes"]:
        """The logits for one string of token numbers. They are NaN if one is out of range."""
        return predict(self.transformer, self.prompt(string)).logits[0]

    def loss(self, strings: Strings) -> Float[Array, ""]:
        """The mean cross-entropy. Pass `loss=TokenModel.loss` to `pretrain`."""
        logs = jax.nn.log_softmax(self._logits(strings))
        return -jnp.take_along_axis(logs, strings.classes[:, None], axis=1).mean()

    def errors(self, strings: Strings) -> Float[Array, " n"]:
        """1 for each string that it gets wrong, and 0 for each that it gets right."""
        logits = self._logits(strings)
        wrong = (logits.argmax(axis=1) != strings.classes).astype(logits.dtype)
        return jnp.where(jnp.isfinite(logits).all(axis=1), wrong, jnp.nan)

    def _logits(self, strings: Strings) -> Array:
        checks.instance("strings", strings, Strings, "the result of symbols.tokenize")
        if strings.copy != (self.readout is None):
            raise ValueError(f"These strings need a model from init(..., copy={strings.copy}).")
        return jax.vmap(self.__call__)(strings.tokens)


def init(
    key: PRNGKeyArray,
    vocabulary: int,
    length: int,
    width: int = 64,
    heads: int = 4,
    *,
    copy: bool = False,
    key_query: bool = True,
    value_output: bool = True,
    dtype: DTypeLike | None = None,
) -> TokenModel:
    """Random weights, with the multipliers at 0.

    Args:
        key: Seeds the weights.
        vocabulary: The number of tokens, those that training never sees included.
        length: The number of tokens in a string.
        width: The size of an embedding.
        heads: The number of attention heads.
        copy: If True the answer is a token, and otherwise it is one of two classes.
        key_query, value_output: Whether to have each multiplier.
        dtype: The weights' floating-point type.
    """
    checks.key(key)
    sizes = {"vocabulary": vocabulary, "length": length, "width": width, "heads": heads}
    for name, size in sizes.items():
        checks.integer(name, size)
    if width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}.")
    dtype, keys = float_type(dtype), iter(jax.random.split(key, 9))
    count = (int(vocabulary) + int(length) + 8 * int(width)) * int(width)
    advice = "Lower width, vocabulary or length."
    check_memory(f"A model of {count:,} weights", count * dtype.itemsize, advice)

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), shape, dtype)

    query, key, value, output = (normal(heads, width, width // heads) for _ in range(4))
    return TokenModel(
        embedding=normal(vocabulary, width),
        positions=normal(length, width),
        query=query,
        key=key,
        value=value,
        output=output,
        hidden=normal(width, 2 * width),
        hidden_output=normal(2 * width, width),
        readout=None if copy else normal(2, width),
        key_query=jnp.zeros(heads, dtype) if key_query else None,
        value_output=jnp.zeros(heads, dtype) if value_output else None,
    )
