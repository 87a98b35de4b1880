"""Writing a construction by hand, and looking inside one."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import close

import icljax as icl
from icljax._core import scores
from icljax.model import Attention, Block, Embedding, FeedForward, PerLayer, _predict, concat
from icljax.model._optimise import scores as formed

pytestmark = pytest.mark.usefixtures("x64", "strict")
R = icl.Registers(x=1, y=1, one=1, out=1)
PROMPT = ([1.0, 2.0, 4.0], [1.0, 10.0, 100.0], [-3.0, 0.5])


def run(*blocks, shared=False):
    model = icl.Transformer(R, Embedding(1), blocks, R.out, shared=shared)
    fast, plain = (icl.predict(model, icl.Prompt(*PROMPT), fast=f).mean for f in (True, False))
    close(fast, plain, 1e-12)
    return fast.tolist()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("context", [7, 7]), ("causal", [7, 7]), ("query", [-3, 0.5]), ("all", [4, 7.5])],
)
def test_which_tokens_are_keys(keys, expected):
    assert run(Block(Attention(R.one, R.one, R.x, R.out, keys=keys))) == expected


def test_feed_forward_layers():
    relu = FeedForward(concat(R.x, -R.x), concat(R.out, R.out))
    gated = FeedForward(R.one, R.out, gate=R.x + R.one, bias=jnp.ones(1))
    assert run(Block(feed_forward=relu)) == [3, 0.5]
    assert run(Block(feed_forward=gated)) == [-4, 3]


def test_a_standard_block_against_numpy():
    model, prompt = helpers.perturbed(helpers.standard(depth=1), 0.2), helpers.prompt()
    trace, (block,) = icl.trace(model, prompt), model.blocks
    z, (head,), ff = np.asarray(trace.stream[0, 0]), block.attention, block.feed_forward
    block, head, ff = jax.tree.map(np.asarray, (block, head, ff))

    def normed(z, norm):
        return (z - z.mean(1)[:, None]) / np.sqrt(z.var(1)[:, None] + 1e-5) * norm.scale + norm.bias

    seen = normed(z, block.attention_norm)
    q, k, v = (
        (seen @ m.matrix).reshape(-1, 2, 4) for m in (head.query.inner, head.key, head.value)
    )
    weights = np.exp(np.einsum("jhd,ihd->hji", q, k) / 2) * (np.arange(15) < 12)
    weights /= weights.sum(-1, keepdims=True)
    z = z + np.einsum("hji,ihd->jhd", weights, v).reshape(-1, 8) @ head.output.matrix.T
    h = normed(z, block.feed_forward_norm) @ ff.hidden.matrix + ff.bias
    z = z + h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) @ ff.output.matrix.T
    close((trace.stream[1, 0], trace.attention[0][0]), (z, weights), 1e-10)


def test_the_trace_shows_a_solvers_attention():
    x, _, query = oracles.arrays(prompt := helpers.prompt())
    trace = icl.trace(icl.construct.gp(icl.kernels.RBF(), 0.2, 2, 5, 12), prompt)
    matrix = oracles.rbf()(np.vstack([x, query[2]]), x)
    close(trace.attention[1][2, 0, :, :12], matrix / (matrix.sum(1, keepdims=True) + 0.04), 1e-12)
    assert trace.stream.shape[:3] == (6, 3, 13)


def test_blocks_of_scores_and_chunks_of_queries_change_nothing(monkeypatch):
    model, prompt = helpers.CONSTRUCTIONS["gp-normalized"](), helpers.prompt(n=13, m=5)
    expected = icl.predict(model, prompt, fast=False)
    for module in (scores, formed):
        monkeypatch.setattr(module, "MAX_SCORES", 20)
    monkeypatch.setattr(scores, "_BLOCK_SCORES", 60)
    monkeypatch.setattr(_predict, "_CHUNK_NUMBERS", 400)
    close(icl.predict(model, prompt), expected, 1e-10)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: R.z, "No register is named 'z'"),
        (lambda: R.x * R.y, "not linear"),
        (lambda: run(Block(Attention(R.x, concat(R.x, R.y), R.y, R.out))), "equally wide"),
        (lambda: run(Block(Attention(R.x, R.x, R.y, PerLayer("a") * R.out))), "outside a Loop"),
        (
            lambda: run(Block(Attention(R.x, R.x, R.y, R.out, keys="all")), shared=True),
            "shared=False",
        ),
        (lambda: run(Block(Attention(R.x, R.x, R.y, icl.Registers(z=1).z))), "not in Registers"),
        (lambda: Attention(R.x, R.x, R.y, R.out, "kernel"), "needs a kernel"),
        (lambda: icl.predict(helpers.standard(), icl.Prompt(*PROMPT)), "built with dim=2"),
        (lambda: icl.init(helpers.KEY, 2, width=10, heads=4), "multiple of heads"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        make()
