"""The layouts of tokens and the kinds of position, against a language model written in NumPy."""

import helpers
import jax
import jax.numpy as jnp
import numpy as np
import parts
import pytest
from helpers import KEY, close

import icljax as icl
from icljax._core import cost

pytestmark = pytest.mark.usefixtures("x64", "strict")

ARCHITECTURES = {
    "language": {"dim": 0, "symbols": 3},
    "edelman": {"dim": 0, "symbols": 3, "positions": "relative", "hidden": 0, "norm": False},
    "garg": {"dim": 2, "tokens": "alternate", "positions": "learned", "max_context": 9},
    "vectors": {"dim": 2, "tokens": "shifted", "outputs": 2, "positions": "none"},
    "near": {"dim": 0, "positions": "relative", "tokens": "alternate", "outputs": 2},
}
each = pytest.mark.parametrize("name", ARCHITECTURES)


def build(name, **more):
    options = ARCHITECTURES[name] | more
    model = icl.init(KEY, width=8, depth=2, heads=2, activation="relu", **options)
    return helpers.perturbed(model, 0.3)


def sequence(model, n=6, seed=0):
    rng, shape = np.random.default_rng(seed), (n, model.outputs)
    symbols = isinstance(model.head, icl.heads.Categorical)
    y = rng.integers(3, size=shape).astype(float) if symbols else rng.normal(size=shape)
    return icl.Prompt.sequence(y, rng.normal(size=(n + 1, model.dim)))


def numbers(out):
    return out.logits if isinstance(out, icl.Categorical) else out.mean


def decoder(model, prompt):
    """What a plain causal transformer reads out, for each label and then for the next."""
    model, e = (model := jax.tree.map(np.asarray, model)), model.embedding
    x = (np.vstack([prompt.x, prompt.query]) - e.x_shift) / e.x_scale
    y = np.asarray(prompt.y).reshape(len(prompt.x), -1)
    y = np.eye(3)[y[:, 0].astype(int)] if e.y_scale is None else (y - e.y_shift) / e.y_scale
    if e.tokens == "shifted":
        rows = [[*a, *b, 1, 1] for a, b in zip(x, [0 * y[0], *y], strict=True)]
    else:
        rows = [[*x[0], *(0 * y[0]), 1, 1]]
        for a, b in zip(x[1:], y, strict=True):
            rows += [[*(0 * a), *b, 1, 0], [*a, *(0 * b), 1, 1]]
    z, t = np.array(rows) @ e.projection, np.arange(len(rows))
    z = z if e.learned_positions is None else z + e.learned_positions[t]

    def norm(weights, z):
        if weights is None:
            return z
        z = z - z.mean(1, keepdims=True)
        return z / np.sqrt(z.var(1, keepdims=True) + 1e-5) * weights.scale + weights.bias

    def turned(a):
        c = (a[:, :2] + 1j * a[:, 2:]) * np.exp(1j * t[:, None] * np.array([1, 0.01]))
        return np.hstack([c.real, c.imag])

    for block in model.blocks:
        (a,), seen, results = block.attention, norm(block.attention_norm, z), []
        for h, c in enumerate((slice(4), slice(4, 8))):
            q, k, v = (seen @ m.matrix[:, c] for m in (a.query.inner, a.key, a.value))
            q, k = (turned(q), turned(k)) if isinstance(a, icl.model.RotaryAttention) else (q, k)
            logits = q @ k.T / 2 + (a.bias[h][t[:, None] - t] if hasattr(a, "bias") else 0)
            scores = np.tril(np.exp(logits))
            results.append(scores @ v / scores.sum(1, keepdims=True))
        z = z + np.hstack(results) @ a.output.matrix.T
        if (f := block.feed_forward) is not None:
            units = np.maximum(norm(block.feed_forward_norm, z) @ f.hidden.matrix + f.bias, 0)
            z = z + units @ f.output.matrix.T
    out = (norm(model.norm, z) @ model.readout.matrix)[:: 1 + (e.tokens == "alternate")]
    return out if e.y_scale is None else (e.y_shift + e.y_scale * out).squeeze()


def padded(prompt):
    """With NaN padding before the steps, among them and after them."""
    mask = np.ones(len(prompt.x) + 3, bool)
    mask[[0, 3, -1]] = False
    x, y = (np.full((len(mask), *a.shape[1:]), np.nan) for a in (prompt.x, prompt.y))
    x[mask], y[mask] = prompt.x, prompt.y
    return icl.Prompt.sequence(y, x, prompt.query, mask)


