"""A trainable one-layer transformer over tokens, with identity multipliers."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from icljax import attention
from icljax._core import checks
from icljax._core.limits import check_memory
from icljax._core.numerics import float_type, matmul
from icljax._core.pytree import Pytree, static
from icljax._core.types import Numbers
from icljax.model import Norm
from icljax.priors import Prior
from icljax.symbols._data import pairs
from icljax.symbols._templates import Text, checked, is_sign, substitution, tokens


class Strings(Prior):
    """Numbered strings. As a prior, a task is n of them, drawn with replacement.

    Attributes:
        tokens: One string to a row.
        classes: The number of the symbol to copy; or 1 for a label of +1, and 0 for −1.
        copy: Which of those it is.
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


class TokenModel(Pytree, tag="token_model"):
    """Pre-norm attention and a GELU step, read at the last token. Make one with `init`.

    With X the normalised input, head h adds key_query[h]·X·Xᵀ to its scores, and the layer adds
    Σ value_output[h]·Aₕ·X to its output (Boix-Adserà et al., arXiv 2310.09753). A multiplier that
    is None is absent. Without a `readout`, the logits are inner products with the embeddings.

    Each matrix has entries of size 1, and is divided by the root of its fan-in where it is used.
    Adam then moves the multipliers as fast as the rest, before the matrices can memorise.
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

    def __call__(self, string: Numbers) -> Float[Array, " classes"]:
        """The logits for one string of token numbers. They are NaN if one is out of range."""
        string = checks.real("string", string)
        if string.shape != self.positions.shape[:1] or string.dtype.kind not in "iu":
            raise ValueError(
                f"Expected {len(self.positions)} token numbers; got {string.dtype} of shape "
                f"{string.shape}. Use jax.vmap for a batch."
            )
        rows = self.embedding.at[string].get(mode="fill", wrap_negative_indices=False)
        z, norm = rows + self.positions, Norm()._apply
        x, width = norm(z), z.shape[1]

        def head(
            query: Array, key: Array, value: Array, output: Array, a: Array | None, b: Array | None
        ) -> Array:
            # The key's matrix moves to the query's side, so that only one token is projected.
            q = _dense(_dense(x[-1:], query), key.T) / math.sqrt(width)
            seen = attention.softmax(q if a is None else q + a * x[-1:], x, x)
            out = matmul(_dense(seen, value), output.T) / math.sqrt(width)
            return out if b is None else out + b * seen

        weights = (self.query, self.key, self.value, self.output)
        z = z[-1:] + jax.vmap(head)(*weights, self.key_query, self.value_output).sum(axis=0)
        z += _dense(jax.nn.gelu(_dense(norm(z), self.hidden)), self.hidden_output)
        return _dense(norm(z), (self.embedding if self.readout is None else self.readout).T)[0]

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
        length: Of the strings.
        width: Of the embeddings.
        heads: Of the attention.
        copy: Output a token. Otherwise, one of two classes.
        key_query, value_output: Whether to have each multiplier.
        dtype: Of the weights.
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


def _dense(x: Array, matrix: Array) -> Array:
    return matmul(x, matrix) / math.sqrt(len(matrix))
