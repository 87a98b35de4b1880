import helpers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import parts
import pytest
from helpers import KEY, close

import icljax as icl
from icljax import construct
from icljax.model import Block, Embedding, FeedForward, RelativeAttention, concat
from icljax.train import _optimizer

slow = pytest.mark.slow


def descent():
    return construct.least_squares(2, 2, step_size=0.5, ridge=0.1)


def in_numpy(x, y, query):
    w = np.zeros(2)
    for _ in range(2):
        w -= 0.5 * (x.T @ (x @ w - y) / len(y) + 0.1 * w)
    return query @ w


def planted(model=None, width=8, heads=2, **options):
    return icl.plant(KEY, descent() if model is None else model, width, heads, **options)


def matrices(model):
    return {name: a for name, a in icl.export.dense(model).items() if "W_" in name}


@pytest.mark.parametrize("rotate", [False, True])
def test_it_runs_the_algorithm_in_any_units(rotate):
    model, prompt = planted(rotate=rotate), helpers.prompt()
    for unit in (1, 10 if rotate else 1e5):  # a rotation mixes the labels' rounding into x
        x, y, query = (np.array(a, float) for a in (prompt.x, unit * prompt.y, prompt.query))
        out = icl.predict(model, icl.Prompt(x, y, query))
        close(out.mean / unit, in_numpy(x, y, query) / unit, 1e-5)
        assert out.ok.all()
    assert model.registers.width == 8
    assert model.shared
    assert (np.count_nonzero(model.readout.matrix) == 8) == rotate


def test_the_noise_has_the_stated_size_in_every_matrix_and_changes_nothing_else():
    clean, noisy = (matrices(planted(weight_noise=noise)) for noise in (0, 0.01))
    changes = [(noisy[name] - clean[name]).ravel() for name in clean if "skip" not in name]
    assert all(change.all() for change in changes)
    assert np.concatenate(changes).std() == pytest.approx(0.01 / 8**0.5, rel=0.1)


def test_muon_takes_every_matrix_of_the_layers():
    model, optimizer = planted(), icl.train.muon(1)
    state = jax.eval_shape(optimizer.init, model).inner_states["muon"]
    taken = [leaf.shape for leaf in jax.tree.leaves(state) if leaf.ndim == 2]
    assert taken == [leaf.shape for leaf in jax.tree.leaves(model.blocks) if leaf.ndim == 2]
    assert len(taken) == 2 * (4 + 4 + 2 + 2)
    assert not model._is_construction


@slow
def test_training_keeps_the_units_measures_the_range_and_reaches_every_weight():
    model, prior = planted(), icl.priors.Linear(2, variance=100.0)
    sizes = {"steps": 3, "batch_size": 4, "context": 12, "queries": 3}
    trained = icl.pretrain(KEY, model, prior, **sizes, optimizer=optax.adam(1e-6)).model
    prompt = helpers.prompt()
    prompt = prompt.replace(y=10 * prompt.y)
    out = icl.predict(trained, prompt)
    close(out.mean, icl.predict(model, prompt).mean, 1e-2)
    far = icl.predict(trained, prompt.replace(y=1e4 * prompt.y))
    assert out.ok.all()
    assert far.diagnostics.out_of_range.all()
    before, after = (icl.export.dense(each) for each in (model, trained))
    for name in ("W_Q", "W_K", "W_V", "W_O"):  # even the entries that are 0, or that were silent
        for head in ("blocks.0.attention.0.", "blocks.0.attention.1."):
            assert (before[head + name] != after[head + name]).mean() > 0.5, head + name
    for name in ("W_E", "W_U", "blocks.0.feed_forward.W_out", "blocks.0.feed_forward.b_in"):
        assert (before[name] != after[name]).mean() > 0.9, name


def test_one_wild_task_does_not_swamp_the_default_optimiser():
    """Unclipped, the first gradient would stay in the momentum, and set the second step too."""
    model = icl.plant(KEY, icl.construct.least_squares(1, 1), width=4, heads=0)
    optimizer, ones = _optimizer.default(model, 2), jax.tree.map(jnp.ones_like, model)

    @jax.jit
    def second_step(first):
        state = optimizer.update(jax.tree.map(first.__mul__, ones), optimizer.init(model), model)[1]
        return optimizer.update(ones, state, model)[0]

    close(second_step(jnp.array(-1e8)), second_step(jnp.array(-1.0)), 1e-4)


def assorted():
    """A layer of one's own, a recurrent one, a position, |x|², and gated units with one bias."""
    r = icl.Registers(x=2, y=1, one=1, square=1, position=1, last=1, fit=1)
    mixers = [
        parts.Latest(r.y + r.square, r.last),
        icl.model.DeltaAttention(r.x, r.x, r.y, r.fit, rate=0.3, keys="earlier"),
        RelativeAttention(r.x, r.x, r.position, r.fit, bias=[[0.0, 1.0, -1.0]]),
    ]
    units = FeedForward(concat(r.last, -r.fit), r.fit.repeat(2), gate=r.x, bias=jnp.array(0.5))
    blocks = Block(mixers, feed_forward=units)
    return icl.Transformer(r, Embedding(2, position="index"), blocks, r.fit, shared=True)


@slow
def test_a_causal_model_of_any_layers_stays_causal_and_predicts_the_same():
    model, prompt = assorted(), helpers.prompt()
    wide = planted(model, 12, hidden=3, attention="delta")
    close(*(icl.predict_prefixes(each, prompt).mean for each in (wide, model)), 1e-5)
    assert icl.model.is_causal(wide)
    assert wide.registers.names[-2:] == ("fit", "spare")
    assert matrices(wide)["blocks.0.feed_forward.W_gate"].shape == (12, 2 + 3)


def test_a_model_can_gain_nothing_but_width():
    block = jax.eval_shape(lambda: planted(width=7, heads=0, hidden=0)).blocks[0]
    assert len(block.attention) == 1
    assert block.feed_forward is None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: planted(width=3), "width must be an integer of at least 4"),
        (lambda: planted(width=9), "multiple of heads"),
        (lambda: planted(weight_noise=-1), "weight_noise must be"),
        (lambda: planted(attention="delta"), "causal"),
        (lambda: planted(helpers.made_up(2, 8, 1)), "has norms"),
        (lambda: planted(assorted(), 12, rotate=True), "cannot be turned"),
        (lambda: planted(icl.reference.ridge), "must be an icljax.Transformer"),
        (lambda: planted(width=10**6), "memory|Make it smaller"),
    ],
)
def test_what_cannot_be_planted_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
