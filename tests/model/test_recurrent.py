"""The recurrent layers against NumPy, and with every tool."""

import functools

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import parts
import pytest
from helpers import KEY, close
from scipy import special

import icljax as icl
from icljax.model import Block, DeltaAttention, Embedding, Gate, RidgeAttention, Tied

pytestmark = pytest.mark.usefixtures("x64", "strict")
KINDS = ("gated_linear", "delta", "ridge")
R = icl.Registers(x=2, y=1, one=1, fit=1)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def build(kind, keys="causal", tokens="pairs", **changes):
    """One layer of two heads, with nothing around it."""
    model = helpers.made_up(2, 6, 1, 2, attention=kind, tokens=tokens, hidden=0, norm=False)
    return model.replace(blocks=Block(model.blocks[0].attention[0].replace(keys=keys, **changes)))


def oracle(model, prompt):
    """The prediction of the first query, and the weights that it gives to each head's values."""
    w = {name.split("0.")[-1]: a for name, a in icl.export.dense(model).items()}
    (layer,), shifted = model.blocks[0].attention, model.embedding.tokens == "shifted"
    x = (np.vstack([prompt.x, prompt.query[:1]]) - w["x_shift"]) / w["x_scale"]
    y, n = (np.asarray(prompt.y) - w["y_shift"]) / w["y_scale"], len(prompt.y)
    y, is_query = (np.r_[0, y], np.ones(n + 1)) if shifted else (np.r_[y, 0], np.arange(n + 1) == n)
    z = np.column_stack([x, y, np.ones(n + 1), is_query]) @ w["W_E"]
    inputs = np.hstack([z @ head for name in "QKV" for head in w[f"W_{name}"]])
    for j, taps in enumerate(w["taps"].T if "taps" in w else ()):
        inputs[:, j] = np.convolve(inputs[:, j], taps)[: n + 1]
    rate, decay = (
        w[f"most_{name}"] * special.expit(z @ w[f"W_{name}"] + w[f"b_{name}"])
        for name in ("rate", "decay")
    )
    seen, out, weights = n + (shifted and layer.keys == "causal"), z[n], np.zeros((2, n + 1))
    for h, (q, k, v) in enumerate(inputs.reshape(n + 1, 3, 2, 3).transpose(2, 1, 0, 3)):
        k = k / np.sqrt((k**2).sum(1, keepdims=True) + 1e-6) if layer.unit_keys else k
        left = [rate[i, h] * decay[i + 1 : seen, h].prod() for i in range(seen)]
        q, k = q[n], k[:seen]
        if isinstance(layer, RidgeAttention):
            q = np.linalg.solve(k.T @ np.diag(left) @ k + np.diag(w.get("penalty", [1] * 3)), q)
        for i in reversed(range(seen)):
            weights[h, i] = left[i] * k[i] @ q
            if isinstance(layer, DeltaAttention):  # this step erased some of what came before
                q = q - rate[i, h] * k[i] * (k[i] @ q)
        out = out + weights[h] @ v @ w["W_O"][h]
    return w["y_shift"] + w["y_scale"] * (out @ w["W_U"])[0], weights


@pytest.mark.parametrize(
    ("kind", "keys", "tokens", "changes"),
    [
        ("gated_linear", "earlier", "shifted", {"unit_keys": False, "taps": None}),
        ("delta", "causal", "shifted", {}),
        slow("ridge", "causal", "pairs", {"penalty": [0.5, 2, 1]}),
    ],
)
def test_each_prefix_equals_numpy(kind, keys, tokens, changes):
    """Seventy points are several chunks. The oracle never sees the label that is predicted."""
    model, prompt = build(kind, keys, tokens, **changes), helpers.prompt(70)
    starts = (icl.Prompt(prompt.x[:n], prompt.y[:n], prompt.x[n]) for n in (0, 1, 5, 69))
    found = icl.predict_prefixes(model, padded := helpers.padded(prompt)).mean
    close(found[np.array([1, 2, 6, 70])], np.array([oracle(model, p)[0] for p in starts]), 1e-10)
    close(icl.predict(model, padded).mean[0], oracle(model, prompt)[0], 1e-10)


