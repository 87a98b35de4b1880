"""Softmax attention by a kernel that never holds the scores: cuDNN on a GPU, and splash on a TPU.

Neither knows of self weights or of rows that see no key, so both are dealt with around them. Arrays
have shape (tokens, heads, columns).
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

from icljax._core import hardware
from icljax._core.numerics import divide
from icljax._core.scores import Rule, attend
from icljax._core.types import PyTree

LEAST_KEYS = 128  # with fewer, the scores are no larger than the stream
_CUDNN_COLUMNS, _LANES = 128, 128
_SPLASH_BLOCK = 2**16  # tokens × columns. A dozen such blocks must share a TPU core's 16 MB
_HIDDEN = -(2.0**16)  # a logit whose exponential is 0, and that float32 still resolves


def applies(q: Array, k: Array, v: Array, weighted: bool, masked_causal: bool) -> bool:
    if len(k) < LEAST_KEYS or not len(q) or (kernel := hardware.setting().kernel) is None:
        return False
    columns = v.shape[2] + 2 * weighted
    if kernel == "splash":
        fits = _LANES * max(q.shape[2], columns) <= _SPLASH_BLOCK
        return q.dtype in (jnp.bfloat16, jnp.float32) and fits
    return q.dtype == jnp.bfloat16 and max(q.shape[2] + masked_causal, columns) <= _CUDNN_COLUMNS


def attention(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool, self_weight: Array | None
) -> Array:
    """`mask` has an entry for each key. If it is `causal`, there are as many rows as keys."""
    if self_weight is not None:
        return _with_self_weight(q, k, v, mask, causal, self_weight)
    if mask is None:
        return _fused(hardware.setting(), causal, q, k, v, None)
    k, v = (jnp.where(mask[:, None, None], a, 0) for a in (k, v))
    sees = jnp.cumsum(mask) > 0 if causal else mask.any(keepdims=True)
    return jnp.where(sees[:, None, None], _fused(hardware.setting(), causal, q, k, v, mask), 0)


def _with_self_weight(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool, weight: Array
) -> Array:
    """A first key has logit 0. Two more columns collect its share, and that of the others."""
    q, k, v = (
        jnp.pad(a, ((first, 0), (0, 0), (0, 0))) for a, first in ((q, int(causal)), (k, 1), (v, 1))
    )
    marks = jax.nn.one_hot(jnp.minimum(jnp.arange(len(k)), 1), 2, dtype=v.dtype)
    v = jnp.concatenate([v, jnp.broadcast_to(marks[:, None], (*v.shape[:2], 2))], axis=2)
    mask = None if mask is None else jnp.append(True, mask)
    out = attention(q, k, v, mask, causal, None)[int(causal) :]
    return divide(out[..., :-2], weight * out[..., -2:-1] + out[..., -1:])


def _cudnn(
    causal: bool, q: Array, k: Array, v: Array, mask: Array | None
) -> tuple[Array, Callable]:
    """The result, and the function that takes its cotangent to those of q, k and v."""
    rows, columns, names = len(q), v.shape[2], {}
    if not causal and (mask is not None or len(k) % 2):
        keys = len(k) if mask is None else jnp.maximum(mask.sum(), 1)
        names = {"query_seq_lengths": rows, "key_value_seq_lengths": keys}

    def arranged(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
        if mask is not None and causal:  # one more column takes the padding's logits far down
            hidden = jnp.broadcast_to(jnp.where(mask, 0, _HIDDEN)[:, None, None], (*k.shape[:2], 1))
            q = jnp.dstack([q, jnp.ones_like(q[..., :1])])
            k = jnp.dstack([k, hidden.astype(k.dtype)])
        elif mask is not None:  # cuDNN skips padding that comes last
            k, v = (jnp.take(a, jnp.argsort(~mask), axis=0, unique_indices=True) for a in (k, v))
        wide = max(q.shape[2], columns)  # the backward pass takes only even lengths
        return tuple(_padded(a, len(a) + len(a) % 2, wide + -wide % 8) for a in (q, k, v))

    arrays, restore = jax.vjp(arranged, q, k, v)
    lengths = {name: jnp.full(1, n, jnp.int32) for name, n in names.items()}
    arrays, lengths = _batched_alike((arrays, lengths))
    kernel = functools.partial(
        jax.nn.dot_product_attention, scale=1.0, is_causal=causal, implementation="cudnn", **lengths
    )
    out, backward = jax.vjp(kernel, *arrays)
    backward = jax.tree_util.Partial(_cudnn_backward, out, backward, restore)
    return out[:rows, :, :columns], backward


def _cudnn_backward(out: Array, backward: Callable, restore: Callable, cotangent: Array) -> tuple:
    """`backward` is a pytree of what the forward pass kept, and those are operands too."""
    backward, cotangent = _batched_alike((backward, _padded(cotangent, *out.shape[::2])))
    return restore(backward(cotangent))


@jax.custom_batching.custom_vmap
def _batched_alike(arrays: PyTree) -> PyTree:
    """Under `vmap`, JAX's cuDNN call needs every operand to be batched, along its first axis."""
    return arrays