@each
def test_every_tool_gives_what_a_plain_decoder_does(name):
    model = build(name)
    expected, prompt = decoder(model, sequence(model)), padded(sequence(model))
    close(numbers(icl.predict_prefixes(model, prompt))[prompt.mask], expected[:-1], 1e-10)
    close(numbers(icl.predict(model, prompt))[0], expected[-1], 1e-10)
    close(numbers(icl.encode(model, prompt).predict(prompt.query))[0], expected[-1], 1e-10)
    trace = icl.trace(model, prompt)
    close(numbers(icl.intervene.run_from(model, prompt, 1, trace))[0], expected[-1], 1e-10)

    # The query attends to itself and to the real points, and to nothing else.
    kept = np.append(np.repeat(prompt.mask, 1 + (model.embedding.tokens == "alternate")), True)
    weights = trace.attention[1][0, :, -1]
    assert ((weights > 0) == kept[None]).all()
    close(weights.sum(-1), 1.0, 1e-12)


@pytest.mark.parametrize("name", ["garg", "vectors"])
def test_queries_share_a_sequence_and_not_their_tokens(name):
    model, queries = build(name), np.array([[0.3, -1], [2, 0.5], [0, 0]])
    prompt = sequence(model)
    expected = [decoder(model, prompt.replace(query=q))[-1] for q in queries]
    for fast in (True, False):
        out = icl.predict(model, prompt.replace(query=queries), fast=fast)
        close(out.mean, np.array(expected), 1e-10)


@pytest.mark.parametrize("tokens", ["pairs", "shifted", "alternate"])
def test_the_future_changes_no_earlier_value_or_gradient(tokens):
    model = build("vectors", tokens=tokens, positions="rotary", causal=True)
    prompt = sequence(model)

    @jax.jit
    def early(x, y):
        def total(model, x, y):
            out = icl.predict_prefixes(model, icl.Prompt.sequence(y, x))
            return out.mean[:4].sum(), out

        return jax.grad(total, (0, 1, 2), has_aux=True)(model, x, y)

    (weights, x, y), before = early(prompt.x, prompt.y)
    assert x[3].any()
    assert y[2].any()
    assert not x[4:].any()
    assert not y[3:].any()
    for value in (1e4, np.nan, np.inf):
        after = early(prompt.x.at[4].set(value), prompt.y.at[3].set(value))
        close((after[0], after[1].mean[:4]), ((weights, x, y), before.mean[:4]), 0)
        assert np.isfinite(value) or not after[1].ok[4:].any()


def test_an_unknown_symbol_or_a_long_context_is_refused_or_flagged():
    model = icl.init(KEY, 0, 8, 2, 2, symbols=3, max_context=3)
    flags = jax.jit(lambda y, mask: icl.predict_prefixes(model, icl.Prompt.sequence(y, mask=mask)))
    with pytest.raises(ValueError, match="not one of the classes 0 to 2"):
        icl.predict(model, icl.Prompt.sequence([0, 3]))
    with pytest.raises(ValueError, match="4 points, and the model has room for 3"):
        icl.predict(model, icl.Prompt.sequence([0, 1, 2, 0]))
    out = flags(jnp.array([0, 1, 7, 1, 1]), jnp.ones(5, bool))
    assert out.diagnostics.out_of_range.tolist() == [0, 0, 0, 1, 1]
    assert np.isfinite(out.logits[:3]).all()
    assert np.isnan(out.logits[3:]).all()
    out = flags(jnp.array([0, 1, 2, 1, 1]), jnp.ones(5, bool))
    assert out.diagnostics.out_of_range.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 0, "positions": "learned"}, "Pass max_context"),
        ({"dim": 1, "positions": "relative"}, "needs causal=True"),
        ({"dim": 0, "positions": "absolute"}, "positions must be one of"),
        ({"dim": 0, "tokens": "words"}, "tokens must be one of"),
        ({"dim": 0, "width": 12}, "twice heads"),
        ({"dim": 0, "positions": "relative", "attention": "linear"}, "'softmax'"),
        ({"dim": 0, "symbols": 2, "head": icl.heads.Point()}, "only one of them"),
        ({"dim": 0, "symbols": 1}, "symbols must be"),
    ],
)
def test_an_impossible_architecture_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        icl.init(KEY, **options)


def test_rotary_positions_need_keys_that_are_in_a_row():
    x = icl.Registers(x=2).x
    with pytest.raises(ValueError, match="With rotary positions, keys must be one of"):
        icl.model.RotaryAttention(x, x, x, x, keys="query")


