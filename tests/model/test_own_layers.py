"""A user's layer, written from public names alone, runs under every tool."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close

import icljax as icl
from icljax.model import Attention, Block, Embedding, Layer, Loop, Map, PerLayer, Tied

pytestmark = pytest.mark.usefixtures("x64", "strict")
R = icl.Registers(x=2, y=1, fit=1)


class Smoothing(Layer):
    """A recurrent layer, whose state is a moving average."""

    value: Map
    output: Map
    decay: jax.Array
    keys = "causal"

    def remember(self, tokens):
        def step(state, value):
            return (self.decay * state + (1 - self.decay) * value,) * 2

        values = tokens.read(self.value)
        return jax.lax.scan(step, jnp.zeros_like(values[0]), values)[1]

    def update(self, tokens, memory, view):
        return view.last(memory)


class Window(Layer):
    query: Map
    key: Map
    value: Map
    output: Map
    size: int = 2
    keys: str = icl.static(default="causal")

    def remember(self, tokens):
        return tokens.read(self.key), tokens.read(self.value)

    def update(self, tokens, memory, view):
        return self.attention_weights(tokens, memory, view)[0] @ memory[1]

    def attention_weights(self, tokens, memory, view):
        n = view.shape[1]
        near = view.mask & (jnp.arange(n)[None] >= view.count[:, None] - self.size)
        return icl.attention.softmax(tokens.read(self.query), memory[0], jnp.eye(n), mask=near)[
            None
        ]


class Gated(Attention):
    """Reads one map more than its base does."""

    gate: Map = None

    def update(self, tokens, memory, view):
        return jnp.hstack(super().update(tokens, memory, view)) * tokens.read(self.gate)


def model_of(*blocks, shared=True, **tied):
    return icl.Transformer(R, Embedding(2), blocks, R.fit, tied=tied, shared=shared)


def smoothed(y, decays):
    """In NumPy: the query's `fit` after each prefix, when each layer smooths y − fit."""
    fit, answers = np.zeros(len(y)), np.zeros(len(y) + 1)
    for decay in decays:
        states = [0.0]
        for value in y - fit:
            states.append(decay * states[-1] + (1 - decay) * value)
        fit, answers = fit + states[1:], answers + states
    return answers


@pytest.mark.slow
def test_a_recurrent_layer_on_every_path():
    decays, bare = np.array([0.3, 0.6, 0.5]), helpers.prompt(5)
    layer = Smoothing(R.y - R.fit, Tied("gain") * R.fit, PerLayer("decay"))
    model = model_of(Loop(Block(layer), 3), decay=decays, gain=1.0)
    mask = np.array([0, 1, 1, 0, 1, 1, 1, 0], bool)  # with gaps, which take no position
    x, y = (np.full((8, *a.shape[1:]), np.nan) for a in (bare.x, bare.y))
    x[mask], y[mask] = bare.x, bare.y
    prompt, expected = icl.Prompt(x, y, bare.query, mask), smoothed(np.array(bare.y), decays)

    icl.save("model", model)
    others = model.replace(shared=False), icl.untie(model), icl.construct.learnable(model)
    found = [icl.predict(each, prompt) for each in (model, icl.load("model"), *others)]
    found += [icl.predict(model, prompt, fast=False), icl.encode(model, prompt).predict(bare.query)]
    found += [icl.predict(model, prompt, edit=lambda layer, stream: {})]
    close([out.mean for out in found], [expected[-1]] * len(found), 1e-12)
    close(icl.predict_prefixes(model, prompt).mean[mask], expected[:-1], 1e-12)
    close(icl.trace(model, prompt)["fit"][-1, 0, :8, 0][mask], expected[1:], 1e-12)

    slope = jax.grad(lambda m: icl.predict(m, prompt).mean[0])(model).tied["decay"]
    steps = 1e-6 * np.eye(3)
    ends = [[smoothed(np.array(bare.y), decays + s * step)[-1] for step in steps] for s in (1, -1)]
    close(slope, np.subtract(*ends) / 2e-6, 1e-7)


@pytest.mark.parametrize(
    ("keys", "seen"), [("causal", [3, 4]), ("all", [4, 7]), ("query", [7]), ("context", [3, 4])]
)
def test_the_trace_shows_its_attention_in_the_prompts_own_order(keys, seen):
    model = model_of(Block(Window(R.x, R.x, R.y, R.fit, keys=keys)), shared=False)
    prompt = helpers.padded(helpers.prompt(4, 1))
    weights = np.array(icl.trace(model, prompt).attention[0][0, 0, -1])
    points = np.vstack([prompt.x, prompt.query])
    scores = np.exp(points[seen] @ points[-1])
    assert np.flatnonzero(weights).tolist() == seen
    close(weights[seen], scores / scores.sum(), 1e-12)
    expected = weights[seen] @ np.append(prompt.y, 0)[seen]
    close(icl.predict(model, prompt).mean, expected, 1e-12)
    close(icl.predict(icl.intervene.ablate(model, 1, part=0), prompt).mean, 0, 0)