@_batched_alike.def_vmap
def _(size: int, batched: list, arrays: PyTree) -> tuple[PyTree, PyTree]:
    def whole(array: Array, is_batched: bool) -> Array:
        return array if is_batched else jnp.broadcast_to(array, (size, *array.shape))

    arrays = jax.tree.map(whole, arrays, batched[0])
    return _batched_alike(arrays), jax.tree.map(lambda _: True, arrays)


def _splash(
    causal: bool, q: Array, k: Array, v: Array, mask: Array | None
) -> tuple[Array, Callable]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    m, n = (len(a) + -len(a) % _LANES for a in (q, k))
    sizes = [b for b in (512, 256, _LANES) if b * max(q.shape[2], v.shape[2]) <= _SPLASH_BLOCK]
    rows, keys = (next(b for b in sizes if size % b == 0) for size in (m, n))
    blocks = splash.BlockSizes(rows, keys, keys, rows, keys, keys, rows, keys)
    pattern = (splash.CausalMask if causal else splash.FullMask)((m, n))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([pattern] * q.shape[1]), block_sizes=blocks
    )
    kept = jnp.ones(len(k), jnp.int32) if mask is None else mask.astype(jnp.int32)
    segments = splash.SegmentIds(jnp.ones(m, jnp.int32), jnp.pad(kept, (0, n - len(k))))

    def run(q: Array, k: Array, v: Array) -> Array:
        tiles = (
            _padded(a, size, a.shape[2] + -a.shape[2] % _LANES).swapaxes(0, 1)
            for a, size in ((q, m), (k, n), (v, n))
        )
        return kernel(*tiles, segments).swapaxes(0, 1)[: len(q), :, : v.shape[2]]

    return jax.vjp(run, q, k, v)


def _padded(array: Array, tokens: int, columns: int) -> Array:
    return jnp.pad(array, ((0, tokens - len(array)), (0, 0), (0, columns - array.shape[2])))


# The kernels have a first derivative in reverse mode alone. Higher ones come from the plain sums.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(setting: hardware.Setting, causal: bool, *operands: Array | None) -> Array:
    return _forward(setting, causal, *operands)[0]


def _forward(setting: hardware.Setting, causal: bool, *operands: PyTree) -> tuple:
    kernel = _cudnn if setting.kernel == "cudnn" else _splash
    with _as_kernels_need(setting):
        out, backward = kernel(causal, *jax.lax.stop_gradient(operands))
    return _changing_as(functools.partial(_plain, causal), out, operands), (backward, operands)


def _backward(setting: hardware.Setting, causal: bool, saved: tuple, cotangent: Array) -> tuple:
    def plain(cotangent: Array, q: Array, k: Array, v: Array, mask: Array | None) -> tuple:
        return jax.vjp(functools.partial(_plain, causal, mask=mask), q, k, v)[1](cotangent)

    backward, operands = saved
    with _as_kernels_need(setting):
        found = jax.lax.stop_gradient(backward)(jax.lax.stop_gradient(cotangent))
    return *_changing_as(plain, tuple(found), (cotangent, *operands)), None


_fused.defvjp(_forward, _backward)


def _plain(causal: bool, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    def head(q: Array, k: Array, v: Array) -> Array:
        return attend(Rule("softmax"), q, k, (v,), None, mask, causal, heads)[0]

    heads = q.shape[1]
    return jax.vmap(head, 1, 1)(q, k, v)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _changing_as(function: Callable, value: PyTree, arguments: tuple) -> PyTree:
    """`value`, which equals `function(*arguments)`, with that one's derivatives."""
    return value


@_changing_as.defjvp
def _(function: Callable, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    return _changing_as(function, *primals), jax.jvp(function, primals[1], tangents[1])[1]


@contextlib.contextmanager
def _as_kernels_need(setting: hardware.Setting) -> Iterator[None]:
    """Splash's indices must have 32 bits. Its products follow JAX's default precision, of two."""
    precision = "default" if setting.precision == "default" else "highest"
    with jax.enable_x64(False), jax.default_matmul_precision(precision):
        yield