def mixed(tokens):
    """With a recurrent layer, a head that does not see its own token, and a loop."""
    model = build(
        "vectors", tokens=tokens, causal=True, positions="rotary", head=icl.heads.Gaussian()
    )
    (first, second), stream = model.blocks, model.registers.stream
    heads = [first.attention[0].replace(keys="earlier"), parts.Decaying(stream, stream)]
    return model.replace(blocks=[first.replace(attention=heads), icl.model.Loop(second, 2)])


GENERATORS = {
    "language": lambda: build("language", loop=True),
    "near": lambda: build("near"),
    "hybrid": lambda: build("language", attention=["delta", "softmax"], hidden=0),
    **{tokens: lambda tokens=tokens: mixed(tokens) for tokens in ("pairs", "shifted", "alternate")},
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_continuation_from_memory_equals_one_that_reads_everything_again(name):
    model = GENERATORS[name]()
    prompt, x = padded(sequence(model, 3)), np.random.default_rng(1).normal(size=(7, model.dim))
    drawn = icl.generate(KEY, model, prompt, 7, x)
    close(drawn, icl.generate(KEY, model.replace(shared=False), prompt, 7, x), 1e-10)
    assert len(np.unique(drawn)) > 1


@pytest.mark.parametrize("tokens", ["shifted", "alternate"])
def test_a_layer_of_your_own_serves_in_a_decoder(tokens):
    model = mixed(tokens)
    prompt = sequence(model)
    start = icl.Prompt.sequence(prompt.y[:5], prompt.x)
    close(icl.predict_prefixes(model, prompt).mean[5], icl.predict(model, start).mean[0], 1e-10)


def test_a_step_of_a_continuation_does_not_read_the_context_again(monkeypatch):
    monkeypatch.setattr(cost, "_FETCH", 0)  # count only the arithmetic
    model, prompt = icl.init(KEY, 0, 1024, 1, symbols=3), icl.Prompt.sequence(np.zeros(128))

    def work(model, steps):
        program = jax.jit(lambda prompt: icl.generate(KEY, model, prompt, steps)).trace(prompt)
        return cost.of(program.jaxpr.jaxpr).operations

    again = model.replace(shared=False)  # which is not causal, and so reads everything each time
    assert 20 * (work(model, 9) - work(model, 1)) < work(again, 9) - work(again, 1)


def test_a_continuation_follows_the_predictions():
    def sticky(prompt):
        last = jax.nn.one_hot(prompt.y[prompt.size - 1].astype(int), 2)
        return icl.Categorical(jnp.log(0.1 + 0.8 * last)[None])

    drawn = icl.generate(KEY, sticky, icl.Prompt.sequence([1]), 2000)
    assert abs(np.mean(drawn[1:] != drawn[:-1]) - 0.1) < 0.025  # four standard errors

    model, nothing = build("language", max_context=4), icl.Prompt.sequence([])
    assert np.isin(icl.generate(KEY, model, nothing, 5), (0, 1, 2)).all()
    with pytest.raises(ValueError, match="room for 4"):
        icl.generate(KEY, model, nothing, 6)
    masked = jax.jit(lambda m: icl.generate(KEY, model, icl.Prompt.sequence([0, 1], mask=m), 5))
    assert np.isnan(masked(jnp.ones(2, bool))).tolist() == [0, 0, 0, 1, 1]
    with pytest.raises(ValueError, match="those of the new steps"):
        icl.generate(KEY, build("garg"), sequence(build("garg")), 2)


def test_what_cannot_be_continued_is_refused():
    model, steps = helpers.made_up(1, 4, 1, 1), icl.Prompt.sequence([1, 2], [1, 2])
    noises = icl.construct.gp(icl.kernels.RBF(), [0.1, 0.2], 1, 6, solver="gram_schmidt")
    for given, message in (
        ((model, steps, 2, [3, 4, 5]), r"x must have a row for each new step, in shape \(2, 1\)"),
        ((model, jax.tree.map(lambda a: a[None], steps), 1, [3]), "Use jax.vmap"),
        ((lambda prompt: prompt.y[-1:], steps, 1, [3]), "changes when a context of 2 is padded"),
        ((noises, steps, 1, [3]), "a noise for each of 2 points, so it cannot take more"),
    ):
        with pytest.raises(ValueError, match=message):
            icl.generate(KEY, *given)
