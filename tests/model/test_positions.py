"""Heads with kernels or keys of their own, and the shortcuts for one-hot positions."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import close

import icljax as icl
from icljax.kernels import RBF
from icljax.model import Attention, Block, Embedding, FeedForward, Norm, Skip, bind
from icljax.model._optimise import positions

pytestmark = pytest.mark.usefixtures("x64")


def test_tiles_runs_and_groups():
    r = icl.Registers(x=2)
    close(r.matrix(r.x.tile(2)), np.array([[1, 0, 1, 0], [0, 1, 0, 1]]), 0)
    close(r.matrix(np.array([[2], [3]]) * r.x.repeat(2)), np.array([[2, 2, 0, 0], [0, 0, 3, 3]]), 0)
    with pytest.raises(ValueError, match="g equal groups"):
        r.matrix(np.ones((3, 1)) * r.x.tile(2))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("fast", [False, True])
def test_stacked_kernels_and_a_token_as_its_own_key(shared, fast):
    r, kernels = icl.Registers(x=2, y=1, one=1, u=2, s=1), jax.vmap(RBF)(jnp.array([0.5, 2.0]))
    sums = Attention(
        r.x.tile(2), r.x.tile(2), r.y, r.u, "kernel", "context", 2, kernels, stacked=True
    )
    blocks = [Block(sums), Block(Attention(r.u, r.x, 3, r.s, keys="self"))]
    model = icl.Transformer(r, Embedding(2), blocks, r.s, shared=shared)
    x, y, query = oracles.arrays(prompt := helpers.prompt())
    expected = sum(3 * query[:, i] * (oracles.rbf(s)(query, x) @ y) for i, s in enumerate((0.5, 2)))
    close(icl.predict(model, helpers.padded(prompt), fast=fast).mean, expected, 1e-12)
    with pytest.raises(ValueError, match="an entry for each of the 2 heads"):
        icl.predict(model.replace(blocks=Block(sums.replace(kernel=RBF()))), prompt)


R = icl.Registers(x=2, y=1, one=1, position=8, z=8, w=16, s=1, t=2, fit=1)
E = R.position
# What the middle block does, and whether the columns of missing points may then be dropped.
MIDDLES = {
    "look-up": (Block(Attention(R.z, E, R.z, R.z, self_value=E)), True),
    "heads": (Block(Attention(R.w, E.tile(2), R.x, R.t, heads=2)), True),
    "softmax": (Block(Attention(R.z, E, R.y, R.s, "softmax")), True),
    "causal": (Block(Attention(R.z, E, R.y, R.s, keys="causal")), True),
    "earlier": (Block(Attention(R.w, E.tile(2), R.x, R.t, keys="earlier", heads=2)), True),
    "scores": (Block(Attention(R.x, R.x, E.tile(2), R.w, keys="earlier", heads=2)), True),
    "divided": (Block(feed_forward=FeedForward(R.one.repeat(8), R.z, "reciprocal", R.z)), True),
    "full-gate": (Block(feed_forward=FeedForward(R.z, R.z, "sigmoid", R.one.repeat(8))), False),
    "mean": (Block(Attention(R.z, E, R.y, R.s, mean=True)), True),
    "gated": (Block(feed_forward=FeedForward(R.w, R.t.repeat(8), "sigmoid", R.w)), True),
    "groups": (Block(skips=Skip(np.array([[1.0], [2.0]]) * R.w, R.t.repeat(8))), True),
    "half-runs": (Block(skips=Skip(np.array([[1.0], [2.0]]) * R.z, R.z)), False),
    "columns": (Block(skips=Skip(np.arange(8.0) * R.z, R.z)), False),
    "split-heads": (Block(Attention(R.z, E, R.x, R.t, heads=2)), False),
    "no-gate": (Block(feed_forward=FeedForward(R.z, R.z, "sigmoid")), False),
    "units": (Block(feed_forward=FeedForward(R.z, R.z, "softmax", R.z)), False),
    "constant": (Block(skips=Skip(1, R.z)), False),
    "reversed": (Block(skips=Skip(R.z[::-1], R.z)), False),
    "matrix": (Block(skips=Skip(R.z @ np.ones((8, 8)), R.z)), False),
    "count": (Block(skips=Skip(R.one.repeat(8), R.s.repeat(8))), False),
    "written": (Block(skips=Skip(R.z, E)), False),
    "norm": (Block(Attention(R.z, E, R.y, R.s), attention_norm=Norm()), False),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_the_shortcuts_change_nothing(name):
    middle, narrows = MIDDLES[name]
    first = Block(Attention(R.x, R.x, E.tile(3), icl.model.concat(R.z, R.w), "softmax"))
    last = Block(Attention(R.z, E, R.y, R.fit), [Skip(R.z, R.fit.repeat(8)), Skip(R.x, R.t + R.s)])
    readout = R.fit + R.s + R.t[0] - R.t[1].times(2)
    model = icl.Transformer(R, Embedding(2, position="one_hot"), [first, middle, last], readout)
    prompt = helpers.padded(helpers.prompt(4, 2), 2)
    close(icl.predict(model, prompt).mean, icl.predict(model, prompt, fast=False).mean, 1e-12)
    assert (positions.fitted(bind(model), len(prompt.x)).registers != R) == narrows


def test_a_position_with_learned_ones_added_is_not_looked_up():
    r, prompt = icl.Registers(y=1, position=4, z=4, fit=1), helpers.prompt(3)
    embedding = Embedding(2, position="one_hot", max_context=4, learned_positions=np.ones((5, 10)))
    model = icl.Transformer(r, embedding, Block(Attention(r.z, r.position, r.y, r.fit)), r.fit)
    close(icl.predict(model, prompt).mean, 1 + 5 * (prompt.y + 1).sum(), 1e-12)