@pytest.mark.parametrize(("kind", "tokens"), [("delta", "shifted"), slow("gated_linear", "pairs")])
def test_a_trace_shows_the_weight_of_each_value(kind, tokens):
    model, prompt = build(kind, tokens=tokens), helpers.prompt(5, 1)
    (weights,) = icl.trace(model, helpers.padded(prompt)).attention
    real = np.array([1, 2, 3, 4, 5, 8])
    close(weights[0, :, 8][:, real], oracle(model, prompt)[1], 1e-10)
    assert not np.delete(weights[0], real, axis=2).any()
    if tokens == "shifted":  # a point's token is the query of the points before it
        start = icl.Prompt(prompt.x[:3], prompt.y[:3], prompt.x[3])
        close(weights[0, :, 4, 1:], np.pad(oracle(model, start)[1], ((0, 0), (0, 4))), 1e-10)


def test_the_plain_pass_and_a_trace_take_one_token_at_a_time():
    model, prompt = build("delta"), helpers.prompt(70)

    def steps(function):
        return "length=70" in str(jax.make_jaxpr(function)(model, prompt))

    assert not steps(icl.predict)
    assert steps(functools.partial(icl.predict, fast={"chunks": False}))
    assert steps(icl.model.query_streams)


@pytest.mark.slow
def test_every_path_gives_the_same_values_and_gradients():
    model = helpers.made_up(2, 4, 2, 2, attention=["delta", "ridge"], hidden=0, norm=False)
    prompt = helpers.padded(helpers.prompt(35))

    def slopes(fast):
        def total(model, x, y):
            return jnp.sin(icl.predict(model, prompt.replace(x=x, y=y), fast=fast).mean).sum()

        return jax.jit(jax.value_and_grad(total, (0, 1, 2)))(model, prompt.x, prompt.y)

    expected = slopes(False)
    assert all(leaf.all() for leaf in jax.tree.leaves(expected[1][0].blocks))
    close(slopes(True), expected, 1e-9)


def alone(layer, **tied):
    return icl.Transformer(R, Embedding(2), Block(layer), R.fit, tied=tied, shared=True)


def test_numbers_and_tied_weights_serve_as_gates():
    rate = Gate(Tied("logit"), Tied("bias"), most=3)
    layer = RidgeAttention(R.x, R.x, R.y, R.fit, rate, 0.5, penalty=Tied("penalty"))
    model = alone(layer, logit=1.0, bias=-1.0, penalty=0.3)
    x, y, query = map(np.asarray, jax.tree.leaves(prompt := helpers.prompt(4)))
    weighted = x.T * 1.5 * 0.5 ** np.arange(4)[::-1]
    expected = query @ np.linalg.solve(weighted @ x + 0.3 * np.eye(2), weighted @ y)
    close(icl.predict(icl.untie(model), prompt).mean, expected, 1e-10)
    formula = "fit += ridge(x, x, y, penalty=penalty, rate=3·sigmoid(logit + bias), decay=0.5)"
    assert formula in icl.summary(model)


def test_one_head_can_be_ablated():
    model, prompt = build("gated_linear", "earlier", "shifted", unit_keys=False), helpers.prompt(5)
    layer = model.blocks[0].attention[0]
    value = layer.value.replace(matrix=layer.value.matrix.at[:, 3:].set(0))
    expected, _ = oracle(model.replace(blocks=Block(layer.replace(value=value))), prompt)
    close(icl.predict(icl.intervene.ablate(model, 1, 1), prompt).mean[0], expected, 1e-10)


@pytest.mark.slow
def test_a_layer_of_your_own_works_with_every_tool():
    model, prompt = alone(parts.Elman(R.y, R.fit, jnp.full((1, 1), 0.8))), helpers.prompt(4, 1)
    units, expected = 0.1, []
    for steps, y in enumerate([*prompt.y, 0]):
        expected.append(units * np.cos(steps))
        units = np.tanh(0.8 * units + y)
    padded = helpers.padded(prompt)
    close(icl.predict_prefixes(model, padded).mean[1:5], np.array(expected[:4]), 1e-12)
    icl.save("model", icl.untie(model))
    close(icl.predict(icl.load("model"), padded).mean[0], expected[4], 1e-12)
    trace = icl.trace(model, padded)
    close(trace["fit"][1, 0, -1, 0], expected[4], 1e-12)
    assert trace.attention[0].shape == (1, 0, 8, 8)
    close(icl.generate(KEY, model, padded, 2, prompt.x[:2])[0], expected[4], 1e-12)
    assert "1 Elman (causal)" in icl.summary(model)
    assert icl.export.dense(model)["blocks.0.attention.0.weight"] == 0.8


