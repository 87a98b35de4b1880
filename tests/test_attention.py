import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import icljax as icl
from icljax._core import scores

pytestmark = pytest.mark.usefixtures("strict", "x64")
SCORES = {
    "linear": lambda q, k: q @ k.T,
    "kernel": oracles.rbf(),
    "normalized": oracles.rbf(),
    "softmax": lambda q, k: np.exp(q @ k.T),
}
each_kind = pytest.mark.parametrize("kind", SCORES)
Q, K, V, OWN = np.random.default_rng(0).normal(size=(4, 7, 3))
KEPT = np.array([False, True, True, False, True, True, True])


def attend(kind, **options):
    return functools.partial(getattr(icl.attention, kind), **options)


@each_kind
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, KEPT, Q @ V.T > -0.5], ids=["all", "keys", "pairs"])
def test_the_equation(kind, causal, mask):
    visible = np.broadcast_to(True if mask is None else mask, (7, 7))
    visible = np.tril(visible) if causal else visible
    matrix = SCORES[kind](Q, K) * visible
    if kind in ("linear", "kernel"):
        options, total = {"mean": True}, np.maximum(visible.sum(1), 1)
    else:
        options, total = {"self_weight": 0.3}, matrix.sum(1) + 0.3
    found = jax.jit(attend(kind, mask=mask, causal=causal, self_value=OWN, **options))(Q, K, V)
    helpers.close(found, (matrix @ V + OWN) / total[:, None], 1e-12)


@each_kind
def test_hidden_keys_may_hold_nan(kind):
    @jax.jit
    @jax.value_and_grad
    def total(q, k, v, mask):
        return jnp.sum(attend(kind, mask=mask)(q, k, v) ** 2)

    k, v = (np.where(KEPT[:, None], a, np.nan) for a in (K, V))
    helpers.close(total(Q, k, v, KEPT), total(Q, K[KEPT], V[KEPT], None), 1e-12)
    helpers.close(total(Q, k, v, np.zeros(7, bool)), (0, 0), 0)


@pytest.mark.parametrize("kind", ["kernel", "normalized", "softmax"])
def test_blocks_change_nothing(kind, monkeypatch):
    def run():
        function = attend(kind, mask=KEPT, causal=True, self_value=OWN)
        return jax.jit(jax.value_and_grad(lambda a: jnp.sum(function(*a) ** 2)))((Q, K, V))

    whole = run()
    monkeypatch.setattr(scores, "MAX_SCORES", 10)
    monkeypatch.setattr(scores, "_BLOCK_SCORES", 21)
    helpers.close(run(), whole, 1e-12)


@each_kind
def test_memory_is_not_quadratic(kind):
    points = jax.ShapeDtypeStruct((40_000, 3), jnp.float32)
    gradient = jax.jit(jax.grad(lambda x: attend(kind)(x, x, x).sum()))
    assert gradient.lower(points).compile().memory_analysis().temp_size_in_bytes < 2e8


def test_softmax_does_not_overflow():
    q, k, v = np.array([[1e3], [-1e3]]), np.array([[1.0], [2.0]]), np.array([[5.0], [7.0]])
    helpers.close(icl.attention.softmax(q, k, v), np.array([[7], [5]]), 0)
    out = icl.attention.softmax(q, k, v, self_weight=2.0, self_value=[[1], [1]])
    helpers.close(out, np.array([[7], [0.5]]), 0)


def test_bad_arguments():
    with pytest.raises(ValueError, match="must have shapes"):
        icl.attention.linear(Q, K[:, :2], V)
    with pytest.raises(ValueError, match="one query per key"):
        icl.attention.softmax(Q[:2], K, V, causal=True)
    with pytest.raises(ValueError, match="signed"):
        icl.attention.normalized(Q, K, V, icl.kernels.Linear())