def test_no_fast_path_takes_a_subclass_for_its_base():
    r = icl.Registers(x=2, y=1, gate=1, fit=1)
    head = Gated(r.x, r.x, r.y - r.fit, r.fit, "softmax", gate=r.gate)
    blocks = [Loop([Block(Attention(r.x, r.x, r.y, r.gate)), Block(head)], 2)]
    model, prompt = icl.Transformer(r, Embedding(2), blocks, r.fit), helpers.prompt()
    close(icl.predict(model, prompt).mean, icl.predict(model, prompt, fast=False).mean, 1e-12)


def test_the_tools_do_not_take_a_subclass_for_its_base():
    class Causal(Gated):
        keys = "causal"

    model = model_of(Block(Causal(R.x, R.x, R.y, R.fit, "softmax", gate=R.x[0])))
    assert "1 Causal (causal)" in icl.summary(model)
    assert "gate=x[0]" in icl.summary(model)
    assert icl.export.dense(model)["blocks.0.attention.0.W_gate"].T.tolist() == [[1, 0, 0, 0]]
    assert icl.trace(model, helpers.prompt(4)).attention[0].shape == (1, 0, 7, 7)


def test_a_number_is_a_constant_map():
    r = icl.Registers(x=2, y=1, one=1, fit=1)
    model = icl.Transformer(r, Embedding(2), Block(Smoothing(3, r.fit, 0.0)), r.fit)
    close(icl.predict(model, helpers.prompt()).mean, 3, 0)


def test_a_layer_that_cannot_be_tried_gives_a_warning():
    layer = careless(lambda *a: latest(*a) * jnp.nan, jnp.sin)
    with pytest.warns(RuntimeWarning, match="'Careless' is not finite on made-up inputs"):
        jax.eval_shape(icl.predict, model_of(Block(layer)), helpers.prompt())


def test_it_may_stand_in_any_place_of_a_block():
    layer, prompt = Smoothing(R.y, R.fit, jnp.array(0.5)), helpers.prompt(5)
    model = model_of(Block(layer, layer, layer))
    close(icl.predict(model, prompt).mean, 3 * smoothed(np.array(prompt.y), [0.5])[-1], 1e-12)
    assert "2 Smoothing (causal)  1 Smoothing (causal)" in icl.summary(model)
    assert "then fit += Smoothing(value=y, decay=0.5)" in icl.summary(model)
    arrays = icl.export.dense(model)
    for place in ("attention.0", "skips.0", "feed_forward"):
        assert arrays[f"blocks.0.{place}.W_value"].T.tolist() == [[0, 0, 1, 0]]
        assert arrays[f"blocks.0.{place}.W_output"].tolist() == [[0, 0, 0, 1]]
        assert arrays[f"blocks.0.{place}.decay"] == 0.5


def test_a_layer_may_be_built_for_one_length():
    class Mixer(Smoothing):
        def remember(self, tokens):
            return jnp.tril(self.decay) @ tokens.read(self.value)

    prompt = helpers.prompt(5)
    out = icl.predict(model_of(Block(Mixer(R.y, R.fit, jnp.ones((5, 5))))), prompt)
    close(out.mean, prompt.y.sum(), 1e-12)


def careless(update, remember, keys="causal"):
    class Careless(Layer):
        value: Map
        output: Map

        def remember(self, tokens):
            return remember(tokens.read(self.value))

        def update(self, tokens, memory, view):
            return update(tokens, memory, view)

    Careless.keys = keys
    return Careless(R.y, R.fit)


def latest(tokens, memory, view):
    return view.last(memory)


def any_rows_mask(q, k, v, mask):
    return jnp.broadcast_to(mask.any(0)[None], mask.shape).astype(v.dtype) @ v


class Unscaled(Smoothing):
    """It is finite only for weights above 1, and looks at the last point."""

    def update(self, tokens, memory, view):
        return jnp.log(self.decay - 1) * memory[-1:].repeat(len(tokens), 0)


def by_row(q, k, v, mask):
    return (mask & (jnp.arange(len(q))[:, None] > jnp.arange(len(k))[None])).astype(v.dtype) @ v


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: careless(latest, lambda v: v - v.mean()), "keys that its mask hides"),
        (lambda: careless(lambda t, m, _: m[-1:].repeat(len(t), 0), jnp.sin), "its mask hides"),
        (lambda: careless(lambda t, m, v: m[v.count - 1], jnp.sin), "may see no key at all"),
        (lambda: careless(lambda t, m, v: m[v.position], jnp.sin), "its mask hides"),
        (lambda: Attention(R.x, R.x, R.y, R.fit, any_rows_mask, "causal"), "'any_rows_mask'"),
        (lambda: Unscaled(R.y, R.fit, 2.0), "its mask hides"),
        (lambda: careless(lambda *a: latest(*a).cumsum(0), jnp.sin), "depends on its row"),
        (lambda: Attention(R.x, R.x, R.y, R.fit, by_row), "a parameter named positions"),
        (lambda: careless(lambda t, *_: t.read(R.y), jnp.sin), "only the maps that its own"),
        (lambda: careless(lambda *a: latest(*a)[:, 0], jnp.sin), "a row for each token"),
        (lambda: careless(latest, jnp.sin, "past"), "The keys of Careless must be one of"),
        (lambda: Smoothing(R.y, 1.0, 0.5), "Smoothing.output must be an expression"),
        (lambda: Window(R.x, R.x, R.y, R.fit, keys="all"), "shared=False"),
    ],
)
def test_a_layer_that_would_be_wrong_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        icl.predict(model_of(Block(make())), helpers.prompt())