def mistaken(**methods):
    return parts.subclass(parts.Latest, **methods)(R.y, R.fit)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mistaken(initial=lambda _: jnp.zeros(1, int)), "puts floats in a state"),
        (lambda: mistaken(initial=lambda _: 0.0), r"shapes that initial gives, which are \(\)"),
        (lambda: mistaken(step=lambda _, state, row: (state, row)), "step must return a state"),
        (lambda: mistaken(step=lambda _, state, row: None), "step must return a state.*got None"),
        (lambda: mistaken(read=lambda _, state, row: state[0]), r"read must return .* \(1,\)"),
        (lambda: mistaken(inputs=lambda _, tokens: None), "inputs must return arrays with a row"),
        (
            lambda: mistaken(inputs=lambda s, t: t.read(s.value).cumsum(0)),
            "carry them in the state",
        ),
        (lambda: mistaken(keys="context"), "keys of a recurrent layer must be"),
        (lambda: parts.subclass(DeltaAttention, step=lambda *_: 0), "step would never run"),
        (lambda: DeltaAttention(R.x, R.x, R.y, R.fit, R.x), "a rate or a decay needs one column"),
        (lambda: DeltaAttention(R.x, R.x, R.y, R.fit, heads=2), "2 heads cannot share"),
        (lambda: DeltaAttention(R.x, R.x, R.y, R.fit, taps=np.ones((3, 2))), "5 columns"),
        (lambda: RidgeAttention(R.x, R.x, R.y, R.fit, penalty=np.ones(3)), "penalty must be"),
        (lambda: RidgeAttention(R.x, R.x, R.y, R.fit, penalty=-0.1), "penalty must be positive"),
        (lambda: RidgeAttention(R.x, R.x, R.y, R.fit, rate=-1), "rate must be finite and at least"),
        (lambda: DeltaAttention(R.x, R.x, R.y, R.fit, decay=[1.5]), "decay must be from 0 to 1"),
        (
            lambda: DeltaAttention(R.x, R.x, R.y, R.fit, decay=Gate(R.y, most=2)),
            "most that a decay",
        ),
        (lambda: Gate(R.y, R.y), "bias holds numbers"),
        (lambda: Gate(R.y, most=0), "most must be a positive number"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        icl.predict(alone(make()), helpers.prompt(4))


@pytest.mark.slow
def test_a_subclass_of_ours_may_change_the_inputs():
    class Cautious(DeltaAttention):
        def inputs(self, tokens):
            rows = super().inputs(tokens)
            return rows._replace(rate=rows.rate / jnp.sum(rows.q**2, axis=1, keepdims=True))

    prompt = helpers.prompt(4)  # a normalised step fits its own point exactly
    out = icl.predict(alone(Cautious(R.x, R.x, R.y, R.fit)), prompt.replace(query=prompt.x[-1]))
    close(out.mean[0], prompt.y[-1], 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "delta", "causal": False}, "needs causal=True"),
        ({"attention": ["delta", "ridge"], "positions": "rotary"}, "take no rotary positions"),
        ({"convolution": 2}, "convolution is part of the recurrent kinds"),
        ({"attention": "delta", "convolution": 0}, "convolution must be"),
        ({"attention": "delta", "convolution": 10**9}, "taps, and the limit is 256"),
        ({"attention": ["delta", "mamba"]}, "The kind of attention must be one of"),
        ({"attention": []}, "from 1 to depth=2 kinds"),
        ({"attention": KINDS}, "from 1 to depth=2 kinds"),
        ({"attention": KINDS, "depth": 4, "loop": True}, "must be a multiple of that"),
    ],
)
def test_an_impossible_architecture_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        helpers.standard(**options)


@pytest.mark.slow
def test_a_list_of_kinds_gives_the_same_layers_in_a_loop_and_on_devices():
    def layers(**options):
        model = helpers.standard(depth=4, attention=["delta", "softmax"], hidden=0, **options)
        assert "2 delta (causal)" in icl.summary(model)
        return list(icl.model.layers(icl.model.bind(model)))

    kinds = [type(block.attention[0]) for block in layers()]
    assert kinds == [DeltaAttention, icl.model.Attention] * 2
    close(layers(loop=True, devices=jax.devices("cpu")), layers(), 1e-14)
